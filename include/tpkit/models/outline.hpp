#pragma once

#include <string>
#include <vector>

#include "tpkit/models/h3_config.hpp"
#include "tpkit/models/llama_config.hpp"

// A model reduced to the numbers that decide what it costs, read from its config and headers.

namespace tpkit {

/// The bytes of some weights on a rank: those it holds whole, and so many for each thing that tp
/// gives it.
struct WeightBytes {
  double whole = 0;
  double per_head = 0;
  double per_kv_head = 0;
  double per_feature = 0;
  double per_word = 0;
  double per_modulation = 0;

  WeightBytes& operator+=(const WeightBytes& other) {
    whole += other.whole;
    per_head += other.per_head;
    per_kv_head += other.per_kv_head;
    per_feature += other.per_feature;
    per_word += other.per_word;
    per_modulation += other.per_modulation;
    return *this;
  }
};

struct ModelOutline {
  DType dtype = DType::f32;  ///< Of the activations.
  Index hidden = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  Index features = 0;       ///< Of the gated MLP.
  Index rotated_pairs = 0;  ///< Of each head.
  Index words = 0;          ///< Of the vocabulary, if there is one.
  Index modulations = 0;    ///< Features of a block's modulation for one timestep, if it has one.
  Index outputs = 0;        ///< Features of each token's result.
  Index head_alignment = 1;
  Index feature_alignment = 1;
  bool causal = false;
  bool tied = false;                  ///< Whether the first piece's weights also serve the last.
  std::vector<WeightBytes> pieces{};  ///< The input layers, each block, and the output layers.
  std::vector<double> costs{};        ///< Of the pieces, by which the model cuts its stages.
  double on_every_stage = 0;          ///< Further bytes of weights.

  Index blocks() const { return std::ssize(pieces) - 2; }
};

/// A device's `weight_dtype`, such as `cpu::Device::weight_dtype`.
using WeightDType = DType (*)(DType stored, DType activations);

namespace detail {

/// Costs are reckoned in doubles, which are exact up to 2^53 and do not overflow.
inline double real(Index count) { return static_cast<double>(count); }

/// What the tensors of a schema take on a device. Without a checkpoint they are stored in bf16.
class Weigher {
 public:
  Weigher(const Checkpoint* checkpoint, Schema schema, WeightDType weight_dtype)
      : checkpoint_(checkpoint), schema_(std::move(schema)), weight_dtype_(weight_dtype) {}

  Index alignment(const std::string& layer) const {
    return stored(layer) == DType::u8 ? nvfp4_block : 1;
  }

  /// Of a linear's weight alone.
  double matrix(const std::string& layer, DType activations) const {
    const DType type = stored(layer);
    const double each = type == DType::u8    ? 0.5 + 1.0 / nvfp4_block
                        : size_of(type) == 1 ? 1
                                             : real(size_of(weight_dtype_(type, activations)));
    return each * real(schema_.at(layer + ".weight").count());
  }

  /// Of a bias or gain, which are held in f32, or zero if the model has none of that name.
  double vector(const std::string& name) const {
    return schema_.contains(name) ? 4 * real(schema_.at(name).count()) : 0;
  }

  double linear(const std::string& layer, DType activations = DType::f32) const {
    return matrix(layer, activations) + vector(layer + ".bias");
  }

 private:
  /// u8 stands for NVFP4.
  DType stored(const std::string& layer) const {
    if (checkpoint_ == nullptr) return DType::bf16;
    if (checkpoint_->contains(layer + ".weight_packed")) return DType::u8;
    return checkpoint_->tensor(layer + ".weight").dtype();
  }

