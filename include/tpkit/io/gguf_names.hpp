#pragma once

#include <map>
#include <string>

#include "tpkit/core/definitions.hpp"

namespace tpkit::detail {

#if TPKIT_DEFINITIONS

/// By a GGUF name, with or without its ".weight" or ".bias", the name in a model of `type`. Those
/// of blocks start with a dot, and # stands for an expert's number.
inline std::map<std::string, std::string, std::less<>> gguf_names(const std::string& type) {
  const bool gemma = type.starts_with("gemma");
  const bool mixtral = type == "mixtral";
  const std::string mixture = mixtral ? ".block_sparse_moe." : gemma ? "." : ".mlp.";
  const std::string shared = type == "deepseek_v3" ? ".mlp.shared_experts." : ".mlp.shared_expert.";
  return {{"token_embd", "model.embed_tokens"},
          {"output_norm", "model.norm"},
          {"output", "lm_head"},
          {"per_layer_token_embd", "model.embed_tokens_per_layer"},
          {"per_layer_model_proj", "model.per_layer_model_projection"},
          {"per_layer_proj_norm", "model.per_layer_projection_norm"},
          {".attn_norm", ".input_layernorm"},
          {".post_attention_norm", ".post_attention_layernorm"},
          {".ffn_norm", gemma ? ".pre_feedforward_layernorm" : ".post_attention_layernorm"},
          {".post_ffw_norm", ".post_feedforward_layernorm"},
          {".post_ffw_norm_1", ".post_feedforward_layernorm_1"},
          {".post_ffw_norm_2", ".post_feedforward_layernorm_2"},
          {".pre_ffw_norm_2", ".pre_feedforward_layernorm_2"},
          {".post_norm", ".post_per_layer_input_norm"},
          {".inp_gate", ".per_layer_input_gate"},
          {".proj", ".per_layer_projection"},
          {".layer_output_scale.weight", ".layer_scalar"},
          {".attn_q", ".self_attn.q_proj"},
          {".attn_k", ".self_attn.k_proj"},
          {".attn_v", ".self_attn.v_proj"},
          {".attn_output", ".self_attn.o_proj"},
          {".attn_q_norm", ".self_attn.q_norm"},
          {".attn_k_norm", ".self_attn.k_norm"},
          {".attn_sinks.weight", ".self_attn.sinks"},
          {".attn_q_a", ".self_attn.q_a_proj"},
          {".attn_q_a_norm", ".self_attn.q_a_layernorm"},
          {".attn_q_b", ".self_attn.q_b_proj"},
          {".attn_kv_a_mqa", ".self_attn.kv_a_proj_with_mqa"},
          {".attn_kv_a_norm", ".self_attn.kv_a_layernorm"},
          {".attn_kv_b", ".self_attn.kv_b_proj"},
          {".attn_qkv", ".linear_attn.in_proj_qkv"},
          {".attn_gate", ".linear_attn.in_proj_z"},
          {".ssm_alpha", ".linear_attn.in_proj_a"},
          {".ssm_beta", ".linear_attn.in_proj_b"},
          {".ssm_conv1d", ".linear_attn.conv1d"},
          {".ssm_a", ".linear_attn.A_log"},
          {".ssm_dt.bias", ".linear_attn.dt_bias"},
          {".ssm_norm", ".linear_attn.norm"},
          {".ssm_out", ".linear_attn.out_proj"},
          {".ffn_gate", ".mlp.gate_proj"},
          {".ffn_up", ".mlp.up_proj"},
          {".ffn_down", ".mlp.down_proj"},
          {".ffn_gate_inp", mixture + (gemma               ? "router.proj"
                                       : type == "gpt_oss" ? "router"
                                                           : "gate")},
          {".ffn_gate_inp.scale", ".router.scale"},
          {".ffn_down_exps.scale", ".router.per_expert_scale"},
          {".exp_probs_b.bias", ".mlp.gate.e_score_correction_bias"},
          {".ffn_gate_exps", mixture + (mixtral ? "experts.#.w1" : "experts.#.gate_proj")},
          {".ffn_up_exps", mixture + (mixtral ? "experts.#.w3" : "experts.#.up_proj")},
          {".ffn_down_exps", mixture + (mixtral ? "experts.#.w2" : "experts.#.down_proj")},
          {".ffn_gate_shexp", shared + "gate_proj"},
          {".ffn_up_shexp", shared + "up_proj"},
          {".ffn_down_shexp", shared + "down_proj"},
          {".ffn_gate_inp_shexp", ".mlp.shared_expert_gate"}};
}

#endif

}  // namespace tpkit::detail
