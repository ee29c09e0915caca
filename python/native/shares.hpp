#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "tpkit/partition/heads.hpp"

// What becomes of the ranks' shares of a dimension when a tensor is sliced, joined or reshaped.

namespace tpkit::python {

/// For each rank, the ranges that it holds: ascending, and joined where they touch. Together they
/// cover the dimension. Several ranks may hold one index, as they do a KV head.
using Shares = std::vector<Ranges>;

/// Applies `change` to every range.
template <class Change>
Shares mapped(const Shares& shares, Change change) {
  Shares result;
  for (const Ranges& share : shares) {
    Ranges& changed = result.emplace_back();
    for (const Range range : share) {
      const Range next = change(range);
      const Index taken = changed.empty() ? next.start : changed.back().stop;
      detail::append(changed, {std::max(next.start, taken), next.stop});
    }
  }
  return result;
}

/// The shares after each index has become `factor` indices.
inline Shares scaled(const Shares& shares, Index factor) {
  return mapped(shares, [&](Range range) { return range.scaled(factor); });
}

/// The groups of `unit` indices that each share touches.
inline Shares covering(const Shares& shares, Index unit) {
  return mapped(shares, [&](Range range) {
    return Range{range.start / unit, detail::ceil_div(range.stop, unit)};
  });
}

/// The shares of every `step`th index of `window`.
inline Shares sliced(const Shares& shares, Range window, Index step) {
  return mapped(shares, [&](Range range) {
    const Range kept = intersect(range, window).shifted(-window.start);
    return Range{detail::ceil_div(kept.start, step), detail::ceil_div(kept.stop, step)};
  });
}

/// How many indices of `share` are below `index`: its position in the local tensor.
inline Index position(const Ranges& share, Index index) {
  Index below = 0;
  for (const Range range : share) below += intersect(range, {0, index}).size();
  return below;
}

/// The shares of dimensions of `sizes`, laid end to end.
inline Shares joined(const std::vector<Shares>& parts, const std::vector<Index>& sizes) {
  Shares result(parts.at(0).size());
  Index start = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    for (std::size_t rank = 0; rank < result.size(); ++rank) {
      for (const Range range : parts[part].at(rank))
        detail::append(result[rank], range.shifted(start));
    }
    start += sizes.at(part);
  }
  return result;
}

/// The shares with no overlap: an index stays with the first rank that holds it.
inline Shares owned(const Shares& shares) {
  Shares result;
  Ranges taken;
  for (const Ranges& share : shares) {
    Ranges& kept = result.emplace_back();
    auto other = taken.begin();
    for (Range left : share) {
      for (; other != taken.end() && other->start < left.stop; ++other) {
        detail::append(kept, {left.start, other->start});
        left.start = std::max(left.start, other->stop);
        if (other->stop > left.stop) break;
      }
      detail::append(kept, left);
    }
    const auto added = taken.insert(taken.end(), kept.begin(), kept.end());
    std::ranges::inplace_merge(taken, added, {}, &Range::start);
  }
  return result;
}

/// Where `wanted[rank]` lies in the local tensor of `rank`. Nothing, for every `rank`, unless all
/// ranks already hold what they want.
inline std::optional<Ranges> located(const Shares& shares, const Shares& wanted, int rank) {
  Ranges mine;
  for (int holder = 0; holder < std::ssize(shares); ++holder) {
    const Ranges& held = detail::at(shares, holder);
    auto outer = held.begin();
    Index skipped = 0;
    for (const Range range : detail::at(wanted, holder)) {
      for (; outer != held.end() && outer->stop < range.stop; ++outer) skipped += outer->size();
      if (outer == held.end() || !range.within(*outer)) return {};
      if (holder == rank) detail::append(mine, range.shifted(skipped - outer->start));
    }
  }
  return mine;
}

/// A dimension of a row-major tensor: its size, and the number of elements in each of its indices.
using Dimension = std::pair<Index, Index>;

/// The shares of the dimension `to` of a reshaped tensor that hold the same elements as `shares`
/// of its dimension `from`. Nothing if there are no such shares.
inline std::optional<Shares> reshaped(const Shares& shares, Dimension from, Dimension to) {
  const Index period = std::max(from.first * from.second, to.first * to.second);
  const auto elements = [&](const Shares& of, Dimension dimension) {
    const Index span = dimension.first * dimension.second;
    const std::size_t repeats = detail::to_size(period / span);
    return joined(std::vector(repeats, scaled(of, dimension.second)), std::vector(repeats, span));
  };
  const Shares held = elements(shares, from);
  Shares result = covering(sliced(held, {0, to.first * to.second}, 1), to.second);
  if (elements(result, to) != held) return {};
  return result;
}

/// Cuts a rank's `query` heads into runs that one attention call can take: each run's KV heads are
/// read by equally many of its query heads. Returns each run's local query heads and KV heads.
inline std::vector<std::pair<Range, Range>> attention_runs(const Ranges& query,
                                                           Index heads_per_kv) {
  std::vector<std::pair<Range, Range>> runs;
  const std::vector<Index> kv_heads = indices_of(covering({query}, heads_per_kv)[0]);
  for (Index local = 0; local < std::ssize(kv_heads); ++local) {
    const Index first = detail::at(kv_heads, local) * heads_per_kv;
    const Range readers{position(query, first), position(query, first + heads_per_kv)};
    if (!runs.empty() && runs.back().first.size() == readers.size() * runs.back().second.size()) {
      runs.back().first.stop = readers.stop;
      ++runs.back().second.stop;
    } else {
      runs.emplace_back(readers, Range{local, local + 1});
    }
  }
  return runs;
}

}  // namespace tpkit::python
