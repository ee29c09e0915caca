#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/core/device.hpp"
#include "tpkit/partition/ranges.hpp"

// Which pages of a KV cache hold each sequence's keys. This is bookkeeping on the host, which every
// rank repeats for itself, so that no rank has to tell another about a page.

namespace tpkit::detail {

/// The ranks that divide a cache's pages among them, and this rank's number among those.
struct PageHolders {
  std::vector<double> weights{1};
  int own = 0;

  friend bool operator==(const PageHolders&, const PageHolders&) = default;
};

/// `count` more tokens for a sequence.
struct Growth {
  Index sequence;
  Index count;
};

/// What one pass over a paged cache needs to know, as one rank sees it. The tensors are on the
/// device, and the layers of the pass share them.
struct PagedPass {
  Tensor tables;  ///< All the tensors below, end to end.
  Tensor sequence_starts{};
  KeyPages pages{};
  /// i64 [tokens]: each new token's page times `page_tokens` plus its place in that page, or -1 if
  /// this rank is not to store it.
  Tensor slots{};
  Index pool_pages = 0;  ///< How many pages each layer's pool must have.
  Index window = 0;      ///< Keys beyond this window may be gone. 0 if none are.

  /// Takes the tensors from `all`, for a pass of so many `sequences` and `tokens`.
  void cut_from(const Tensor& all, Index sequences, Index tokens) {
    tables = all;
    Range place{};
    const auto next = [&](Index size) {
      return tables.slice(0, place = Range{0, size}.shifted(place.stop));
    };
    sequence_starts = next(sequences + 1);
    pages.lengths = next(sequences);
    pages.starts = next(sequences + 1);
    slots = next(tokens);
    pages.numbers = next(tables.count() - place.stop);
  }
};

/// The page table of the layers that have one `window`. Sequences are numbers that the caller
/// chooses; an unknown one is empty. It is a template so that a source file without a cache does
/// not compile it.
template <class Later = void>
class PageTable {
 public:
  /// `budget` counts the pages of all holders together. With 0 there is no limit. Pages that have
  /// left the window are freed, except those needed to go back `rewind` tokens before a pass.
  explicit PageTable(Index window = 0, Index rewind = 0, PageHolders holders = {}, Index budget = 0)
      : window_(window), rewind_(rewind), holders_(std::move(holders)), budget_(budget) {
    for (const Range share : weighted_ranges(budget, holders_.weights))
      pools_.push_back({.budget = share.size(), .room = share.size()});
  }

  Index window() const { return window_; }
  const PageHolders& holders() const { return holders_; }
  Index budget() const { return budget_; }

  Index pages_in_use() const {
    Index used = 0;
    for (const PagePool& pool : pools_) used += pool.used();
    return used;
  }

  Index length(Index sequence) const { return find(sequence).length; }

  /// The smallest nonzero length to which a sequence can be cut, or 0 if it has all its pages.
  Index earliest_cut(Index sequence) const {
    const Index dropped = find(sequence).dropped;
    return dropped == 0 ? 0 : dropped * page_tokens + window_ - 1;
  }

  /// Makes the empty sequence `to` share all the pages of `from`.
  void fork(Index from, Index to) {
    for (const Page page : (sequences_[to] = find(from)).pages) ++users_of(page);
  }

  /// `length` is 0, or lies from `earliest_cut` to the sequence's length.
  void truncate(Index sequence, Index length) {
    Held& held = sequences_[sequence];
    const Index kept = std::max<Index>(ceil_div(length, page_tokens) - held.dropped, 0);
    for (; std::ssize(held.pages) > kept; held.pages.pop_back()) release(held.pages.back());
    held.length = length;
    if (length == 0) sequences_.erase(sequence);
  }

  /// The most pages that a sequence takes on while it grows in passes of at most `chunk` tokens,
  /// however long it becomes. Only for a table with a window.
  Index working_pages(Index chunk) const {
    return ceil_div(window_ - 1 + rewind_ + chunk, page_tokens) + 1;
  }

