#pragma once

#include <cmath>

#include "tpkit/core/band.hpp"

// An attention problem as independent items. An item is a batch item or, in a ragged batch, one
// sequence. Kernels work on an item, and so need not know which kind of batch they were given.

namespace tpkit::detail {

/// Where a key lies in k and v: its indices along their first two dimensions.
struct KeyPlace {
  Index batch;  ///< Or the page. Negative if the rank does not hold that page.
  Index token;
};

/// One item's queries and keys. The functions count both from the item's first.
struct AttentionItem {
  Band band;
  Index batch;        ///< Along the first dimension of q, and without pages of k and v.
  Index first_query;  ///< Among q's tokens.
  Index queries;
  Index first_key;  ///< Among k's tokens, if there are no pages.
  Index keys;
  Index keys_before;  ///< How many positions of the sequence lie before the first key.
  // Each of these is null, or points at the entry of the first key or query.
  const std::uint8_t* key_mask;
  const std::int32_t* query_ids;
  const std::int32_t* key_ids;
  const Index* pages;

  TPKIT_HOST_DEVICE KeyPlace place_of(Index key) const {
    if (!pages) return {batch, first_key + key};
    return {pages[key / page_tokens], key % page_tokens};
  }

  /// The end of the run of evenly spaced keys that `key` is in.
  TPKIT_HOST_DEVICE Index run_end(Index key) const {
    return pages ? key - key % page_tokens + page_tokens : keys;
  }

  /// Whether `key` is hidden from all queries. Its vectors may then hold anything, or not exist.
  TPKIT_HOST_DEVICE bool masked(Index key) const {
    return (key_mask && key_mask[key] == 0) || (pages && pages[key / page_tokens] < 0);
  }

  TPKIT_HOST_DEVICE std::int32_t id_of_query(Index query) const {
    return query_ids ? query_ids[query] : 0;
  }
  TPKIT_HOST_DEVICE std::int32_t id_of_key(Index key) const { return key_ids ? key_ids[key] : 0; }
};

/// The queries or the keys of an attention problem.
enum class Side : std::uint8_t { queries, keys };

/// Token or tile number `index` of the item number `item`.
struct PlaceInItem {
  Index item;
  Index index;
};

class AttentionItems {
 public:
  explicit AttentionItems(const AttentionProblem& problem)
      : key_mask_(problem.mask.key_mask),
        sequence_ids_(problem.mask.sequence_ids),
        starts_(entries_of(problem.mask.sequence_starts)),
        key_lengths_(entries_of(problem.pages.lengths)),
        page_starts_(entries_of(problem.pages.starts)),
        pages_(entries_of(problem.pages.numbers)),
        count_(starts_ ? problem.mask.sequence_starts.count() - 1 : problem.q.size(0)),
        queries_(problem.q.size(1)),
        keys_(problem.k.size(1)),
        query_offset_(problem.mask.query_offset),
        key_offset_(problem.mask.key_offset),
        window_(problem.mask.window),
        causal_(problem.mask.causal) {}

  TPKIT_HOST_DEVICE Index count() const { return count_; }

  TPKIT_HOST_DEVICE AttentionItem operator[](Index item) const {
    const Range q = tokens_of(item, Side::queries);
    const Index queries = q.stop - q.start;
    if (key_lengths_) {
      const Index length = key_lengths_[item];
      const Index listed = page_starts_[item + 1] - page_starts_[item];
      const Index dropped = (ceil_div(length, page_tokens) - listed) * page_tokens;
      AttentionItem paged = item_of(item, q, {0, length - dropped}, length - queries, dropped);
      paged.pages = pages_ + page_starts_[item];
      return paged;
    }
    const Range k = tokens_of(item, Side::keys);
    AttentionItem plain =
        item_of(starts_ ? 0 : item, q, k, query_offset_ + q.start, key_offset_ + k.start);
    if (starts_ && k.start < k.stop) plain.keys_before -= starts_[item];
    return plain;
  }

  /// The item that has the query, or the key without pages, at [batch, token] of its tensor.
  TPKIT_HOST_DEVICE PlaceInItem locate(Index batch, Index token, Side side) const {
    if (!starts_) return {batch, token};
    const Index item = last_item([&](Index i) { return tokens_of(i, side).start <= token; });
    return {item, token - tokens_of(item, side).start};
  }

  /// How many tiles of `length` tokens cover all items, if each item starts a new tile. For a
  /// ragged batch it is an upper bound, since the host does not read the sequences' starts.
  Index tiles(Index length, Side side) const {
    return starts_ ? size_of(side) / length + count_ : count_ * ceil_div(size_of(side), length);
  }

