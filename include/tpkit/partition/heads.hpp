#pragma once

#include <span>
#include <vector>

#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// Whole query heads, and through them the KV heads they read. Where a cut falls inside a group of
/// query heads, the ranks on both sides hold that group's KV head.
struct HeadShare {
  Range query;
  Index heads_per_kv = 1;

  /// The KV heads that `query` reads.
  constexpr Range kv() const {
    const Index stop = detail::ceil_div(query.stop, heads_per_kv);
    return {query.empty() ? stop : query.start / heads_per_kv, stop};
  }

  /// The part of `kv()` that counts as this share's in a sum over all KV heads.
  constexpr Range owned_kv() const {
    return {detail::ceil_div(query.start, heads_per_kv),
            detail::ceil_div(query.stop, heads_per_kv)};
  }

  /// How far into its group the first query head is.
  constexpr Index first_in_group() const { return query.start % heads_per_kv; }

  /// Number `index` of `count` portions, which are cut between KV heads. It may be empty.
  HeadShare portion(Index index, Index count) const {
    const Range groups = detail::checked_at(balanced_ranges(kv().size(), count, EmptyShares::allow),
                                            index, "portion");
    const Range heads = groups.shifted(kv().start).scaled(heads_per_kv);
    return {{std::clamp(heads.start, query.start, query.stop),
             std::clamp(heads.stop, query.start, query.stop)},
            heads_per_kv};
  }

  /// Another name for `portion`.
  HeadShare piece(Index index, Index count) const { return portion(index, count); }

  friend constexpr bool operator==(HeadShare, HeadShare) = default;
};

/// Every head of a layer. `kv_heads` must divide `heads`.
constexpr HeadShare all_heads(Index heads, Index kv_heads) {
  detail::require(heads >= 1 && kv_heads >= 1 && heads % kv_heads == 0, heads,
                  " query heads cannot be grouped over ", kv_heads, " KV heads");
  return {{0, heads}, heads / kv_heads};
}

/// Cuts `share` in proportion to `weights`, in units of `unit` query heads. Some may be empty.
inline std::vector<HeadShare> split_heads(HeadShare share, std::span<const double> weights,
                                          Index unit = 1) {
  std::vector<HeadShare> shares;
  for (const Range range : weighted_ranges(share.query.size(), weights, unit)) {
    shares.push_back({range.shifted(share.query.start), share.heads_per_kv});
  }
  return shares;
}

}  // namespace tpkit
