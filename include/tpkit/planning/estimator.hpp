#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/planning/block_messages.hpp"
#include "tpkit/planning/block_share.hpp"
#include "tpkit/planning/exact_training_cost.hpp"
#include "tpkit/planning/experts_cost.hpp"
#include "tpkit/planning/hosts.hpp"
#include "tpkit/runtime/outline.hpp"

// Divides a model over one mesh, and adds up what each rank holds, computes and sends.

namespace tpkit::detail {

inline Index whole_bytes(double bytes) {
  require(bytes < 0x1p62, "a rank would handle ", bytes, " bytes, which overflows 64 bits");
  return static_cast<Index>(std::ceil(bytes));
}

class Estimator {
 public:
  /// `stages` is the model's split into the plan's pipeline stages.
  Estimator(const ModelOutline& model, const Plan& plan, const Workload& work, const Ranges& stages)
      : model_(model), work_(work), mesh_(plan.mesh()), stages_(stages) {
    require(!model.irregular, "cannot plan for a model whose blocks were changed by edit_block");
    require(work.tokens >= 1 && work.timesteps >= 1, "cannot plan for ", work.tokens,
            " tokens and ", work.timesteps, " timesteps");
    require(work.flops > 0 && work.link > 0 && work.latency >= 0,
            "the compute rate and the link speed must be positive and the latency not negative, ",
            "got ", work.flops, ", ", work.link, " and ", work.latency);
    require(work.steps >= 0 && work.fetch > 0, "cannot plan for ", work.steps,
            " steps and a fetch speed of ", work.fetch);
    require(work.ranks_per_host >= 0 && work.network > 0, "cannot plan for ", work.ranks_per_host,
            " ranks on a host and a network speed of ", work.network);
    for (const Axis& axis : mesh_.axes()) {
      require(axis.name == "tp" || axis.name == "sp" || axis.name == "ring" || axis.name == "pp",
              "the mesh has an axis ", printable(axis.name), "; the axes are tp, sp, ring and pp");
    }
    cut_over_tp(plan);
    cut_tokens(plan);
    cut_experts(plan);
  }

  /// Calls `visit` with each rank's cost, in order.
  MeshCost run(const auto& visit) const {
    MeshCost result{mesh_};
    double busiest = 0;
    double all = 0;
    const Hosts hosts(mesh_, work_.ranks_per_host);
    int rank = 0;
    for (const Range stage : stages_) {
      const Range blocks = intersect(stage, {1, model_.blocks() + 1}).shifted(-1);
      const StageWeights weights = weights_of(stage, blocks);
      const double seen = share_of_keys_seen(blocks);
      const Index mixtures = mixtures_among(blocks);
      double slowest = 0;
      double longest_sending = 0;
      double most_fetched = 0;
      const double tables = real(blocks.size()) * modulation_of_clip();
      for (const Member& member : members_) {
        const BlockShare& share = member.share;
        const Column& column = at(columns_, member.tp);
        const BlocksCost of_blocks =
            cost_of_blocks(hosts, rank, blocks.size() - mixtures, mixtures, seen);
        const double active = activations(share, stage, of_blocks.peak);
        const auto bytes_of = [&](const WeightBytes& bytes) {
          const HeadShare heads = column.route.heads;
          return bytes.whole + bytes.per_head * real(heads.query.size()) +
                 bytes.per_kv_head * real(heads.kv().size()) + bytes.per_feature * share.features +
                 bytes.per_token_id * real(column.vocabulary) +
                 bytes.per_modulation * real(column.modulations) +
                 bytes.per_expert * real(member.mixture.experts);
        };
        // Weights fetched before the blocks run count only by how far they raise the peak.
        const double fetched =
            std::max({bytes_of(weights.two_blocks), bytes_of(weights.two_modulations) - active,
                      bytes_of(weights.two_input_blocks) - active - tables});
        const auto per_block = [&](double bytes) {
          return blocks.empty() ? 0 : whole_bytes(bytes / real(blocks.size()));
        };
        const RankCost cost{static_cast<Index>(share.own),
                            blocks.empty() ? HeadShare{} : member.heads,
                            mixtures == blocks.size() ? Range{} : column.features,
                            blocks,
                            whole_bytes(bytes_of(weights.resident) + fetched),
                            whole_bytes(active),
                            per_block(of_blocks.sent),
                            whole_bytes(tables),
                            per_block(of_blocks.far),
                            0,
                            mixtures == 0 ? 0 : member.mixture.experts};
        visit(cost);
        const double head =
            is_last(stage) ? 2 * share.gathered * share.hidden * real(column.vocabulary) : 0;
        const double arithmetic = of_blocks.arithmetic + head;
        const double handed_on = is_last(stage) ? 0 : share.rows();
        slowest = std::max(slowest, arithmetic);
        all += arithmetic;
        const double sent = of_blocks.sent + handed_on;
        const double leaving =
            of_blocks.far + (hosts.together(rank, rank + std::ssize(members_)) ? 0 : handed_on);
        longest_sending =
            std::max(longest_sending, (sent - leaving) / work_.link + leaving / work_.network);
        ++rank;
        result.memory = std::max(result.memory,
                                 cost.weight_bytes + cost.modulation_bytes + cost.activation_bytes);
        most_fetched = std::max(most_fetched, bytes_of(weights.each_pass));
        result.sent_per_block = std::max(result.sent_per_block, cost.sent_per_block);
      }
      const Index exchanges = (blocks.size() - mixtures) * exchanges_per_block(true) +
                              mixtures * exchanges_per_block(false) + (is_last(stage) ? 0 : 1);
      result.seconds +=
          std::max(slowest / work_.flops + longest_sending + real(exchanges) * work_.latency,
                   most_fetched / work_.fetch);
      busiest = std::max(busiest, slowest);
    }
    result.imbalance = busiest * mesh_.ranks() / all;
    result.fits = real(result.memory) <= work_.memory;
    return result;
  }

