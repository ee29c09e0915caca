#pragma once

#include <algorithm>

#include "tpkit/core/device.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// One rank's part of the keys and values that one attention layer has seen. It starts empty and
/// grows as needed.
class KvCache {
 public:
  KvCache() = default;
  KvCache(KvCache&&) = default;  // Copies would append into one buffer.
  KvCache& operator=(KvCache&&) = default;

  /// Tokens seen so far by all ranks together: the position of the next.
  Index length() const { return length_; }

  /// The positions of the tokens that this rank holds.
  const Ranges& positions() const { return positions_; }

  /// Views of [batch, held tokens, own KV heads, head_dim], once something has been appended.
  Tensor keys() const { return held(0); }
  Tensor values() const { return held(1); }

  /// Records `count` more tokens, of which `k` and `v` are those at `positions` among them.
  template <Device D>
  void append(const D& device, const Tensor& k, const Tensor& v, const Ranges& positions,
              Index count) {
    detail::require_dims(k, 4, "a cached key", "[batch, tokens, KV heads, head_dim]");
    detail::require(!needs_gradient(k) && !needs_gradient(v),
                    "a KV cache passes no gradients; train without one");
    const Range rows = Range{0, k.size(1)}.shifted(total_length(positions_));
    if (!storage_ || rows.stop > storage_.size(2)) {
      const Index capacity = std::max(rows.stop, rows.start + rows.start / 2 + 16);
      const Tensor larger = device.empty({2, k.size(0), capacity, k.size(2), k.size(3)}, k.dtype());
      if (storage_)
        copy(device, larger.slice(2, {0, rows.start}), storage_.slice(2, {0, rows.start}));
      storage_ = larger;
    }
    copy(device, storage_.select(0, 0).slice(1, rows), k);
    copy(device, storage_.select(0, 1).slice(1, rows), v);
    for (const Range range : positions) detail::append(positions_, range.shifted(length_));
    length_ += count;
  }

 private:
  Tensor held(Index which) const {
    return storage_.select(0, which).slice(1, {0, total_length(positions_)});
  }

  Tensor storage_;
  Ranges positions_;
  Index length_ = 0;
};

}  // namespace tpkit
