#pragma once

#include <algorithm>
#include <cmath>

#include "tpkit/models/mixtures.hpp"

namespace tpkit {
namespace detail {

inline LatentAttentionSpec deepseek_attention(const Config& config, Index heads) {
  LatentAttentionSpec latent{.heads = heads,
                             .query_rank = config.size("q_lora_rank").value_or(0),
                             .rank = config.size("kv_lora_rank").value_or(512),
                             .key_dim = config.size("qk_nope_head_dim").value_or(128),
                             .rotated_dim = config.size("qk_rope_head_dim").value_or(64),
                             .value_dim = config.size("v_head_dim").value_or(128),
                             .bias = config.flag("attention_bias").value_or(false)};
  // A scaled rope sharpens the whole score, not only its rotated part.
  const Config rope = rope_settings(config);
  const bool scaled =
      rope.text("rope_type").value_or(rope.text("type").value_or("default")) != "default";
  const double strength = scaled ? rope.positive("mscale_all_dim", true).value_or(0) : 0;
  const double gain =
      1 + 0.1 * strength * std::log(std::max(rope.positive("factor").value_or(1), 1.0));
  latent.scale = static_cast<float>(gain * gain / std::sqrt(latent.key_dim + latent.rotated_dim));
  return latent;
}

inline ExpertsSpec deepseek_experts(const Config& config, Activation activation) {
  for (const auto& [key, value] :
       {std::pair{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}}) {
    if (config.text(key).value_or(value) != value)
      config.refuse(key, concat("this family has ", value));
  }
  if (config.size("moe_layer_freq").value_or(1) != 1)
    config.refuse("moe_layer_freq", "every block after the first dense ones has experts");
  ExpertsSpec experts =
      read_expert_counts(config, config.size("n_routed_experts").value_or(256), 8);
  experts.balance_loss = 0;
  experts.renormalize = config.flag("norm_topk_prob").value_or(false);
  experts.layer = "mlp";
  experts.router.choice_bias = "gate.e_score_correction_bias";
  Routing& routing = experts.routing = {
      RouterScores::sigmoid, config.size("n_group").value_or(8),
      config.size("topk_group").value_or(4),
      static_cast<float>(config.positive("routed_scaling_factor").value_or(2.5))};
  if (experts.count % routing.groups != 0)
    config.refuse("n_group", concat("it must divide the ", experts.count, " experts"));
  if (routing.chosen_groups > routing.groups ||
      experts.count / routing.groups * routing.chosen_groups < experts.chosen)
    config.refuse("topk_group", concat("a token chooses ", experts.chosen, " experts from ",
                                       routing.groups, " groups"));
  const Index features = config.size("moe_intermediate_size").value_or(2048);
  experts.expert = gated_mlp("", features, activation);
  experts.shared = gated_mlp("shared_experts.",
                             features * config.size("n_shared_experts", 0).value_or(1), activation);
  return experts;
}

}  // namespace detail

/// The family `deepseek_v3`, which includes DeepSeek-R1 and Kimi K2: latent attention, and after a
/// few dense blocks, experts with a grouped sigmoid router and a shared expert.
inline DecoderSpec deepseek_v3_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 129280, "hidden_size": 7168,
      "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
      "q_lora_rank": 1536, "norm_topk_prob": true, "rope_interleave": true,
      "max_position_embeddings": 4096, "num_nextn_predict_layers": 1})");
  DecoderSpec spec = llama_like(config, {"q_lora_rank",
                                         "kv_lora_rank",
                                         "qk_nope_head_dim",
                                         "qk_rope_head_dim",
                                         "qk_head_dim",
                                         "v_head_dim",
                                         "rope_interleave",
                                         "n_routed_experts",
                                         "n_shared_experts",
                                         "n_group",
                                         "topk_group",
                                         "routed_scaling_factor",
                                         "first_k_dense_replace",
                                         "scoring_func",
                                         "topk_method",
                                         "moe_layer_freq",
                                         "ep_size",
                                         "seq_aux",
                                         "aux_loss_alpha",
                                         "num_mtp_layers"});
  if (spec.attention.kv_heads != spec.attention.heads)
    config.refuse("num_key_value_heads", "latent attention makes keys for every head");
  const LatentAttentionSpec latent = detail::deepseek_attention(config, spec.attention.heads);
  spec.attention.head_dim = latent.key_dim + latent.rotated_dim;
  spec.edit_block = [latent](Index /*number*/, BlockSpec& block) { block.mixer.layer = latent; };
  spec.span.rope = read_rope(config, latent.rotated_dim);
  if (config.flag("rope_interleave").value_or(false)) spec.span.rope.pairing = Pairing::neighbours;

  spec.experts = detail::deepseek_experts(config, spec.mlp.activation);
  spec.is_dense = [dense = config.size("first_k_dense_replace", 0).value_or(3)](Index block) {
    return block < dense;
  };
  return spec;
}

}  // namespace tpkit
