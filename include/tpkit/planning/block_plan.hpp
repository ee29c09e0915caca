#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/ops/delta_chunk.hpp"
#include "tpkit/planning/block_messages.hpp"
#include "tpkit/planning/block_share.hpp"

namespace tpkit::detail {

/// One kind of block, divided over the ranks of a stage.
class BlockPlan {
 public:
  /// A rank of any stage.
  struct Member {
    Index tp;
    HeadShare heads;
    BlockShare share;
  };

  /// `timesteps` is the number whose modulation a pass computes.
  BlockPlan(const ModelOutline& model, const BlockOutline& sizes, const Plan& plan,
            const Workload& work, double timesteps)
      : block(sizes), widths_(widths_of(sizes, work.exact)) {
    cut_over_tp(model, plan, work);
    cut_tokens(model, plan, work, timesteps);
  }

  BlockOutline block;
  std::vector<Column> columns;  ///< One for each tp member.
  std::vector<Member> members;
  Index tokens_in_two_runs = 0;  ///< Those of the sp members whose tokens are not consecutive.

 private:
  /// The heads as they travel to the ranks that mix them.
  struct Widths {
    Index kv_heads;
    double query;
    double key_value;  // The mean of the two.
    double result;
  };

  static Widths widths_of(const BlockOutline& block, bool exact) {
    const double key = real(block.head_dim);
    const double value = real(block.value_dim);
    // A delta net's "queries" are its values and two gates, and its "keys and values" q and k.
    if (block.mixer == MixerKind::delta_net) return {block.kv_heads, value + 2, key, value};
    if (block.mixer == MixerKind::attention || !exact)
      return {block.kv_heads, key, (key + value) / 2, value};
    const double latent = real(block.latent_rank);
    return {1, latent + real(block.rotated_dim), latent + real(block.rotated_dim) / 2, latent};
  }

  void cut_over_tp(const ModelOutline& model, const Plan& plan, const Workload& work) {
    const std::vector<HeadShare> heads = plan.tp_heads(all_heads(block.heads, widths_.kv_heads),
                                                       block.value_dim, block.head_alignment);
    const Ranges features = plan.features(block.features, block.feature_alignment);
    const Ranges vocabulary = weighted_ranges(model.vocabulary, plan.weights("tp"));
    const Ranges modulations = plan.features(model.modulations);
    const Ranges outputs = plan.features(model.hidden);
    for (std::size_t i = 0; i < heads.size(); ++i) {
      Column column{attention_route(plan, {heads[i], work.tokens, /*cached*/ false, work.exact}),
                    plan.sp_heads(heads[i]),
                    features[i],
                    vocabulary[i].size(),
                    modulations[i].size(),
                    outputs[i].size()};
      if (block.mixer != MixerKind::attention || block.output_gate) column.route.by_queries = false;
      if (block.mixer == MixerKind::delta_net) column.route.portions = {column.sp_heads};
      for (const HeadShare share : column.sp_heads) column.group_kv_heads += share.kv().size();
      columns.push_back(std::move(column));
    }
  }

  /// The KV heads of an sp `member` divided by those of its longest chunk: an effective chunk
  /// count.
  static double portions_by_longest(const Column& column, std::size_t member) {
    Index longest = 0;
    for (const HeadPortion& runs : column.route.portions)
      longest = std::max(longest, runs[member].kv().size());
    return longest == 0 ? 1 : real(column.sp_heads[member].kv().size()) / real(longest);
  }

  /// `BlockShare::prepared`, for a tp member with so many heads.
  double prepared(double heads, double kv_heads) const {
    if (block.mixer == MixerKind::delta_net) return 0;
    if (block.mixer == MixerKind::attention)
      return heads * widths_.query + kv_heads * widths_.key_value;
    return heads * real(block.head_dim - block.rotated_dim + block.value_dim) +
           real(block.latent_rank + 2 * block.rotated_dim);
  }

