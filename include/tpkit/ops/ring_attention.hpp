#pragma once

#include <array>
#include <optional>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/indexing.hpp"

// Attention when the ranks of a communicator each hold some of the tokens, with all the heads.
// Tensors are as for `attention`. The mask's offsets are added to the positions given here.

namespace tpkit {
namespace detail {

/// The mask of one call over the `keys` laid end to end, all of which are in the band of all the
/// `queries`. Both are positions in `mask`'s tables.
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
/// may see: its rows among all of them, and the options for that block. A block is one range, or
/// any number of neighbouring ranges of which the causal mask and the window hide nothing.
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
    visit(rows, {without_gaps(device, mask, queries, std::exchange(in_full_view, {})),
                 options.scale, options.heads});
  };
  for_each_range(keys, [&](Range range, Range rows) {
    range = range.shifted(options.mask.key_offset);
    mask.key_offset = range.start;
    const Band band(mask, queries.size(), range.size());
    if (!band.hides_all() && band.hides_none()) return in_full_view.push_back(range);
    visit_those_before(rows.start);
    if (!band.hides_all()) visit(rows, {mask, options.scale, options.heads});
  });
  visit_those_before(total_length(keys));
}

/// Results for different queries (`dim` is -3) or heads (-2), as one.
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
      if (!run.sum.out) no_keys_ = k.slice(-3, {});
      for_each_visible(device_, run.positions, positions, options_,
                       [&](Range rows, const AttentionOptions& block) {
                         const PartialAttention part = partial_attention(
                             device_, run.q, k.slice(-3, rows), v.slice(-3, rows), block);
                         run.sum = run.sum.out ? merge_attention(device_, run.sum, part) : part;
                       });
    }
  }

  /// After at least one `add`.
  PartialAttention result() const {
    std::vector<PartialAttention> sums;
    for (const Run& run : runs_) {
      sums.push_back(run.sum.out ? run.sum
                                 : partial_attention(device_, run.q, no_keys_, no_keys_, options_));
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
  Tensor no_keys_;  // For queries that never see one.
};

/// The layout of `x` when rank r holds the tokens at `positions[r]`.
inline Layout layout_of_tokens(const Tensor& x, const std::vector<Ranges>& positions) {
  Index extent = 0;
  for (const Ranges& share : positions) extent = std::max(extent, extent_of(share));
  return Layout(x.shape().with(-3, extent)).split(-3, positions);
}

/// Starts sending `kv` to the rank `distance` on, and receiving those of the `positions`.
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

/// Calls `visit(turn, portion, k, v, positions)` with each rank's keys and values in turn, this
/// rank's first. `portions` holds a k and a v for each of some runs of heads. A portion of the next
/// block travels while those before it are used.
template <Communicator Comm, class Visit>
void pass_round(const Comm& comm, std::vector<Tensors> portions, const std::vector<Ranges>& keys,
                Visit visit) {
  const int ranks = comm.size();
  const auto held_at = [&](int turn) { return at(keys, (comm.rank() + ranks - turn) % ranks); };
  const Layout layout = layout_of_tokens(portions[0][0], keys);
  const std::array moves{Move{portions[0][0], layout, layout},
                         Move{portions[0][1], layout, layout}};
  const Call call = describe_moves("ring_attention", moves, Reduction::sum);
  for (const Move& move : moves)
    require_input(comm, move, layout.local_shape(comm.rank()), call.name());
  check_agreement(comm, call);

  std::vector<std::optional<Shift<Comm>>> next(portions.size());
  for (int turn = 0; turn < ranks; ++turn) {
    for (std::size_t portion = 0; portion < portions.size(); ++portion) {
      Tensors& kv = portions[portion];
      if (auto arriving = std::exchange(next[portion], {})) kv = arriving->wait();
      if (turn + 1 < ranks) next[portion].emplace(shift_keys(comm, call, 1, kv, held_at(turn + 1)));
      visit(turn, portion, kv[0], kv[1], held_at(turn));
    }
  }
}

template <Communicator Comm>
PartialAttention attend_round(const Comm& comm, const Tensors& qkv, const Ranges& queries,
                              const std::vector<Ranges>& keys, const AttentionOptions& options,
                              Index most_portions) {
  const auto& device = comm.device();
  const Index count = std::max<Index>(std::min(qkv[1].size(-2), most_portions), 1);
  std::vector<AttentionAccumulator<typename Comm::Device>> sums;
  std::vector<Tensors> portions;
  if (count == 1) {
    sums.emplace_back(device, qkv[0], queries, options);
    portions.push_back({qkv[1], qkv[2]});
  }
  for (Index i = 0; count > 1 && i < count; ++i) {
    const HeadShare all =
        options.heads ? *options.heads : all_heads(qkv[0].size(-2), qkv[1].size(-2));
    const HeadShare heads = all.portion(i, count);
    const Range kv = heads.kv().shifted(-all.kv().start);
    sums.emplace_back(device, qkv[0].slice(-2, heads.query.shifted(-all.query.start)), queries,
                      AttentionOptions{options.mask, options.scale, heads});
    portions.push_back({qkv[1].slice(-2, kv), qkv[2].slice(-2, kv)});
  }
  pass_round(comm, portions, keys, [&](int /*turn*/, std::size_t portion, const auto&... block) {
    sums[portion].add(block...);
  });
  std::vector<PartialAttention> results;
  for (const auto& sum : sums) results.push_back(sum.result());
  return joined(device, results, -2);
}

/// The keys go round again, and each block's gradients go home while the next is worked on.
template <Communicator Comm>
Tensors ring_gradients(const Comm& comm, const Tensors& qkv, const QueryGradients& outputs,
                       const Ranges& queries, const std::vector<Ranges>& keys,
                       const AttentionOptions& options) {
  const auto& device = comm.device();
  Tensors total{zeros(device, qkv[0].shape()), {}, {}};
  std::optional<Shift<Comm>> homeward;
  const auto collect = [&] {
    if (!homeward) return;
    const Tensors d = homeward->wait();
    const std::array sums{Transfer{total[1], {total[1], d[0]}},
                          Transfer{total[2], {total[2], d[1]}}};
    device.transfer(sums, Reduction::sum);
  };
  const auto differentiate = [&](int turn, std::size_t /*portion*/, const Tensor& k,
                                 const Tensor& v, const Ranges& held) {
    const Tensor d_k = zeros(device, k.shape());
    const Tensor d_v = zeros(device, v.shape());
    for_each_range(queries, [&](Range positions, Range own) {
      for_each_visible(
          device, positions, held, options, [&](Range rows, const AttentionOptions& block) {
            outputs.add_to({total[0].slice(-3, own), d_k.slice(-3, rows), d_v.slice(-3, rows)},
                           device,
                           attention_problem(device, qkv[0].slice(-3, own), k.slice(-3, rows),
                                             v.slice(-3, rows), block),
                           own);
          });
    });
    if (turn == 0) return void(total = {total[0], d_k, d_v});
    collect();
    const Call call("the gradient of ring_attention", d_k.shape(), d_k.dtype());
    homeward.emplace(shift_keys(comm, call, -turn, {d_k, d_v}, at(keys, comm.rank())));
  };
  pass_round(comm, {Tensors{qkv[1], qkv[2]}}, keys, differentiate);
  collect();
  return total;
}

}  // namespace detail

