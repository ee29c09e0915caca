#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "tpkit/decoder/decoder_block.hpp"
#include "tpkit/decoder/token_history.hpp"

namespace tpkit {

template <Communicator Comm>
class Decoder;

/// How much a `DecoderCache` keeps, and how it is filled.
struct CacheOptions {
  /// Blocks with a sliding window drop old keys, which limits `DecoderCache::truncate`. It can go
  /// back to the start of the latest chunk, and this many tokens further.
  Index rewind = 0;
  /// Prefill splits a long input into chunks of this many tokens per rank, to bound its memory.
  Index chunk = 1024;
};

/// One rank's part of a `Decoder`'s KV cache: each block's keys and values or other state, and each
/// token's position and mask. `Decoder::cache` makes one, and the caller owns it. No member
/// communicates, but all ranks must make the same calls on their caches.
class DecoderCache {
 public:
  /// The number of cached tokens per batch item, padding included.
  Index length() const { return history_.length(); }

  /// For each batch item, the position that follows its last non-padding token.
  std::vector<Index> next_positions() const { return history_.next_positions(); }

  /// For each batch item, its last sequence's token ids without padding, for a repetition penalty.
  std::vector<std::vector<Index>> token_ids() const { return history_.token_ids(); }

  /// The smallest nonzero length that `truncate` accepts, which is equal on all ranks. If a layer
  /// has a recurrent state, this is the cache's whole length.
  Index earliest_cut() const { return recurrent_ ? length() : earliest_cut_; }

  /// Forgets all but the first `length` tokens. Throws an InvalidArgument unless `length` is zero,
  /// or lies from `earliest_cut` to the cache's length.
  void truncate(Index length) {
    const bool too_far = length > 0 && length < earliest_cut();
    detail::require(length >= 0 && length <= this->length() && !too_far, "cannot cut a cache of ",
                    this->length(), " tokens to ", length,
                    !too_far ? ""
                    : recurrent_
                        ? "; a recurrent state can only be emptied"
                        : detail::concat("; its windows allow no less than ", earliest_cut_,
                                         ", unless CacheOptions::rewind is raised"));
    if (length == 0) blocks_.clear();
    for (auto& [index, block] : blocks_) {
      block.length = std::min(block.length, length);
      for (LayerState& layer : block.state)
        layer.keys.truncate(std::min(layer.keys.length(), length));
    }
    history_.truncate(length);
    if (length == 0) earliest_cut_ = 0;
  }

 private:
  template <Communicator Comm>
  friend class Decoder;

  struct Block {
    BlockState state;
    Index length = 0;
  };

  /// `window` is the smallest sliding window of any block in the model, or 0 if there is none.
  DecoderCache(const CacheOptions& options, Range positions, Index window, bool recurrent)
      : options_(options), history_(positions), window_(window), recurrent_(recurrent) {
    detail::require(options.rewind >= 0 && options.chunk >= 1, "a cache cannot have a rewind of ",
                    options.rewind, " and chunks of ", options.chunk);
  }

  /// Tracks the truncation limit here, not per block, so that all pipeline stages agree on it.
  void begin_chunk(Index start) {
    chunk_start_ = start;
    if (window_ > 0 && start - options_.rewind >= window_)
      earliest_cut_ = std::max(earliest_cut_, start - options_.rewind);
  }

  /// Runs `block`, whose index in the model is `number`, on the current chunk's tokens.
  template <Communicator Comm>
  Tensor forward(Index number, const DecoderBlock<Comm>& block, const Tensor& x,
                 SublayerInputs inputs) {
    const auto empty = [&] { return LayerState{KvCache(options_.rewind)}; };
    if (!blocks_.contains(number)) blocks_.emplace(number, Block{BlockState{empty(), empty()}});
    Block& own = blocks_.at(number);
    detail::require(own.length == chunk_start_, "the cache has ", own.length, " tokens for block ",
                    number, ", not ", chunk_start_, "; it is another model's, or a step failed");
    inputs.cached = own.length;
    const Index count = inputs.tokens.total;
    Tensor y = block.forward(x, std::move(inputs), &own.state);
    own.length += count;
    return y;
  }

  CacheOptions options_;
  detail::TokenHistory history_;
  Index window_;
  bool recurrent_;
  Index earliest_cut_ = 0;
  Index chunk_start_ = 0;
  std::map<Index, Block> blocks_;
};

}  // namespace tpkit
