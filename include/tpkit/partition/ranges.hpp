#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "tpkit/core/error.hpp"
#include "tpkit/core/range.hpp"

// Cutting [0, total) into consecutive shares. Pure functions: every rank computes the same cuts.

namespace tpkit {

/// Whether a cut into more parts than there are units throws, or leaves the last parts empty.
enum class EmptyShares : std::uint8_t { refuse, allow };

namespace detail {

inline void require_partition(Index total, Index parts, Index unit) {
  require(total >= 0 && parts >= 1 && unit >= 1, "cannot cut ", total, " into ", parts,
          " parts in units of ", unit);
}

/// Consecutive ranges of `counts[i]` units each, ending at `total`.
inline Ranges ranges_of_units(std::span<const Index> counts, Index unit, Index total) {
  Ranges ranges;
  ranges.reserve(counts.size());
  Index start = 0;
  for (const Index count : counts) {
    const Index left = total - start;
    ranges.push_back({start, start + (count > left / unit ? left : count * unit)});
    start = ranges.back().stop;
  }
  return ranges;
}

}  // namespace detail

/// Cuts [0, total) into `parts` consecutive ranges of whole units, as even as can be, the longer
/// ones first. If `unit` does not divide `total`, the short unit ends the last range that is not
/// empty.
inline Ranges aligned_balanced_ranges(Index total, Index parts, Index unit,
                                      EmptyShares empty = EmptyShares::refuse) {
  detail::require_partition(total, parts, unit);
  const Index units = detail::ceil_div(total, unit);
  detail::require(units >= parts || empty == EmptyShares::allow, "cannot cut ", total, " into ",
                  parts, " non-empty ranges in units of ", unit,
                  "; pass EmptyShares::allow if some may be empty");
  std::vector<Index> counts(detail::to_size(parts), units / parts);
  std::for_each_n(counts.begin(), units % parts, [](Index& count) { ++count; });
  return detail::ranges_of_units(counts, unit, total);
}

/// Cuts [0, total) into `parts` consecutive ranges whose lengths differ by at most one, the longer
/// ones first.
inline Ranges balanced_ranges(Index total, Index parts, EmptyShares empty = EmptyShares::refuse) {
  return aligned_balanced_ranges(total, parts, 1, empty);
}

/// Cuts [0, total) into one range of whole units for each of `weights`, each within a unit of its
/// proportional share. Ranges may be empty. Equal weights give the ranges of
/// `aligned_balanced_ranges`.
inline Ranges weighted_ranges(Index total, std::span<const double> weights, Index unit = 1) {
  detail::require_partition(total, std::ssize(weights), unit);
  for (const double weight : weights) {
    detail::require(std::isfinite(weight) && weight >= 0,
                    "a share's weight must be finite and not negative, got ", weight);
  }
  const long double sum = std::accumulate(weights.begin(), weights.end(), 0.0L);
  detail::require(sum > 0, "at least one share's weight must be positive");

  // Each part gets its quota rounded down; leftover units go to the largest remainders.
  const Index units = detail::ceil_div(total, unit);
  const auto quota = [&](Index part) {
    return static_cast<long double>(units) * detail::at(weights, part) / sum;
  };
  Index left = units;
  std::vector<Index> counts;
  std::vector<Index> takers;
  for (Index part = 0; part < std::ssize(weights); ++part) {
    const bool fits = quota(part) < static_cast<long double>(left);
    counts.push_back(fits ? static_cast<Index>(quota(part)) : left);
    left -= counts.back();
    if (detail::at(weights, part) > 0) takers.push_back(part);
  }
  const auto remainder = [&](Index part) {
    return quota(part) - static_cast<long double>(detail::at(counts, part));
  };
  std::sort(takers.begin(), takers.end(), [&](Index a, Index b) {
    return remainder(a) != remainder(b) ? remainder(a) > remainder(b) : a < b;
  });
  for (Index i = 0; i < left; ++i) ++detail::at(counts, detail::at(takers, i % std::ssize(takers)));
  return detail::ranges_of_units(counts, unit, total);
}

/// Cuts items of the given `costs` into `parts` consecutive ranges, none empty, so that the largest
/// total cost of a range is as small as can be.
inline Ranges cost_balanced_ranges(std::span<const double> costs, Index parts) {
  const Index count = std::ssize(costs);
  detail::require(1 <= parts && parts <= count, "cannot cut ", count, " items into ", parts,
                  " non-empty ranges");
  for (const double cost : costs) {
    detail::require(std::isfinite(cost) && cost >= 0,
                    "a cost must be finite and not negative, got ", cost);
  }
  struct Best {
    double dearest = std::numeric_limits<double>::infinity();
    double squares = 0;  // Sum of squared costs: breaks ties towards even ranges.
    Index start = 0;     // Where the last range starts.
  };
  std::vector<Best> table(detail::to_size((parts + 1) * (count + 1)));
  // The best cut of the first n items into p ranges.
  const auto best = [&](Index p, Index n) -> Best& {
    return detail::at(table, p * (count + 1) + n);
  };
  best(0, 0).dearest = 0;
  for (Index p = 1; p <= parts; ++p) {
    for (Index stop = p; stop <= count; ++stop) {
      Best& chosen = best(p, stop);
      double cost = 0;
      for (Index start = stop - 1; start >= p - 1; --start) {
        cost += detail::at(costs, start);
        const Best& before = best(p - 1, start);
        const Best option{std::max(before.dearest, cost), before.squares + cost * cost, start};
        if (std::pair(option.dearest, option.squares) < std::pair(chosen.dearest, chosen.squares))
          chosen = option;
      }
    }
  }
  Ranges ranges(detail::to_size(parts));
  for (Index p = parts, stop = count; p >= 1; stop = detail::at(ranges, --p).start) {
    detail::at(ranges, p - 1) = {best(p, stop).start, stop};
  }
  return ranges;
}

/// The number of indices in each of `ranges`.
inline std::vector<Index> range_lengths(std::span<const Range> ranges) {
  std::vector<Index> lengths;
  lengths.reserve(ranges.size());
  for (const Range range : ranges) lengths.push_back(range.size());
  return lengths;
}

/// The number of indices in all of `ranges` together.
constexpr Index total_length(std::span<const Range> ranges) {
  Index total = 0;
  for (const Range range : ranges) total += range.size();
  return total;
}

namespace detail {

/// Adds `range` at the end, dropping it if empty and joining it to the last if they touch.
inline void append(Ranges& ranges, Range range) {
  if (range.empty()) return;
  if (!ranges.empty() && ranges.back().stop == range.start) {
    ranges.back().stop = range.stop;
  } else {
    ranges.push_back(range);
  }
}

/// Calls `visit(range, local)` for each range, where `local` is its position in the concatenation
/// of all `ranges`.
template <class Visit>
void for_each_range(std::span<const Range> ranges, Visit visit) {
  Index start = 0;
  for (const Range range : ranges) {
    visit(range, Range{start, start + range.size()});
    start += range.size();
  }
}

/// The slice `window` of the concatenation of `ranges`.
inline Ranges subranges(std::span<const Range> ranges, Range window) {
  Ranges result;
  for_each_range(ranges, [&](Range range, Range local) {
    append(result, intersect(local, window).shifted(range.start - local.start));
  });
  return result;
}

}  // namespace detail

/// Every index of `ranges`, in order.
inline std::vector<Index> indices_of(std::span<const Range> ranges) {
  std::vector<Index> indices;
  for (const Range range : ranges) {
    detail::require(range.size() >= 0, "the range ", range, " ends before it starts");
    for (Index index = range.start; index < range.stop; ++index) indices.push_back(index);
  }
  return indices;
}

}  // namespace tpkit
