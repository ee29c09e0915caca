#pragma once

#include <cmath>
#include <cstring>
#include <numbers>
#include <string>
#include <vector>

#include "tpkit/models/pieces.hpp"
#include "tpkit/models/schema.hpp"
#include "tpkit/ops/rotary.hpp"

namespace tpkit {

/// A Llama's sizes and options.
struct LlamaConfig {
  Index vocabulary = 0;
  Index hidden = 0;
  Index intermediate = 0;
  Index layers = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  float norm_epsilon = 1e-6F;
  std::vector<float> rope_frequencies{};
  bool attention_bias = false;
  bool mlp_bias = false;
  std::string prefix = "model.";  ///< Of every tensor but the head.
  std::string embedding = "model.embed_tokens";
  bool tied = false;  ///< Whether the embedding is also the head.

  /// Whether the checkpoint's tensors are named like a Llama's.
  static bool describes(const Checkpoint& checkpoint) {
    return checkpoint.contains("model.layers.0.input_layernorm.weight") ||
           checkpoint.contains("layers.0.input_layernorm.weight") ||
           checkpoint.config().text("model_type") == "llama";
  }

  /// From config.json as any version of transformers writes it. Options that would change the maths
  /// in a way that tpkit does not follow are refused by name.
  static LlamaConfig read(const Checkpoint& checkpoint);

  /// The same with no tensors to go by.
  static LlamaConfig read(const Config& json);

  Schema schema() const {
    Schema schema{{embedding + ".weight", {vocabulary, hidden}},
                  {prefix + "norm.weight", {hidden}}};
    if (!tied) schema["lm_head.weight"] = {vocabulary, hidden};
    for (Index index = 0; index < layers; ++index) {
      const std::string block = block_name(index);
      const auto linear = [&](const char* name, Index outputs, Index inputs, bool bias) {
        schema[block + name + ".weight"] = {outputs, inputs};
        if (bias) schema[block + name + ".bias"] = {outputs};
      };
      schema[block + "input_layernorm.weight"] =
          schema[block + "post_attention_layernorm.weight"] = {hidden};
      linear("self_attn.q_proj", heads * head_dim, hidden, attention_bias);
      linear("self_attn.k_proj", kv_heads * head_dim, hidden, attention_bias);
      linear("self_attn.v_proj", kv_heads * head_dim, hidden, attention_bias);
      linear("self_attn.o_proj", hidden, heads * head_dim, attention_bias);
      linear("mlp.gate_proj", intermediate, hidden, mlp_bias);
      linear("mlp.up_proj", intermediate, hidden, mlp_bias);
      linear("mlp.down_proj", hidden, intermediate, mlp_bias);
    }
    return schema;
  }

