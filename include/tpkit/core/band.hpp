#pragma once

#include "tpkit/core/device.hpp"

namespace tpkit::detail {

TPKIT_HOST_DEVICE inline Index clamped(Index value, Index least, Index most) {
  return value < least ? least : value > most ? most : value;
}

/// The pairs of a query and a key that `causal` and `window` leave visible: a diagonal band of the
/// scores. Queries and keys count from the start of one attention call's tensors.
class Band {
 public:
  /// The first query is `lead` positions after the first key.
  TPKIT_HOST_DEVICE Band(bool causal, Index window, Index lead, Index queries, Index keys)
      : queries_(queries), keys_(keys) {
    const bool slides = causal && 0 < window && window <= lead + queries;
    oldest_ = slides ? clamped(lead - window + 1, -queries, keys) : -queries;
    newest_ = causal ? clamped(lead, -queries, keys) : keys;
  }

  Band(const AttentionMask& mask, Index queries, Index keys)
      : Band(mask.causal, mask.window, mask.query_offset - mask.key_offset, queries, keys) {}

  explicit Band(const AttentionProblem& problem)
      : Band(problem.mask, problem.q.size(1), problem.k.size(1)) {}

  /// The keys that `query` sees. Neither end decreases as `query` increases.
  TPKIT_HOST_DEVICE Range keys_of(Index query) const {
    return {clamped(query + oldest_, 0, keys_), clamped(query + newest_ + 1, 0, keys_)};
  }

  /// The queries that see `key`. Neither end decreases as `key` increases.
  TPKIT_HOST_DEVICE Range queries_of(Index key) const {
    return {clamped(key - newest_, 0, queries_), clamped(key - oldest_ + 1, 0, queries_)};
  }

  bool hides_all() const { return queries_ == 0 || keys_of(0).start == keys_of(queries_ - 1).stop; }
  bool hides_none() const { return keys_of(queries_ - 1).start == 0 && keys_of(0).stop == keys_; }

  /// The last key that `query` would see, not clamped to the keys that exist.
  TPKIT_HOST_DEVICE Index edge_of(Index query) const { return query + newest_; }

  /// Whether the query with that `edge` sees `key`, in one comparison. For calls of at most 2^30
  /// queries and keys.
  TPKIT_HOST_DEVICE bool holds(std::int32_t edge, std::int32_t key) const {
    return static_cast<std::uint32_t>(edge) - static_cast<std::uint32_t>(key) <=
           static_cast<std::uint32_t>(newest_ - oldest_);
  }

 private:
  Index queries_;
  Index keys_;
  Index oldest_;  // A pair is visible if key - query is at least this,
  Index newest_;  // and at most this.
};

/// Throws if `window` is negative, or is set without `causal`.
inline void require_window(Index window, bool causal) {
  require(window >= 0, "an attention window cannot be negative, got ", window);
  require(window == 0 || causal, "a window of ", window, " keys needs causal attention");
}

}  // namespace tpkit::detail
