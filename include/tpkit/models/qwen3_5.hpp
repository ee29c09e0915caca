#pragma once

#include "tpkit/models/mixtures.hpp"

namespace tpkit {

/// The family `qwen3_5_text`. Most blocks mix tokens by a gated delta net, and the others by
/// attention that has an output gate and rotates part of each head. Gains are 1 + weight, except
/// the delta net's.
inline DecoderSpec qwen3_5_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 248320, "intermediate_size": 12288,
      "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
      "max_position_embeddings": 32768})");
  if (config.flag("attn_output_gate") == false)
    config.refuse("attn_output_gate", "Qwen3.5's attention has a gate");
  DecoderSpec spec = llama_like(
      config, {"linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim",
               "linear_num_key_heads", "linear_num_value_heads", "full_attention_interval",
               "attn_output_gate", "shared_expert_intermediate_size", "mamba_ssm_dtype",
               "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"});
  const DeltaNetSpec delta{.heads = config.size("linear_num_value_heads").value_or(32),
                           .key_heads = config.size("linear_num_key_heads").value_or(16),
                           .key_dim = config.size("linear_key_head_dim").value_or(128),
                           .value_dim = config.size("linear_value_head_dim").value_or(128),
                           .taps = config.size("linear_conv_kernel_dim").value_or(4),
                           .activation = spec.mlp.activation,
                           .norm = spec.norm};
  if (delta.heads % delta.key_heads != 0)
    config.refuse("linear_num_key_heads",
                  detail::concat("it must divide the ", delta.heads, " value heads"));
  const Index period = config.size("full_attention_interval").value_or(4);
  const auto is_delta = blocks_of_type(config, spec.layers, "linear_attention",
                                       [period](Index block) { return (block + 1) % period != 0; });
  spec.edit_block = [=](Index number, BlockSpec& block) {
    if (is_delta(number)) block.mixer.layer = delta;
  };

  spec.norm.gain_offset = 1;
  AttentionSpec& attention = spec.attention;
  attention.gated = true;
  attention.qkv_bias = attention.out_bias = config.flag("attention_bias").value_or(false);
  attention.head_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  attention.head_norm = spec.norm;

  // A text token has the same position on the three axes of mrope, which is then a plain rope.
  const Config rope = rope_settings(config);
  const char* partial = "partial_rotary_factor";
  const double share = rope.positive(partial).value_or(config.positive(partial).value_or(0.25));
  if (share > 1) (rope.has(partial) ? rope : config).refuse(partial, "it cannot be above 1");
  spec.span.rope = Rope::read(rope.without({partial, "mrope_section", "mrope_interleaved"}),
                              config.without({partial}),
                              static_cast<Index>(share * static_cast<double>(attention.head_dim)),
                              config.positive("rope_theta").value_or(10000));
  return spec;
}

/// The family `qwen3_5_moe_text`: a Qwen3.5 with experts, and a gated shared expert, in every
/// block.
inline DecoderSpec qwen3_5_moe_spec(const Config& file) {
  const Config config = file.with_defaults(
      R"({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})");
  if (!config.sizes("mlp_only_layers", 0).empty())
    config.refuse("mlp_only_layers", "every block of a Qwen3.5 has experts");
  DecoderSpec spec = qwen3_5_spec(config);
  ExpertsSpec& experts = spec.experts = detail::read_expert_counts(config, 256, 8);
  if (experts.count == 0) config.refuse("num_experts", "this family needs experts");
  experts.layer = "mlp";
  experts.expert = detail::gated_mlp("", config.size("moe_intermediate_size").value_or(512),
                                     spec.mlp.activation);
  experts.shared = detail::gated_mlp("shared_expert.",
                                     config.size("shared_expert_intermediate_size").value_or(512),
                                     spec.mlp.activation);
  experts.shared_gate = "shared_expert_gate";
  return spec;
}

}  // namespace tpkit