/// This rank's queries over every rank's keys. Rank r holds the queries at the positions
/// `queries[r]` and the keys at `keys[r]`, any of which may be empty. Keys and values travel round
/// the ring, the next block while this one is used, in up to `portions` runs of KV heads. All ranks
/// must call it.
template <Communicator Comm>
PartialAttention ring_attention(const Comm& comm, const Tensor& q, const Tensor& k, const Tensor& v,
                                const std::vector<Ranges>& queries, const std::vector<Ranges>& keys,
                                const AttentionOptions& options = {}, Index portions = 1) {
  const int ranks = comm.size();
  detail::require(std::ssize(queries) == ranks && std::ssize(keys) == ranks, queries.size(),
                  " query shares and ", keys.size(), " key shares were given for ", ranks,
                  " ranks");
  const Ranges& own = detail::at(queries, comm.rank());
  const PartialAttention result = detail::attend_round(
      comm, {q.detached(), k.detached(), v.detached()}, own, keys, options, portions);
  const auto backward = [=](const Tensors& d) {
    // Rounded as `attention` rounds its output, so that a ring gives the gradients of one rank.
    const PartialAttention rounded{cast(comm.device(), result.out, q.dtype()), result.log_sum_exp};
    return detail::ring_gradients(comm, {q, k, v},
                                  detail::QueryGradients::of(comm.device(), rounded, d, q.dtype()),
                                  own, keys, options);
  };
  const Tensors both = record({result.out, result.log_sum_exp}, {q, k, v}, backward, IfUnused::run);
  return {both[0], both[1]};
}

namespace detail {

struct HeldKeys {
  Tensor k;
  Tensor v;
  Ranges positions;
};

/// As `ring_attention`, but the queries travel and each rank's keys stay: far fewer bytes when a
/// few new tokens attend to a long cache.
template <Communicator Comm>
PartialAttention attend_where_keys_are(const Comm& comm, const Tensor& q,
                                       const std::vector<Ranges>& queries,
                                       const std::vector<HeldKeys>& own_keys,
                                       const AttentionOptions& options) {
  const Layout shared = layout_of_tokens(q, queries);
  const Tensor all =
      redistribute(comm, {q, shared, Layout(shared.shape())}, Reduction::sum, "gather_queries");
  AttentionAccumulator sum(comm.device(), all, {{0, all.size(-3)}}, options);
  for (const HeldKeys& keys : own_keys) sum.add(keys.k, keys.v, keys.positions);

  // Each rank's results are one index of a new first dimension, which the queries' owners collect.
  const auto to_owners = [&](const Tensor& part, int dim) {
    const Tensor mine = part.with_batch();
    const Shape whole = mine.shape().with(0, comm.size());
    return Move{mine, Layout(whole).split(0, even_shares(comm, comm.size())),
                Layout(whole).split(dim, queries)};
  };
  const PartialAttention local = sum.result();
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