  /// Whether the budget allows a step, whose passes have at most `chunk` tokens.
  bool fits(std::span<const Growth> step, Index chunk) const {
    if (budget_ == 0) return true;
    std::vector<Index> spare;
    for (const PagePool& pool : pools_) spare.push_back(pool.budget - pool.used());
    Index added = 0;
    for (const auto [sequence, count] : step) {
      const Held& held = find(sequence);
      for (const Page page : std::span(held.pages).first(expired(held)))
        at(spare, page.holder) += users_of(page) == 1 ? 1 : 0;
      if (shares_open_page(held)) --at(spare, held.pages.back().holder);
      const Index more =
          ceil_div(held.length + count, page_tokens) - ceil_div(held.length, page_tokens);
      added += window_ > 0 ? std::min(more, working_pages(chunk)) : more;
    }
    return std::ranges::min(spare) >= 0 &&
           added <= std::accumulate(spare.begin(), spare.end(), Index{0});
  }

  /// Begins a step that `fits`. A sequence gets a page of its own in place of a shared one that it
  /// is about to write to. Returns this rank's pages that must be copied for that, as {from, to}.
  std::vector<std::pair<Index, Index>> begin_step(std::span<const Growth> step) {
    for (const Growth growth : step) drop_expired(sequences_[growth.sequence]);
    std::vector<std::pair<Index, Index>> copies;
    for (const Growth growth : step) {
      Held& held = sequences_[growth.sequence];
      if (!shares_open_page(held)) continue;
      const Page shared = std::exchange(held.pages.back(), allocate(held.pages.back().holder));
      release(shared);
      if (shared.holder == holders_.own)
        copies.emplace_back(shared.number, held.pages.back().number);
    }
    make_room();
    return copies;
  }

  /// Makes room for one pass of a step.
  void grow(std::span<const Growth> pass) {
    for (const Growth growth : pass) drop_expired(sequences_[growth.sequence]);
    for (const auto [sequence, count] : pass) {
      Held& held = sequences_[sequence];
      held.length += count;
      while ((held.dropped + std::ssize(held.pages)) * page_tokens < held.length)
        held.pages.push_back(allocate(emptiest_holder()));
    }
    make_room();
  }

  /// How many pages this rank's pool must have: its part of the budget, or else room for all used
  /// so far.
  Index pool_pages() const { return at(pools_, holders_.own).room; }

  /// The `pool_pages` of all holders together.
  Index all_pool_pages() const {
    Index pages = 0;
    for (const PagePool& pool : pools_) pages += pool.room;
    return pages;
  }

  /// Describes the `pass` that `grow` has just made room for, in one upload.
  ///
  /// Given a number of `repeats`, the description is for a graph: only its values differ from those
  /// of most other passes with as many sequences. So many of the last sequences repeat an earlier
  /// one, and are not stored again.
  template <Device D>
  PagedPass upload_pass(const D& device, std::span<const Growth> pass,
                        std::optional<Index> repeats = {}) {
    PagedPass described{.tables = {}, .pool_pages = pool_pages(), .window = window_};
    auto tables = tables_of(pass, described.pages.most_keys);
    auto& [sequence_starts, lengths, page_starts, slots, numbers] = tables;
    if (repeats) {
      std::fill(slots.end() - *repeats, slots.end(), -1);
      listed_ = std::max({listed_, std::bit_ceil(numbers.size()), to_size(all_pool_pages())});
      numbers.resize(listed_, -1);
      described.pages.most_keys = all_pool_pages() * page_tokens;
    }
    std::vector<Index> all;
    for (const std::vector<Index>& table : tables)
      all.insert(all.end(), table.begin(), table.end());
    described.cut_from(upload(device, Tensor::borrow(all.data(), {std::ssize(all)})),
                       std::ssize(pass), std::ssize(slots));
    return described;
  }

 private:
  struct Page {
    int holder;
    Index number;  // In its holder's pool.
  };

  struct PagePool {
    Index budget = 0;
    Index room = 0;              // How many pages the layers' pools have.
    std::vector<Index> users{};  // How many sequences have each page.
    std::vector<Index> freed{};  // A heap, so that the pages in use stay at the pool's start.

    Index used() const { return std::ssize(users) - std::ssize(freed); }
  };

