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
      // So that queries which never see a key still get a result.
      if (!run.sum.out) run.sum = attend_run(run, k.slice(-3, {}), v.slice(-3, {}), 0);
      for_each_range(positions, [&](Range keys, Range rows) {
        const AttentionMask& mask = options_.mask;
        if (keys.empty() ||
            (mask.causal && mask.key_offset + keys.start >= mask.query_offset + run.positions.stop))
          return;
        run.sum = merge(device_, run.sum,
                        attend_run(run, k.slice(-3, rows), v.slice(-3, rows), keys.start));
      });
    }
  }

  /// After at least one `add`.
  PartialAttention result() const {
    if (runs_.size() == 1) return runs_[0].sum;
    std::vector<Tensor> outs;
    std::vector<Tensor> logs;
    for (const Run& run : runs_) {
      outs.push_back(run.sum.out);
      logs.push_back(run.sum.log_sum_exp);
    }
    return {concatenate(device_, outs, -3), concatenate(device_, logs, -2)};
  }

 private:
  struct Run {
    Range positions;
    Tensor q;
    PartialAttention sum{};
  };

  PartialAttention attend_run(const Run& run, const Tensor& k, const Tensor& v,
                              Index first_key) const {
    AttentionOptions options = options_;
    options.mask.query_offset += run.positions.start;
    options.mask.key_offset += first_key;
    return partial_attention(device_, run.q, k, v, options);
  }

  D device_;
  AttentionOptions options_;
  std::vector<Run> runs_;
};

/// The layout of `x` along `dim` when rank r holds the positions of rank r - `turns`.
inline Layout rotated_layout(const Tensor& x, int dim, std::vector<Ranges> positions, int turns) {
  Index extent = 0;
  for (const Ranges& share : positions) extent = std::max(extent, extent_of(share));
  std::rotate(positions.begin(), positions.end() - turns, positions.end());
  return Layout(x.shape().with(dim, extent)).split(dim, std::move(positions));
}

}  // namespace detail

/// This rank's queries over every rank's keys. Rank r holds the queries at the positions
/// `queries[r]` and the keys at `keys[r]`, any of which may be empty. Keys and values travel round
/// the ring, the next block while this one is used. All ranks must call it.
template <Communicator Comm>
PartialAttention ring_attention(const Comm& comm, const Tensor& q, Tensor k, Tensor v,
                                const std::vector<Ranges>& queries, const std::vector<Ranges>& keys,
                                const AttentionOptions& options = {}) {
  const int ranks = comm.size();
  detail::require(std::ssize(queries) == ranks && std::ssize(keys) == ranks, queries.size(),
                  " query shares and ", keys.size(), " key shares were given for ", ranks,
                  " ranks");
  detail::AttentionAccumulator sum(comm.device(), q, detail::at(queries, comm.rank()), options);
  for (int turn = 0; turn < ranks; ++turn) {
    std::optional<Pending<Comm>> next;
    if (turn + 1 < ranks) {
      const Layout from = detail::rotated_layout(k, -3, keys, turn);
      const Layout to = detail::rotated_layout(k, -3, keys, turn + 1);
      next.emplace(comm, std::array{Move{k, from, to}, Move{v, from, to}}, Reduction::sum,
                   "ring_attention");
    }
    sum.add(k, v, detail::at(keys, (comm.rank() + ranks - turn) % ranks));
    if (next) {
      const std::vector<Tensor> arrived = next->wait();
      k = arrived[0];
      v = arrived[1];
    }
  }
  return sum.result();
}

namespace detail {

/// As `ring_attention`, but the queries travel and the keys, at `own_keys`, stay: far fewer bytes
/// when a few new tokens attend to a long cache.
template <Communicator Comm>
PartialAttention attend_where_keys_are(const Comm& comm, const Tensor& q, const Tensor& k,
                                       const Tensor& v, const std::vector<Ranges>& queries,
                                       const Ranges& own_keys, const AttentionOptions& options) {
  const Layout shared = rotated_layout(q, -3, queries, 0);
  const Tensor all =
      redistribute(comm, {q, shared, Layout(shared.shape())}, Reduction::sum, "gather_queries");
  AttentionAccumulator sum(comm.device(), all, {{0, all.size(-3)}}, options);
  sum.add(k, v, own_keys);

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
  for (int rank = 1; rank < comm.size(); ++rank) merged = merge(comm.device(), merged, part(rank));
  return merged;
}

}  // namespace detail
}  // namespace tpkit
