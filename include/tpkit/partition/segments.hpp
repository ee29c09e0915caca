#pragma once

#include <algorithm>
#include <ostream>
#include <span>
#include <vector>

#include "tpkit/core/error.hpp"
#include "tpkit/core/range.hpp"

namespace tpkit {

/// The tokens [start, stop), which share a tag: a row of a modulation table, or a sequence's id.
struct Segment {
  Index start = 0;  ///< The first token.
  Index stop = 0;   ///< One past the last token.
  Index tag = 0;    ///< The number that all the segment's tokens share.

  friend constexpr bool operator==(Segment, Segment) = default;
  friend std::ostream& operator<<(std::ostream& out, Segment segment) {
    return out << '(' << segment.start << ", " << segment.stop << ", " << segment.tag << ')';
  }
};

/// The segments as seen by the rank that holds tokens [start, stop): clipped to that range and
/// counted from `start`. Segments outside the range are dropped.
inline std::vector<Segment> localize_segments(std::span<const Segment> segments, Index start,
                                              Index stop) {
  detail::require(start <= stop, "the window ", Range{start, stop}, " ends before it starts");
  std::vector<Segment> local;
  for (const Segment segment : segments) {
    detail::require(segment.start <= segment.stop, "segment ", segment, " ends before it starts");
    const Range kept = intersect({segment.start, segment.stop}, {start, stop}).shifted(-start);
    if (!kept.empty()) local.push_back({kept.start, kept.stop, segment.tag});
  }
  return local;
}

/// The tag of each of `rows` tokens. Throws unless the segments cover every token exactly once.
inline std::vector<Index> segment_tags(std::span<const Segment> segments, Index rows) {
  const std::vector<Segment> local = localize_segments(segments, 0, rows);
  std::vector<Index> tags(detail::to_size(rows));
  std::vector<Index> covers(tags.size());
  for (const Segment segment : local) {
    for (Index row = segment.start; row < segment.stop; ++row) {
      detail::at(tags, row) = segment.tag;
      ++detail::at(covers, row);
    }
  }
  for (Index row = 0; row < rows; ++row) {
    detail::require(detail::at(covers, row) < 2, "row ", row, " is in two segments");
    detail::require(detail::at(covers, row) > 0, "row ", row, " of ", rows, " is in no segment");
  }
  return tags;
}

}  // namespace tpkit
