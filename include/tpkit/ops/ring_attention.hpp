#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/indexing.hpp"

// Attention when the ranks of a communicator each hold some of the tokens, with all the heads.
// Tensors are as for `attention`. The mask's offsets are added to the positions given here.

namespace tpkit {
namespace detail {

/// The mask for one attention call over the concatenated `keys`, none of which the causal mask or
/// the window hides from any of the `queries`. Both are positions in `mask`'s tables.
template <Device D>
AttentionMask without_gaps(const D& device, const AttentionMask& mask, Range queries, Ranges keys) {
  const auto gathered = [&](const Tensor& table, DType dtype, std::string_view name) {
    if (!table) return table;
    require_mask(device, table, dtype, table.size(0), extent_of(keys), name);
    return take_ranges(device, table, 1, keys);
  };
  AttentionMask result{.query_offset = total_length(keys)};
  result.key_mask = gathered(mask.key_mask, DType::u8, "the key mask");
  keys.push_back(queries);
  result.sequence_ids = gathered(mask.sequence_ids, DType::i32, "the sequence ids");
  return result;
}

/// Calls `visit(rows, options)` for each block of `keys` that a query at the positions `queries`
/// may see. `rows` is the block's range in the concatenated keys. A block is one range, or any
/// number of neighbouring ranges of which the causal mask and the window hide nothing.
template <Device D, class Visit>
void for_each_visible(const D& device, Range queries, const Ranges& keys,
                      const AttentionOptions& options, Visit visit) {
  require_offsets_and_window(options.mask);
  queries = queries.shifted(options.mask.query_offset);
  AttentionMask mask = options.mask;
  mask.query_offset = queries.start;
  Ranges in_full_view;
  const auto visit_those_before = [&](Index row) {
    if (in_full_view.empty()) return;
    const Range rows{row - total_length(in_full_view), row};
    visit(rows, options.with(without_gaps(device, mask, queries, std::exchange(in_full_view, {}))));
  };
  for_each_range(keys, [&](Range range, Range rows) {
    range = range.shifted(options.mask.key_offset);
    mask.key_offset = range.start;
    const Band band(mask, queries.size(), range.size());
    if (!band.hides_all() && band.hides_none() && !mask.sequence_starts)
      return in_full_view.push_back(range);
    visit_those_before(rows.start);
    if (!band.hides_all()) visit(rows, options.with(mask));
  });
  visit_those_before(total_length(keys));
}

/// Concatenates the results for different queries (`dim` is -3) or heads (-2).
template <Device D>
PartialAttention joined(const D& device, const std::vector<PartialAttention>& parts, int dim) {
  if (parts.size() == 1) return parts[0];
  Tensors outs;
  Tensors logs;
  for (const PartialAttention& part : parts) {
    outs.push_back(part.out);
    logs.push_back(part.log_sum_exp);
  }
  return {concatenate(device, outs, dim), concatenate(device, logs, dim + 1)};
}

/// The attention of queries at `positions`, built up from blocks of keys.
template <Device D>
class AttentionAccumulator {
 public:
  AttentionAccumulator(const D& device, const Tensor& q, const Ranges& positions,
                       AttentionOptions options)
      : device_(device), options_(std::move(options)) {
    require(q.size(-3) == total_length(positions), "q has shape ", q.shape(), " but ",
            total_length(positions), " positions");
    for_each_range(positions,
                   [&](Range range, Range rows) { runs_.push_back({range, q.slice(-3, rows)}); });
    if (runs_.empty()) runs_.push_back({Range{}, q});
  }

  void add(const Tensor& k, const Tensor& v, const Ranges& positions) {
    require(k.size(-3) == total_length(positions), "k has shape ", k.shape(), " but ",
            total_length(positions), " positions");
    for (Run& run : runs_) {
      if (!run.sum.out) none_ = {k.slice(-3, {}), v.slice(-3, {})};
      for_each_visible(device_, run.positions, positions, options_,
                       [&](Range rows, const AttentionOptions& block) {
                         const PartialAttention part = partial_attention(
                             device_, run.q, k.slice(-3, rows), v.slice(-3, rows), block);
                         run.sum = run.sum.out ? merge_attention(device_, run.sum, part) : part;
                       });
    }
  }