  struct Held {
    Index length = 0;
    Index dropped = 0;  // How many pages came before `pages`.
    std::vector<Page> pages;
  };

  const Held& find(Index sequence) const {
    const auto found = sequences_.find(sequence);
    return found == sequences_.end() ? none_ : found->second;
  }

  Index users_of(Page page) const { return at(at(pools_, page.holder).users, page.number); }
  Index& users_of(Page page) { return at(at(pools_, page.holder).users, page.number); }

  bool shares_open_page(const Held& held) const {
    return held.length % page_tokens != 0 && users_of(held.pages.back()) > 1;
  }

  /// How many of a sequence's first pages its next token does not need.
  std::size_t expired(const Held& held) const {
    const Index first_key =
        window_ == 0 ? 0 : std::max<Index>(held.length - rewind_, 0) - (window_ - 1);
    return to_size(std::max<Index>(first_key / page_tokens - held.dropped, 0));
  }

  void drop_expired(Held& held) {
    const auto count = static_cast<Index>(expired(held));
    for (Index index = 0; index < count; ++index) release(at(held.pages, index));
    held.pages.erase(held.pages.begin(), held.pages.begin() + count);
    held.dropped += count;
  }

  /// The holder that one more page fills least, for its weight.
  int emptiest_holder() const {
    int best = 0;
    double least = std::numeric_limits<double>::infinity();
    for (int holder = 0; holder < std::ssize(pools_); ++holder) {
      const PagePool& pool = at(pools_, holder);
      const double weight = at(holders_.weights, holder);
      if (weight == 0 || (budget_ > 0 && pool.used() == pool.budget)) continue;
      const double fill = static_cast<double>(pool.used() + 1) / weight;
      if (fill < least) best = holder;
      least = std::min(least, fill);
    }
    return best;
  }

  Page allocate(int holder) {
    PagePool& pool = at(pools_, holder);
    if (pool.freed.empty()) {
      pool.users.push_back(1);
      return {holder, std::ssize(pool.users) - 1};
    }
    std::pop_heap(pool.freed.begin(), pool.freed.end(), std::greater{});
    const Page page{holder, pool.freed.back()};
    pool.freed.pop_back();
    users_of(page) = 1;
    return page;
  }

  /// A pool without a budget grows by half, so that a token costs O(1) copies.
  void make_room() {
    for (PagePool& pool : pools_) {
      if (std::ssize(pool.users) > pool.room)
        pool.room = std::max(std::ssize(pool.users), pool.room + pool.room / 2);
    }
  }

  void release(Page page) {
    if (--users_of(page) > 0) return;
    std::vector<Index>& freed = at(pools_, page.holder).freed;
    freed.push_back(page.number);
    std::push_heap(freed.begin(), freed.end(), std::greater{});
  }

  /// The tables of a `PagedPass`, in the order in which it cuts them.
  std::array<std::vector<Index>, 5> tables_of(std::span<const Growth> pass,
                                              Index& most_keys) const {
    std::array<std::vector<Index>, 5> tables{{{0}, {}, {0}, {}, {}}};
    auto& [sequence_starts, lengths, page_starts, slots, numbers] = tables;
    for (const auto [sequence, count] : pass) {
      const Held& held = find(sequence);
      const Index first_page = page_starts.back() - held.dropped;
      for (const Page page : held.pages)
        numbers.push_back(page.holder == holders_.own ? page.number : -1);
      for (Index position = held.length - count; position < held.length; ++position) {
        const Index page = at(numbers, first_page + position / page_tokens);
        slots.push_back(page < 0 ? -1 : page * page_tokens + position % page_tokens);
      }
      sequence_starts.push_back(std::ssize(slots));
      lengths.push_back(held.length);
      page_starts.push_back(std::ssize(numbers));
      most_keys = std::max(most_keys, held.length - held.dropped * page_tokens);
    }
    return tables;
  }

  Index window_;
  Index rewind_;
  PageHolders holders_;
  Index budget_;
  std::vector<PagePool> pools_;
  std::map<Index, Held> sequences_;
  Held none_;
  std::size_t listed_ = 0;  // The length of the list of pages in a pass for a graph.
};

}  // namespace tpkit::detail
