#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/layers/attention_route.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/planning/costs.hpp"
#include "tpkit/runtime/outline.hpp"

namespace tpkit::detail {

/// What the ranks at one tp coordinate hold.
struct Column {
  AttentionRoute route;
  std::vector<HeadShare> sp_heads;
  Range features;
  Index vocabulary;
  Index modulations;
  Index outputs;  // Output features of the down projections, if sharded by output.
  Index group_kv_heads = 0;
};

/// Counts the messages that ranks send in a block, agreement checks included. It mirrors the layers
/// step by step, and tests compare its counts with those of the real layers.
class BlockMessages {
 public:
  /// `columns` has one for each tp member. All the arguments but `plan` must outlive this.
  BlockMessages(const ModelOutline& model, const BlockOutline& block, const Plan& plan,
                const Workload& work, const std::vector<Column>& columns)
      : model_(model),
        block_(block),
        work_(work),
        columns_(columns),
        mesh_(plan.mesh()),
        tp_(plan.weights("tp")),
        sp_(plan.weights("sp")),
        ring_weights_(plan.weights("ring")),
        ring_(weighted_ranges(work.tokens, ring_weights_)),
        full_blocks_(portions_in(ring_, 1)),
        cuts_(RowCuts::of(portions_of_rows(work.tokens, mesh_.ranks() / mesh_.size("pp"),
                                           MeshOptions{}.overlap_rows),
                          /*in_waves*/ false)) {}

  /// The messages that `rank` sends in one block, besides those of routed experts.
  Index sent_by(int rank) const {
    const int t = mesh_.coordinate(rank, "tp");
    const int s = mesh_.coordinate(rank, "sp");
    const int r = mesh_.coordinate(rank, "ring");
    const Ranges gathered = weighted_ranges(at(ring_, r).size(), sp_);
    const Column& column = at(columns_, t);
    const Index around = over_tp(t, weighted_ranges(at(gathered, s).size(), tp_));
    if (block_.mixer != MixerKind::delta_net)
      return around + to_attend(column.route, s, r, gathered);
    return around + to_recur(column.sp_heads, gathered, s) +
           to_recur(split_heads(at(column.sp_heads, s), ring_weights_), ring_, r);
  }

 private:
  /// The number of non-empty chunks, if each of `shares` is cut into `cuts` chunks.
  static Index portions_in(std::span<const Range> shares, Index cuts) {
    Index portions = 0;
    for (const Range share : shares) portions += std::min(share.size(), cuts);
    return portions;
  }

  static Index portions_of_others(const Ranges& shares, int own, Index cuts) {
    return portions_in(shares, cuts) - std::min(at(shares, own).size(), cuts);
  }

  /// The messages of an all-gather over tp in `cuts` chunks, where this rank gives `elements`.
  Index to_gather(Index elements, Index cuts = 1) const {
    return agreement_messages(mesh_.size("tp")) + std::min(elements, cuts) * (mesh_.size("tp") - 1);
  }

  /// The messages around a pair of linears, between which this rank has `inner` features or heads.
  Index around_pair(int t, const Ranges& own, Range inner) const {
    const Index first = to_gather(at(own, t).size(), std::max<Index>(cuts_.gather, 1)) +
                        agreement_messages(mesh_.size("tp"));
    if (!work_.exact) return first + portions_of_others(own, t, std::max<Index>(cuts_.sum, 1));
    return first + to_gather(total_length(own) * inner.size()) +
           (at(columns_, t).outputs == 0 ? 0 : portions_of_others(own, t, 1));
  }

  /// The messages of the norms of q and k, over `queries` and `keys` tokens respectively.
  Index by_norms(int t, Index queries, Index keys) const {
    if (!model_.norms_span_heads || block_.mixer != MixerKind::attention) return 0;
    if (!work_.exact) {
      return all_reduce_messages(4 * queries, mesh_.size("tp")) +
             all_reduce_messages(4 * keys, mesh_.size("tp"));
    }
    return to_gather(queries * at(columns_, t).route.heads.query.size()) +
           to_gather(keys * at(columns_, t).route.heads.owned_kv().size());
  }

  Index over_tp(int t, const Ranges& own) const {
    const Index gathered = total_length(own);
    const Index attention = around_pair(t, own, at(columns_, t).route.heads.query);
    Index messages = attention + by_norms(t, gathered, gathered);
    // A reduce-scatter that overlaps with attention skips the agreement check.
    if (at(columns_, t).route.by_queries) messages -= agreement_messages(mesh_.size("tp"));
    if (block_.mixer == MixerKind::latent_attention) messages += to_gather(at(own, t).size());
    if (model_.cross_attention) messages += attention + by_norms(t, gathered, work_.context);
    if (work_.steps == 0 && model_.modulations > 0)  // A clip computes its modulation beforehand.
      messages += to_gather(at(columns_, t).modulations);
    const Index chunks = block_.features > 0 ? mlp_chunks(gathered, std::ssize(own)) : 0;
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      Ranges rows;
      for (const Range share : own)
        rows.push_back({0, (share.size() + chunks - 1 - chunk) / chunks});
      messages += around_pair(t, rows, at(columns_, t).features);
    }
    return messages;
  }

  /// A delta net's messages along an axis whose members have those `heads` and `tokens`: five
  /// tensors go out, and one comes back.
  static Index to_recur(const std::vector<HeadShare>& heads, const Ranges& tokens, int own) {
    const auto has_any = [](HeadShare share) { return !share.query.empty(); };
    const Index others = std::ranges::count_if(heads, has_any) - (has_any(at(heads, own)) ? 1 : 0);
    return Index{2} * agreement_messages(static_cast<int>(heads.size())) +
           (at(tokens, own).empty() ? 0 : 5 * others) +
           (has_any(at(heads, own)) ? portions_of_others(tokens, own, 1) : 0);
  }

  /// The messages over sp and round the ring.
  Index to_attend(const AttentionRoute& route, int s, int r, const Ranges& gathered) const {
    if (sp_.size() == 1) return round_ring(route, r, route.heads);
    Index messages =
        Index{agreement_messages(mesh_.size("sp"))} * (route.portions.size() == 1 ? 2 : 1);
    for (const HeadPortion& runs : route.portions) {
      const HeadShare own = at(runs, s);
      const Index others =
          std::ranges::count_if(runs, [](HeadShare run) { return !run.query.empty(); }) -
          (own.query.empty() ? 0 : 1);
      if (!at(gathered, s).empty()) messages += 3 * others;
      if (!own.query.empty()) messages += portions_of_others(gathered, s, 1);
      messages += round_ring(route, r, own);
    }
    return messages;
  }

  Index round_ring(const AttentionRoute& route, int r, HeadShare heads) const {
    const int ring = mesh_.size("ring");
    const Index blocks = route.keys == KeyAccess::gathered
                             ? (at(ring_, r).empty() ? 0 : ring - 1)
                             : full_blocks_ - (at(ring_, (r + 1) % ring).empty() ? 0 : 1);
    return agreement_messages(ring) + 2 * std::min(heads.kv().size(), route.ring_portions) * blocks;
  }

  const ModelOutline& model_;
  const BlockOutline& block_;
  const Workload& work_;
  const std::vector<Column>& columns_;
  MeshShape mesh_;
  std::vector<double> tp_;
  std::vector<double> sp_;
  std::vector<double> ring_weights_;
  Ranges ring_;
  Index full_blocks_;  // The number of non-empty blocks in the ring.
  RowCuts cuts_;
};

}  // namespace tpkit::detail