  /// Computes the token counts that `Plan::tokens` would give, for all ranks at once.
  void cut_tokens(const ModelOutline& model, const Plan& plan, const Workload& work,
                  double timesteps) {
    const std::vector<double> tp = plan.weights("tp");
    const std::vector<double> sp = plan.weights("sp");
    const std::vector<double> of_ring = plan.weights("ring");
    const Ranges ring = weighted_ranges(work.tokens, of_ring);
    members.reserve(tp.size() * sp.size() * ring.size());
    for (std::size_t r = 0; r < ring.size(); ++r) {
      const Ranges gathered = weighted_ranges(ring[r].size(), sp);
      for (std::size_t s = 0; s < sp.size(); ++s) {
        const Index turn = ring[r].size() - ring[r].size() / 2;  // Zigzag's turning point.
        if (r + 1 < ring.size() && gathered[s].start < turn && turn < gathered[s].stop) {
          tokens_in_two_runs += gathered[s].size();
        }
        const Ranges own = weighted_ranges(gathered[s].size(), tp);
        for (Index t = 0; t < std::ssize(tp); ++t) {
          const Column& column = at(columns, t);
          const HeadShare heads = column.sp_heads[s];
          const double projected = real(column.route.heads.query.size());
          const double projected_kv = real(column.route.heads.kv().size());
          const double per_token = projected * block.per_head(model.hidden) +
                                   projected_kv * block.per_kv_head(model.hidden);
          const Index inputs = (block.query_rank > 0 ? block.query_rank : model.hidden) +
                               block.latent_rank + block.rotated_dim;
          members.push_back(
              {t,
               heads,
               {.tp = real(std::ssize(tp)),
                .sp = real(std::ssize(sp)),
                .ring = real(std::ssize(ring)),
                .total = real(work.tokens),
                .ringed = real(ring[r].size()),
                .gathered = real(gathered[s].size()),
                .own = real(at(own, t).size()),
                .next_ringed = real(ring[(r + 1) % ring.size()].size()),
                .projected_q = projected * widths_.query,
                .projected_kv = projected_kv * widths_.key_value,
                .q = real(heads.query.size()) * widths_.query,
                .kv = real(heads.kv().size()) * widths_.key_value,
                .group_kv = real(column.group_kv_heads) * widths_.key_value,
                .portions = portions_by_longest(column, s),
                .hidden = real(model.hidden),
                .features = real(column.features.size()),
                .modulations = timesteps * real(column.modulations),
                .element = real(size_of(model.dtype)),
                .mlp_inputs = block.gated ? 2.0 : 1.0,
                .context = model.cross_attention ? real(work.context) : 0,
                .spanning_norms = model.norms_span_heads && block.mixer == MixerKind::attention,
                .mlp_chunks = real(mlp_chunks(gathered[s].size(), std::ssize(tp))),
                .exact = work.exact,
                .outputs = real(column.outputs),
                .all_q = real(block.heads * block.value_dim),
                .all_features = real(block.features),
                .head_dim = real(block.head_dim),
                .by_queries = column.route.by_queries,
                .has_mlp = block.features > 0,
                .projected_result = projected * widths_.result,
                .result = real(heads.query.size()) * widths_.result,
                .inner = projected * real(block.value_dim),
                .gate = block.output_gate ? projected * real(block.value_dim) : 0,
                .mixer_inputs = real(inputs),
                .prepared = prepared(projected, projected_kv),
                .projecting = real(gathered[s].size()) * per_token +
                              real(at(own, t).size()) * block.undivided(model.hidden)}});
          if (block.mixer == MixerKind::delta_net)
            add_recurrence(members.back(), split_heads(heads, of_ring), r);
        }
      }
    }
  }

  /// The ring divides the member's heads into `shares`, of which it gets number `own`.
  void add_recurrence(Member& member, const std::vector<HeadShare>& shares, std::size_t own) const {
    const auto inputs_of = [&](HeadShare heads) {
      return real(heads.query.size()) * widths_.query +
             2 * real(heads.kv().size()) * widths_.key_value;
    };
    BlockShare& share = member.share;
    member.heads = shares[own];
    const double heads = real(member.heads.query.size());
    const double inputs = inputs_of(member.heads);
    double sent = (share.total - share.ringed) * heads * widths_.result - share.ringed * inputs;
    for (const HeadShare other : shares) sent += share.ringed * inputs_of(other);
    const Index per_token =
        3 * block.head_dim * block.value_dim + delta_chunk * (2 * block.head_dim + block.value_dim);
    share.recurrence = {share.total * heads * real(per_token), sent * share.element,
                        share.total * (inputs * (share.ring > 1 ? 4 + share.element : 4) +
                                       heads * widths_.result * 4)};
    if (share.sp > 1)
      share.recurrence->held +=
          share.gathered * (share.projected_q + 2 * share.projected_kv) * share.element;
  }

  Widths widths_;
};

}  // namespace tpkit::detail
