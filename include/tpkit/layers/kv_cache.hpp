#pragma once

#include <algorithm>

#include "tpkit/core/device.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// One rank's part of the keys and values that one attention layer has seen. It starts empty and
/// grows as needed. If the layer has a window, the cache drops the keys that have left it. No
/// member communicates.
class KvCache {
 public:
  /// An empty cache with a rewind of 0.
  KvCache() = default;

  /// An empty cache that, even with a sliding window, keeps enough keys for `truncate` to go back
  /// `rewind` tokens before the start of the last step.
  explicit KvCache(Index rewind) : rewind_(rewind) {
    detail::require(rewind >= 0, "a KV cache's rewind cannot be negative, got ", rewind);
  }

  ///@{
  /// A cache can be moved but not copied, since copies would append into one buffer.
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;
  ///@}

  /// How many tokens all ranks together have seen, which is the position of the next token.
  Index length() const { return length_; }

  /// The smallest nonzero length that `truncate` accepts, or 0 if no key was dropped. It is the
  /// same on all ranks, and never after the start of the last step.
  Index earliest_cut() const { return first_kept_ == 0 ? 0 : first_kept_ + window_ - 1; }

  /// The positions of the tokens that this rank holds.
  const Ranges& positions() const { return positions_; }

  /// A view of the keys, [batch, held tokens, own KV heads, head_dim]. Needs an `append` first.
  Tensor keys() const { return storage_.select(0, 0).slice(1, held_rows()); }
  /// A view of the values, shaped like `keys()`. Needs an `append` first.
  Tensor values() const { return storage_.select(0, 1).slice(1, held_rows()); }

  /// Records a step of `count` more tokens. `k` and `v` hold this rank's tokens, at the ascending
  /// `positions`, counted from the step's start. `window` is the layer's, as in `AttentionMask`.
  template <Device D>
  void append(const D& device, const Tensor& k, const Tensor& v, const Ranges& positions,
              Index count, Index window = 0) {
    detail::require_dims(k, 4, "a cached key", "[batch, tokens, KV heads, head_dim]");
    detail::require(!needs_gradient(k) && !needs_gradient(v),
                    "a KV cache passes no gradients; train without one");
    detail::require(length_ == 0 || window == window_,
                    "a KV cache that was filled with a window of ", window_,
                    " cannot go on with one of ", window);
    if (storage_) {
      const Shape expected = keys().shape().with(1, k.size(1));
      detail::require(k.shape() == expected && k.dtype() == storage_.dtype(), "a KV cache of ",
                      storage_.dtype(), ' ', keys().shape(), " cannot take keys of ", k.dtype(),
                      ' ', k.shape());
    }
    window_ = window;
    if (window > 0) drop_before(std::max<Index>(length_ - rewind_, 0) - (window - 1));

    const Range rows = make_room(device, k);
    copy(device, storage_.select(0, 0).slice(1, rows), k);
    copy(device, storage_.select(0, 1).slice(1, rows), v);
    for (const Range range : positions) detail::append(positions_, range.shifted(length_));
    length_ += count;
  }

  /// Forgets the tokens from position `length` on, which must be 0 or lie from `earliest_cut()` to
  /// `length()`. Otherwise it throws and changes nothing. All ranks must pass the same length.
  void truncate(Index length) {
    if (length == 0) return void(*this = KvCache(rewind_));
    detail::require(0 < length && length <= length_, "cannot cut a KV cache of ", length_,
                    " tokens to ", length);
    detail::require(length >= earliest_cut(), "cannot cut a KV cache of ", length_, " tokens to ",
                    length, ": with a window of ", window_, " and a rewind of ", rewind_,
                    " it has the keys for no length below ", earliest_cut(), " but 0");
    positions_ = positions_in({0, length});
    length_ = length;
  }

 private:
  Range held_rows() const { return Range{0, total_length(positions_)}.shifted(first_row_); }

  Ranges positions_in(Range wanted) const {
    Ranges found;
    for (const Range range : positions_) detail::append(found, intersect(range, wanted));
    return found;
  }

  void drop_before(Index position) {
    first_kept_ = std::max(first_kept_, position);
    first_row_ += total_length(positions_in({0, first_kept_}));
    positions_ = positions_in({first_kept_, length_});
  }

  /// Returns the buffer's slots for `k`. The cached tokens slide along the buffer as keys come and
  /// go. At its end they are copied to a new buffer with 50% spare, so a token costs O(1) copies.
  template <Device D>
  Range make_room(const D& device, const Tensor& k) {
    const Range held = held_rows();
    if (!storage_ || held.stop + k.size(1) > storage_.size(2)) {
      const Index capacity = held.size() + std::max(k.size(1), held.size() / 2 + 16);
      const Tensor fresh = device.empty({2, k.size(0), capacity, k.size(2), k.size(3)}, k.dtype());
      if (storage_) copy(device, fresh.slice(2, {0, held.size()}), storage_.slice(2, held));
      storage_ = fresh;
      first_row_ = 0;
    }
    return Range{0, k.size(1)}.shifted(held_rows().stop);
  }

  Tensor storage_;  // [2, batch, capacity, own KV heads, head_dim]
  Index first_row_ = 0;
  Ranges positions_;
  Index length_ = 0;
  Index first_kept_ = 0;  // All ranks have dropped the positions before this one.
  Index window_ = 0;
  Index rewind_ = 0;
};

}  // namespace tpkit
