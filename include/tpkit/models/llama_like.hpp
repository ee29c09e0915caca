#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tpkit/decoder/decoder_spec.hpp"

// What Llama's many relatives share: its names, and its config as transformers writes it.

namespace tpkit {

/// The activation that `config` names under `key`, such as "hidden_act"; or the one named `usual`
/// if the key is absent. It knows silu, swish, gelu, gelu_pytorch_tanh, gelu_new and relu, and
/// refuses others with a FileError.
inline Activation read_activation(const Config& config, const char* key, const char* usual) {
  const std::string name = config.text(key).value_or(usual);
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::gelu_tanh;
  if (name == "relu") return Activation::relu;
  config.refuse(key, "tpkit implements silu, gelu, gelu_pytorch_tanh and relu");
}

/// The section of a config that describes its rope: `rope_scaling`, or else `rope_parameters`.
inline Config rope_settings(const Config& config) {
  const Config older = config.section("rope_scaling");
  return older.empty() ? config.section("rope_parameters") : older;
}

/// The rope of a config in either of transformers' spellings: `rope_theta`, 10000 by default, with
/// `rope_scaling`; or `rope_parameters`. `Rope::read` says which types are followed. Assign the
/// result to `span.rope` of a `DecoderSpec`.
inline Rope read_rope(const Config& config, Index head_dim) {
  return Rope::read(rope_settings(config), config, head_dim,
                    config.positive("rope_theta").value_or(10000));
}

/// Whether each of the blocks, counted from 0, has the `type` in the config's `layer_types` and not
/// full_attention. Without such a list the result is `otherwise`. Throws a FileError if the list
/// has another type, or not `layers` entries.
inline std::function<bool(Index)> blocks_of_type(const Config& config, Index layers,
                                                 const std::string& type,
                                                 const std::function<bool(Index)>& otherwise) {
  if (!config.has("layer_types")) return otherwise;
  const std::vector<std::string> types = config.texts("layer_types");
  if (std::ssize(types) != layers)
    config.refuse("layer_types", detail::concat("the model has ", layers, " blocks"));
  for (const std::string& one : types) {
    if (one != "full_attention" && one != type)
      config.refuse("layer_types",
                    detail::concat("tpkit knows full_attention and ", type, ", not ", one));
  }
  return [types, type](Index block) { return detail::at(types, block) == type; };
}

/// Gives a sliding `window` to the blocks that the config's `layer_types` calls sliding_attention
/// or, if it has no such list, to the blocks for whose number (from 0) `otherwise` is true. With no
/// `window`, all blocks see all earlier keys.
///
/// It sets the spec's `local_span` and `is_local`. Call it after setting `span.rope`, which it
/// copies for those blocks. Throws a FileError if `layer_types` does not fit the model or the
/// window.
inline void use_windows(DecoderSpec& spec, const Config& config, std::optional<Index> window,
                        const std::function<bool(Index)>& otherwise) {
  spec.local_span = {window.value_or(0), spec.span.rope};
  spec.is_local = blocks_of_type(config, spec.layers, "sliding_attention", otherwise);
  if (!window && std::ranges::count(config.texts("layer_types"), "sliding_attention") > 0)
    config.refuse("layer_types", "sliding_attention needs a sliding_window that is in use");
}

namespace detail {

inline void refuse_other_decoders(const Config& config) {
  if (!config.flag("is_causal").value_or(true))
    config.refuse("is_causal", "tpkit's decoders are causal");
  if (config.flag("use_bidirectional_attention").value_or(false))
    config.refuse("use_bidirectional_attention", "tpkit's decoders are causal");
  if (config.flag("rope_interleaved").value_or(false))
    config.refuse("rope_interleaved", "tpkit's decoders rotate the two halves of a head");
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.has(key)) config.refuse(key, "this family caps no logits");
  }
  for (const char* key : {"per_layer_config", "dual_chunk_attention_config"}) {
    if (!config.section(key).empty())
      config.refuse(key, "tpkit does not implement it in this family");
  }
}

