#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tpkit/ops/sums.hpp"

namespace tpkit {
namespace detail {

template <class T>
struct TakeRows {
  Rows<const T> x;
  Rows<T> out;
  RowTargets sources;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index source = sources(row);
    if (source < 0) return lanes.for_each(width, [&](Index i) { out[row][i] = T(0.F); });
    const auto same = [](Index i, T* to, const T* from) { to[i] = from[i]; };
    for_elements(lanes, width, same, out[row], x[source]);
  }
};

}  // namespace detail

/// Picks the rows `indices` (i64 [n], on `device`) of `x` [..., rows, width], as a new tensor [...,
/// n, width]. The rows of `x` are numbered from `first`, and an index that is not among them gives
/// zeros. The row with the number `frozen` gets no gradient.
template <Device D>
Tensor take_rows(const D& device, const Tensor& x, const Tensor& indices, Index first = 0,
                 std::optional<Index> frozen = {}) {
  detail::require_dims(indices, 1, "the row indices", "[n]");
  const Tensor matrix = detail::as_matrix(device, x);
  const detail::RowTargets sources{
      detail::parameter_data<Index>(device, indices, indices.shape(), "the row indices"),
      indices.size(0),
      {first, first + x.size(-2)},
      true};
  const Tensor out = device.empty(x.shape().with(-2, indices.size(0)), x.dtype());
  const Tensor rows = out.flatten(0, -2);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        rows.size(0), rows.size(1),
        detail::TakeRows<T>{Rows<const T>(matrix), Rows<T>(rows), sources, rows.size(1)});
  });
  detail::RowTargets targets = sources;
  targets.skipped = frozen.value_or(targets.skipped);
  const auto backward = [device, targets, kept = indices, count = matrix.size(0),
                         exact = detail::exact_total_of(matrix)](const Tensor& d) {
    return Tensors{detail::sum_rows_into(device, d, targets, count, exact), {}};
  };
  return record(out, {matrix, indices}, backward);
}

/// Joins tensors that differ only in the size of dimension `dim`, into a new one.
template <Device D>
Tensor concatenate(const D& device, const std::vector<Tensor>& parts, int dim) {
  detail::require(!parts.empty(), "there is nothing to concatenate");
  Index total = 0;
  for (const Tensor& part : parts) total += part.size(dim);
  Tensor out = device.empty(parts[0].shape().with(dim, total), parts[0].dtype());
  std::vector<Transfer> transfers;
  Ranges places;
  for (const Tensor& part : parts) {
    detail::require(part.shape().with(dim, total) == out.shape() && part.dtype() == out.dtype(),
                    "cannot concatenate ", parts[0].dtype(), ' ', parts[0].shape(), " and ",
                    part.dtype(), ' ', part.shape());
    places.push_back(Range{0, part.size(dim)}.shifted(places.empty() ? 0 : places.back().stop));
    transfers.push_back({out.slice(dim, places.back()), {part}});
  }
  device.transfer(transfers, Reduction::sum);
  return record(Tensors{out}, parts, [places, dim](const Tensors& d) {
    Tensors gradients;
    for (const Range place : places) gradients.push_back(d[0].slice(dim, place));
    return gradients;
  })[0];
}

/// The `ranges` of dimension `dim` of `x`, end to end. A view of `x` if there is at most one.
template <Device D>
Tensor take_ranges(const D& device, const Tensor& x, int dim, std::span<const Range> ranges) {
  if (ranges.size() <= 1) return x.slice(dim, ranges.empty() ? Range{} : ranges[0]);
  std::vector<Tensor> parts;
  for (const Range range : ranges) parts.push_back(x.slice(dim, range));
  return concatenate(device, parts, dim);
}

}  // namespace tpkit