  const Checkpoint* checkpoint_;
  Schema schema_;
  WeightDType weight_dtype_;
};

/// The names of a block's layers. A fused linear is among the queries'.
struct BlockNames {
  std::vector<std::string> queries;
  std::vector<std::string> keys_and_values;
  std::string attention_out;
  std::vector<std::string> mlp_in;
  std::string mlp_out;
  std::vector<std::string> norms;
};

/// Also raises the model's alignments to what this block needs.
inline WeightBytes weigh_block(ModelOutline& model, const Weigher& weigher,
                               const std::string& block, const BlockNames& names) {
  const auto each_of = [&](Index count, const std::vector<std::string>& inward,
                           const std::string& outward = {}) {
    double bytes = outward.empty() ? 0 : weigher.matrix(block + outward, model.dtype);
    for (const std::string& name : inward) bytes += weigher.linear(block + name, model.dtype);
    return bytes / real(count);
  };
  WeightBytes bytes{.whole = weigher.vector(block + names.attention_out + ".bias") +
                             weigher.vector(block + names.mlp_out + ".bias"),
                    .per_head = each_of(model.heads, names.queries, names.attention_out),
                    .per_kv_head = each_of(model.kv_heads, names.keys_and_values),
                    .per_feature = each_of(model.features, names.mlp_in, names.mlp_out)};
  for (const std::string& name : names.norms)
    bytes.whole += weigher.vector(block + name + ".weight");
  model.head_alignment =
      std::max(model.head_alignment, weigher.alignment(block + names.attention_out));
  model.feature_alignment =
      std::max(model.feature_alignment, weigher.alignment(block + names.mlp_out));
  return bytes;
}

}  // namespace detail

/// A Llama with activations of `dtype`. The checkpoint's headers give each weight's format; without
/// one, all are bf16.
inline ModelOutline outline_of(const LlamaConfig& config, const Checkpoint* checkpoint, DType dtype,
                               WeightDType weight_dtype) {
  const detail::Weigher weigher(checkpoint, config.schema(), weight_dtype);
  const detail::BlockNames names{
      {"self_attn.q_proj"}, {"self_attn.k_proj", "self_attn.v_proj"},
      "self_attn.o_proj",   {"mlp.gate_proj", "mlp.up_proj"},
      "mlp.down_proj",      {"input_layernorm", "post_attention_layernorm"}};
  ModelOutline model{.dtype = dtype,
                     .hidden = config.hidden,
                     .heads = config.heads,
                     .kv_heads = config.kv_heads,
                     .head_dim = config.head_dim,
                     .features = config.intermediate,
                     .rotated_pairs = config.head_dim / 2,
                     .words = config.vocabulary,
                     .outputs = config.vocabulary,
                     .causal = true,
                     .tied = config.tied};
  const auto words = static_cast<double>(config.vocabulary);
  model.pieces.push_back({.per_word = weigher.matrix(config.embedding, dtype) / words});
  for (Index index = 0; index < config.layers; ++index) {
    model.pieces.push_back(detail::weigh_block(model, weigher, config.block_name(index), names));
  }
  model.pieces.push_back(
      {.whole = weigher.vector(config.prefix + "norm.weight"),
       .per_word = weigher.matrix(config.tied ? config.embedding : "lm_head", dtype) / words});
  model.costs = detail::piece_costs(config);
  return model;
}

/// The same for MiniMax-H3.
inline ModelOutline outline_of(const H3Config& config, const Checkpoint* checkpoint, DType dtype,
                               WeightDType weight_dtype) {
  const detail::Weigher weigher(checkpoint, config.schema(), weight_dtype);
  const detail::H3Names all(config.naming, config.prefix);
  detail::BlockNames names{{all.q},      {},          all.attention_out,
                           {all.mlp_in}, all.mlp_out, {"norm1", "norm2", all.q_norm, all.k_norm}};
  if (!all.fused) names.keys_and_values = {"attn.to_k", "attn.to_v"};
  ModelOutline model{.dtype = dtype,
                     .hidden = config.hidden,
                     .heads = config.heads,
                     .kv_heads = config.heads,
                     .head_dim = config.head_dim,
                     .features = config.ffn,
                     .rotated_pairs = 3 * std::ssize(config.rope_frequencies),
                     .modulations = 18 * config.hidden,
                     .outputs = config.video_width};
  WeightBytes input{.whole = weigher.linear(all.video_in) + weigher.linear(all.audio_in) +
                             weigher.linear(all.text_in, dtype) +
                             weigher.vector(all.refiner_norm + ".weight")};
  for (Index index = 0; index < config.refiner_layers; ++index) {
    input += detail::weigh_block(model, weigher, all.block(index, true), names);
  }
  model.pieces.push_back(input);
  for (Index index = 0; index < config.layers; ++index) {
    model.pieces.push_back(detail::weigh_block(model, weigher, all.block(index), names));
    model.pieces.back().per_modulation = weigher.linear(all.block(index) + "adaln_proj.linear") /
                                         static_cast<double>(model.modulations);
  }
  model.pieces.push_back({.whole = weigher.vector(all.final_norm + ".weight") +
                                   weigher.linear(all.final_modulation) +
                                   weigher.linear(all.video_out) + weigher.linear(all.audio_out)});
  if (config.time_table_rows == 0) {
    model.on_every_stage = weigher.linear(all.time_first) + weigher.linear(all.time_second);
  }
  model.costs = detail::piece_costs(config);
  return model;
}

}  // namespace tpkit