/// transformers ignores unknown config keys, and files are full of them. A model's custom code
/// (`auto_map`) may use them, so they are refused if there is such code, and else only reported.
inline std::vector<std::string> warnings_of_unknown_keys(
    const Config& config, const std::vector<std::string>& own_keys = {}) {
  std::vector<std::string> keys = config.keys_besides(
      {// Followed, by some family:
       "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
       "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "hidden_activation",
       "rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings", "rope_theta",
       "rope_scaling", "rope_parameters", "rope_local_base_freq", "rope_interleaved",
       "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings",
       "sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern",
       "layer_types", "query_pre_attn_scalar", "is_causal", "use_bidirectional_attention",
       "quantization_config", "compression_config", "pad_token_id", "eos_token_id", "num_experts",
       "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
       "mlp_only_layers", "decoder_sparse_step", "repetition_penalty", "do_sample", "temperature",
       "top_k", "top_p",
       // Without effect on a forward pass:
       "architectures", "attention_dropout", "attn_implementation", "bos_token_id",
       "cache_implementation", "dtype", "torch_dtype", "initializer_range", "is_llama_config",
       "pretraining_tp", "transformers_version", "transformers.js_config", "use_cache",
       "unsloth_fixed", "unsloth_version", "output_router_logits", "router_aux_loss_coef",
       "router_jitter_noise", "auto_map", "num_nextn_predict_layers", "transformers_weights"});
  std::erase_if(keys, [&](const std::string& key) {
    return key.starts_with('_') || std::ranges::count(own_keys, key) > 0;
  });
  if (keys.empty()) return {};
  if (config.has("auto_map")) {
    config.refuse(
        "auto_map",
        concat("the model comes with code of its own, which may use the keys ", join(keys),
               " that tpkit does not know; if they change ", "nothing, remove them or auto_map"));
  }
  return {"passing over the unknown config " + std::string(keys.size() == 1 ? "key " : "keys ") +
          join(keys)};
}

/// A gated MLP with the names of Llama's projections, after `prefix`.
inline MlpSpec gated_mlp(const std::string& prefix, Index features, Activation activation) {
  return {.features = features,
          .gate = prefix + "gate_proj",
          .up = prefix + "up_proj",
          .down = prefix + "down_proj",
          .activation = activation};
}

}  // namespace detail

/// The start of a family that is related to Llama: a decoder with Llama's layer names, RMS norms
/// before the attention and the gated MLP, and no biases, windows or rope. Set the rope with
/// `read_rope`, and then change what else differs.
///
/// It reads `vocab_size`, `hidden_size`, `num_hidden_layers`, `num_attention_heads`,
/// `num_key_value_heads`, `head_dim`, `intermediate_size`, `hidden_act`, `rms_norm_eps` (also for
/// any norms of q and k), `tie_word_embeddings` and `pad_token_id`. Missing keys have the defaults
/// of transformers' LlamaConfig; give a family's own with `Config::with_defaults`.
///
/// It refuses, with a FileError, attention that is not causal, interleaved ropes, capped logits,
/// `per_layer_config` and `dual_chunk_attention_config`. Keys that none of tpkit's families knows
/// are listed in the spec's `warnings`, except the `own_keys` that the new family accounts for. If
/// the config has an `auto_map`, such keys are refused.
inline DecoderSpec llama_like(const Config& config, const std::vector<std::string>& own_keys = {}) {
  detail::refuse_other_decoders(config);
  DecoderSpec spec{.vocabulary = config.size("vocab_size").value_or(32000),
                   .hidden = config.size("hidden_size").value_or(4096),
                   .layers = config.size("num_hidden_layers").value_or(32)};
  spec.names = {.prefix = "model.",
                .embedding = "embed_tokens",
                .blocks = "layers.",
                .final_norm = "norm",
                .head = "lm_head",
                .before_attention = "input_layernorm",
                .before_mlp = "post_attention_layernorm"};
  spec.norm.epsilon = static_cast<float>(config.positive("rms_norm_eps", true).value_or(1e-6));

  AttentionSpec& attention = spec.attention;
  attention.heads = config.size("num_attention_heads").value_or(32);
  attention.kv_heads = config.size("num_key_value_heads").value_or(attention.heads);
  if (attention.heads % attention.kv_heads != 0) {
    config.refuse("num_key_value_heads",
                  detail::concat("it must divide the ", attention.heads, " attention heads"));
  }
  attention.head_dim = config.size("head_dim").value_or(spec.hidden / attention.heads);
  attention.qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  attention.out = "self_attn.o_proj";
  attention.head_norm = spec.norm;

  spec.mlp = detail::gated_mlp("mlp.", config.size("intermediate_size").value_or(11008),
                               read_activation(config, "hidden_act", "silu"));
  spec.tied = config.flag("tie_word_embeddings").value_or(false);
  // As in PyTorch, a negative id counts from the end.
  if (const std::optional<Index> id = config.size("pad_token_id", -Config::max_size))
    spec.padding_id = *id < 0 ? *id + spec.vocabulary : *id;
  spec.drafting_layers = config.size("num_nextn_predict_layers", 0).value_or(0);
  spec.warnings = detail::warnings_of_unknown_keys(config, own_keys);
  return spec;
}

}  // namespace tpkit
