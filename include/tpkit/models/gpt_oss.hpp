#pragma once

#include "tpkit/models/mixtures.hpp"

namespace tpkit {

/// The family `gpt_oss`. Attention has sinks, and a window in every other block. The router and the
/// experts have biases, and the experts' SwiGLU is clamped.
inline DecoderSpec gpt_oss_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 201088, "hidden_size": 2880,
      "intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
      "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5,
      "max_position_embeddings": 131072, "rope_theta": 150000, "rope_parameters": {"factor": 32,
      "rope_type": "yarn", "truncate": false, "original_max_position_embeddings": 4096}})");
  DecoderSpec spec = llama_like(
      config, {"swiglu_alpha", "swiglu_limit", "experts_per_token", "initial_context_length"});
  AttentionSpec& attention = spec.attention;
  attention.qkv_bias = attention.out_bias = config.flag("attention_bias").value_or(true);
  attention.sinks = "self_attn.sinks";
  spec.span.rope = read_rope(config, attention.head_dim);
  use_windows(spec, config, config.size("sliding_window"),
              [](Index block) { return block % 2 == 0; });

  ExpertsSpec& experts = spec.experts = detail::read_expert_counts(config, 128, 4);
  if (experts.count == 0) config.refuse("num_local_experts", "this family needs experts");
  experts.layer = "mlp";
  experts.router.linear = "router";
  experts.router_bias = true;
  experts.interleaved = true;
  experts.expert = detail::gated_mlp("", spec.mlp.features, Activation::silu);
  experts.expert.bias = experts.expert.transposed = true;
  experts.expert.clamp = {static_cast<float>(config.positive("swiglu_limit").value_or(7)),
                          static_cast<float>(config.positive("swiglu_alpha").value_or(1.702))};
  return spec;
}

}  // namespace tpkit
