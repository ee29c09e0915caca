#pragma once

#include <algorithm>

#include "tpkit/core/attention_items.hpp"
#include "tpkit/cpu/settings.hpp"

// A query's sums have one order, whatever the other queries, the threads, any padding before it and
// the places of its keys. Keys are taken in blocks, and blocks in segments, which end at fixed
// distances from the sequence's first token. Each segment has an online softmax of its own, and the
// segments' results are then folded together one by one.

namespace tpkit::cpu::detail {

using namespace tpkit::detail;

inline constexpr Index key_block = 96;
inline constexpr Index key_segment = 8 * key_block;

/// The first key of an item's sequence that the key mask lets through. It may lie before the
/// item's.
inline Index first_unmasked(const AttentionItem& item) {
  Index key = -item.keys_before;
  while (item.key_mask && key < item.keys && item.key_mask[key] == 0) ++key;
  return key;
}

/// Some queries of one item, with some of their heads that read one KV head. A pair of a query and
/// a head is called a column.
struct AttentionTask {
  const AttentionProblem& problem;
  const AttentionItem& item;
  Index kv_head;
  Range heads;
  Range queries;
  Range keys;    // Covers those that the queries see, or else one segment of those.
  Index origin;  // The item's `first_unmasked`.
  /// For the task of one segment: the numbers of all the tasks with its columns.
  Range segments{};
  /// Where such a task leaves its results, with `partial_size` floats for each column.
  float* partials = nullptr;

  Index columns() const { return queries.size() * heads.size(); }
  Index query_of(Index column) const { return queries.start + column / heads.size(); }
  /// The channels of a key or of a value, whichever are more.
  Index widest() const { return std::max(problem.k.size(3), problem.v.size(3)); }
  Index partial_size() const { return round_up(problem.v.size(3), 16) + 16; }

  /// A column's part of a tensor [batch, queries, heads, ...].
  std::byte* column_in(const Tensor& tensor, Index column) const {
    return address_in(tensor, item.batch, item.first_query + query_of(column),
                      heads.start + column % heads.size());
  }

  /// A key's part of a tensor that is shaped like k.
  std::byte* key_in(const Tensor& tensor, Index key) const {
    const KeyPlace place = item.place_of(key);
    return address_in(tensor, place.batch, place.token, kv_head);
  }

  /// The end of the block or segment, of that `length`, that `key` is in.
  Index end_of(Index key, Index length) const {
    return std::min(key + length - (key - origin) % length, keys.stop);
  }

  /// The first block of `keys` from `first` on, without those on other ranks' pages. Empty if there
  /// is none.
  Range next_block(Index first) const {
    first = std::max(first, keys.start);
    const auto is_held = [&](Index key) { return item.place_of(key).batch >= 0; };
    while (first < keys.stop && !is_held(first)) first = item.run_end(first);
    const Index most = end_of(first, key_block);
    Index end = first;
    while (end < most && is_held(end)) end = std::min(item.run_end(end), most);
    return {first, end};
  }

 private:
  static std::byte* address_in(const Tensor& tensor, Index batch, Index token, Index head) {
    const Index offset =
        batch * tensor.stride(0) + token * tensor.stride(1) + head * tensor.stride(2);
    return tensor.address() + offset * size_of(tensor.dtype());
  }
};

}  // namespace tpkit::cpu::detail
