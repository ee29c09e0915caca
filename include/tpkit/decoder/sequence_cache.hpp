#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder_block.hpp"
#include "tpkit/decoder/packed_batch.hpp"
#include "tpkit/decoder/sampling.hpp"
#include "tpkit/decoder/step_graphs.hpp"

namespace tpkit {

template <Communicator Comm>
class Decoder;

namespace detail {
template <Communicator Comm>
class Trunk;
}  // namespace detail

/// How much a cache of a `Decoder` keeps, and how it is filled.
struct CacheOptions {
  /// Blocks with a sliding window drop old keys, which limits how far a sequence can be cut back.
  /// It can go back to the start of its latest chunk, and this many tokens further.
  Index rewind = 0;
  /// A step is split into chunks of this many tokens per rank, to bound its memory.
  Index chunk = 1024;
  /// The budget: how many tokens' keys a replica has room for, rounded up to pages of
  /// `page_tokens`. The first step allocates all of it. With 0 the cache grows as needed.
  Index tokens = 0;
  /// The budget of the blocks with a sliding window, which need less. By default `tokens`.
  std::optional<Index> window_tokens{};
  /// With a recurrent layer: how many of its latest saved states a sequence keeps.
  Index saved_states = 3;
  /// With a recurrent layer: how many finished sequences an `Engine` keeps in each replica, for
  /// later prompts that start alike. Their states take memory outside the budget of `tokens`.
  Index recurrent_prefixes = 8;
};

/// Names a sequence of a `SequenceCache`. No name is given out twice.
enum class Sequence : Index {};

/// One sequence's share of a step: a prompt, a part of one, or a single token.
struct SequenceStep {
  Sequence sequence;       ///< Which sequence the tokens follow.
  std::vector<Index> ids;  ///< The new token ids; at least one.
  /// How `Decoder::next` chooses the token after them. If absent it chooses none, and makes no
  /// logits.
  std::optional<Sampling> sampling{};
  Index logits = 1;  ///< For how many of the last tokens `Decoder::step` makes logits.
};

/// The token that `Decoder::next` has chosen for a sequence.
struct NextToken {
  Sequence sequence;  ///< Whose next token it is.
  Index id;           ///< The token id, or -1 if the sequence's logits were not finite.
  /// The model's own log-probability of that token, before any of the `Sampling`'s settings.
  float log_probability;
};

namespace detail {

/// What a cache must know of a model and its mesh.
struct CacheLayout {
  struct Block {
    std::array<StateKind, 2> states;
    Index window;
    PageHolders holders;
    Index keys_of;  ///< The block whose keys its mixer reads, which is usually itself.

    friend bool operator==(const Block&, const Block&) = default;
  };

  std::vector<Block> blocks;
  std::vector<double> replicas;  ///< The weights of those that divide the sequences.
  Index own_replica;
  Index ranks;    ///< What multiplies `CacheOptions::chunk`.
  Index longest;  ///< The most tokens of a sequence that the model's positions allow.

  friend bool operator==(const CacheLayout&, const CacheLayout&) = default;
};

}  // namespace detail

/// One rank's part of a paged cache of sequences, which come and go independently.
/// `Decoder::sequence_cache` makes one, and the caller owns it. No member communicates, but all
/// ranks must make the same calls. A call that throws an InvalidArgument changes nothing.
///
/// Along dp and fsdp each sequence lives in one replica, and each replica has a budget of its own.
class SequenceCache {
 public:
  /// How many replicas divide the sequences.
  Index replicas() const { return std::ssize(layout_.replicas); }
  /// The most tokens that one pass through the model takes: `CacheOptions::chunk` for each rank.
  Index chunk() const { return chunk_; }

