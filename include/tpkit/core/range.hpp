#pragma once

#include <algorithm>
#include <ostream>
#include <vector>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// The indices [start, stop).
struct Range {
  Index start = 0;
  Index stop = 0;

  constexpr Index size() const { return stop - start; }
  constexpr bool empty() const { return stop <= start; }
  constexpr bool contains(Index index) const { return start <= index && index < stop; }
  constexpr bool within(Range outer) const {
    return outer.start <= start && start <= stop && stop <= outer.stop;
  }
  constexpr Range shifted(Index offset) const { return {start + offset, stop + offset}; }
  constexpr Range scaled(Index factor) const { return {start * factor, stop * factor}; }

  friend constexpr bool operator==(Range, Range) = default;
  friend std::ostream& operator<<(std::ostream& out, Range range) {
    return out << '[' << range.start << ", " << range.stop << ')';
  }
};

using Ranges = std::vector<Range>;

/// The indices in both; of size zero when there are none.
constexpr Range intersect(Range a, Range b) {
  const Index start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.stop, b.stop))};
}

}  // namespace tpkit