  /// The item of one of the `tiles`. A spare tile lies past its item's end.
  TPKIT_HOST_DEVICE PlaceInItem locate_tile(Index tile, Index length, Side side) const {
    const Index in_each = ceil_div(size_of(side), length);
    if (!starts_) return {tile / in_each, tile % in_each};
    const auto first_tile = [&](Index i) { return tokens_of(i, side).start / length + i; };
    const Index item = last_item([&](Index i) { return first_tile(i) <= tile; });
    return {item, tile - first_tile(item)};
  }

 private:
  static const Index* entries_of(const Tensor& table) {
    return table ? table.data<const Index>() : nullptr;
  }

  TPKIT_HOST_DEVICE Index size_of(Side side) const {
    return side == Side::queries ? queries_ : keys_;
  }

  TPKIT_HOST_DEVICE Range tokens_of(Index item, Side side) const {
    if (!starts_) return {0, size_of(side)};
    const Index offset = side == Side::queries ? query_offset_ : key_offset_;
    return {clamped(starts_[item] - offset, 0, size_of(side)),
            clamped(starts_[item + 1] - offset, 0, size_of(side))};
  }

  /// A binary search. `holds` is true of item 0, and false from some item on.
  TPKIT_HOST_DEVICE Index last_item(auto holds) const {
    Index low = 0;
    for (Index high = count_; high - low > 1;) {
      const Index middle = low + (high - low) / 2;
      (holds(middle) ? low : high) = middle;
    }
    return low;
  }

  /// The first query and key are at the positions `query` and `key` of the masks' `row`.
  TPKIT_HOST_DEVICE AttentionItem item_of(Index row, Range q, Range k, Index query,
                                          Index key) const {
    return {Band(causal_, window_, query - key, q.stop - q.start, k.stop - k.start),
            starts_ ? 0 : row,
            q.start,
            q.stop - q.start,
            k.start,
            k.stop - k.start,
            key,
            key_mask_.data ? key_mask_[row] + key : nullptr,
            sequence_ids_.data ? sequence_ids_[row] + query : nullptr,
            sequence_ids_.data ? sequence_ids_[row] + key : nullptr,
            nullptr};
  }

  Rows<const std::uint8_t> key_mask_;
  Rows<const std::int32_t> sequence_ids_;
  const Index* starts_;
  const Index* key_lengths_;
  const Index* page_starts_;
  const Index* pages_;
  Index count_;
  Index queries_;
  Index keys_;
  Index query_offset_;
  Index key_offset_;
  Index window_;
  bool causal_;
};

inline Shape output_shape(const AttentionProblem& problem) {
  return problem.q.shape().with(3, problem.v.size(3));
}

/// Whether the values are as wide as the keys and no score is capped, as some kernels need.
inline bool is_standard(const AttentionProblem& problem) {
  return problem.v.size(3) == problem.q.size(3) && problem.score_cap == 0;
}

/// A scaled score after `AttentionProblem::score_cap`.
TPKIT_HOST_DEVICE inline float capped(float score, float cap) {
  return cap == 0 ? score : cap * tanhf(score / cap);
}

/// The derivative of `capped`, from its result.
TPKIT_HOST_DEVICE inline float slope_of_cap(float capped_score, float cap) {
  return cap == 0 ? 1 : 1 - capped_score / cap * (capped_score / cap);
}

/// Checks the shapes of the tables of a ragged batch. Their values are on the device.
inline void require_ragged_tables(const AttentionProblem& problem) {
  const Tensor& starts = problem.mask.sequence_starts;
  const KeyPages& pages = problem.pages;
  const auto require_table = [&](const Tensor& table, Index least, std::string_view name) {
    require(table && table.dtype() == DType::i64 && table.dims() == 1 && table.count() >= least &&
                table.is_contiguous() && table.memory() == problem.q.memory(),
            name, " must be at least ", least, " contiguous i64 on the queries' device");
  };
  if (!starts && !pages.lengths) return;
  require_table(starts, problem.q.empty() ? 1 : 2, "the sequence starts");
  require(problem.q.size(0) == 1, "a ragged batch is one batch item, but q is ", problem.q.shape());
  if (!pages.lengths) return;
  require_table(pages.lengths, starts.count() - 1, "the key lengths");
  require_table(pages.starts, starts.count(), "the page starts");
  require_table(pages.numbers, 0, "the page numbers");
  require(problem.k.size(1) == page_tokens, "a page holds ", page_tokens, " keys, but k is ",
          problem.k.shape());
  require(problem.mask.query_offset == 0 && problem.mask.key_offset == 0,
          "attention over pages takes no offsets");
}

}  // namespace tpkit::detail
