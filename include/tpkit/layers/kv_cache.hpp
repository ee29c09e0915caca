#pragma once

#include <vector>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/layers/key_pool.hpp"

namespace tpkit {

template <Communicator Comm>
class Attention;

/// One rank's part of the keys and values that one attention layer has seen, for a batch whose
/// items grow together. It starts empty and grows as needed, a page at a time. If the layer has a
/// window, the cache reuses the pages that have left it. No member communicates.
///
/// A `SequenceCache` holds one for each of a decoder's layers, and assigns their pages itself.
class KvCache {
 public:
  /// An empty cache with a rewind of 0.
  KvCache() = default;

  /// An empty cache that, even with a sliding window, keeps enough keys for `truncate` to go back
  /// `rewind` tokens before the start of the last step.
  explicit KvCache(Index rewind) : rewind_(rewind) {
    detail::require(rewind >= 0, "a KV cache's rewind cannot be negative, got ", rewind);
  }

  /// How many tokens all ranks together have seen, which is the position of the next token.
  Index length() const { return table_.length(0); }

  /// The smallest nonzero length that `truncate` accepts, or 0 if no key was dropped. It is the
  /// same on all ranks, and never after the start of the last step.
  Index earliest_cut() const { return table_.earliest_cut(0); }

  /// Forgets the tokens from position `length` on, which must be 0 or lie from `earliest_cut()` to
  /// `length()`. Otherwise it throws and changes nothing. All ranks must pass the same length.
  void truncate(Index length) {
    if (length == 0) return void(*this = KvCache(rewind_));
    detail::require(0 < length && length <= this->length(), "cannot cut a KV cache of ",
                    this->length(), " tokens to ", length);
    detail::require(length >= earliest_cut(), "cannot cut a KV cache of ", this->length(),
                    " tokens to ", length, ": with a window of ", table_.window(),
                    " and a rewind of ", rewind_, " it has the keys for no length below ",
                    earliest_cut(), " but 0");
    for (Index item = 0; item < batch_; ++item) table_.truncate(item, length);
  }

  /// Appends all of a step's keys and values, of which this rank keeps those on its own pages, and
  /// attends from `q` to those pages. The result has the type `dtype`. `parallel_attention` calls
  /// it.
  template <Device D>
  PartialAttention attend(const D& device, const detail::PageHolders& holders, const Tensor& q,
                          const Tensor& k, const Tensor& v, const AttentionOptions& options,
                          DType dtype) {
    return append(device, holders, k, v, options.mask, [&](const detail::CachedKeys& keys) {
      return keys.attend(device, q, options, dtype);
    });
  }

  /// Appends as `attend` does, and returns what `read` makes of this rank's pages. For tpkit's own
  /// layers.
  template <Device D, class Read>
  auto append(const D& device, const detail::PageHolders& holders, const Tensor& k, const Tensor& v,
              const AttentionMask& mask, const Read& read) {
    if (assigned_) return read(pool_.append(device, *assigned_, k, v, mask.window));
    if (length() == 0) {
      table_ = detail::PageTable(mask.window, rewind_, holders);
      batch_ = k.size(0);
    }
    detail::require(k.size(0) == batch_ && holders == table_.holders() && !mask.sequence_starts,
                    "a KV cache of ", batch_, " batch items cannot take keys of shape ", k.shape(),
                    ", keys from another mesh, or sequence starts");
    const Index total = length() + k.size(1);
    detail::require_mask(device, mask.key_mask, DType::u8, batch_, total, "the key mask");
    detail::require_mask(device, mask.sequence_ids, DType::i32, batch_, total, "the sequence ids");
    std::vector<detail::Growth> step;
    for (Index item = 0; item < batch_; ++item) step.push_back({item, k.size(1)});
    detail::PageTable<> grown = table_;  // A step that is refused changes nothing.
    grown.grow(step);
    auto result = read(pool_.append(device, grown.upload_pass(device, step), k, v, mask.window));
    table_ = std::move(grown);
    return result;
  }

 private:
  friend class SequenceCache;
  template <Communicator Comm>
  friend class Attention;

  detail::KeyPool pool_;
  const detail::PagedPass* assigned_ = nullptr;  // By a `SequenceCache`, in place of `table_`.
  detail::PageTable<> table_;
  Index batch_ = 0;
  Index rewind_ = 0;
};

}  // namespace tpkit