  /// A new, empty sequence in `replica`. By default that is the one with the fewest sequences.
  Sequence add(std::optional<Index> replica = {}) {
    const Index chosen = replica.value_or(least_busy());
    detail::require(0 <= chosen && chosen < replicas(), "there is no replica ", chosen, " among ",
                    replicas());
    sequences_[unused_].replica = chosen;
    ++detail::at(population_, chosen);
    return Sequence{unused_++};
  }

  /// A new sequence with the first `length` tokens of `parent`, by default all. The two share
  /// their pages, and a page is copied only when one of them writes to it. `length` is limited as
  /// in `truncate`.
  Sequence fork(Sequence parent, std::optional<Index> length = {}) {
    const Index kept = length.value_or(this->length(parent));
    require_cut(parent, kept);
    const Sequence child = add(find(parent).replica);
    find(child) = find(parent);
    for (detail::PageTable<>& table : tables_of(parent)) table.fork(number(parent), number(child));
    truncate(child, kept);
    return child;
  }

  /// Forgets all but the first `length` tokens of a sequence. `length` must be zero, lie from
  /// `earliest_cut` to the sequence's length, or be that of a saved state; see `latest_cut`.
  void truncate(Sequence sequence, Index length) {
    require_cut(sequence, length);
    for (detail::PageTable<>& table : tables_of(sequence)) table.truncate(number(sequence), length);
    Held& held = find(sequence);
    if (length < std::ssize(held.ids))
      held.recurrent = held.saved.contains(length) ? held.saved.at(length) : States();
    held.saved.erase(held.saved.upper_bound(length), held.saved.end());
    held.ids.resize(detail::to_size(length));
  }

  /// Whether a layer keeps a recurrent state, so that a sequence can go back only to saved states.
  bool is_recurrent() const { return recurrent_; }

  /// Saves the recurrent layers' state, so that the sequence and its forks can later be cut or
  /// forked at its present length. It copies nothing, but keeps the state's memory in use. Beyond
  /// `CacheOptions::saved_states`, the earliest state is dropped.
  void save_state(Sequence sequence) {
    Held& held = find(sequence);
    if (recurrent_ && !held.ids.empty()) held.saved[std::ssize(held.ids)] = held.recurrent;
    if (std::ssize(held.saved) > saved_states_) held.saved.erase(held.saved.begin());
  }

  /// Ends a sequence, and frees the pages that no other shares.
  void free(Sequence sequence) {
    truncate(sequence, 0);
    --detail::at(population_, find(sequence).replica);
    sequences_.erase(number(sequence));
  }

  /// The ids of a sequence's tokens.
  const std::vector<Index>& token_ids(Sequence sequence) const { return find(sequence).ids; }
  /// How many tokens a sequence has, which is the position of its next.
  Index length(Sequence sequence) const { return std::ssize(token_ids(sequence)); }

  /// The smallest nonzero length from which on a sequence can be cut or forked anywhere, or 0 for
  /// any. A sliding window raises it by dropping keys. With a recurrent layer it is the sequence's
  /// length.
  Index earliest_cut(Sequence sequence) const {
    return recurrent_ ? length(sequence) : earliest_cut_of_keys(sequence);
  }

  /// The greatest length, up to `most`, at which a sequence can be cut or forked. It may be 0.
  Index latest_cut(Sequence sequence, Index most) const {
    Index cut = std::clamp<Index>(most, 0, length(sequence));
    if (recurrent_ && cut < length(sequence)) {
      const std::map<Index, States>& saved = find(sequence).saved;
      const auto later = saved.upper_bound(cut);
      cut = later == saved.begin() ? 0 : std::prev(later)->first;
    }
    return cut >= earliest_cut_of_keys(sequence) ? cut : 0;
  }

  /// Whether the budget has room for a step that adds so many tokens to each of these sequences.
  bool fits(const std::vector<std::pair<Sequence, Index>>& step) const {
    std::vector<std::vector<detail::Growth>> growths(tables_.size());
    for (const auto& [sequence, count] : step)
      detail::at(growths, find(sequence).replica).push_back({number(sequence), count});
    for (std::size_t replica = 0; replica < tables_.size(); ++replica) {
      for (const detail::PageTable<>& table : tables_[replica]) {
        if (!table.fits(growths[replica], chunk_)) return false;
      }
    }
    return true;
  }

