#pragma once

#include <limits>

#include "tpkit/core/range.hpp"
#include "tpkit/cpu/settings.hpp"
#include "tpkit/cpu/simd/attributes.hpp"

namespace tpkit::cpu::detail {

/// The columns of a row for `for_rows`, as loops that the compiler vectorises. Reductions keep a
/// fixed number of partial results, so their order does not depend on the instruction set.
struct Lanes {
  template <class Function>
  void for_each(Index count, Function function) const {
    TPKIT_INDEPENDENT_ITERATIONS
    for (Index i = 0; i < count; ++i) function(i);
  }

  template <class Term>
  float sum(Index count, Term term) const {
    return reduce(count, term, 0, [](float a, float b) { return a + b; });
  }

  template <class Term>
  float max(Index count, Term term) const {
    return reduce(count, term, -std::numeric_limits<float>::infinity(),
                  [](float a, float b) { return a < b ? b : a; });
  }

  /// See core/tile.hpp. The sums of a few rows and columns stay in registers.
  template <class Tile>
  void add_product(Tile c, Tile a, Tile b, Index rows, Index columns, Index depth) const {
    using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
    const auto vector = [](float* at) -> Eight& { return *reinterpret_cast<Eight*>(at); };
    const auto add = [&]<int height, int width>(Index row, Index column) {
      Eight sums[height][width];
#pragma GCC unroll 8
      for (int n = 0; n < height * width; ++n)
        sums[n / width][n % width] = vector(c[row + n / width] + column + n % width * 8);
      for (Index i = 0; i < depth; ++i) {
#pragma GCC unroll 8
        for (int n = 0; n < height * width; ++n)
          sums[n / width][n % width] +=
              a(row + n / width, i) * vector(b[i] + column + n % width * 8);
      }
#pragma GCC unroll 8
      for (int n = 0; n < height * width; ++n)
        vector(c[row + n / width] + column + n % width * 8) = sums[n / width][n % width];
    };
    const auto add_rows = [&]<int height>(Index row) {
      constexpr int width = 8 / height;
      Index column = 0;
      for (; column + Index{8} * width <= columns; column += Index{8} * width)
        add.template operator()<height, width>(row, column);
      for (; column + 8 <= columns; column += 8) add.template operator()<height, 1>(row, column);
      for (Index r = row; column < columns && r < row + height; ++r) {
        for (Index i = 0; i < depth; ++i)
          for_each(columns - column,
                   [&](Index j) { c[r][column + j] += a(r, i) * b[i][column + j]; });
      }
    };
    Index row = 0;
    for (; row + 4 <= rows; row += 4) add_rows.template operator()<4>(row);
    for (; row < rows; ++row) add_rows.template operator()<1>(row);
  }

 private:
  template <class Term, class Combine>
  static float reduce(Index count, Term term, float identity, Combine combine) {
    constexpr Index width = 16;
    float partial[width];
    for (float& value : partial) value = identity;
    Index i = 0;
    for (; i + width <= count; i += width) {
#pragma GCC unroll 1  // Unrolled first, the loop is no longer seen as one vector operation.
      for (Index lane = 0; lane < width; ++lane)
        partial[lane] = combine(partial[lane], term(i + lane));
    }
    float result = identity;
    for (; i < count; ++i) result = combine(result, term(i));
    for (const float value : partial) result = combine(result, value);
    return result;
  }
};

/// The rows as vector code. The kernel is copied so that the compiler knows its stores leave the
/// kernel's members alone.
template <class Kernel>
#ifdef __x86_64__
[[gnu::target("avx2,fma")]]  // Row kernels wait for memory, so wider vectors gain nothing.
#endif
TPKIT_VECTORIZED void
run_rows(Kernel kernel, Range rows) {
  for (Index row = rows.start; row < rows.stop; ++row) kernel(row, Lanes{});
}

/// For x86-64 without AVX2, which is too rare to be worth the time to vectorise every kernel again.
template <class Kernel>
void run_rows_plainly(Kernel kernel, Range rows) {
  for (Index row = rows.start; row < rows.stop; ++row) kernel(row, Lanes{});
}

}  // namespace tpkit::cpu::detail
