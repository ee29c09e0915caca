#pragma once

#include <set>
#include <string>
#include <vector>

#include "tpkit/layers/experts.hpp"
#include "tpkit/runtime/layer_specs.hpp"

namespace tpkit {

/// The names, sizes and options of a mixture of experts. Under `layer` its router is "gate", and
/// its experts are "experts.N", or else fused as "experts.gate_up_proj" and "experts.down_proj".
/// Where a field is "usually" some key, that is a key of transformers' config.json.
struct ExpertsSpec {
  /// The experts in one block; 0 if the model has none. Usually `num_experts` or
  /// `num_local_experts`.
  Index count = 0;
  Index chosen = 0;  ///< Experts per token (top-k). Usually `num_experts_per_tok`.
  /// Whether the router's probabilities of a token's chosen experts are scaled to add up to one.
  /// Usually `norm_topk_prob`.
  bool renormalize = true;
  /// The mixture's name within a block, such as "block_sparse_moe". Files that call it "mlp" are
  /// read too.
  std::string layer{};
  /// One expert, with its names after "experts.N.". Its features are usually
  /// `moe_intermediate_size`.
  MlpSpec expert{};
  /// The coefficient of the load-balancing loss, unless `BackwardOptions::balance_loss` is set.
  /// Usually `router_aux_loss_coef` if `output_router_logits` is set, and else 0.
  float balance_loss = 0;

  /// The name under which `block` holds the mixture: "mlp" if the router is there, else `layer`.
  std::string layer_in(const WeightSource& block) const {
    return block.checkpoint().contains(block.full_name("mlp.gate.weight")) ? "mlp" : layer;
  }

  /// Reads the router and all the experts from the source of a `block`. `width` is the hidden size.
  ExpertsWeights weights(const WeightSource& block, Index width) const {
    const bool adapted = !block.checkpoint().adapters().empty();
    if (adapted) block.add_aliases(aliases(block, width));
    const WeightSource source = block.under(layer_in(block) + '.');
    const WeightSource each = source.under("experts.").of_experts();
    ExpertsWeights all{.router = source.linear("gate", {count, width}, {.in_f32 = true}),
                       .chosen = chosen,
                       .renormalize = renormalize};
    const Checkpoint& checkpoint = source.checkpoint();
    if (!checkpoint.contains(each.full_name("gate_up_proj"))) {
      for (Index index = 0; index < count; ++index)
        all.experts.push_back(expert.weights(each.under(std::to_string(index) + '.'), width));
      return all;
    }
    all.fused = {each.stack("gate_up_proj", {count, 2 * expert.features, width}),
                 each.stack("down_proj", {count, width, expert.features}), expert.activation,
                 source.full_name("experts")};
    for (const std::string& suffix : detail::suffixes_of(checkpoint, all.fused.name)) {
      if (suffix != "gate_up_proj" && suffix != "down_proj") {
        checkpoint.fail("tensor ", each.full_name(suffix),
                        " lies beside fused experts, and tpkit does not apply it");
      }
    }
    if (!adapted) return all;
    // Adapters need the experts unfused into separate linears.
    std::vector<MlpWeights> views = apart(block, all.fused);
    const auto has_adapter = [](const MlpWeights& one) {
      return !one.gate.whole().adapters.empty() || !one.up.whole().adapters.empty() ||
             !one.down.adapters.empty();
    };
    if (std::ranges::none_of(views, has_adapter)) return all;
    all.experts = std::move(views);
    all.fused = {};
    return all;
  }

  /// Views of each of the `fused` experts of a `block`, named as unfused files have them.
  std::vector<MlpWeights> apart(const WeightSource& block, const FusedExperts& fused) const {
    std::vector<MlpWeights> views;
    for (Index index = 0; index < count; ++index) {
      const auto view = [&](const Tensor& weight, const std::string& projection) {
        return block.adapted({.weight = weight, .name = name_of(block, layer, index, projection)});
      };
      const Tensor halves = fused.gate_up.select(0, index).unflatten(0, {2, expert.features});
      views.push_back({view(halves.select(0, 0), expert.gate), view(halves.select(0, 1), expert.up),
                       view(fused.down.select(0, index), expert.down), expert.activation});
    }
    return views;
  }

 private:
  static std::string name_of(const WeightSource& block, const std::string& mixture, Index index,
                             const std::string& projection) {
    return block.full_name(detail::concat(mixture, ".experts.", index, '.', projection));
  }

  /// Adapters name the layers as the published files do, or as transformers does once it has fused
  /// them: under "mlp", with the gate and `up` in one.
  LayerAliases aliases(const WeightSource& block, Index width) const {
    LayerAliases all;
    const auto add = [&](const std::string& own, const std::set<std::string>& names,
                         Index outputs) {
      for (const std::string& name : names) all.emplace(own, LayerAlias::whole(name, outputs));
    };
    const std::string held = layer_in(block);
    add(block.full_name(held + ".gate"),
        {block.full_name(layer + ".gate"), block.full_name("mlp.gate")}, count);
    const bool fused = block.checkpoint().contains(block.full_name(held + ".experts.gate_up_proj"));
    const Range half{0, expert.features};
    for (Index index = 0; index < count; ++index) {
      const auto own = [&](const std::string& projection) {
        return name_of(block, fused ? layer : held, index, projection);
      };
      add(own(expert.down), {own(expert.down), name_of(block, "mlp", index, "down_proj")}, width);
      for (const auto& [projection, rows] :
           {std::pair{expert.gate, half}, {expert.up, half.shifted(half.stop)}}) {
        add(own(projection), {own(projection)}, half.stop);
        all.emplace(
            own(projection),
            LayerAlias{
                name_of(block, "mlp", index, "gate_up_proj"), 2 * half.stop, {half}, {rows}});
      }
    }
    return all;
  }
};

}  // namespace tpkit
