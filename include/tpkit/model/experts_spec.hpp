#pragma once

#include <string>

#include "tpkit/layers/experts.hpp"
#include "tpkit/model/layer_specs.hpp"

namespace tpkit {

/// The names, sizes and options of a mixture of experts. Under `layer` its router is "gate", and
/// its experts are "experts.N", or else fused as "experts.gate_up_proj" and "experts.down_proj".
/// Where a field is "usually" some key, that is a key of transformers' config.json.
struct ExpertsSpec {
  /// The experts in one block; 0 if the model has none. Usually `num_experts` or
  /// `num_local_experts`.
  Index count = 0;
  Index chosen = 0;  ///< The experts that each token takes. Usually `num_experts_per_tok`.
  /// Whether the router's probabilities of a token's chosen experts are scaled to add up to one.
  /// Usually `norm_topk_prob`.
  bool renormalize = true;
  /// The mixture's name within a block, such as "block_sparse_moe". Files that call it "mlp" are
  /// read too.
  std::string layer{};
  /// One expert, with its names after "experts.N.". Its features are usually
  /// `moe_intermediate_size`.
  MlpSpec expert{};

  /// The name under which `block` holds the mixture: "mlp" if the router is there, else `layer`.
  std::string layer_in(const WeightSource& block) const {
    return block.checkpoint().contains(block.full_name("mlp.gate.weight")) ? "mlp" : layer;
  }

  /// Asks the source of a `block` for the router and all the experts, for tokens of `width`
  /// features.
  ExpertsWeights weights(const WeightSource& block, Index width) const {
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
    return all;
  }
};

}  // namespace tpkit
