#pragma once

#include "tpkit/core/base.hpp"

// Loops of a row kernel that name the arrays they touch, so that lanes which have `in_runs` can
// move several elements with one instruction. The function is called as `function(i, arrays...)`,
// perhaps on copies of some elements, and must use `i` only to index them. It reads the const
// arrays, which may be null, and sets element i of the others.

namespace tpkit::detail {

template <class Lanes>
concept LanesWithRuns = Lanes::in_runs;

template <class Lanes, class Body, class... T>
TPKIT_HOST_DEVICE void for_elements(Lanes lanes, Index count, Body body, T*... arrays) {
  if constexpr (LanesWithRuns<Lanes>) {
    if (Lanes::fit_runs(count, arrays...)) return lanes.for_runs(count, body, arrays...);
  }
  lanes.for_each(count, [&](Index i) { body(i, arrays...); });
}

template <class Lanes, class Term, class... T>
TPKIT_HOST_DEVICE float sum_elements(Lanes lanes, Index count, Term term, const T*... arrays) {
  if constexpr (LanesWithRuns<Lanes>) {
    if (Lanes::fit_runs(count, arrays...)) return lanes.sum_runs(count, term, arrays...);
  }
  return lanes.sum(count, [&](Index i) { return term(i, arrays...); });
}

template <class Lanes, class Term, class... T>
TPKIT_HOST_DEVICE float max_elements(Lanes lanes, Index count, Term term, const T*... arrays) {
  if constexpr (LanesWithRuns<Lanes>) {
    if (Lanes::fit_runs(count, arrays...)) return lanes.max_runs(count, term, arrays...);
  }
  return lanes.max(count, [&](Index i) { return term(i, arrays...); });
}

}  // namespace tpkit::detail
