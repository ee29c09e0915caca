#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/layers/attention_route.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/runtime/outline.hpp"

namespace tpkit::detail {

/// Counts the messages that ranks send in a block, agreement checks included. It mirrors the layers
/// step by step, and tests compare its counts with those of the real layers.
class BlockMessages {
 public:
  /// What decides the count, beside the model and the plan.
  struct Pass {
    Index tokens;
    Index context;
    bool modulates;  ///< Whether a block computes its modulation in this pass.
    bool exact;
  };

  BlockMessages(const ModelOutline& model, const Plan& plan, const Pass& pass)
      : model_(model),
        mesh_(plan.mesh()),
        pass_(pass),
        tp_(plan.weights("tp")),
        sp_(plan.weights("sp")),
        heads_(plan.tp_heads(all_heads(model.heads, model.kv_heads), model.head_dim,
                             model.head_alignment)),
        features_(plan.features(model.features, model.feature_alignment)),
        outputs_(plan.features(model.hidden)),
        modulations_(plan.features(model.modulations)),
        ring_(weighted_ranges(pass.tokens, plan.weights("ring"))),
        full_blocks_(portions_in(ring_, 1)),
        cuts_(RowCuts::of(
            pass.tokens / (mesh_.ranks() / mesh_.size("pp")) / MeshOptions{}.overlap_rows, false)) {
    for (const HeadShare share : heads_)
      routes_.push_back(attention_route(plan, {share, pass.tokens, false, pass.exact}));
  }

  /// The messages that `rank` sends in one block. If not `has_mlp`, the MLP or experts are left
  /// out.
  Index sent_by(int rank, bool has_mlp) const {
    const int t = mesh_.coordinate(rank, "tp");
    const int s = mesh_.coordinate(rank, "sp");
    const int r = mesh_.coordinate(rank, "ring");
    const Ranges gathered = weighted_ranges(at(ring_, r).size(), sp_);
    return over_tp(t, weighted_ranges(at(gathered, s).size(), tp_), has_mlp) +
           to_attend(at(routes_, t), s, r, gathered);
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
    if (!pass_.exact) return first + portions_of_others(own, t, std::max<Index>(cuts_.sum, 1));
    return first + to_gather(total_length(own) * inner.size()) +
           (at(outputs_, t).empty() ? 0 : portions_of_others(own, t, 1));
  }

  /// The messages of the norms of q and k, over `queries` and `keys` tokens respectively.
  Index by_norms(int t, Index queries, Index keys) const {
    if (!model_.norms_span_heads) return 0;
    if (!pass_.exact) {
      return all_reduce_messages(4 * queries, mesh_.size("tp")) +
             all_reduce_messages(4 * keys, mesh_.size("tp"));
    }
    return to_gather(queries * at(heads_, t).query.size()) +
           to_gather(keys * at(heads_, t).owned_kv().size());
  }

  Index over_tp(int t, const Ranges& own, bool has_mlp) const {
    const Index gathered = total_length(own);
    const Index attention = around_pair(t, own, at(heads_, t).query);
    Index messages = attention + by_norms(t, gathered, gathered);
    // A reduce-scatter that overlaps with attention skips the agreement check.
    if (at(routes_, t).by_queries) messages -= agreement_messages(mesh_.size("tp"));
    if (model_.cross_attention) messages += attention + by_norms(t, gathered, pass_.context);
    if (pass_.modulates && model_.modulations > 0)
      messages += to_gather(at(modulations_, t).size());
    const Index chunks = has_mlp ? mlp_chunks(gathered, std::ssize(own)) : 0;
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      Ranges rows;
      for (const Range share : own)
        rows.push_back({0, (share.size() + chunks - 1 - chunk) / chunks});
      messages += around_pair(t, rows, at(features_, t));
    }
    return messages;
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
  MeshShape mesh_;
  Pass pass_;
  std::vector<double> tp_;
  std::vector<double> sp_;
  std::vector<HeadShare> heads_;
  Ranges features_;
  Ranges outputs_;
  Ranges modulations_;
  Ranges ring_;
  Index full_blocks_;  // The number of non-empty blocks in the ring.
  RowCuts cuts_;
  std::vector<AttentionRoute> routes_;  // One for each tp member.
};

}  // namespace tpkit::detail