  const std::vector<Column>& columns() const { return columns_; }

  /// A `RankCost::sent_in_training`, for a rank that has blocks.
  std::optional<Index> sent_in_training(const Plan& plan, int rank) const {
    if (!work_.exact || model_.vocabulary == 0 || !model_.experts.blocks.empty()) return {};
    const Index number = rank % std::ssize(members_);
    const Member& member = at(members_, number);
    const Index peer = number / mesh_.size("tp");
    return whole_bytes(ExactTrainingCost(member.share, plan, at(columns_, member.tp).route.heads,
                                         peer % mesh_.size("sp"), peer / mesh_.size("sp"))
                           .sent());
  }

  /// The messages that `rank` sends per block, averaged over the non-empty range `blocks`.
  Index messages_per_block(const BlockMessages& messages, int rank, Range blocks) const {
    const Index mixtures = mixtures_among(blocks);
    const Index dense = messages.sent_by(rank, true);
    if (mixtures == 0) return dense;
    const Index mixture =
        messages.sent_by(rank, false) + at(members_, rank % std::ssize(members_)).mixture.messages;
    return ceil_div((blocks.size() - mixtures) * dense + mixtures * mixture, blocks.size());
  }

 private:
  /// A stage's weights. A rank holds at most two offloaded blocks of each kind at a time.
  struct StageWeights {
    WeightBytes resident{};
    WeightBytes two_blocks{};
    WeightBytes two_modulations{};
    WeightBytes two_input_blocks{};
    WeightBytes each_pass{};  ///< The blocks that are fetched.
  };

  /// A rank of any stage.
  struct Member {
    Index tp;
    HeadShare heads;
    BlockShare share;
    ExpertsCost mixture{};
  };

  /// What all the blocks of a stage cost one rank.
  struct BlocksCost {
    double arithmetic = 0;
    double sent = 0;
    double far = 0;                ///< The part of `sent` that goes to other hosts.
    std::optional<double> peak{};  ///< Absent if the stage has no blocks.
  };

  Index mixtures_among(Range blocks) const {
    return std::ranges::count_if(model_.experts.blocks,
                                 [&](Index block) { return blocks.contains(block); });
  }

  BlocksCost cost_of_blocks(const Hosts& hosts, int rank, Index dense, Index mixtures,
                            double seen) const {
    const Member& member = at(members_, rank % std::ssize(members_));
    const BlockShare& share = member.share;
    BlocksCost cost;
    if (dense > 0) {
      cost = {real(dense) * share.arithmetic(seen), real(dense) * share.sent(),
              real(dense) * hosts.leaving(rank, share), share.peak()};
    }
    if (mixtures == 0) return cost;
    const BlockShare rest = share.without_mlp();
    const double far = hosts.far_along(mesh_, expert_axes(work_.experts), rank);
    cost.arithmetic += real(mixtures) * (rest.arithmetic(seen) + member.mixture.arithmetic);
    cost.sent += real(mixtures) * (rest.sent() + member.mixture.sent);
    cost.far += real(mixtures) * (hosts.leaving(rank, rest) + far * member.mixture.sent);
    // Three activations: the block's input, the residual after attention, and that residual's norm.
    cost.peak =
        std::max({cost.peak.value_or(0), rest.peak(), 3 * share.rows() + member.mixture.peak});
    return cost;
  }