  /// Call it after at least one `add`.
  PartialAttention result() const {
    std::vector<PartialAttention> sums;
    for (const Run& run : runs_) {
      sums.push_back(run.sum.out ? run.sum
                                 : partial_attention(device_, run.q, none_[0], none_[1], options_));
    }
    return joined(device_, sums, -3);
  }

 private:
  struct Run {
    Range positions;
    Tensor q;
    PartialAttention sum{};
  };

  D device_;
  AttentionOptions options_;
  std::vector<Run> runs_;
  std::array<Tensor, 2> none_;  // An empty k and v, for queries that see no key.
};

/// The layout of `x` when rank r holds the tokens at `positions[r]`.
inline Layout layout_of_tokens(const Tensor& x, const std::vector<Ranges>& positions) {
  Index extent = 0;
  for (const Ranges& share : positions) extent = std::max(extent, extent_of(share));
  return Layout(x.shape().with(-3, extent)).split(-3, positions);
}

/// Starts sending `kv` to rank (this + `distance`), and receiving the k and v at `positions`.
template <Communicator Comm>
Shift<Comm> shift_keys(const Comm& comm, const Call& call, int distance, Tensors kv,
                       const Ranges& positions) {
  Tensors arriving;
  for (Tensor& x : kv) {
    x = contiguous(comm.device(), x.detached());
    arriving.push_back(comm.device().empty(x.shape().with(-3, total_length(positions)), x.dtype()));
  }
  return {comm, call, distance, std::move(kv), std::move(arriving)};
}

/// One trip of all ranks' keys and values round the ring. Rank r starts with those at `keys[r]`.
template <Communicator Comm>
class KeyRound {
 public:
  /// Starts the first pass, after checking that the ranks agree if `checks`.
  KeyRound(const Comm& comm, Tensors kv, const std::vector<Ranges>& keys, bool checks)
      : comm_(comm), call_("ring_attention"), kv_(std::move(kv)), keys_(keys) {
    std::vector<Move> moves;
    for (const Tensor& x : kv_)
      moves.push_back({x, layout_of_tokens(x, keys), layout_of_tokens(x, keys)});
    call_ = describe_moves("ring_attention", moves, Reduction::sum);
    for (const Move& move : moves)
      require_input(comm, move, move.from.local_shape(comm.rank()), call_.name());
    if (checks) check_agreement(comm, call_);
    pass_on(0);
  }

  /// Calls `visit(turn, k, v, positions)` with each rank's block in turn, this rank's first. The
  /// next block travels while one is used. Call it once.
  template <class Visit>
  void for_each_block(Visit visit) {
    for (int turn = 0; turn < comm_.size(); ++turn) {
      if (turn > 0) {
        kv_ = std::exchange(next_, {})->wait();
        pass_on(turn);
      }
      visit(turn, kv_[0], kv_[1], held_at(turn));
    }
    kv_ = {};
  }

 private:
  const Ranges& held_at(int turn) const {
    return at(keys_, (comm_.rank() + comm_.size() - turn) % comm_.size());
  }

  void pass_on(int turn) {
    if (turn + 1 < comm_.size())
      next_ = std::make_unique<Shift<Comm>>(shift_keys(comm_, call_, 1, kv_, held_at(turn + 1)));
  }

  Comm comm_;
  Call call_;
  Tensors kv_;
  std::vector<Ranges> keys_;
  std::unique_ptr<Shift<Comm>> next_;
};

/// Ring attention for one chunk of heads, in three steps between which a rank may do other work. In
/// the backward, `finish` sends the keys round again, `attend` sends each block's gradients to the
/// block's owner, and the constructor waits for the last of those gradients.
template <Communicator Comm>
class RingPortion {
 public:
  /// Starts sending k and v. In a series of chunks, only the first (`opens`) checks that the ranks
  /// agree, and in the backward only the last (`closes`).
  RingPortion(const Comm& comm, const Tensors& kv, const std::vector<Ranges>& keys, bool opens,
              bool closes)
      : round_(comm, {kv[0].detached(), kv[1].detached()}, keys, opens),
        state_(std::make_shared<State>(State{comm, kv, keys, closes})) {
    record(
        Tensors{}, kv, [state = state_](const Tensors&) { return state->collect(); },
        IfUnused::run);
  }

