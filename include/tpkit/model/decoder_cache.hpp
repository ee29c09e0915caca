#pragma once

#include <algorithm>
#include <map>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/layers/kv_cache.hpp"
#include "tpkit/model/token_history.hpp"

namespace tpkit {

template <Communicator Comm>
class Decoder;

/// How much a `DecoderCache` keeps, and how it is filled.
struct CacheOptions {
  /// How far a cache whose blocks have windows, and so forget old keys, can still be truncated: to
  /// the start of the latest chunk, and by this many tokens more.
  Index rewind = 0;
  /// A step reads a long input in chunks of this many tokens for each rank, to bound its memory.
  Index chunk = 1024;
};

/// One rank's part of what a `Decoder` has read: each block's keys and values, and each token's
/// position and mask. `Decoder::cache` makes one, and the caller owns it. Nothing here
/// communicates, but all ranks must treat their caches alike.
class DecoderCache {
 public:
  /// The tokens read so far, padding included.
  Index length() const { return history_.length(); }

  /// For each row, the position after that of its latest token that is not padding.
  std::vector<Index> next_positions() const { return history_.next_positions(); }

  /// For each row, the ids of its latest sequence without padding, for a repetition penalty.
  std::vector<std::vector<Index>> token_ids() const { return history_.token_ids(); }

  /// The shortest length besides zero that `truncate` takes. All ranks get the same.
  Index earliest_cut() const { return earliest_cut_; }

  /// Forgets all but the first `length` tokens. Throws an InvalidArgument unless `length` is zero,
  /// or lies from `earliest_cut` to the cache's length.
  void truncate(Index length) {
    detail::require(length == 0 || (earliest_cut_ <= length && length <= this->length()),
                    "cannot cut a cache of ", this->length(), " tokens to ", length,
                    length > 0 && length < earliest_cut_
                        ? detail::concat("; its windows allow no less than ", earliest_cut_,
                                         ", unless CacheOptions::rewind is raised")
                        : "");
    for (auto& [index, block] : blocks_) block.truncate(length);
    history_.truncate(length);
    if (length == 0) earliest_cut_ = 0;
  }

 private:
  template <Communicator Comm>
  friend class Decoder;

  /// `window` is the narrowest of the whole model, or 0.
  DecoderCache(const CacheOptions& options, Range positions, Index window)
      : options_(options), history_(positions), window_(window) {
    detail::require(options.rewind >= 0 && options.chunk >= 1, "a cache cannot have a rewind of ",
                    options.rewind, " and chunks of ", options.chunk);
  }

  /// Stages hold different blocks, so the limit on cuts is kept here, where it is alike on all.
  void begin_chunk(Index start) {
    chunk_start_ = start;
    if (window_ > 0 && start - options_.rewind >= window_)
      earliest_cut_ = std::max(earliest_cut_, start - options_.rewind);
  }

  KvCache& block(Index index) {
    KvCache& keys = blocks_.try_emplace(index, options_.rewind).first->second;
    detail::require(keys.length() == chunk_start_, "the cache has ", keys.length(),
                    " tokens for block ", index, ", not ", chunk_start_,
                    "; it is another model's, or a step failed");
    return keys;
  }

  CacheOptions options_;
  detail::TokenHistory history_;
  Index window_;
  Index earliest_cut_ = 0;
  Index chunk_start_ = 0;
  std::map<Index, KvCache> blocks_;
};

}  // namespace tpkit
