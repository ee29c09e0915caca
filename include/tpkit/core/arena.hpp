#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include "tpkit/core/range.hpp"

namespace tpkit::detail {

/// Allocates blocks from a few long segments of memory, and coalesces freed neighbours, so that
/// freed memory serves any size. Allocation is first-fit, which prefers memory that has been
/// touched before, and gives a repeated pass the same addresses as the first.
class Arena {
 public:
  /// Adds a segment after the others. The caller still owns it.
  void add(void* start, Index size) {
    segments_.push_back({static_cast<std::byte*>(start), size, Ranges{{0, size}}});
  }

  /// Null if no hole is large enough.
  void* take(Index size) {
    for (Segment& segment : segments_) {
      for (auto hole = segment.holes.begin(); hole != segment.holes.end(); ++hole) {
        if (hole->size() < size) continue;
        std::byte* const block = segment.start + hole->start;
        hole->start += size;
        segment.reached = std::max(segment.reached, hole->start);
        if (hole->empty()) segment.holes.erase(hole);
        return block;
      }
    }
    return nullptr;
  }

  void give_back(void* block, Index size) {
    auto segment = segments_.begin();
    while (!segment->contains(block)) ++segment;
    Ranges& holes = segment->holes;
    Range freed = Range{0, size}.shifted(static_cast<std::byte*>(block) - segment->start);
    auto next = holes.begin();
    while (next != holes.end() && next->stop < freed.start) ++next;
    for (; next != holes.end() && next->start <= freed.stop; next = holes.erase(next))
      freed = {std::min(freed.start, next->start), std::max(freed.stop, next->stop)};
    holes.insert(next, freed);
  }

  /// Forgets a segment that has no block in it and returns its start, or null if there is none.
  void* remove_unused() {
    for (auto segment = segments_.begin(); segment != segments_.end(); ++segment) {
      if (segment->holes.empty() || segment->holes[0].size() < segment->size) continue;
      void* const start = segment->start;
      segments_.erase(segment);
      return start;
    }
    return nullptr;
  }

  /// The bytes of all segments.
  Index size() const {
    Index bytes = 0;
    for (const Segment& segment : segments_) bytes += segment.size;
    return bytes;
  }

  /// The bytes that were allocated at some time, and are free now.
  Index freed() const {
    Index bytes = 0;
    for (const Segment& segment : segments_) {
      for (const Range hole : segment.holes) bytes += intersect(hole, {0, segment.reached}).size();
    }
    return bytes;
  }

 private:
  struct Segment {
    std::byte* start;
    Index size;
    Ranges holes;       // Sorted, and never adjacent.
    Index reached = 0;  // The high-water mark of allocations.

    bool contains(const void* block) const {
      constexpr std::less<const void*> before;
      return !before(block, start) && before(block, start + size);
    }
  };

  std::vector<Segment> segments_;
};

}  // namespace tpkit::detail