  void cut_experts(const Plan& plan) {
    std::vector<double> tokens;
    for (const Member& member : members_) tokens.push_back(member.share.own);
    const std::vector<ExpertsCost> costs =
        experts_costs(model_, plan, work_.experts, tokens, work_.exact);
    for (std::size_t rank = 0; rank < costs.size(); ++rank) members_[rank].mixture = costs[rank];
  }

  void cut_over_tp(const Plan& plan) {
    const std::vector<HeadShare> heads = plan.tp_heads(all_heads(model_.heads, model_.kv_heads),
                                                       model_.head_dim, model_.head_alignment);
    const Ranges features = plan.features(model_.features, model_.feature_alignment);
    const Ranges vocabulary = weighted_ranges(model_.vocabulary, plan.weights("tp"));
    const Ranges modulations = plan.features(model_.modulations);
    const Ranges outputs = plan.features(model_.hidden);
    for (std::size_t i = 0; i < heads.size(); ++i) {
      Column column{attention_route(plan, {heads[i], work_.tokens, /*cached*/ false, work_.exact}),
                    plan.sp_heads(heads[i]),
                    features[i],
                    vocabulary[i].size(),
                    modulations[i].size(),
                    outputs[i].size()};
      for (const HeadShare share : column.sp_heads) column.group_kv_heads += share.kv().size();
      columns_.push_back(std::move(column));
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

  /// Computes the token counts that `Plan::tokens` would give, for all ranks at once.
  void cut_tokens(const Plan& plan) {
    const std::vector<double> tp = plan.weights("tp");
    const std::vector<double> sp = plan.weights("sp");
    const Ranges ring = weighted_ranges(work_.tokens, plan.weights("ring"));
    const auto features = [&](Index heads) { return real(heads) * real(model_.head_dim); };
    members_.reserve(tp.size() * sp.size() * ring.size());
    for (std::size_t r = 0; r < ring.size(); ++r) {
      const Ranges gathered = weighted_ranges(ring[r].size(), sp);
      for (std::size_t s = 0; s < sp.size(); ++s) {
        const Index turn = ring[r].size() - ring[r].size() / 2;  // Zigzag's turning point.
        if (r + 1 < ring.size() && gathered[s].start < turn && turn < gathered[s].stop) {
          tokens_in_two_runs_ += gathered[s].size();
        }
        const Ranges own = weighted_ranges(gathered[s].size(), tp);
        for (Index t = 0; t < std::ssize(tp); ++t) {
          const Column& column = at(columns_, t);
          const HeadShare heads = column.sp_heads[s];
          members_.push_back({t,
                              heads,
                              {.tp = real(std::ssize(tp)),
                               .sp = real(std::ssize(sp)),
                               .ring = real(std::ssize(ring)),
                               .total = real(work_.tokens),
                               .ringed = real(ring[r].size()),
                               .gathered = real(gathered[s].size()),
                               .own = real(at(own, t).size()),
                               .next_ringed = real(ring[(r + 1) % ring.size()].size()),
                               .projected_q = features(column.route.heads.query.size()),
                               .projected_kv = features(column.route.heads.kv().size()),
                               .q = features(heads.query.size()),
                               .kv = features(heads.kv().size()),
                               .group_kv = features(column.group_kv_heads),
                               .portions = portions_by_longest(column, s),
                               .hidden = real(model_.hidden),
                               .features = real(column.features.size()),
                               .modulations = timesteps_of_pass() * real(column.modulations),
                               .element = real(size_of(model_.dtype)),
                               .mlp_inputs = model_.gated ? 2.0 : 1.0,
                               .context = model_.cross_attention ? real(work_.context) : 0,
                               .spanning_norms = model_.norms_span_heads,
                               .mlp_chunks = real(mlp_chunks(gathered[s].size(), std::ssize(tp))),
                               .exact = work_.exact,
                               .outputs = real(column.outputs),
                               .all_q = features(model_.heads),
                               .all_features = real(model_.features),
                               .head_dim = real(model_.head_dim),
                               .by_queries = column.route.by_queries}});
        }
      }
    }
  }

  /// The fraction of (query, key) pairs that is not masked, averaged over `blocks`.
  double share_of_keys_seen(Range blocks) const {
    if (!model_.causal) return 1;
    double hidden = 0;  // A sliding window masks a further, smaller triangle.
    for (Index block = blocks.start; block < std::min(blocks.stop, std::ssize(model_.windows));
         ++block) {
      if (const Index window = at(model_.windows, block); window > 0 && window < work_.tokens)
        hidden += std::pow(1 - real(window) / real(work_.tokens), 2) / real(blocks.size());
    }
    return (1 - hidden) / 2;
  }

  bool is_last(Range stage) const { return stage.stop == std::ssize(model_.pieces); }

  bool is_clip() const { return work_.steps > 0; }

  /// The number of timesteps whose modulation a pass computes.
  double timesteps_of_pass() const { return is_clip() ? 0 : real(work_.timesteps); }

  /// The bytes of one block's modulation for a clip. A step needs each of the three tags at one
  /// timestep, and keyframes add one tag at a second timestep.
  double modulation_of_clip() const {
    return real(work_.steps) * real(model_.modulations) * 4 * (work_.keyframes ? 4.0 / 3 : 1);
  }

  StageWeights weights_of(Range stage, Range blocks) const {
    StageWeights all{.resident = {.whole = model_.on_every_stage}};
    const auto two_of = [](Index count) { return count == 0 ? 0 : std::min(2 / real(count), 1.0); };
    for (Index piece = stage.start; piece < stage.stop; ++piece) {
      WeightBytes bytes = at(model_.pieces, piece);
      if (piece == 0 && model_.input_blocks > 0 && (is_clip() || work_.offload)) {
        // Only blocks are cut by heads and features.
        const WeightBytes cut{.per_head = std::exchange(bytes.per_head, 0),
                              .per_kv_head = std::exchange(bytes.per_kv_head, 0),
                              .per_feature = std::exchange(bytes.per_feature, 0)};
        all.two_input_blocks = cut * two_of(model_.input_blocks);
      }
      if (is_clip()) all.two_modulations.per_modulation += std::exchange(bytes.per_modulation, 0);
      (work_.offload && blocks.contains(piece - 1) ? all.each_pass : all.resident) += bytes;
    }
    all.two_modulations = all.two_modulations * two_of(blocks.size());
    all.two_blocks = all.each_pass * two_of(blocks.size());
    if (model_.tied && stages_.size() == 1)
      all.resident.per_token_id = model_.pieces[0].per_token_id;
    return all;
  }

  Index exchanges_per_block(bool has_mlp) const {
    const Index attentions = model_.cross_attention ? 2 : 1;
    const Index mlps = has_mlp ? 1 : 0;
    const Index gathers = work_.exact ? attentions + mlps : 0;
    const Index routing = !has_mlp && size_along(mesh_, expert_axes(work_.experts)) > 1 ? 3 : 0;
    const Index over_tp = 2 * mlps + attentions * (model_.norms_span_heads ? 4 : 2) + gathers +
                          (model_.modulations > 0 && !is_clip() ? 1 : 0);
    const Index turns = mesh_.size("ring") - 1;
    return routing + (mesh_.size("tp") > 1 ? over_tp : 0) + (mesh_.size("sp") > 1 ? 2 : 0) +
           (work_.exact ? std::min<Index>(turns, 1) : turns);
  }

  /// The peak is in a block, or at the end, when every rank gets the whole result.
  double activations(const BlockShare& share, Range stage, std::optional<double> in_blocks) const {
    const double rows = share.rows();
    const double tables = (2 * share.gathered * real(model_.rotated_pairs) +
                           timesteps_of_pass() * real(model_.modulations)) *
                          4;
    // A later stage keeps the input that it received until it is done.
    const double blocks = in_blocks ? tables + *in_blocks + (stage.start > 0 ? rows : 0) : 0;
    const double result = share.total * real(model_.outputs) * 4;
    if (is_clip()) {
      // The noise and the latents stay live throughout; only the last step's latents are gathered.
      const double latents = 2 * share.own * real(model_.outputs) * 4;
      const double last = is_last(stage) ? tables + rows + 2 * share.own * share.hidden * 4 : 0;
      return latents + std::max({blocks, last, 2 * result});
    }
    double end = stages_.size() > 1 ? 2 * result : 0;
    if (is_last(stage) && model_.vocabulary > 0) {
      // Gathering logits needs a staging buffer, unless they are consecutive whole-vocabulary rows.
      const double buffered =
          share.tp > 1 ? share.total : share.gathered + real(tokens_in_two_runs_);
      end = std::max(end, rows + result + buffered * real(model_.vocabulary) * 4);
    } else if (is_last(stage)) {
      end = std::max(end, rows + 2 * std::max(result, share.own * share.hidden * 4));
    }
    return std::max(blocks, end);
  }

  const ModelOutline& model_;
  Workload work_;
  MeshShape mesh_;
  const Ranges& stages_;
  std::vector<Column> columns_;
  std::vector<Member> members_;
  Index tokens_in_two_runs_ = 0;
};

}  // namespace tpkit::detail
