#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/models/llama_like.hpp"

namespace tpkit {

/// The family `llama`: `llama_like` with the config's rope and biases. A window is refused.
inline DecoderSpec llama_spec(const Config& config) {
  if (config.has("sliding_window") && config.flag("use_sliding_window").value_or(true))
    config.refuse("sliding_window", "a Llama attends to all earlier tokens");
  DecoderSpec spec = llama_like(config);
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse("layer_types", "a Llama has only full_attention");
  }
  spec.span.rope = read_rope(config, spec.attention.head_dim);
  spec.attention.qkv_bias = spec.attention.out_bias = config.flag("attention_bias").value_or(false);
  spec.mlp.bias = config.flag("mlp_bias").value_or(false);
  return spec;
}

/// A Llama's sizes and options: the part of a `DecoderSpec` that varies within this family.
struct LlamaConfig {
  Index vocabulary = 0;        ///< The number of words: `vocab_size`.
  Index hidden = 0;            ///< The width of a token between layers: `hidden_size`.
  Index intermediate = 0;      ///< The inner width of the MLP: `intermediate_size`.
  Index layers = 0;            ///< The number of blocks: `num_hidden_layers`.
  Index heads = 0;             ///< The number of query heads: `num_attention_heads`.
  Index kv_heads = 0;          ///< The number of key and value heads: `num_key_value_heads`.
  Index head_dim = 0;          ///< The width of one head.
  float norm_epsilon = 1e-6F;  ///< Of every RMS norm: `rms_norm_eps`.
  std::vector<float> rope_frequencies{};  ///< Already scaled; see `Rope::frequencies`.
  bool attention_bias = false;            ///< Whether the attention's four linears have biases.
  bool mlp_bias = false;                  ///< Whether the MLP's three linears have biases.
  std::string prefix = "model.";          ///< Starts the names of the blocks and of the final norm.
  std::string embedding = "model.embed_tokens";  ///< The embedding's whole name, without ".weight".
  bool tied = false;                             ///< Whether the embedding is also the head.
  RopeScaling rope_scaling{};  ///< What a scaled rope does besides changing its frequencies.
  Activation activation = Activation::silu;  ///< Of the MLP's gate: `hidden_act`.
  /// The word whose embedding gets no gradient from the lookup.
  std::optional<Index> padding_id{};

  /// Whether the checkpoint's tensors are named like a Llama's.
  static bool describes(const Checkpoint& checkpoint) {
    return checkpoint.contains("model.layers.0.input_layernorm.weight") ||
           checkpoint.contains("layers.0.input_layernorm.weight") ||
           checkpoint.config().text("model_type") == "llama";
  }

  /// Reads the checkpoint's config.json, as any version of transformers writes it, and fits the
  /// names to its tensors. Options that would change the maths in a way that tpkit does not follow
  /// are refused by name, with a FileError.
  static LlamaConfig read(const Checkpoint& checkpoint) {
    if (checkpoint.config().empty()) checkpoint.fail("a Llama needs its config.json beside it");
    return of(checked_spec(checkpoint.config()).fitted_to(checkpoint));
  }

  /// Reads a config.json with no tensors to go by, so the names are the usual ones.
  static LlamaConfig read(const Config& json) { return of(checked_spec(json)); }

  /// The model as a `Decoder` takes it.
  DecoderSpec spec() const {
    DecoderSpec spec = llama_like({});
    spec.vocabulary = vocabulary;
    spec.hidden = hidden;
    spec.layers = layers;
    spec.names.prefix = prefix;
    spec.names.stored_embedding = embedding;
    spec.norm.epsilon = norm_epsilon;
    spec.attention.heads = heads;
    spec.attention.kv_heads = kv_heads;
    spec.attention.head_dim = head_dim;
    spec.attention.qkv_bias = spec.attention.out_bias = attention_bias;
    spec.mlp.features = intermediate;
    spec.mlp.bias = mlp_bias;
    spec.mlp.activation = activation;
    spec.span.rope = {rope_frequencies, rope_scaling};
    spec.padding_id = padding_id;
    spec.tied = tied;
    return spec;
  }

  /// The name and shape of each of the model's tensors, as for `random_weights`.
  Schema schema() const {
    const WeightSource source = WeightSource::shapes();
    spec().weights(source);
    return source.statement().schema();
  }

  /// What the names of block `index` start with, such as "model.layers.3.".
  std::string block_name(Index index) const {
    return prefix + "layers." + std::to_string(index) + '.';
  }

 private:
  static DecoderSpec checked_spec(const Config& json) {
    if (json.text("model_type").value_or("llama") != "llama")
      json.refuse("model_type", "a LlamaConfig is for llama; read_decoder knows other families");
    return llama_spec(json);
  }

  static LlamaConfig of(const DecoderSpec& spec) {
    return {spec.vocabulary,
            spec.hidden,
            spec.mlp.features,
            spec.layers,
            spec.attention.heads,
            spec.attention.kv_heads,
            spec.attention.head_dim,
            spec.norm.epsilon,
            spec.span.rope.frequencies,
            spec.attention.qkv_bias,
            spec.mlp.bias,
            spec.names.prefix,
            spec.embedding_name(),
            spec.tied,
            spec.span.rope.scaling,
            spec.mlp.activation,
            spec.padding_id};
  }
};

/// The outline, for a plan, of a Llama with activations of `dtype`. The checkpoint's headers give
/// each weight's format; with a null `checkpoint`, all are bf16.
inline ModelOutline outline_of(const LlamaConfig& config, const Checkpoint* checkpoint, DType dtype,
                               WeightDType weight_dtype) {
  const WeightSource source =
      checkpoint ? WeightSource::shapes(*checkpoint) : WeightSource::shapes();
  config.spec().weights(source);
  return outline_of(config.spec().sizes(), source.statement(), dtype, weight_dtype);
}

}  // namespace tpkit
