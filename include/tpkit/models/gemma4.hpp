#pragma once

#include <map>

#include "tpkit/models/gemma3.hpp"

namespace tpkit {
namespace detail {

/// The attention of the blocks without a window, whose heads have sizes of their own.
inline AttentionSpec gemma4_full_attention(const Config& config, const DecoderSpec& spec) {
  AttentionSpec full = spec.attention;
  const bool keys_are_values = config.flag("attention_k_eq_v").value_or(false);
  if (keys_are_values) full.qkv.pop_back();
  if (!config.has("per_layer_config")) {
    full.head_dim = config.size("global_head_dim").value_or(512);
    if (keys_are_values)
      full.kv_heads = config.size("num_global_key_value_heads").value_or(full.kv_heads);
    return full;
  }
  std::map<Index, Config> listed;
  const Config layers = config.section("per_layer_config");
  for (const std::string& key : layers.keys_besides({}))
    listed[is_number(key) && key.size() < 9 ? std::stol(key) : -1] = layers.section(key);
  const Config last = listed[spec.layers - 1];
  full.head_dim = last.size("head_dim").value_or(full.head_dim);
  full.kv_heads = last.size("num_key_value_heads").value_or(full.kv_heads);
  for (Index block = 0; block < spec.layers; ++block) {
    if (listed[block].json() != (spec.is_local(block) ? Config() : last).json() ||
        listed.begin()->first < 0 ||
        !last.keys_besides({"head_dim", "num_key_value_heads"}).empty())
      config.refuse(
          "per_layer_config",
          "it may only give all full_attention blocks one head_dim and num_key_value_heads");
  }
  return full;
}

/// The experts work beside the MLP, which is their shared expert. Each branch has norms of its own.
inline ExpertsSpec gemma4_experts(const Config& config, const DecoderSpec& spec) {
  for (const char* key : {"num_experts", "top_k_experts", "moe_intermediate_size"}) {
    if (!config.has(key)) config.refuse(key, "enable_moe_block needs it");
  }
  return {.count = config.size("num_experts").value_or(0),
          .chosen = config.size("top_k_experts").value_or(0),
          .expert =
              gated_mlp("", config.size("moe_intermediate_size").value_or(0), spec.mlp.activation),
          .router = {.linear = "router.proj",
                     .input_gain = "router.scale",
                     .expert_scales = "router.per_expert_scale"},
          .routing = {.epsilon = spec.norm.epsilon},
          .shared = spec.mlp,
          .norm = spec.norm,
          .routed_norms = {"pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"},
          .shared_norms = {"pre_feedforward_layernorm", "post_feedforward_layernorm_1"}};
}

}  // namespace detail

/// The family `gemma4_text`. Blocks with and without a window differ in their heads and ropes. By
/// its size, a model has per-layer inputs, late blocks that reuse earlier keys, or experts.
inline DecoderSpec gemma4_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 262144, "hidden_size": 2304,
      "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
      "sliding_window": 512, "tie_word_embeddings": true, "pad_token_id": 0,
      "hidden_size_per_layer_input": 256, "rope_parameters": {"full_attention": {"rope_theta": 1e6,
      "rope_type": "proportional", "partial_rotary_factor": 0.25}}})");
  if (config.text("use_bidirectional_attention").value_or("vision") != "vision")
    config.refuse("use_bidirectional_attention", "tpkit's decoders are causal");
  DecoderSpec spec = detail::gemma_like(
      config.without(
          {"use_bidirectional_attention", "final_logit_softcapping", "per_layer_config"}),
      /*gain_offset*/ 0,
      {"global_head_dim", "num_global_key_value_heads", "attention_k_eq_v", "num_kv_shared_layers",
       "use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input",
       "enable_moe_block", "top_k_experts"});
  spec.attention.scale = 1;
  spec.attention.value_norm = true;
  spec.logit_cap = static_cast<float>(config.positive("final_logit_softcapping").value_or(0));
  spec.per_layer = {config.size("hidden_size_per_layer_input", 0).value_or(0),
                    config.size("vocab_size_per_layer_input").value_or(262144),
                    spec.mlp.activation};
  if (config.flag("enable_moe_block").value_or(false)) {
    spec.experts = detail::gemma4_experts(config, spec);
    spec.names.before_mlp = "";
  }

  use_windows(spec, config, config.size("sliding_window"),
              [](Index block) { return (block + 1) % 6 != 0; });
  // transformers never gives the last block a window.
  spec.is_local = [listed = spec.is_local, last = spec.layers - 1](Index block) {
    return block < last && listed(block);
  };
  const AttentionSpec full = detail::gemma4_full_attention(config, spec);
  const Config ropes = config.section("rope_parameters");
  spec.span.rope = Rope::read(ropes.section("full_attention"), config, full.head_dim, 1e6);
  spec.local_span.rope =
      Rope::read(ropes.section("sliding_attention"), config, spec.attention.head_dim, 1e4);

  const Index first_reader = spec.layers - config.size("num_kv_shared_layers", 0).value_or(0);
  const Index widening = config.flag("use_double_wide_mlp").value_or(false) ? 2 : 1;
  spec.edit_block = [=, is_local = spec.is_local](Index number, BlockSpec& block) {
    block.scale = "layer_scalar";
    if (!is_local(number)) block.mixer.layer = full;
    if (number < first_reader) return;
    Index source = first_reader - 1;
    while (source >= 0 && is_local(source) != is_local(number)) --source;
    if (source < 0)
      config.refuse("num_kv_shared_layers", "no block before those has keys of their kind");
    std::get<AttentionSpec>(block.mixer.layer).keys_from = source;
    auto* experts = std::get_if<ExpertsSpec>(&block.feed_forward.layer);
    (experts ? experts->shared : std::get<MlpSpec>(block.feed_forward.layer)).features *= widening;
  };
  return spec;
}

}  // namespace tpkit
