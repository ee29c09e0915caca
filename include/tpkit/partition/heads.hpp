#pragma once

#include <span>
#include <vector>

#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// A rank's share of attention: a range of whole query heads, and the KV heads that they read.
/// Where a split falls inside a group of query heads, both ranks hold that group's KV head.
struct HeadShare {
  Range query;             ///< The query heads, numbered in the whole layer.
  Index heads_per_kv = 1;  ///< The query heads in a group, which read one KV head.

  /// The KV heads that `query` reads.
  constexpr Range kv() const {
    const Index stop = detail::ceil_div(query.stop, heads_per_kv);
    return {query.empty() ? stop : query.start / heads_per_kv, stop};
  }

  /// The KV heads whose group starts in this share. Each KV head has one such owner, so a sum over
  /// all shares counts it once.
  constexpr Range owned_kv() const {
    return {detail::ceil_div(query.start, heads_per_kv),
            detail::ceil_div(query.stop, heads_per_kv)};
  }

  /// The index of the first query head within its KV head's group.
  constexpr Index first_in_group() const { return query.start % heads_per_kv; }

  /// Cuts the share into `count` chunks of whole KV heads, and returns chunk `index`, which may be
  /// empty.
  HeadShare portion(Index index, Index count) const {
    const Range groups = detail::checked_at(balanced_ranges(kv().size(), count, EmptyShares::allow),
                                            index, "portion");
    const Range heads = groups.shifted(kv().start).scaled(heads_per_kv);
    return {{std::clamp(heads.start, query.start, query.stop),
             std::clamp(heads.stop, query.start, query.stop)},
            heads_per_kv};
  }

  friend constexpr bool operator==(HeadShare, HeadShare) = default;
};

/// The share that has every head of a layer. Throws unless `kv_heads` divides `heads`.
constexpr HeadShare all_heads(Index heads, Index kv_heads) {
  detail::require(heads >= 1 && kv_heads >= 1 && heads % kv_heads == 0, heads,
                  " query heads cannot be grouped over ", kv_heads, " KV heads");
  return {{0, heads}, heads / kv_heads};
}

/// Cuts `share` into one share for each of `weights`, in proportion, and in units of `unit` query
/// heads. Some shares may be empty.
inline std::vector<HeadShare> split_heads(HeadShare share, std::span<const double> weights,
                                          Index unit = 1) {
  std::vector<HeadShare> shares;
  for (const Range range : weighted_ranges(share.query.size(), weights, unit)) {
    shares.push_back({range.shifted(share.query.start), share.heads_per_kv});
  }
  return shares;
}

}  // namespace tpkit