  /// `q` is at the positions `queries`.
  void attend(const Tensor& q, const Ranges& queries, const AttentionOptions& options) {
    const auto& device = state_->comm.device();
    AttentionAccumulator sum(device, q.detached(), queries, options);
    round_.for_each_block([&](int /*turn*/, const auto&... block) { sum.add(block...); });
    const PartialAttention result = sum.result();

    const Tensors inputs{q, state_->kv[0], state_->kv[1]};
    if (!recording_of(inputs)) state_->kv = {};
    const auto backward = [=, state = state_,
                           to_keys =
                               std::ranges::any_of(state_->kv, needs_gradient)](const Tensors& d) {
      // Rounded as `attention` rounds its output, so that a ring gives the gradients of one rank.
      const PartialAttention rounded{cast(device, result.out, q.dtype()), result.log_sum_exp};
      Tensors gradients = state->differentiate(q, QueryGradients::of(device, rounded, d, q.dtype()),
                                               queries, options);
      if (!to_keys) state->collect();  // The constructor then has no backward.
      return gradients;
    };
    result_ = record({result.out, result.log_sum_exp}, inputs, backward, IfUnused::run);
  }

  PartialAttention finish() {
    const auto send_keys = [state = state_](const Tensors&) {
      state->again =
          std::make_unique<KeyRound<Comm>>(state->comm, state->kv, state->keys, state->checks);
      return Tensors(2);
    };
    record(Tensors{}, result_, send_keys, IfUnused::run);
    return {result_[0], result_[1]};
  }

 private:
  /// What the steps of the backward share.
  struct State {
    Comm comm;
    Tensors kv;
    std::vector<Ranges> keys;
    bool checks;
    std::unique_ptr<KeyRound<Comm>> again{};
    std::unique_ptr<Shift<Comm>> homeward{};

    /// Waits for the gradients of this rank's k and v that are in flight, if any are.
    Tensors collect() { return homeward ? std::exchange(homeward, {})->wait() : Tensors(2); }

    /// The gradients of q, k and v, without the terms still in flight, which `collect` returns.
    Tensors differentiate(const Tensor& q, const QueryGradients& outputs, const Ranges& queries,
                          const AttentionOptions& options) {
      const auto& device = comm.device();
      Tensors total{zeros(device, q.shape()), {}, {}};
      again->for_each_block([&](int turn, const Tensor& k, const Tensor& v, const Ranges& held) {
        const Tensor d_k = zeros(device, k.shape());
        const Tensor d_v = zeros(device, v.shape());
        for_each_range(queries, [&](Range positions, Range own) {
          const auto add_block = [&](Range rows, const AttentionOptions& block) {
            outputs.add_to({total[0].slice(-3, own), d_k.slice(-3, rows), d_v.slice(-3, rows)},
                           device,
                           attention_problem(device, q.slice(-3, own), k.slice(-3, rows),
                                             v.slice(-3, rows), block),
                           own);
          };
          for_each_visible(device, positions, held, options, add_block);
        });
        if (turn == 0) return void(total = {total[0], d_k, d_v});
        if (const Tensors d = collect(); d[0]) {
          const std::array sums{Transfer{total[1], {total[1], d[0]}},
                                Transfer{total[2], {total[2], d[1]}}};
          device.transfer(sums, Reduction::sum);
        }
        const Call call("the gradient of ring_attention", d_k.shape(), d_k.dtype());
        homeward = std::make_unique<Shift<Comm>>(
            shift_keys(comm, call, -turn, {d_k, d_v}, at(keys, comm.rank())));
      });
      return total;
    }
  };