  /// The length that a sequence is sure to reach if it has its replica to itself.
  Index longest_sequence() const {
    Index longest = layout_.longest;
    for (const detail::PageTable<>& table : tables_[0]) {
      const bool slides = table.window() > 0 &&
                          table.budget() >= table.working_pages(0) + table.working_pages(chunk_);
      if (table.budget() > 0 && !slides) longest = std::min(longest, table.budget() * page_tokens);
    }
    return longest;
  }

  /// How many pages are in use, in all replicas. Blocks with different windows count separately.
  Index pages_in_use() const {
    Index pages = 0;
    for (const std::vector<detail::PageTable<>>& tables : tables_) {
      for (const detail::PageTable<>& table : tables) pages += table.pages_in_use();
    }
    return pages;
  }

 private:
  template <Communicator Comm>
  friend class Decoder;
  template <Communicator Comm>
  friend class detail::Trunk;
  friend class DecoderCache;

  using Parts = std::span<const detail::SequenceTokens>;

  using States = std::map<std::pair<Index, std::size_t>, Tensors>;  // By block and half.

  struct Held {
    Index replica = 0;
    std::vector<Index> ids;
    States recurrent;
    std::map<Index, States> saved;  // By the sequence's length.
  };

  SequenceCache(detail::CacheLayout layout, const CacheOptions& options)
      : layout_(std::move(layout)),
        saved_states_(options.saved_states),
        population_(layout_.replicas.size()) {
    detail::require(options.saved_states >= 0 && options.recurrent_prefixes >= 0,
                    "a cache cannot keep ", options.saved_states, " saved states and ",
                    options.recurrent_prefixes, " recurrent prefixes");
    const Index window_tokens = options.window_tokens.value_or(options.tokens);
    detail::require(options.rewind >= 0 && options.chunk >= 1, "a cache cannot have a rewind of ",
                    options.rewind, " and chunks of ", options.chunk);
    constexpr Range budgets{0, Index{1} << 40};
    detail::require(budgets.contains(options.tokens) && budgets.contains(window_tokens),
                    "a cache's budgets must be in ", budgets, ", got ", options.tokens, " and ",
                    window_tokens, " tokens");
    chunk_ = std::min(options.chunk, budgets.stop) * layout_.ranks;
    std::vector<detail::PageTable<>> tables;
    for (const detail::CacheLayout::Block& block : layout_.blocks) {
      const auto has = [&](StateKind kind) { return std::ranges::count(block.states, kind) > 0; };
      recurrent_ = recurrent_ || has(StateKind::recurrent);
      const auto found = std::ranges::find_if(tables, [&](const detail::PageTable<>& table) {
        return table.window() == block.window && table.holders() == block.holders;
      });
      const bool has_keys = has(StateKind::keys) || has(StateKind::latents);
      table_of_block_.push_back(has_keys ? found - tables.begin() : -1);
      if (!has_keys || found != tables.end()) continue;
      tables.emplace_back(
          block.window, std::min(options.rewind, budgets.stop), block.holders,
          detail::ceil_div(block.window > 0 ? window_tokens : options.tokens, page_tokens));
    }
    tables_.assign(layout_.replicas.size(), tables);
  }

  static Index number(Sequence sequence) { return static_cast<Index>(sequence); }

  const Held& find(Sequence sequence) const {
    const auto found = sequences_.find(number(sequence));
    detail::require(found != sequences_.end(), "the cache has no sequence ", number(sequence),
                    "; it was freed, or is another cache's");
    return found->second;
  }
  Held& find(Sequence sequence) { return const_cast<Held&>(std::as_const(*this).find(sequence)); }

