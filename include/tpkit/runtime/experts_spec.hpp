#pragma once

#include <set>
#include <string>
#include <vector>

#include "tpkit/layers/experts.hpp"
#include "tpkit/runtime/layer_specs.hpp"

namespace tpkit {

/// The names, sizes and options of a mixture of experts. Under `layer` its experts are "experts.N",
/// or else fused as "experts.gate_up_proj" and "experts.down_proj". The other names follow `layer`
/// too. Where a field is "usually" some key, that is a key of transformers' config.json.
struct ExpertsSpec {
  /// The experts in one block; 0 if the model has none. Usually `num_experts` or
  /// `num_local_experts`.
  Index count = 0;
  Index chosen = 0;  ///< Experts per token (top-k). Usually `num_experts_per_tok`.
  /// Whether the router's probabilities of a token's chosen experts are scaled to add up to one.
  /// Usually `norm_topk_prob`.
  bool renormalize = true;
  /// The mixture's name within a block, such as "block_sparse_moe". Files that call it "mlp" are
  /// read too. It may be empty.
  std::string layer{};
  /// One expert, with its names after "experts.N.". Its features are usually
  /// `moe_intermediate_size`. Its `transposed` is about fused experts alone.
  MlpSpec expert{};
  /// The coefficient of the load-balancing loss, unless `BackwardOptions::balance_loss` is set.
  /// Usually `router_aux_loss_coef` if `output_router_logits` is set, and else 0.
  float balance_loss = 0;

  /// The names of the router's tensors. The last three may be empty; see `RouterTensors`.
  struct RouterNames {
    std::string linear = "gate";  ///< Without ".weight".
    std::string choice_bias{};    ///< Such as "gate.e_score_correction_bias".
    std::string input_gain{};     ///< Such as "router.scale".
    std::string expert_scales{};  ///< Such as "router.per_expert_scale".
  };
  /// The names of the `BranchNorms` of a branch, each of which may be empty.
  struct NormNames {
    std::string before{};  ///< Of the branch's input.
    std::string after{};   ///< Of its result.
  };

  RouterNames router{};       ///< Where the router is.
  bool router_bias = false;   ///< Whether the router's linear has a bias.
  Routing routing{};          ///< By default, a plain softmax.
  bool interleaved = false;   ///< As in `FusedExperts`.
  MlpSpec shared{};           ///< An expert that every token takes. With 0 features there is none.
  std::string shared_gate{};  ///< The linear whose sigmoid weighs the `shared` expert, or empty.
  NormSpec norm{};            ///< The kind of the following norms.
  NormNames routed_norms{};   ///< Around the routed experts.
  NormNames shared_norms{};   ///< Around the `shared` expert.

  /// The name under which `block` holds the mixture: "mlp" if the router is there, else `layer`.
  std::string layer_in(const WeightSource& block) const {
    return block.checkpoint().contains(block.full_name("mlp." + router.linear + ".weight")) ? "mlp"
                                                                                            : layer;
  }

  /// Reads the router and all the experts from the source of a `block`. `width` is the hidden size.
  ExpertsWeights weights(const WeightSource& block, Index width) const {
    const bool adapted = !block.checkpoint().adapters().empty();
    if (adapted) block.add_aliases(aliases(block, width));
    const WeightSource source = block.under(prefix_of(layer_in(block)));
    ExpertsWeights all = all_but_routed(source, width);
    const WeightSource each = source.under("experts.").of_experts();
    if (!is_fused(block)) {
      MlpSpec alone = expert;
      alone.transposed = false;
      for (Index index = 0; index < count; ++index)
        all.experts.push_back(alone.weights(each.under(std::to_string(index) + '.'), width));
      return all;
    }
    all.fused = fused_weights(each, source.full_name("experts"), width);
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
      const auto view = [&](const Tensor& weights, const Tensor& biases,
                            const std::string& projection, std::optional<Index> half) {
        const auto own = [&](const Tensor& stack) {
          const Tensor both = stack.select(0, index);
          return half ? detail::half_of(both, 0, *half, interleaved) : both;
        };
        return block.adapted({.weight = own(fused.transposed ? weights.transpose(1, 2) : weights),
                              .bias = biases ? own(biases) : biases,
                              .name = name_of(block, layer, index, projection)});
      };
      views.push_back({view(fused.gate_up, fused.gate_up_bias, expert.gate, 0),
                       view(fused.gate_up, fused.gate_up_bias, expert.up, 1),
                       view(fused.down, fused.down_bias, expert.down, {}), expert.activation,
                       expert.clamp});
    }
    return views;
  }

