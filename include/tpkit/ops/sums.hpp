#pragma once

#include <algorithm>

#include "tpkit/ops/exact_sums.hpp"

// Sums along and across rows, in an order that is the same on every run: what gradients and losses
// are made of.

namespace tpkit::detail {

template <class T>
struct RowProducts {
  Rows<const T> x;
  Rows<const float> factors;  // Optional.
  bool square;                ///< Without `factors`: whether it sums x * x, and not x.
  float scale;
  float* out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto product = [](Index i, const T* in, const float* by) { return float{in[i]} * by[i]; };
    const auto squared = [](Index i, const T* in) { return float{in[i]} * in[i]; };
    const auto element = [](Index i, const T* in) -> float { return in[i]; };
    const float total = factors.data ? sum_elements(lanes, width, product, x[row], factors[row])
                        : square     ? sum_elements(lanes, width, squared, x[row])
                                     : sum_elements(lanes, width, element, x[row]);
    lanes.for_each(1, [&](Index) { out[row] = total * scale; });
  }
};

struct RowSum {
  Tensor factors{};     ///< f32, shaped like x: sums x * factors.
  bool square = false;  ///< Or else x * x.
  float scale = 1;
};

/// f32 [...]: the sum of each row of x [..., width]. Records nothing.
template <Device D>
Tensor sum_each_row(const D& device, const Tensor& x, const RowSum& sum = {}) {
  const Tensor matrix = as_matrix(device, x);
  const Tensor factors = sum.factors ? as_matrix(device, sum.factors) : Tensor{};
  Tensor out = device.empty(x.shape().spliced(-1, 1, {}), DType::f32);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(matrix.size(0), matrix.size(1),
                    RowProducts<T>{Rows<const T>(matrix), Rows<const float>(factors), sum.square,
                                   sum.scale, out.data<float>(), matrix.size(1)});
  });
  return out;
}

/// An f32 scalar: the sum of all of `x`, as a tree of short sums. Records nothing.
template <Device D>
Tensor sum_all(const D& device, const Tensor& x, RowSum sum = {}) {
  constexpr Index width = 4096;
  const Tensor flat = contiguous(device, x.detached()).reshape({x.count()});
  if (flat.count() <= width) return sum_each_row(device, flat, sum);
  const float scale = std::exchange(sum.scale, 1);
  const Index rows = flat.count() / width;
  const Tensor parts[2] = {
      sum_each_row(device, flat.slice(0, {0, rows * width}).reshape({rows, width}), sum),
      sum_each_row(device, flat.slice(0, {rows * width, flat.count()}).with_batch(), sum)};
  const Tensor partial = device.empty({rows + 1}, DType::f32);
  copy(device, partial.slice(0, {0, rows}), parts[0]);
  copy(device, partial.slice(0, {rows, rows + 1}), parts[1]);
  return sum_all(device, partial, {.scale = scale});
}

/// Which row of a table each row of a matrix belongs to.
struct RowTargets {
  const Index* indices = nullptr;  ///< Row r maps to indices[r % count]; to 0 if null.
  Index count = 1;
  Range held{0, 1};            ///< The indices that the table holds; other rows are skipped.
  bool table_per_run = false;  ///< Whether each run of `count` rows has a table of its own.
  Index skipped = std::numeric_limits<Index>::min();  ///< An index that counts as not held.

  /// The table's row for `row`, or -1 if there is none.
  TPKIT_HOST_DEVICE Index operator()(Index row) const {
    const Index index = indices ? indices[row % count] : 0;
    if (index < held.start || index >= held.stop || index == skipped) return -1;
    return (table_per_run ? row / count * (held.stop - held.start) : 0) + index - held.start;
  }
};

/// A task adds some rows into its own copy of part of the table, so no two tasks write one place.
struct AddRows {
  Rows<const float> x;
  Rows<float> out;
  RowTargets targets;
  Index rows;
  Index chunk;
  Index groups;
  Index table_rows;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index task, auto lanes) const {
    const Index first = task / groups * chunk;
    for (Index row = first; row < rows && row < first + chunk; ++row) {
      const Index target = targets(row);
      if (target < 0 || (groups > 1 && target % groups != task % groups)) continue;
      float* sums = out[task / groups * table_rows + target];
      const float* so_far = sums;
      const auto add = [](Index i, float* to, const float* a, const float* b) {
        to[i] = a[i] + b[i];
      };
      for_elements(lanes, width, add, sums, so_far, x[row]);
    }
  }
};

/// A task adds one strip of the columns of all rows to an exact total.
struct AddRowsOnGrid {
  static constexpr Index strip = 256;

  Rows<const float> x;
  Rows<double> total;
  RowTargets targets;
  Index rows;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index task, auto lanes) const {
    const Index first = task * strip;
    for (Index row = 0; row < rows; ++row) {
      const Index target = targets(row);
      if (target < 0) continue;
      double* const sums = total[target] + first;
      const float* const terms = x[row] + first;
      lanes.for_each(width - first < strip ? width - first : strip,
                     [&](Index i) { sums[i] += on_grid(terms[i]); });
    }
  }
};

/// A scatter-add of the rows of f32 x [..., width], by `targets`, into f32 [table_rows, width]. If
/// the table has an `exact` total, each row goes straight into that, and the result is absent.
template <Device D>
Tensor sum_rows_into(const D& device, const Tensor& x, const RowTargets& targets, Index table_rows,
                     const ExactPart& exact = {}) {
  const Tensor matrix = as_matrix(device, x);
  const Index rows = matrix.size(0);
  const Index width = matrix.size(1);
  if (exact) {
    const Tensor total = exact();
    const Rows<double> sums(total.is_contiguous() ? total.reshape({table_rows, width}) : total);
    device.for_rows(ceil_div(width, AddRowsOnGrid::strip), rows * AddRowsOnGrid::strip,
                    AddRowsOnGrid{Rows<const float>(matrix), sums, targets, rows, width});
    return {};
  }
  // Tasks sum a small table in private copies, and split a large table's rows between them.
  const Index chunk = 64 * std::max<Index>(table_rows, 1);
  const Index chunks = std::max<Index>(ceil_div(rows, chunk), 1);
  const Index groups = std::clamp<Index>(table_rows / 16, 1, 128);
  Tensor copies = zeros(device, {chunks * table_rows, width});
  device.for_rows(chunks * groups, width * std::min(rows, chunk) / groups,
                  AddRows{Rows<const float>(matrix), Rows<float>(copies), targets, rows, chunk,
                          groups, table_rows, width});
  if (chunks == 1) return copies;
  return sum_rows_into(device, copies.reshape({chunks, table_rows * width}), {}, 1)
      .reshape({table_rows, width});
}

/// f32 [width]: the sum of all rows of f32 x [..., width]. Absent if `x` is, or if it went into
/// an `exact` total.
template <Device D>
Tensor sum_of_rows(const D& device, const Tensor& x, const ExactPart& exact = {}) {
  const Tensor sums = x ? sum_rows_into(device, x, {}, 1, exact) : x;
  return sums ? sums.select(0, 0) : sums;
}

/// Room for an f32 gradient, if it is wanted.
template <Device D>
Tensor empty_if(bool wanted, const D& device, const Shape& shape) {
  return wanted ? device.empty(shape, DType::f32) : Tensor{};
}

}  // namespace tpkit::detail
