#pragma once

#include <cmath>
#include <vector>

#include "tpkit/ops/rotary.hpp"
#include "tpkit/quant/cutting.hpp"

// Videos as tokens. A `patch` is a shape [frames, rows, columns], and the `grid` counts the patches
// along those three axes. Tokens go through the grid in row-major order.

namespace tpkit {
namespace detail {

/// [a0, a1, ...] -> [a(order[0]), a(order[1]), ...], as a view.
inline Tensor permuted(Tensor x, std::vector<int> order) {
  for (int dim = 0; dim < x.dims(); ++dim) {
    const int from = at(order, dim);
    x = x.transpose(dim, from);
    std::replace(order.begin() + dim, order.end(), dim, from);
  }
  return x;
}

}  // namespace detail

/// Cuts a host `video` [batch, channels, frames, height, width] into patches of the shape `patch`,
/// which is [frames, rows, columns]. Returns those at `positions` of the row-major grid, as a host
/// tensor [batch, tokens, channels * patch]. The channel is outermost, as in a convolution's
/// weight.
inline Tensor to_patches(const Tensor& video, const Shape& patch, const Ranges& positions) {
  Tensor cut = video;
  for (int axis = 2; axis >= 0; --axis)
    cut = cut.unflatten(2 + axis, {video.size(2 + axis) / patch[axis], patch[axis]});
  const Tensor all = host_clone(detail::permuted(cut, {2, 4, 6, 0, 1, 3, 5, 7}), video.dtype());
  return detail::select_rows(all.flatten(4, 7).flatten(0, 2), positions).transpose(0, 1);
}

/// Joins all `patches` [batch, tokens, patch * channels], with the channel innermost, into a new
/// video [batch, channels, frames, height, width]. `patch` is the shape of one patch, and `grid`
/// counts the patches along frames, rows and columns. Differentiable.
template <Device D>
Tensor from_patches(const D& device, const Tensor& patches, const Shape& grid, const Shape& patch) {
  const Index channels = patches.size(2) / patch.count();
  const Tensor cut =
      patches.unflatten(2, {patch[0], patch[1], patch[2], channels}).unflatten(1, grid);
  return contiguous(device, detail::permuted(cut, {0, 7, 1, 4, 2, 5, 3, 6}))
      .reshape(
          {patches.size(0), channels, grid[0] * patch[0], grid[1] * patch[1], grid[2] * patch[2]});
}

/// The rotary embedding of the tokens at `positions` of a `grid`. Axis a rotates `pairs[a]` feature
/// pairs by the token's coordinate on that axis, at the frequencies theta^(-j / pairs[a]).
template <Device D>
Rotation grid_rotation(const D& device, const Shape& grid, const Ranges& positions,
                       const Shape& pairs, double theta, Pairing pairing) {
  std::vector<std::pair<int, double>> waves;  // Each pair's axis and frequency.
  for (int axis = 0; axis < grid.dims(); ++axis) {
    for (Index j = 0; j < pairs[axis]; ++j)
      waves.emplace_back(
          axis, std::pow(theta, -static_cast<double>(j) / static_cast<double>(pairs[axis])));
  }
  const Strides steps = row_major_strides(grid);
  std::vector<double> angles;
  for (const Index token : indices_of(positions)) {
    for (const auto& [axis, frequency] : waves)
      angles.push_back(static_cast<double>(token / steps[axis] % grid[axis]) * frequency);
  }
  return rotation_by(device,
                     Tensor::borrow(angles.data(), {total_length(positions), std::ssize(waves)}), 1,
                     pairing);
}

}  // namespace tpkit