  std::vector<detail::PageTable<>>& tables_of(Sequence sequence) {
    return detail::at(tables_, find(sequence).replica);
  }

  Index earliest_cut_of_keys(Sequence sequence) const {
    Index earliest = 0;
    for (const detail::PageTable<>& table : detail::at(tables_, find(sequence).replica))
      earliest = std::max(earliest, table.earliest_cut(number(sequence)));
    return earliest;
  }

  Index least_busy() const {
    std::vector<double> fills;
    for (std::size_t replica = 0; replica < population_.size(); ++replica)
      fills.push_back(static_cast<double>(population_[replica] + 1) / layout_.replicas[replica]);
    return std::ranges::min_element(fills) - fills.begin();
  }

  /// Why a sequence cannot be cut to less than `earliest` tokens.
  std::string why_not_below(Index earliest) const {
    return recurrent_ ? "; a recurrent state can only be emptied, or go back to a saved state"
                      : detail::concat("; its windows allow no less than ", earliest,
                                       ", unless CacheOptions::rewind is raised");
  }

  void require_cut(Sequence sequence, Index length) const {
    const bool too_far =
        length > 0 && length < this->length(sequence) && latest_cut(sequence, length) != length;
    detail::require(length >= 0 && length <= this->length(sequence) && !too_far,
                    "cannot cut a sequence of ", this->length(sequence), " tokens to ", length,
                    too_far ? why_not_below(earliest_cut(sequence)) : "");
  }

  // A step is `begin_step`, then `begin_pass` and each block's `forward` for each of its passes,
  // then `end_step`.

  /// Returns the indices of each replica's `parts`.
  template <Device D>
  std::vector<std::vector<Index>> begin_step(const D& device, Parts parts) {
    detail::require(!in_step_, "the cache cannot be used, since an earlier step failed halfway");
    std::vector<std::pair<Sequence, Index>> step;
    for (const detail::SequenceTokens& part : parts)
      step.emplace_back(Sequence{part.sequence}, part.size());
    std::ranges::sort(step);
    const auto twice = std::ranges::adjacent_find(step, {}, &std::pair<Sequence, Index>::first);
    if (twice != step.end()) detail::fail("a step has sequence ", number(twice->first), " twice");
    detail::require(fits(step), "the step does not fit in the cache, which has ", pages_in_use(),
                    " pages of ", page_tokens,
                    " tokens in use; free a sequence, or raise CacheOptions::tokens");
    in_step_ = true;

    std::vector<std::vector<Index>> by_replica(tables_.size());
    std::vector<std::vector<detail::Growth>> growths(tables_.size());
    for (Index index = 0; index < std::ssize(parts); ++index) {
      const detail::SequenceTokens& part = detail::at(parts, index);
      Held& held = find(Sequence{part.sequence});
      held.ids.insert(held.ids.end(), part.ids.begin(), part.ids.end());
      detail::at(by_replica, held.replica).push_back(index);
      detail::at(growths, held.replica).push_back({part.sequence, part.size()});
    }
    for (Index replica = 0; replica < replicas(); ++replica) {
      for (Index group = 0; group < std::ssize(tables_[0]); ++group) {
        detail::PageTable<>& table = detail::at(detail::at(tables_, replica), group);
        const auto copies = table.begin_step(detail::at(growths, replica));
        if (replica != layout_.own_replica || copies.empty()) continue;
        for (auto& [block, layers] : blocks_) {
          if (detail::at(table_of_block_, block) != group) continue;
          for (LayerState& layer : layers)
            layer.keys.pool_.copy_pages(device, copies, table.pool_pages());
        }
      }
    }
    return by_replica;
  }