 private:
  static std::string prefix_of(const std::string& mixture) {
    return mixture.empty() ? mixture : mixture + '.';
  }

  static std::string name_of(const WeightSource& block, const std::string& mixture, Index index,
                             const std::string& projection) {
    return block.full_name(detail::concat(prefix_of(mixture), "experts.", index, '.', projection));
  }

  bool is_fused(const WeightSource& block) const {
    return block.checkpoint().contains(
        block.full_name(prefix_of(layer_in(block)) + "experts.gate_up_proj"));
  }

  ExpertsWeights all_but_routed(const WeightSource& source, Index width) const {
    ExpertsWeights all{.router = source.linear(router.linear, {count, width},
                                               {.bias = router_bias, .in_f32 = true}),
                       .chosen = chosen,
                       .renormalize = renormalize,
                       .routing = routing};
    all.router_tensors.choice_bias =
        detail::named_tensor(source, router.choice_bias, {count}).values;
    all.router_tensors.input_gain = detail::named_tensor(source, router.input_gain, {width});
    all.router_tensors.expert_scales = detail::named_tensor(source, router.expert_scales, {count});
    const auto read_norms = [&](BranchNorms& norms, const NormNames& names) {
      norms.before = norm.weights_if_named(source, names.before, width);
      norms.after = norm.weights_if_named(source, names.after, width);
    };
    read_norms(all.routed_norms, routed_norms);
    if (shared.features == 0) return all;
    all.shared = shared.weights(source, width);
    if (!shared_gate.empty())
      all.shared_gate = source.linear(shared_gate, {1, width}, {.in_f32 = true});
    read_norms(all.shared_norms, shared_norms);
    return all;
  }

  FusedExperts fused_weights(const WeightSource& each, const std::string& name, Index width) const {
    std::set<std::string> read;
    const auto read_stack = [&](const std::string& stack, Index outputs, Index inputs,
                                Tensor& weights, Tensor& biases) {
      weights = each.stack(
          stack, expert.transposed ? Shape{count, inputs, outputs} : Shape{count, outputs, inputs});
      read.insert(stack);
      if (expert.bias) biases = each.tensor(*read.insert(stack + "_bias").first, {count, outputs});
    };
    FusedExperts fused{.activation = expert.activation,
                       .name = name,
                       .transposed = expert.transposed,
                       .interleaved = interleaved,
                       .clamp = expert.clamp};
    read_stack("gate_up_proj", 2 * expert.features, width, fused.gate_up, fused.gate_up_bias);
    read_stack("down_proj", width, expert.features, fused.down, fused.down_bias);
    for (const std::string& suffix : detail::suffixes_of(each.checkpoint(), name)) {
      if (!read.contains(suffix))
        each.checkpoint().fail("tensor ", each.full_name(suffix),
                               " lies beside fused experts, and tpkit does not apply it");
    }
    return fused;
  }

  /// Adapters name the layers as the published files do, or as transformers does once it has fused
  /// them: under "mlp" unless `layer` is empty, with the gate and `up` in one.
  LayerAliases aliases(const WeightSource& block, Index width) const {
    LayerAliases all;
    const auto add = [&](const std::string& own, const std::set<std::string>& names,
                         Index outputs) {
      for (const std::string& name : names) all.emplace(own, LayerAlias::whole(name, outputs));
    };
    const std::string held = layer_in(block);
    const std::string once_fused = layer.empty() ? layer : "mlp";
    const auto router_in = [&](const std::string& mixture) {
      return block.full_name(prefix_of(mixture) + router.linear);
    };
    add(router_in(held), {router_in(layer), router_in(once_fused)}, count);
    const std::string named = is_fused(block) ? layer : held;
    const Range half{0, expert.features};
    for (Index index = 0; index < count; ++index) {
      const auto own = [&](const std::string& projection) {
        return name_of(block, named, index, projection);
      };
      add(own(expert.down), {own(expert.down), name_of(block, once_fused, index, "down_proj")},
          width);
      for (const Index which : {0, 1}) {
        const std::string name = own(which == 0 ? expert.gate : expert.up);
        add(name, {name}, half.stop);
        all.emplace(name, LayerAlias{name_of(block, once_fused, index, "gate_up_proj"),
                                     2 * half.stop,
                                     {half},
                                     interleaved ? detail::every_other(which, half.stop, 1)
                                                 : Ranges{half.shifted(which * half.stop)}});
      }
    }
    return all;
  }
};

}  // namespace tpkit
