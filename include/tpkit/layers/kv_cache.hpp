#pragma once

#include <algorithm>
#include <optional>

#include "tpkit/layers/page_table.hpp"
#include "tpkit/ops/attention.hpp"

namespace tpkit {
namespace detail {

/// Writes new keys and values to their slots. A kernel's row is one KV head of one token.
template <class T>
struct StoreKeys {
  Rows<const T> k;
  Rows<const T> v;
  const Index* slots;
  T* pool;
  Index heads;
  Index head_dim;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index slot = slots[row / heads];
    if (slot < 0) return;
    const Index run = slot / page_tokens * 2 * heads + row % heads;
    T* const key = pool + (run * page_tokens + slot % page_tokens) * head_dim;
    const auto same = [](Index i, T* to, const T* from) { to[i] = from[i]; };
    for_elements(lanes, head_dim, same, key, k[row]);
    for_elements(lanes, head_dim, same, key + heads * page_tokens * head_dim, v[row]);
  }
};

/// One rank's pages of one layer's keys and values.
class KeyPool {
 public:
  KeyPool() = default;
  // Copies would write into one buffer.
  KeyPool(KeyPool&&) = default;
  KeyPool& operator=(KeyPool&&) = default;

  /// Stores the `pass`'s new keys and values, and attends from its queries to the pages. Tensors
  /// are [batch, tokens, heads, head_dim], with the pass's sequences end to end.
  template <Device D>
  PartialAttention attend(const D& device, const PagedPass& pass, const Tensor& q, const Tensor& k,
                          const Tensor& v, AttentionOptions options, DType dtype) {
    require(!needs_gradient(q) && !needs_gradient(k) && !needs_gradient(v),
            "a KV cache passes no gradients; train without one");
    const Index window = options.mask.window;
    require(pass.window == 0 || (0 < window && window <= pass.window),
            "a KV cache that was filled with a window of ", pass.window,
            " cannot go on with one of ", window);
    store(device, pass, k, v);
    options.mask.sequence_starts = pass.sequence_starts;
    options.pages = pass.pages;
    const auto half = [&](Index index) { return pages_.select(1, index).transpose(1, 2); };
    const Tensor queries = (q.can_flatten(0, 1) ? q : contiguous(device, q)).flatten(0, 1);
    const PartialAttention result =
        detail::attend(device, queries.with_batch(), half(0), half(1), options, dtype);
    return {result.out.reshape(q.shape()), result.log_sum_exp.reshape(q.shape().spliced(3, 1, {}))};
  }

  /// Copies pages, given as {from, to}, in a pool that is to have `pool_pages`.
  template <Device D>
  void copy_pages(const D& device, std::span<const std::pair<Index, Index>> copies,
                  Index pool_pages) {
    if (!pages_ || copies.empty()) return;
    reserve(device, pages_.shape().with(0, pool_pages), pages_.dtype());
    std::vector<Transfer> transfers;
    for (const auto& [from, to] : copies)
      transfers.push_back({pages_.select(0, to), {pages_.select(0, from)}});
    device.transfer(transfers, Reduction::sum);
  }

 private:
  template <Device D>
  void store(const D& device, const PagedPass& pass, const Tensor& k, const Tensor& v) {
    const Index heads = k.size(2);
    const Index head_dim = k.size(3);
    require(k.size(0) * k.size(1) == pass.slots.count(), "a pass of ", pass.slots.count(),
            " tokens cannot cache keys of shape ", k.shape());
    reserve(device, {pass.pool_pages, 2, heads, page_tokens, head_dim}, k.dtype());
    const Tensor keys = as_matrix(device, k);
    const Tensor values = as_matrix(device, v);
    dispatch(k.dtype(), [&]<class T>(T) {
      device.for_rows(keys.size(0), 2 * head_dim,
                      StoreKeys<T>{Rows<const T>(keys), Rows<const T>(values),
                                   pass.slots.data<Index>(), pages_.data<T>(), heads, head_dim});
    });
  }

  /// A pool without a budget grows by half, so that a token costs O(1) copies.
  template <Device D>
  void reserve(const D& device, const Shape& shape, DType dtype) {
    if (!pages_) pages_ = device.empty(shape, dtype);
    require(pages_.shape().with(0, shape[0]) == shape && pages_.dtype() == dtype, "a KV cache of ",
            pages_.size(2), ' ', pages_.dtype(), " heads of ", pages_.size(4), " cannot take ",
            shape[2], ' ', dtype, " heads of ", shape[4]);
    const Index held = pages_.size(0);
    if (held >= shape[0]) return;
    const Tensor larger = device.empty(shape.with(0, std::max(shape[0], held + held / 2)), dtype);
    copy(device, larger.slice(0, {0, held}), pages_);
    pages_ = larger;
  }

  // [pages, keys or values, KV heads, page_tokens, head_dim], so a head is read in long runs.
  Tensor pages_;
};

}  // namespace detail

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
    if (assigned_) return pool_.attend(device, *assigned_, q, k, v, options, dtype);
    const AttentionMask& mask = options.mask;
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
    PartialAttention result =
        pool_.attend(device, grown.upload_pass(device, step), q, k, v, options, dtype);
    table_ = std::move(grown);
    return result;
  }

 private:
  friend class SequenceCache;

  detail::KeyPool pool_;
  std::optional<detail::PagedPass> assigned_;  // By a `SequenceCache`, in place of `table_`.
  detail::PageTable<> table_;
  Index batch_ = 0;
  Index rewind_ = 0;
};

}  // namespace tpkit
