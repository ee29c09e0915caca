#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/layers/page_table.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/rotary.hpp"

// The memory of a paged cache: how new keys get into their pages, and how queries read them.

namespace tpkit::detail {

/// Where a pass's keys and values go. A kernel's row is one KV head of one token.
template <class T>
struct KeySlots {
  const Index* slots;
  T* keys;
  T* values;
  Index heads;
  Index head_dim;
  Index value_dim;

  /// The row's number in the pool, or -1 if it is not to be stored.
  TPKIT_HOST_DEVICE Index place(Index row) const {
    const Index slot = slots[row / heads];
    if (slot < 0) return -1;
    return (slot / page_tokens * heads + row % heads) * page_tokens + slot % page_tokens;
  }
};

template <class T>
struct StoreKeys {
  Rows<const T> k;
  Rows<const T> v;
  KeySlots<T> to;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index place = to.place(row);
    if (place < 0) return;
    const auto same = [](Index i, T* out, const T* from) { out[i] = from[i]; };
    for_elements(lanes, to.head_dim, same, to.keys + place * to.head_dim, k[row]);
    for_elements(lanes, to.value_dim, same, to.values + place * to.value_dim, v[row]);
  }
};

/// `NormalizeAndRotate` of the queries' rows, and then that and `StoreKeys` of the keys' rows.
template <class T, class Stored>
struct RotateAndStore {
  HeadInputs<T> q;
  HeadInputs<T> k;
  Rows<const T> v;  // One row per token.
  Index query_rows;
  Stored* queries;
  KeySlots<Stored> to;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const bool is_query = row < query_rows;
    const Index own = is_query ? row : row - query_rows;
    const Index place = is_query ? row : to.place(own);
    if (place < 0) return;
    const HeadInputs<T>& inputs = is_query ? q : k;
    const auto head = inputs.head(own, lanes);
    inputs.turn((is_query ? queries : to.keys) + place * to.head_dim, head.in, head.gain != nullptr,
                head, 1, lanes);
    if (is_query) return;
    const auto round = [](Index i, Stored* out, const T* from) { out[i] = Stored(from[i]); };
    for_elements(lanes, to.value_dim, round, to.values + place * to.value_dim,
                 v[own / to.heads] + own % to.heads * to.value_dim);
  }
};

/// q, k and v as they were projected, [batch, tokens, heads, head_dim], and what they still need.
struct ProjectedHeads {
  std::array<Tensor, 3> qkv;
  std::array<HeadNorm, 2> norms;
  Rotation rotation;
  bool to_bf16;  ///< Whether f32 is rounded to that.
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
    CachedKeys cached = make_room(device, pass, k, v, window, k.dtype());
    const Tensor keys = as_matrix(device, k);
    const Tensor values = as_matrix(device, v);
    dispatch(k.dtype(), [&]<class T>(T) {
      device.for_rows(keys.size(0), k.size(3) + v.size(3),
                      StoreKeys<T>{Rows<const T>(keys), Rows<const T>(values), slots<T>(pass)});
    });
    return cached;
  }

  /// `append` in the same kernel as the norms and the rotation. It also returns the queries.
  template <Device D>
  std::pair<Tensor, CachedKeys> append(const D& device, const PagedPass& pass,
                                       const ProjectedHeads& heads, Index window) {
    const Tensor& q = heads.qkv[0];
    const Tensor& k = heads.qkv[1];
    const DType stored = heads.to_bf16 && q.dtype() == DType::f32 ? DType::bf16 : q.dtype();
    CachedKeys cached = make_room(device, pass, k, heads.qkv[2], window, stored);
    const std::array rows{heads_by_token(device, q), heads_by_token(device, k),
                          heads_by_token(device, heads.qkv[2])};
    Tensor queries = device.empty(q.shape(), stored);
    const Index tokens = pass.slots.count();
    const auto run = [&]<class T, class Stored>(T type, Stored) {
      device.for_rows(tokens * (q.size(2) + k.size(2)), q.size(3),
                      RotateAndStore<T, Stored>{
                          head_inputs(device, q, rows[0], heads.norms[0], heads.rotation)(type),
                          head_inputs(device, k, rows[1], heads.norms[1], heads.rotation)(type),
                          Rows<const T>(rows[2]), tokens * q.size(2), queries.data<Stored>(),
                          slots<Stored>(pass)});
    };
    stored == q.dtype() ? dispatch(stored, [&](auto type) { run(type, type); })
                        : run(0.F, BFloat16{});
    return {std::move(queries), std::move(cached)};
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
  template <Device D>
  CachedKeys make_room(const D& device, const PagedPass& pass, const Tensor& k, const Tensor& v,
                       Index window, DType dtype) {
    require(!needs_gradient(k) && !needs_gradient(v),
            "a KV cache passes no gradients; train without one");
    require(pass.window == 0 || (0 < window && window <= pass.window),
            "a KV cache that was filled with a window of ", pass.window,
            " cannot go on with one of ", window);
    require(k.size(0) * k.size(1) == pass.slots.count(), "a pass of ", pass.slots.count(),
            " tokens cannot cache keys of shape ", k.shape());
    reserve(device, keys_, {pass.pool_pages, k.size(2), page_tokens, k.size(3)}, dtype);
    reserve(device, values_, {pass.pool_pages, k.size(2), page_tokens, v.size(3)}, dtype);
    return {keys_.transpose(1, 2), values_.transpose(1, 2), pass.pages, pass.sequence_starts};
  }

  template <class T>
  KeySlots<T> slots(const PagedPass& pass) const {
    return {
        pass.slots.data<Index>(), keys_.data<T>(), values_.data<T>(), keys_.size(1), keys_.size(3),
        values_.size(3)};
  }

  template <Device D>
  static void reserve(const D& device, Tensor& pages, const Shape& shape, DType dtype) {
    if (!pages) pages = device.empty(shape, dtype);
    require(pages.shape().with(0, shape[0]) == shape && pages.dtype() == dtype, "a KV cache of ",
            pages.size(1), ' ', pages.dtype(), " heads of ", pages.size(3), " cannot take ",
            shape[1], ' ', dtype, " heads of ", shape[3]);
    const Index held = pages.size(0);
    if (held >= shape[0]) return;
    const Tensor larger = device.empty(shape, dtype);
    copy(device, larger.slice(0, {0, held}), pages);
    pages = larger;
  }

  // [pages, KV heads, page_tokens, width], so a head is read in long runs.
  Tensor keys_;
  Tensor values_;
};

}  // namespace tpkit::detail
