#pragma once

#include "tpkit/core/base.hpp"

// Small f32 matrices, which the lanes of one row of a kernel work on together.

namespace tpkit::detail {

/// A view of a matrix. The functions that take one are told its size.
struct Tile {
  float* data;
  Index row_step;
  Index column_step = 1;

  TPKIT_HOST_DEVICE float& operator()(Index row, Index column) const {
    return data[row * row_step + column * column_step];
  }
  /// A row of a tile whose `column_step` is 1.
  TPKIT_HOST_DEVICE float* operator[](Index row) const { return data + row * row_step; }
  /// The part that starts at an element.
  TPKIT_HOST_DEVICE Tile from(Index row, Index column = 0) const {
    return {&(*this)(row, column), row_step, column_step};
  }
  TPKIT_HOST_DEVICE Tile transposed() const { return {data, column_step, row_step}; }
};

/// Sets each element of `to`, whose rows are contiguous, to `value(row, column)`.
TPKIT_HOST_DEVICE void fill(auto lanes, Tile to, Index rows, Index columns, auto value) {
  for (Index row = 0; row < rows; ++row)
    lanes.for_each(columns, [&](Index column) { to[row][column] = value(row, column); });
}

/// c [rows, columns] += a [rows, depth] b [depth, columns]. The rows of c and of b are contiguous.
/// An element's terms are added one by one, so its bits do not depend on `rows`. Lanes may have a
/// faster `add_product` of their own.
TPKIT_HOST_DEVICE void add_product(auto lanes, Tile c, Tile a, Tile b, Index rows, Index columns,
                                   Index depth) {
  if constexpr (requires { lanes.add_product(c, a, b, rows, columns, depth); }) {
    lanes.add_product(c, a, b, rows, columns, depth);
  } else {
    lanes.for_each(rows * columns, [&](Index element) {
      const Index row = element / columns;
      const Index column = element % columns;
      float sum = c[row][column];
      for (Index i = 0; i < depth; ++i) sum += a(row, i) * b[i][column];
      c[row][column] = sum;
    });
  }
}

}  // namespace tpkit::detail
