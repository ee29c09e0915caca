#pragma once

#include <algorithm>

#include "tpkit/models/mistral.hpp"
#include "tpkit/models/qwen.hpp"

// Qwen3-MoE and Mixtral, and what all families with experts share.

namespace tpkit {
namespace detail {

/// For families in which transformers gives all blocks the same `window`, whatever `layer_types`
/// says. A `layer_types` that disagrees is refused, since nothing tells which was used in training.
inline void use_one_window(DecoderSpec& spec, const Config& config, std::optional<Index> window) {
  const char* followed = window ? "sliding_attention" : "full_attention";
  for (const std::string& type : config.texts("layer_types")) {
    if (type == followed) continue;
    config.refuse("layer_types", concat("transformers ignores it in this family, and gives every ",
                                        "block ", followed, "; remove the key to do the same"));
  }
  use_windows(spec, config, window, [](Index) { return true; });
}

/// The number of experts (`num_experts` or `num_local_experts`), top-k and the balance loss.
inline ExpertsSpec read_expert_counts(const Config& config, Index usual, Index usually_chosen) {
  const std::optional<Index> local = config.size("num_local_experts", 0);
  const Index count = config.size("num_experts", 0).value_or(local.value_or(usual));
  if (local.value_or(count) != count)
    config.refuse("num_local_experts", concat("num_experts is ", count));
  const Index chosen = config.size("num_experts_per_tok").value_or(usually_chosen);
  if (count > 0 && chosen > count)
    config.refuse("num_experts_per_tok",
                  concat("a token cannot choose ", chosen, " of ", count, " experts"));
  // transformers adds the load-balancing loss only with this flag.
  const bool balances = config.flag("output_router_logits").value_or(false);
  const double weight = config.positive("router_aux_loss_coef", true).value_or(0.001);
  return {
      .count = count, .chosen = chosen, .balance_loss = balances ? static_cast<float>(weight) : 0};
}

}  // namespace detail

/// The family `qwen3_moe`: a Qwen3 with experts in some or all of its blocks. A window, if it is in
/// use, is in all of them.
inline DecoderSpec qwen3_moe_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"hidden_size": 2048, "intermediate_size": 6144,
      "num_hidden_layers": 24, "num_key_value_heads": 4, "head_dim": null, "sliding_window": 4096})");
  DecoderSpec spec = qwen3_spec(config);
  const bool windowed = config.flag("use_sliding_window").value_or(false);
  detail::use_one_window(spec, config, windowed ? config.size("sliding_window") : std::nullopt);
  spec.experts = detail::read_expert_counts(config, 128, 8);
  spec.experts.renormalize = config.flag("norm_topk_prob").value_or(false);
  spec.experts.layer = "mlp";
  spec.experts.expert = detail::gated_mlp("", config.size("moe_intermediate_size").value_or(768),
                                          spec.mlp.activation);
  spec.is_dense = [listed = config.sizes("mlp_only_layers", 0),
                   step = config.size("decoder_sparse_step").value_or(1)](Index block) {
    return (block + 1) % step != 0 || std::ranges::count(listed, block) > 0;
  };
  return spec;
}

/// The family `mixtral`: a Mistral with experts in all of its blocks.
inline DecoderSpec mixtral_spec(const Config& file) {
  const Config config =
      file.with_defaults(R"({"sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6})");
  DecoderSpec spec = mistral_spec(config);
  detail::use_one_window(spec, config, config.size("sliding_window"));
  spec.experts = detail::read_expert_counts(config, 8, 2);
  if (spec.experts.count == 0) config.refuse("num_local_experts", "a Mixtral needs experts");
  spec.experts.layer = "block_sparse_moe";
  spec.experts.expert = {.features = spec.mlp.features,
                         .gate = "w1",
                         .up = "w3",
                         .down = "w2",
                         .activation = spec.mlp.activation};
  return spec;
}

}  // namespace tpkit