  /// Every rank calls it with the `batch` of every replica.
  template <Device D>
  void begin_pass(const D& device, Parts parts, Index replica, const detail::PackedBatch& batch) {
    std::vector<detail::Growth> pass;
    for (const auto& [index, tokens] : batch.parts)
      pass.push_back({detail::at(parts, index).sequence, tokens.size()});
    const auto real =
        std::span(pass).first(pass.size() - detail::to_size(batch.repeats.value_or(0)));
    for (detail::PageTable<>& table : detail::at(tables_, replica)) table.grow(real);
    if (replica != layout_.own_replica) return;
    pass_ = pass;
    pages_.clear();
    for (detail::PageTable<>& table : detail::at(tables_, replica))
      pages_.push_back(table.upload_pass(device, pass, batch.repeats));
  }

  /// `work(inputs)` for the blocks from number `first` on, by a graph if one can do it. The graph
  /// reads the pass's tables from copies of its own. All ranks of the `replica` must call it.
  template <Communicator Comm>
  Tensors replay(const Comm& replica, std::shared_ptr<const void> weights, Index first,
                 Tensors inputs, detail::StepGraphs::Work work) {
    const std::size_t given = inputs.size();
    const Index sequences = std::ssize(pass_);
    detail::StepGraphs::Setting setting{std::move(weights), {}};
    for (std::size_t i = 0; i < pages_.size(); ++i) {
      inputs.push_back(pages_[i].tables);
      setting.sizes.push_back(detail::at(tables_, layout_.own_replica)[i].all_pool_pages());
      setting.sizes.push_back(pages_[i].pages.numbers.count());
    }
    return graphs_.run(replica, setting, {first, sequences}, inputs, [&](Tensors copies) {
      for (std::size_t i = 0; i < pages_.size(); ++i)
        pages_[i].cut_from(copies[given + i], sequences, sequences);
      copies.resize(given);
      return work(copies);
    });
  }

  /// Runs `block`, whose index in the model is `index`, on the pass's tokens.
  template <Communicator Comm>
  Tensor forward(Index index, const DecoderBlock<Comm>& block, const Tensor& x,
                 SublayerInputs inputs, Tensor* update) {
    BlockState& states = blocks_[index];
    // A block that reads another's keys borrows that block's pages. It writes the same keys to them
    // again, since the other block may be in another stage.
    KvCache& lent = blocks_[detail::at(layout_.blocks, index).keys_of][0].keys;
    const auto swap_pages = [&] {
      if (&lent != &states[0].keys) std::swap(lent, states[0].keys);
    };
    swap_pages();
    const auto swap_recurrent = [&](std::size_t half) {
      if (detail::at(layout_.blocks, index).states[half] != StateKind::recurrent) return;
      states[half].recurrent.resize(pass_.size());
      for (std::size_t i = 0; i < pass_.size(); ++i)
        states[half].recurrent[i].swap(sequences_.at(pass_[i].sequence).recurrent[{index, half}]);
    };
    for (std::size_t half = 0; half < states.size(); ++half) {
      const Index group = detail::at(table_of_block_, index);
      if (group >= 0) states[half].keys.assigned_ = &detail::at(pages_, group);
      swap_recurrent(half);
    }
    Tensor y = block.forward(x, std::move(inputs), &states, update);
    for (std::size_t half = 0; half < states.size(); ++half) swap_recurrent(half);
    swap_pages();
    return y;
  }

  void end_step() { in_step_ = false; }

  detail::CacheLayout layout_;
  Index saved_states_;
  Index chunk_ = 0;
  bool recurrent_ = false;
  std::vector<std::vector<detail::PageTable<>>> tables_;  // For each replica, one for each window.
  std::vector<Index> table_of_block_;                     // -1 for a block without keys.
  std::map<Index, Held> sequences_;
  std::vector<Index> population_;  // How many sequences each replica has.
  Index unused_ = 0;
  std::map<Index, BlockState> blocks_;

  bool in_step_ = false;
  std::vector<detail::Growth> pass_;
  std::vector<detail::PagedPass> pages_;
  detail::StepGraphs graphs_;
};

}  // namespace tpkit
