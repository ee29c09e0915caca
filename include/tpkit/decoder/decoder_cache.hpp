#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "tpkit/decoder/padded_rows.hpp"
#include "tpkit/decoder/sequence_cache.hpp"

namespace tpkit {

/// A cache for a batch of padded rows that grow together: a `SequenceCache` of the rows' sequences,
/// and a record of where the padding was. `Decoder::cache` makes one, and the caller owns it. No
/// member communicates, but all ranks must make the same calls on their caches.
class DecoderCache {
 public:
  /// The number of cached tokens per batch item, padding included.
  Index length() const { return rows_.length(); }

  /// For each batch item, the position that follows its last non-padding token.
  std::vector<Index> next_positions() const {
    std::vector<Index> next;
    for (const Index last : rows_.last())
      next.push_back(last < 0 ? 0 : detail::at(rows_.sequences(), last).positions.back() + 1);
    return next;
  }

  /// For each batch item, its last sequence's token ids without padding, for a repetition penalty.
  std::vector<std::vector<Index>> token_ids() const {
    std::vector<std::vector<Index>> all;
    for (const Index last : rows_.last())
      all.push_back(last < 0 ? std::vector<Index>() : cache_.token_ids(detail::at(names_, last)));
    return all;
  }

  /// The smallest nonzero length that `truncate` accepts, which is equal on all ranks. If a layer
  /// has a recurrent state, this is the end of the last token that is not padding.
  Index earliest_cut() const {
    Index earliest = 0;
    for (std::size_t i = 0; i < rows_.sequences().size(); ++i) {
      const Index kept = cache_.earliest_cut(names_[i]);
      if (kept > 0)
        earliest = std::max(earliest, detail::at(rows_.sequences()[i].columns, kept - 1) + 1);
    }
    return earliest;
  }

  /// Forgets all but the first `length` tokens. Throws an InvalidArgument unless `length` is zero,
  /// or lies from `earliest_cut` to the cache's length.
  void truncate(Index length) {
    const bool too_far = length > 0 && length < earliest_cut();
    detail::require(length >= 0 && length <= this->length() && !too_far, "cannot cut a cache of ",
                    this->length(), " tokens to ", length,
                    too_far ? cache_.why_not_below(earliest_cut()) : "");
    rows_.truncate(length);
    for (std::size_t i = 0; i < rows_.sequences().size(); ++i)
      cache_.truncate(names_[i], std::ssize(rows_.sequences()[i].columns));
    for (; names_.size() > rows_.sequences().size(); names_.pop_back()) cache_.free(names_.back());
    if (length == 0) cache_.end_step();  // Nothing is left of a step that failed.
  }

 private:
  template <Communicator Comm>
  friend class Decoder;

  explicit DecoderCache(SequenceCache cache) : cache_(std::move(cache)) {}

  /// The sequences of `found` under their names in `cache_`, to which the new ones are added.
  std::vector<detail::SequenceTokens> named(const detail::StrippedInputs& found) {
    std::vector<detail::SequenceTokens> parts = found.sequences;
    std::vector<Index> added;
    for (Index index = 0; index < std::ssize(parts); ++index) {
      if (detail::at(parts, index).sequence >= std::ssize(names_)) added.push_back(index);
    }
    names_.resize(names_.size() + added.size());
    const auto shares = detail::deal_by_tokens(parts, added, cache_.layout_.replicas);
    for (Index replica = 0; replica < std::ssize(shares); ++replica) {
      for (const Index index : detail::at(shares, replica))
        detail::at(names_, detail::at(parts, index).sequence) = cache_.add(replica);
    }
    for (detail::SequenceTokens& part : parts)
      part.sequence = SequenceCache::number(detail::at(names_, part.sequence));
    return parts;
  }

  SequenceCache cache_;
  detail::PaddedRows rows_;
  std::vector<Sequence> names_;  // Of the sequences of `rows_`.
};

}  // namespace tpkit