  std::string block_name(Index index) const {
    return prefix + "layers." + std::to_string(index) + '.';
  }
};

namespace detail {

/// In products with a row of the hidden width, for each token.
inline std::vector<double> piece_costs(const LlamaConfig& config) {
  const Index block =
      2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate;
  return piece_costs(1, config.layers, static_cast<double>(block),
                     static_cast<double>(config.vocabulary));
}

/// Llama 3.1 slows the long waves by `factor`, keeps the short ones, and blends between.
inline void apply_llama3_scaling(std::vector<float>& frequencies, const Config& rope,
                                 const Config& config) {
  const auto needed = [&](const char* key) {
    const std::optional<double> value = rope.positive(key);
    if (!value) rope.refuse(key, "llama3 rope scaling needs it");
    return *value;
  };
  const double factor = needed("factor");
  const double low = needed("low_freq_factor");
  const double high = needed("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "it must be above low_freq_factor");
  const char* length_key = "original_max_position_embeddings";
  const double length =
      config.positive(length_key)
          .value_or(rope.positive(length_key)
                        .value_or(config.positive("max_position_embeddings").value_or(2048)));
  for (float& frequency : frequencies) {
    const double turns = length * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

inline std::vector<float> llama_frequencies(const Config& config, Index head_dim) {
  const Config older = config.section("rope_scaling");
  const Config rope = older.empty() ? config.section("rope_parameters") : older;
  for (const Config& place : {config, rope}) {
    if (place.number("partial_rotary_factor").value_or(1) != 1) {
      place.refuse("partial_rotary_factor", "tpkit's Llama rotates whole heads");
    }
  }
  const double theta =
      rope.positive("rope_theta").value_or(config.positive("rope_theta").value_or(10000));
  std::vector<float> frequencies = rotary_frequencies(head_dim / 2, theta);
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key).value_or("default");
  if (type == "llama3") {
    apply_llama3_scaling(frequencies, rope, config);
  } else if (type != "default") {
    rope.refuse(type_key, "tpkit's Llama implements the rope_type default and llama3");
  }
  return frequencies;
}

inline bool are_copies(const Tensor& a, const Tensor& b) {
  return !a.empty() && a.shape() == b.shape() && a.dtype() == b.dtype() && a.is_contiguous() &&
         b.is_contiguous() && std::memcmp(a.address(), b.address(), to_size(a.bytes())) == 0;
}

inline void refuse_other_llamas(const Config& config) {
  if (config.text("model_type").value_or("llama") != "llama")
    config.refuse("model_type", "tpkit runs llama and MiniMax-H3");
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish")
    config.refuse("hidden_act", "tpkit's Llama implements silu");
  if (!config.flag("is_causal").value_or(true))
    config.refuse("is_causal", "tpkit's Llama is causal");
  if (config.flag("rope_interleaved").value_or(false))
    config.refuse("rope_interleaved", "tpkit's Llama rotates the two halves of a head");
  if (config.has("sliding_window") && config.flag("use_sliding_window").value_or(true)) {
    config.refuse("sliding_window", "tpkit's Llama attends to all earlier tokens");
  }
}

}  // namespace detail

inline LlamaConfig LlamaConfig::read(const Config& json) {
  detail::refuse_other_llamas(json);
  LlamaConfig config;  // The defaults below are transformers'.
  config.vocabulary = json.size("vocab_size").value_or(32000);
  config.hidden = json.size("hidden_size").value_or(4096);
  config.intermediate = json.size("intermediate_size").value_or(11008);
  config.layers = json.size("num_hidden_layers").value_or(32);
  config.heads = json.size("num_attention_heads").value_or(32);
  config.kv_heads = json.size("num_key_value_heads").value_or(config.heads);
  if (config.heads % config.kv_heads != 0) {
    json.refuse("num_key_value_heads",
                detail::concat("it must divide the ", config.heads, " attention heads"));
  }
  config.head_dim = json.size("head_dim").value_or(config.hidden / config.heads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    json.refuse("head_dim",
                detail::concat("rotation needs an even size, but heads have ", config.head_dim));
  }
  // Its frequencies are computed before any weight is read.
  constexpr Index max_head_dim = 1 << 16;
  if (config.head_dim > max_head_dim) {
    json.refuse("head_dim", detail::concat("heads have ", config.head_dim,
                                           " features, and the limit is ", max_head_dim));
  }
  config.norm_epsilon = static_cast<float>(json.positive("rms_norm_eps", true).value_or(1e-6));
  config.rope_frequencies = detail::llama_frequencies(json, config.head_dim);
  config.attention_bias = json.flag("attention_bias").value_or(false);
  config.mlp_bias = json.flag("mlp_bias").value_or(false);
  config.tied = json.flag("tie_word_embeddings").value_or(false);
  return config;
}

inline LlamaConfig LlamaConfig::read(const Checkpoint& checkpoint) {
  if (checkpoint.config().empty()) checkpoint.fail("a Llama needs its config.json beside it");
  LlamaConfig config = read(checkpoint.config());
  detail::require_layers(checkpoint, "num_hidden_layers", config.layers);
  if (checkpoint.contains("norm.weight")) config.prefix = "";
  config.embedding = config.prefix + "embed_tokens";
  // Of tied tensors a file may keep either, or both. If those differ, each is used as it is.
  const Tensor embedding = checkpoint.find(config.embedding + ".weight");
  config.tied =
      config.tied && (static_cast<bool>(embedding) != detail::has_linear(checkpoint, "lm_head") ||
                      detail::are_copies(embedding, checkpoint.find("lm_head.weight")));
  if (config.tied && !embedding) config.embedding = "lm_head";
  return config;
}

}  // namespace tpkit
