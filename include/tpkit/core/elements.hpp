#pragma once

#include <cstdint>

#include "tpkit/core/base.hpp"

// Loops of a row kernel that name the arrays they touch, so that lanes which have `in_runs` can use
// vector loads and stores. The function is called as `function(i, arrays...)`, perhaps on copies of
// some elements, and must use `i` only to index the arrays. It reads the const arrays, which may be
// null, and sets element i of the others.

namespace tpkit::detail {

template <class Lanes>
concept LanesWithRuns = Lanes::in_runs;

/// Elements that are loaded or stored by one instruction.
template <class T, int count>
struct alignas(sizeof(T) * count) Packet {
  T elements[count];
};

/// Whether `array` may be used as a `Packet` by these lanes.
template <class Lanes, int count, class T>
TPKIT_HOST_DEVICE bool holds_packet(const T* array) {
  return LanesWithRuns<Lanes> && reinterpret_cast<std::uintptr_t>(array) % (sizeof(T) * count) == 0;
}

template <class Lanes, class T, int count>
TPKIT_HOST_DEVICE void load_packet(Lanes /*lanes*/, Packet<T, count>& to, const T* from) {
  if (holds_packet<Lanes, count>(from)) {
    to = *reinterpret_cast<const Packet<T, count>*>(from);
  } else {
    for (int i = 0; i < count; ++i) to.elements[i] = from[i];
  }
}

template <class Lanes, class T, int count>
TPKIT_HOST_DEVICE void store_packet(Lanes /*lanes*/, T* to, const Packet<T, count>& from) {
  if (holds_packet<Lanes, count>(to)) {
    *reinterpret_cast<Packet<T, count>*>(to) = from;
  } else {
    for (int i = 0; i < count; ++i) to[i] = from.elements[i];
  }
}

template <class Lanes, class Body, class... T>
TPKIT_HOST_DEVICE void for_elements(Lanes lanes, Index count, Body body, T*... arrays) {
  if constexpr (LanesWithRuns<Lanes>) {
    if (Lanes::fit_runs(count, arrays...)) return lanes.for_runs(count, body, arrays...);
  }
  lanes.for_each(count, [&](Index i) { body(i, arrays...); });
}

/// The order of the sum does not depend on the arrays' alignment.
template <class Lanes, class Term, class... T>
TPKIT_HOST_DEVICE float sum_elements(Lanes lanes, Index count, Term term, const T*... arrays) {
  if constexpr (LanesWithRuns<Lanes>) {
    if (Lanes::fit_runs(count)) return lanes.sum_runs(count, term, arrays...);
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
