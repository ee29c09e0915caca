#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/planning/block_plan.hpp"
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
    require(!model.irregular,
            "cannot plan for a model to which edit_block gives a layer that plans do not know");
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
    for (Index number = 0; number < std::max<Index>(model.blocks(), 1); ++number) {
      const BlockOutline block = model.block(number);
      kind_of_block_.push_back(
          to_size(std::ranges::find(kinds_, block, &BlockPlan::block) - kinds_.begin()));
      if (kind_of_block_.back() == kinds_.size())
        kinds_.emplace_back(model, block, plan, work, timesteps_of_pass());
    }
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
      const std::vector<StageWeights> weights = weights_of(stage, blocks);
      const std::vector<Tally> tallies = tally(blocks);
      double slowest = 0;
      double longest_sending = 0;
      double most_fetched = 0;
      const double tables = real(blocks.size()) * modulation_of_clip();
      for (std::size_t member = 0; member < mixtures_.size(); ++member) {
        const BlockShare& share = kinds_[0].members[member].share;
        const Index tp = kinds_[0].members[member].tp;
        const BlocksCost of_blocks = cost_of_blocks(hosts, rank, member, tallies);
        const double beside = carried_beside(member, blocks.stop);
        const double active = activations(share, stage, of_blocks.peak, beside);
        const auto bytes_of = [&](WeightBytes StageWeights::* part) {
          double sum = 0;
          for (std::size_t kind = 0; kind < kinds_.size(); ++kind)
            sum += bytes_on_rank(weights[kind].*part, at(kinds_[kind].columns, tp),
                                 mixtures_[member].experts);
          return sum;
        };
        // Weights fetched before the blocks run count only by how far they raise the peak.
        const double fetched = std::max(
            {bytes_of(&StageWeights::two_blocks), bytes_of(&StageWeights::two_modulations) - active,
             bytes_of(&StageWeights::two_input_blocks) - active - tables});
        const auto per_block = [&](double bytes) {
          return blocks.empty() ? 0 : whole_bytes(bytes / real(blocks.size()));
        };
        const RankCost cost{static_cast<Index>(share.own),
                            of_blocks.heads,
                            of_blocks.features,
                            blocks,
                            whole_bytes(bytes_of(&StageWeights::resident) + fetched),
                            whole_bytes(active),
                            per_block(of_blocks.sent),
                            whole_bytes(tables),
                            per_block(of_blocks.far),
                            0,
                            of_blocks.experts};
        visit(cost);
        const double head = is_last(stage) ? 2 * share.gathered * share.hidden *
                                                 real(at(kinds_[0].columns, tp).vocabulary)
                                           : 0;
        const double arithmetic = of_blocks.arithmetic + head;
        const double handed_on = is_last(stage) ? 0 : share.rows() + beside;
        slowest = std::max(slowest, arithmetic);
        all += arithmetic;
        const double sent = of_blocks.sent + handed_on;
        const double leaving =
            of_blocks.far + (hosts.together(rank, rank + std::ssize(mixtures_)) ? 0 : handed_on);
        longest_sending =
            std::max(longest_sending, (sent - leaving) / work_.link + leaving / work_.network);
        ++rank;
        result.memory = std::max(result.memory,
                                 cost.weight_bytes + cost.modulation_bytes + cost.activation_bytes);
        most_fetched = std::max(most_fetched, bytes_of(&StageWeights::each_pass));
        result.sent_per_block = std::max(result.sent_per_block, cost.sent_per_block);
      }
      Index exchanges = is_last(stage) ? 0 : 1;
      for (const Tally& some : tallies)
        exchanges += some.count * exchanges_per_block(kinds_[some.kind].block);
      result.seconds +=
          std::max(slowest / work_.flops + longest_sending + real(exchanges) * work_.latency,
                   most_fetched / work_.fetch);
      busiest = std::max(busiest, slowest);
    }
    result.imbalance = busiest * mesh_.ranks() / all;
    result.fits = real(result.memory) <= work_.memory;
    return result;
  }

  /// What counts the messages of each kind of block, for `messages_per_block`.
  std::vector<BlockMessages> message_counters(const Plan& plan) const {
    std::vector<BlockMessages> counters;
    counters.reserve(kinds_.size());
    for (const BlockPlan& kind : kinds_)
      counters.emplace_back(model_, kind.block, plan, work_, kind.columns);
    return counters;
  }

  /// A `RankCost::sent_in_training`, for a rank that has blocks.
  std::optional<Index> sent_in_training(const Plan& plan, int rank) const {
    const BlockOutline& block = kinds_[0].block;
    const bool plain = kinds_.size() == 1 && block.mixer == MixerKind::attention &&
                       block.kv_projections == 2 && !block.output_gate && !block.has_experts &&
                       block.per_layer_width == 0;
    if (!work_.exact || model_.vocabulary == 0 || !plain) return {};
    const Index number = rank % std::ssize(mixtures_);
    const BlockPlan::Member& member = at(kinds_[0].members, number);
    const Index peer = number / mesh_.size("tp");
    return whole_bytes(ExactTrainingCost(member.share, plan,
                                         at(kinds_[0].columns, member.tp).route.heads,
                                         peer % mesh_.size("sp"), peer / mesh_.size("sp"))
                           .sent());
  }

  /// The messages that `rank` sends per block, averaged over the non-empty range `blocks`.
  Index messages_per_block(const std::vector<BlockMessages>& counters, int rank,
                           Range blocks) const {
    Index messages = 0;
    for (const Tally& some : tally(blocks)) {
      const Index routing = kinds_[some.kind].block.has_experts
                                ? at(mixtures_, rank % std::ssize(mixtures_)).messages
                                : 0;
      messages += some.count * (counters[some.kind].sent_by(rank) + routing);
    }
    return ceil_div(messages, blocks.size());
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

  /// A stage's blocks of one kind.
  struct Tally {
    std::size_t kind;
    Index count = 0;
    double seen = 0;  ///< The fraction of (query, key) pairs that is not masked, summed over them.
  };

  /// What all the blocks of a stage cost one rank.
  struct BlocksCost {
    double arithmetic = 0;
    double sent = 0;
    double far = 0;                ///< The part of `sent` that goes to other hosts.
    std::optional<double> peak{};  ///< Absent if the stage has no blocks.
    // Its shares, of the last kind of block that has such a layer.
    HeadShare heads{};
    Range features{};
    Index experts = 0;
  };

  /// The kinds among `blocks`, in the order of their first blocks.
  std::vector<Tally> tally(Range blocks) const {
    std::vector<Tally> tallies;
    for (Index block = blocks.start; block < blocks.stop; ++block) {
      auto own = std::ranges::find(tallies, at(kind_of_block_, block), &Tally::kind);
      if (own == tallies.end()) own = tallies.insert(own, {at(kind_of_block_, block)});
      ++own->count;
      // A sliding window masks a further, smaller triangle.
      const Index window = block < std::ssize(model_.windows) ? at(model_.windows, block) : 0;
      const double beyond =
          window > 0 && window < work_.tokens ? 1 - real(window) / real(work_.tokens) : 0;
      own->seen += model_.causal ? (1 - beyond * beyond) / 2 : 1;
    }
    return tallies;
  }

  BlocksCost cost_of_blocks(const Hosts& hosts, int rank, std::size_t member,
                            const std::vector<Tally>& tallies) const {
    BlocksCost cost;
    for (const auto& [number, blocks, seen] : tallies) {
      const BlockPlan& kind = kinds_[number];
      const auto& [tp, heads, share] = kind.members[member];
      const double count = real(blocks);
      cost.arithmetic += count * share.arithmetic(seen / count);
      cost.sent += count * share.sent();
      cost.far += count * hosts.leaving(rank, share);
      cost.peak = std::max(cost.peak.value_or(0), share.peak());
      cost.heads = heads;
      if (share.has_mlp) cost.features = at(kind.columns, tp).features;
      if (!kind.block.has_experts) continue;
      const ExpertsCost& mixture = mixtures_[member];
      cost.arithmetic += count * mixture.arithmetic;
      cost.sent += count * mixture.sent;
      cost.far += count * hosts.far_along(mesh_, expert_axes(work_.experts), rank) * mixture.sent;
      // Three activations: the block's input, the residual after attention, and that residual's
      // norm.
      cost.peak = std::max(*cost.peak, 3 * share.rows() + mixture.peak);
      cost.experts = mixture.experts;
    }
    return cost;
  }

  /// The bytes of per-layer inputs and shared keys that a `member` holds after the first `blocks`.
  double carried_beside(std::size_t member, Index blocks) const {
    double bytes = 0;
    for (std::size_t number = 0; number < kinds_.size(); ++number) {
      const BlockOutline& block = kinds_[number].block;
      const BlockShare& share = kinds_[number].members[member].share;
      const auto among_first = [&](Index count) {
        return real(std::count(kind_of_block_.begin(), kind_of_block_.begin() + count, number));
      };
      if (block.per_layer_width > 0)
        bytes +=
            among_first(model_.blocks()) * share.own * real(block.per_layer_width) * share.element;
      if (block.shares_keys)
        bytes += among_first(std::max<Index>(blocks, 0)) * 2 * share.gathered * share.projected_kv *
                 share.element;
    }
    return bytes;
  }

  static double bytes_on_rank(const WeightBytes& bytes, const Column& column, Index experts) {
    const HeadShare heads = column.route.heads;
    return bytes.whole + bytes.per_head * real(heads.query.size()) +
           bytes.per_kv_head * real(heads.kv().size()) +
           bytes.per_feature * real(column.features.size()) +
           bytes.per_token_id * real(column.vocabulary) +
           bytes.per_modulation * real(column.modulations) + bytes.per_expert * real(experts);
  }

  void cut_experts(const Plan& plan) {
    std::vector<double> tokens;
    for (const BlockPlan::Member& member : kinds_[0].members) tokens.push_back(member.share.own);
    mixtures_ = experts_costs(model_, plan, work_.experts, tokens, work_.exact);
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

  /// One for each kind of block. The first also has the input and output layers.
  std::vector<StageWeights> weights_of(Range stage, Range blocks) const {
    std::vector<StageWeights> kinds(kinds_.size());
    kinds[0].resident.whole = model_.on_every_stage;
    const auto two_of = [](Index count) { return count == 0 ? 0 : std::min(2 / real(count), 1.0); };
    for (Index piece = stage.start; piece < stage.stop; ++piece) {
      const bool is_block = blocks.contains(piece - 1);
      StageWeights& all = kinds[is_block ? at(kind_of_block_, piece - 1) : 0];
      WeightBytes bytes = at(model_.pieces, piece);
      if (piece == 0 && model_.input_blocks > 0 && (is_clip() || work_.offload)) {
        // Only blocks are cut by heads and features.
        const WeightBytes cut{.per_head = std::exchange(bytes.per_head, 0),
                              .per_kv_head = std::exchange(bytes.per_kv_head, 0),
                              .per_feature = std::exchange(bytes.per_feature, 0)};
        all.two_input_blocks = cut * two_of(model_.input_blocks);
      }
      if (is_clip()) all.two_modulations.per_modulation += std::exchange(bytes.per_modulation, 0);
      (work_.offload && is_block ? all.each_pass : all.resident) += bytes;
    }
    for (StageWeights& all : kinds) {
      all.two_modulations = all.two_modulations * two_of(blocks.size());
      all.two_blocks = all.each_pass * two_of(blocks.size());
    }
    if (model_.tied && stages_.size() == 1)
      kinds[0].resident.per_token_id = model_.pieces[0].per_token_id;
    return kinds;
  }

  Index exchanges_per_block(const BlockOutline& block) const {
    const Index attentions = model_.cross_attention ? 2 : 1;
    const Index mlps = block.features > 0 ? 1 : 0;
    const Index gathers = (work_.exact ? attentions + mlps : 0) +
                          (block.mixer == MixerKind::latent_attention ? 1 : 0);
    const Index routing =
        block.has_experts && size_along(mesh_, expert_axes(work_.experts)) > 1 ? 3 : 0;
    const Index over_tp = 2 * mlps + attentions * (model_.norms_span_heads ? 4 : 2) + gathers +
                          (model_.modulations > 0 && !is_clip() ? 1 : 0);
    const Index turns = mesh_.size("ring") - 1;
    const Index once = std::min<Index>(turns, 1);
    return routing + (mesh_.size("tp") > 1 ? over_tp : 0) + (mesh_.size("sp") > 1 ? 2 : 0) +
           (block.mixer == MixerKind::delta_net ? 2 * once
            : work_.exact                       ? once
                                                : turns);
  }

  /// The peak is in a block, or at the end, when every rank gets the whole result.
  double activations(const BlockShare& share, Range stage, std::optional<double> in_blocks,
                     double beside) const {
    const double rows = share.rows();
    const double tables = (2 * share.gathered * real(model_.rotated_pairs) +
                           timesteps_of_pass() * real(model_.modulations)) *
                          4;
    // A later stage keeps the input that it received until it is done.
    const double blocks =
        in_blocks ? tables + beside + *in_blocks + (stage.start > 0 ? rows : 0) : 0;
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
          share.tp > 1 ? share.total : share.gathered + real(kinds_[0].tokens_in_two_runs);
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
  std::vector<BlockPlan> kinds_;  // The distinct blocks.
  std::vector<std::size_t> kind_of_block_;
  std::vector<ExpertsCost> mixtures_;  // For each rank of a stage.
};

}  // namespace tpkit::detail