  KeyRound<Comm> round_;
  std::shared_ptr<State> state_;
  Tensors result_;
};

/// Where each portion of a ring's heads comes from, and where its result goes.
struct RingWork {
  std::function<Tensors(Index)> keys_and_values;
  std::function<std::pair<Tensor, AttentionOptions>(Index)> queries;
  std::function<void(Index, const PartialAttention&)> use;
};

/// Ring attention in `count` chunks. Each starts its transfer before the previous one attends.
template <Communicator Comm>
void attend_round(const Comm& comm, const Ranges& queries, const std::vector<Ranges>& keys,
                  Index count, const RingWork& work) {
  std::deque<RingPortion<Comm>> portions;
  for (Index i = 0; i < count + 2; ++i) {
    if (i < count)
      portions.emplace_back(comm, work.keys_and_values(i), keys, i == 0, i + 1 == count);
    if (i >= 2) {
      work.use(i - 2, portions.front().finish());
      portions.pop_front();
    }
    if (i < 1 || i > count) continue;
    const auto [q, options] = work.queries(i - 1);
    portions.front().attend(q, queries, options);
  }
}

}  // namespace detail

/// Attends from this rank's queries to every rank's keys. Rank r holds the queries at the positions
/// `queries[r]` and the keys at `keys[r]`, any of which may be empty. Keys and values pass round
/// the ring in up to `portions` chunks of KV heads, and each block's transfer overlaps with
/// attention to the previous block. All ranks must call it.
template <Communicator Comm>
PartialAttention ring_attention(const Comm& comm, const Tensor& q, const Tensor& k, const Tensor& v,
                                const std::vector<Ranges>& queries, const std::vector<Ranges>& keys,
                                const AttentionOptions& options = {}, Index portions = 1) {
  const int ranks = comm.size();
  detail::require(std::ssize(queries) == ranks && std::ssize(keys) == ranks, queries.size(),
                  " query shares and ", keys.size(), " key shares were given for ", ranks,
                  " ranks");
  const Index count = std::max<Index>(std::min(k.size(-2), portions), 1);
  const auto all = [&] {
    return options.heads ? *options.heads : all_heads(q.size(-2), k.size(-2));
  };
  const auto keys_and_values = [&](Index index) {
    if (count == 1) return Tensors{k, v};
    const Range heads = all().portion(index, count).kv().shifted(-all().kv().start);
    return Tensors{k.slice(-2, heads), v.slice(-2, heads)};
  };
  const auto queries_of = [&](Index index) {
    if (count == 1) return std::pair(q, options);
    const HeadShare heads = all().portion(index, count);
    return std::pair(q.slice(-2, heads.query.shifted(-all().query.start)), options.with(heads));
  };
  std::vector<PartialAttention> results;
  detail::attend_round(comm, detail::at(queries, comm.rank()), keys, count,
                       {keys_and_values, queries_of,
                        [&](Index, const PartialAttention& result) { results.push_back(result); }});
  return detail::joined(comm.device(), results, -2);
}

namespace detail {

/// Each rank has attended from all queries to its own keys. Merges those `local` results on the
/// ranks that own the `queries` and, if they are given, the `heads`.
template <Communicator Comm>
PartialAttention merge_over_ranks(const Comm& comm, const PartialAttention& local,
                                  const std::vector<Ranges>& queries, const Ranges& heads = {}) {
  // Each rank's results are one index of a new first dimension, which the queries' owners collect.
  const auto to_owners = [&](const Tensor& part, int dim) {
    const Tensor mine = part.with_batch();
    const Shape whole = mine.shape().with(0, comm.size());
    Layout owners = Layout(whole).split(dim, queries);
    if (!heads.empty()) owners = std::move(owners).split(dim + 1, heads);
    return Move{mine, Layout(whole).split(0, even_shares(comm, comm.size())), owners};
  };
  const std::array moves{to_owners(local.out, -3), to_owners(local.log_sum_exp, -2)};
  const std::vector<Tensor> parts = Pending(comm, moves, Reduction::sum, "merge_attention").wait();
  const auto part = [&](int rank) {
    return PartialAttention{parts[0].select(0, rank), parts[1].select(0, rank)};
  };
  PartialAttention merged = part(0);
  for (int rank = 1; rank < comm.size(); ++rank)
    merged = merge_attention(comm.device(), merged, part(rank));
  return merged;
}

}  // namespace detail
}  // namespace tpkit
