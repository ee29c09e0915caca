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

// The kernel is copied so that the compiler knows its stores leave the kernel's members alone.

template <class Kernel>
TPKIT_VECTORIZED void run_rows(Kernel kernel, Range rows) {
  for (Index row = rows.start; row < rows.stop; ++row) kernel(row, Lanes{});
}

#ifdef __x86_64__
/// Row kernels wait for memory, so wider vectors than these gain nothing.
template <class Kernel>
TPKIT_VECTORIZED [[gnu::target("avx2,fma")]] void run_rows_avx2(Kernel kernel, Range rows) {
  for (Index row = rows.start; row < rows.stop; ++row) kernel(row, Lanes{});
}
#endif

}  // namespace tpkit::cpu::detail
