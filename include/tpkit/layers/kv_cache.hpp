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
  T* keys;
  T* values;
  Index heads;
  Index head_dim;
  Index value_dim;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index slot = slots[row / heads];
    if (slot < 0) return;
    const Index place =
        (slot / page_tokens * heads + row % heads) * page_tokens + slot % page_tokens;
    const auto same = [](Index i, T* to, const T* from) { to[i] = from[i]; };
    for_elements(lanes, head_dim, same, keys + place * head_dim, k[row]);
    for_elements(lanes, value_dim, same, values + place * value_dim, v[row]);
  }
};

/// One rank's pages of a layer's keys and values, once a pass has added its own.
struct CachedKeys {
  Tensor k;  ///< [pages, page_tokens, KV heads, head_dim]
  Tensor v;
  KeyPages pages;
  Tensor sequence_starts;

  /// q is [batch, tokens, heads, head_dim], with the pass's sequences end to end.
  template <Device D>
  PartialAttention attend(const D& device, const Tensor& q, AttentionOptions options,
                          DType dtype) const {
    require(!needs_gradient(q), "a KV cache passes no gradients; train without one");
    options.mask.sequence_starts = sequence_starts;
    options.pages = pages;
    const Tensor queries = (q.can_flatten(0, 1) ? q : contiguous(device, q)).flatten(0, 1);
    const PartialAttention result =
        detail::attend(device, queries.with_batch(), k, v, options, dtype);
    return {result.out.reshape(q.shape().with(3, v.size(3))),
            result.log_sum_exp.reshape(q.shape().spliced(3, 1, {}))};
  }
};

/// One rank's pages of one layer's keys and values.
class KeyPool {
 public:
  KeyPool() = default;
  // Copies would write into one buffer.
  KeyPool(KeyPool&&) = default;
  KeyPool& operator=(KeyPool&&) = default;

  /// Stores the `pass`'s new keys and values, [batch, tokens, heads, width], for queries that see
  /// that `window`.
  template <Device D>
  CachedKeys append(const D& device, const PagedPass& pass, const Tensor& k, const Tensor& v,
                    Index window) {
    require(!needs_gradient(k) && !needs_gradient(v),
            "a KV cache passes no gradients; train without one");
    require(pass.window == 0 || (0 < window && window <= pass.window),
            "a KV cache that was filled with a window of ", pass.window,
            " cannot go on with one of ", window);
    require(k.size(0) * k.size(1) == pass.slots.count(), "a pass of ", pass.slots.count(),
            " tokens cannot cache keys of shape ", k.shape());
    const Index heads = k.size(2);
    reserve(device, keys_, {pass.pool_pages, heads, page_tokens, k.size(3)}, k.dtype());
    reserve(device, values_, {pass.pool_pages, heads, page_tokens, v.size(3)}, k.dtype());
    const Tensor keys = as_matrix(device, k);
    const Tensor values = as_matrix(device, v);
    dispatch(k.dtype(), [&]<class T>(T) {
      device.for_rows(
          keys.size(0), k.size(3) + v.size(3),
          StoreKeys<T>{Rows<const T>(keys), Rows<const T>(values), pass.slots.data<Index>(),
                       keys_.data<T>(), values_.data<T>(), heads, k.size(3), v.size(3)});
    });
    return {keys_.transpose(1, 2), values_.transpose(1, 2), pass.pages, pass.sequence_starts};
  }

  /// Copies pages, given as {from, to}, in a pool that is to have `pool_pages`.
  template <Device D>
  void copy_pages(const D& device, std::span<const std::pair<Index, Index>> copies,
                  Index pool_pages) {
    if (!keys_ || copies.empty()) return;
    std::vector<Transfer> transfers;
    for (Tensor* pages : {&keys_, &values_}) {
      reserve(device, *pages, pages->shape().with(0, pool_pages), pages->dtype());
      for (const auto& [from, to] : copies)
        transfers.push_back({pages->select(0, to), {pages->select(0, from)}});
    }
    device.transfer(transfers, Reduction::sum);
  }

 private:
  /// A pool without a budget grows by half, so that a token costs O(1) copies.
  template <Device D>
  static void reserve(const D& device, Tensor& pages, const Shape& shape, DType dtype) {
    if (!pages) pages = device.empty(shape, dtype);
    require(pages.shape().with(0, shape[0]) == shape && pages.dtype() == dtype, "a KV cache of ",
            pages.size(1), ' ', pages.dtype(), " heads of ", pages.size(3), " cannot take ",
            shape[1], ' ', dtype, " heads of ", shape[3]);
    const Index held = pages.size(0);
    if (held >= shape[0]) return;
    const Tensor larger = device.empty(shape.with(0, std::max(shape[0], held + held / 2)), dtype);
    copy(device, larger.slice(0, {0, held}), pages);
    pages = larger;
  }

  // [pages, KV heads, page_tokens, width], so a head is read in long runs.
  Tensor keys_;
  Tensor values_;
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

  detail::KeyPool pool_;
  std::optional<detail::PagedPass> assigned_;  // By a `SequenceCache`, in place of `table_`.
  detail::PageTable<> table_;
  Index batch_ = 0;
  Index rewind_ = 0;
};

}  // namespace tpkit
