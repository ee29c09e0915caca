#pragma once

#include <algorithm>
#include <ostream>
#include <vector>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// The indices [start, stop).
struct Range {
  Index start = 0;  ///< The first index.
  Index stop = 0;   ///< One past the last index.

  /// The number of indices, `stop - start`.
  constexpr Index size() const { return stop - start; }
  /// Whether the range holds no index.
  constexpr bool empty() const { return stop <= start; }
  /// Whether `start <= index < stop`.
  constexpr bool contains(Index index) const { return start <= index && index < stop; }
  /// Whether both ends lie in `outer` or on its edges, and `start` is not after `stop`.
  constexpr bool within(Range outer) const {
    return outer.start <= start && start <= stop && stop <= outer.stop;
  }
  /// The range with `offset` added to both ends.
  constexpr Range shifted(Index offset) const { return {start + offset, stop + offset}; }
  /// The range with both ends multiplied by `factor`, as from heads to their features.
  constexpr Range scaled(Index factor) const { return {start * factor, stop * factor}; }

  friend constexpr bool operator==(Range, Range) = default;
  friend std::ostream& operator<<(std::ostream& out, Range range) {
    return out << '[' << range.start << ", " << range.stop << ')';
  }
};

/// A list of ranges: one for each rank, or the several that one rank holds.
using Ranges = std::vector<Range>;

/// The indices that are in both `a` and `b`. The result has size zero when there are none.
constexpr Range intersect(Range a, Range b) {
  const Index start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.stop, b.stop))};
}

}  // namespace tpkit
