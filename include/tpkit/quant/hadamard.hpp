#pragma once

#include <bit>

#include "tpkit/core/rows.hpp"

// The rotation of ConvRot, which spreads a few large inputs over their group before rounding.

namespace tpkit {
namespace detail {

inline bool is_power_of_4(Index n) {
  const auto bits = static_cast<std::uint64_t>(n);
  return n >= 4 && std::has_single_bit(bits) && std::countr_zero(bits) % 2 == 0;
}

/// Multiplies each four elements that are `step` apart by the 4 x 4 matrix. `out` may be `x`.
template <class T>
struct HadamardPass {
  Rows<const T> x;
  Rows<float> out;
  Index width;
  Index step;  ///< A power of 4.

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(width / 4, [&](Index quad) {
      const Index within = quad & (step - 1);
      const T* from = x[row] + 4 * (quad - within) + within;
      float* to = out[row] + 4 * (quad - within) + within;
      const float a = from[0], b = from[step], c = from[2 * step], d = from[3 * step];
      const float half_sum = ((a + b) + (c + d)) / 2;
      to[0] = half_sum - d;
      to[step] = half_sum - c;
      to[2 * step] = half_sum - b;
      to[3 * step] = half_sum - a;
    });
  }
};

}  // namespace detail

/// Rotates `x` as ConvRot does, and returns a new f32 tensor of its shape. Each `group` of elements
/// along the last dimension is multiplied by the Kronecker power of [[1, 1, 1, -1], [1, 1, -1, 1],
/// [1, -1, 1, 1], [-1, 1, 1, 1]] / 2 of that size. Rotating twice gives `x` again. `group` is a
/// power of 4 that divides the dimension. It passes gradients.
template <Device D>
Tensor hadamard(const D& device, const Tensor& x, Index group) {
  const Tensor rows = detail::as_matrix(device, x);
  const Index width = rows.size(1);
  detail::require(detail::is_power_of_4(group) && width % group == 0, "cannot rotate ", width,
                  " columns in groups of ", group, "; that takes a power of 4 that divides them");
  const Tensor out = device.empty(rows.shape(), DType::f32);
  for (Index step = 1; step < group; step *= 4) {
    const Tensor& from = step == 1 ? rows : out;
    dispatch(from.dtype(), [&]<class T>(T) {
      device.for_rows(rows.size(0), width,
                      detail::HadamardPass<T>{Rows<const T>(from), Rows<float>(out), width, step});
    });
  }
  const auto backward = [device, group](const Tensor& d) {
    return Tensors{hadamard(device, d, group)};
  };
  return record(out, {rows}, backward).reshape(x.shape());
}

}  // namespace tpkit
