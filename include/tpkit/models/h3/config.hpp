#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/models/h3/aliases.hpp"
#include "tpkit/models/h3/qkv_order.hpp"
#include "tpkit/models/h3/weights.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/runtime/layer_specs.hpp"
#include "tpkit/runtime/outline.hpp"
#include "tpkit/runtime/pieces.hpp"

namespace tpkit {

/// MiniMax-H3's sizes and options. The defaults are the released 33B model's.
struct H3Config {
  Index hidden = 5376;   ///< The width of a token between layers.
  Index heads = 56;      ///< The number of attention heads, which are not grouped.
  Index head_dim = 128;  ///< The width of one head.
  Index ffn = 14336;     ///< The inner width of the gated MLP.
  Index layers = 50;     ///< The number of main blocks.
  /// The number of blocks that refine the text before it joins the rest.
  Index refiner_layers = 2;
  Index video_width = 96;        ///< Values per video token: latent channels times the patch size.
  Index audio_width = 32;        ///< Values per audio token.
  Index text_width = 5120;       ///< The width of the text encoder's output.
  Index time_frequencies = 256;  ///< The width of a time's `sinusoids`.
  Index time_hidden = 5376;      ///< The inner width of the time embedder.
  /// The width of a time's embedding, from which modulations are projected.
  Index time_width = 2688;
  /// The rows of the table that some files have in place of the time embedder; 0 if there is none.
  Index time_table_rows = 0;
  /// The rope's frequencies. Time, height and width each rotate one channel pair per frequency.
  std::vector<float> rope_frequencies = rotary_frequencies(16, 10000);
  float norm_epsilon = 1e-5F;             ///< Of the two norms of each block.
  float qk_norm_epsilon = 1e-5F;          ///< Of the norms of q and k.
  float final_norm_epsilon = 1e-5F;       ///< Of the last norms of the refiner and of the model.
  H3Naming naming = H3Naming::diffusers;  ///< Whose names the checkpoint's tensors have.
  std::string prefix{};  ///< Starts the name of every tensor, as "model.diffusion_model." may.

  /// Whether the checkpoint's tensors are named like H3's.
  static bool describes(const Checkpoint& checkpoint);

  /// Reads each setting from config.json if it is there, and otherwise from the tensors' shapes.
  static H3Config read(const Checkpoint& checkpoint);

  /// Reads a config.json without any tensors, and assumes diffusers' naming.
  static H3Config read(const Config& json);

  /// Asks `source` for every weight of the model. Throws a FileError if the row order of a fused
  /// qkv_proj cannot be determined.
  detail::H3Weights weights(const WeightSource& source) const;

  /// The name and shape of each of the model's tensors, as for `random_weights`.
  Schema schema() const {
    const WeightSource source = WeightSource::shapes();
    weights(source);
    return source.statement().schema();
  }

  /// The model's sizes and the costs of its pieces, for cutting stages and for `outline_of`.
  ModelOutline sizes() const {
    // Only the text, a small part of the tokens, goes through the refiner.
    return {.hidden = hidden,
            .heads = heads,
            .kv_heads = heads,
            .head_dim = head_dim,
            .features = ffn,
            .rotated_pairs = 3 * std::ssize(rope_frequencies),
            .modulations = 18 * hidden,
            .outputs = video_width,
            .costs = piece_costs(0.1 * static_cast<double>(refiner_layers), layers, 1, 0),
            .input_blocks = refiner_layers};
  }
};

inline detail::H3Weights H3Config::weights(const WeightSource& source) const {
  const Checkpoint& checkpoint = source.checkpoint();
  const bool order_counts = naming != H3Naming::diffusers && source.has_values();
  const QkvOrder order = order_counts
                             ? detail::known_qkv_order(checkpoint)
                             : detail::qkv_evidence(checkpoint).order.value_or(QkvOrder::stacked);
  if (!checkpoint.adapters().empty()) source.add_aliases(detail::h3_aliases(*this, order));
  const detail::H3Names names{naming, prefix};
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = heads,
                                .head_dim = head_dim,
                                .qkv = names.qkv,
                                .out = names.attention_out,
                                .head_norms = std::vector{names.q_norm, names.k_norm},
                                .head_norm = NormSpec{.epsilon = qk_norm_epsilon},
                                .order = order};
  const MlpSpec mlp{.features = ffn,
                    .gate = names.mlp_in,
                    .up = names.mlp_in,
                    .down = names.mlp_out,
                    .gate_first = naming == H3Naming::original};
  const NormSpec norm{.epsilon = norm_epsilon};
  const NormSpec final_norm{.epsilon = final_norm_epsilon};
  const auto block = [&](const WeightSource& from) {
    return BlockWeights{norm.weights(from, "norm1", hidden), attention.weights(from, hidden),
                        norm.weights(from, "norm2", hidden), mlp.weights(from, hidden)};
  };
  const LinearUse in_f32{.bias = true, .in_f32 = true};

  detail::H3Weights all{source.linear(names.video_in, {hidden, video_width}, in_f32),
                        source.linear(names.audio_in, {hidden, audio_width}, in_f32),
                        source.linear(names.text_in, {hidden, text_width}, {.bias = true}),
                        final_norm.weights(source, names.refiner_norm, hidden)};
  for (Index index = 0; index < refiner_layers; ++index)
    all.refiner.push_back(block(source.under(names.block(index, true))));
  for (Index index = 0; index < layers; ++index) {
    const WeightSource from = source.block(names.blocks, index);
    all.blocks.push_back(block(from));
    // Modulations are two fifths of the released model's weights, so tp splits them too.
    all.modulations.push_back(
        from.linear("adaln_proj.linear", {18 * hidden, time_width},
                    {.bias = true, .outputs = WeightCut::modulations, .in_f32 = true}));
  }

  const WeightSource everywhere = source.for_piece(StatedWeight::every_piece);
  H3TimeWeights time;
  if (time_table_rows > 0) {
    time.table = everywhere.tensor(names.time_table, {time_table_rows, time_width}, WeightCut::none,
                                   WeightRole::exact);
  } else {
    time.first = everywhere.linear(names.time_first, {time_hidden, time_frequencies}, in_f32);
    time.second = everywhere.linear(names.time_second, {time_width, time_hidden}, in_f32);
  }
  const WeightSource last = source.for_piece(layers + 1);
  all.final_layer = {time, final_norm.weights(last, names.final_norm, hidden),
                     last.linear(names.final_modulation, {2 * hidden, time_width}, in_f32),
                     last.linear(names.video_out, {video_width, hidden}, in_f32),
                     last.linear(names.audio_out, {audio_width, hidden}, in_f32)};
  source.require_nothing_left();
  all.rounds_inputs = source.statement().rounds_inputs;
  return all;
}

namespace detail {

inline bool has_prefix(const Checkpoint& checkpoint, std::string_view prefix) {
  const auto next = checkpoint.tensors().lower_bound(prefix);
  return next != checkpoint.tensors().end() && next->first.starts_with(prefix);
}

/// The prefix of the tensors' names, found from a tensor that both namings have. Absent if not H3.
inline std::optional<std::string> h3_prefix(const Checkpoint& checkpoint) {
  constexpr std::string_view known = "token_refiner.final_norm.weight";
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name.ends_with(known)) return name.substr(0, name.size() - known.size());
  }
  return {};
}

/// A weight's shape without the zeros that pad NVFP4 to multiples of 16.
inline Shape unpadded_shape(const Linear& linear) {
  Shape shape = linear.weight.shape();
  const Matrix& weight = linear.weight;
  if (weight.format != formats::nvfp4 || shape.count() == 0) return shape;
  const Rows<const std::uint8_t> codes(weight.codes);
  const auto all_zero = [&](Range rows, Range columns) {
    for (Index row = rows.start; row < rows.stop; ++row) {
      for (Index column = columns.start; column < columns.stop; ++column) {
        if ((nvfp4_code(codes[row], column, weight.nibble_order) & 7) != 0) return false;
      }
    }
    return true;
  };
  const Shape padded = shape;
  while (shape[0] > padded[0] - 15 && shape[0] > 1 &&
         all_zero({shape[0] - 1, shape[0]}, {0, shape[1]}))
    --shape[0];
  while (shape[1] > padded[1] - 15 && shape[1] > 1 &&
         all_zero({0, shape[0]}, {shape[1] - 1, shape[1]}))
    --shape[1];
  return shape;
}

inline void read_h3_shapes(H3Config& config, const Checkpoint& checkpoint) {
  const H3Names names{config.naming, config.prefix};
  const auto length = [&](const std::string& name) { return checkpoint.tensor(name).count(); };
  const auto linear = [&](const std::string& name) { return read_linear(checkpoint, name); };
  const auto count_blocks = [&](bool refiner) {
    Index count = 0;
    while (has_prefix(checkpoint, names.block(count, refiner))) ++count;
    return count;
  };
  const std::string first = names.block(0);
  config.layers = count_blocks(false);
  config.refiner_layers = count_blocks(true);
  config.hidden = length(names.final_norm + ".weight");
  config.head_dim = std::max<Index>(length(first + names.q_norm + ".weight"), 1);
  // A dead neuron looks like padding, so take the largest size over all blocks.
  config.heads = config.ffn = 0;
  for (const std::string& block : names.all_blocks(config.layers, config.refiner_layers)) {
    const auto shape = [&](const std::string& name) {
      return unpadded_shape(linear(block + name));
    };
    config.heads = std::max(
        config.heads,
        ceil_div(shape(names.qkv[0])[0], (names.qkv.size() == 1 ? 3 : 1) * config.head_dim));
    config.ffn =
        std::max({config.ffn, ceil_div(shape(names.mlp_in)[0], 2), shape(names.mlp_out)[1]});
  }
  config.video_width = length(names.video_out + ".bias");
  config.audio_width = length(names.audio_out + ".bias");
  config.text_width = unpadded_shape(linear(names.text_in))[1];
  if (const Tensor table = checkpoint.find(names.time_table)) {
    if (table.dims() != 2)
      checkpoint.fail("tensor ", names.time_table, " has shape ", table.shape(),
                      ", expected a matrix");
    config.time_table_rows = table.size(0);
    config.time_width = table.size(1);
  } else {
    config.time_frequencies = unpadded_shape(linear(names.time_first))[1];
    config.time_hidden = length(names.time_first + ".bias");
    config.time_width = length(names.time_second + ".bias");
  }
}

inline void read_h3_settings(H3Config& config, const Config& json) {
  // The second spelling of a key is the original release's.
  const auto size = [&](Index& value, const char* key, const char* original = "", Index least = 1) {
    value = json.size(json.has(key) ? key : original, least).value_or(value);
  };
  size(config.hidden, "hidden_size");
  size(config.heads, "num_attention_heads");
  size(config.head_dim, "attention_head_dim");
  size(config.ffn, "ffn_dim", "ffn_hidden_size");
  size(config.layers, "num_layers");
  size(config.refiner_layers, "num_refiner_layers", "token_refiner_num_layers", 0);
  size(config.audio_width, "audio_in_channels", "audio_latents_dim");
  size(config.text_width, "text_dim");
  Index channels = 0;
  size(channels, "in_channels", "latents_dim");
  const std::optional<Index> patch = json.product("patch_size");
  if (channels > 0 && patch) config.video_width = channels * *patch;
  if (config.time_table_rows == 0) {  // A pruned file may lie beside the full model's config.
    size(config.time_frequencies, "freq_dim", "timestep_input_dim");
    size(config.time_hidden, "time_embed_hidden_dim", "time_embed_hidden_size");
    size(config.time_width, "time_embed_dim");
  }
  const auto epsilon = [&](float& value, const char* key) {
    value = static_cast<float>(json.positive(key, true).value_or(value));
  };
  epsilon(config.norm_epsilon, "norm_eps");
  epsilon(config.qk_norm_epsilon, "qk_norm_eps");
  epsilon(config.final_norm_epsilon, "final_norm_eps");
}

/// The config, or an empty one if it is not H3's: single files often lie in other models' folders.
inline Config h3_settings(const Checkpoint& checkpoint) {
  const Config& json = checkpoint.config();
  const std::string kind =
      json.text("_class_name").value_or(json.text("model_type").value_or("H3"));
  return kind.find("H3") != std::string::npos || kind.find("h3") != std::string::npos ? json
                                                                                      : Config{};
}

inline std::vector<float> h3_frequencies(const Checkpoint& checkpoint, const H3Config& config) {
  const Config json = h3_settings(checkpoint);
  const std::string name = H3Names{config.naming, config.prefix}.frequencies;
  const Tensor stored = checkpoint.find(name);
  if (!stored && json.empty())
    checkpoint.fail("the rotary frequencies need a config.json beside it, or the tensor ", name);
  const Index count =
      json.size("rope_freq_dim")
          .value_or(stored ? stored.count() : json.size("rope_inv_freq_len").value_or(16));
  if (6 * count > config.head_dim) {
    checkpoint.fail(count, " rotary frequencies (rope_freq_dim) turn ", 6 * count,
                    " channels, but heads have ", config.head_dim);
  }
  if (stored && !json.has("rope_theta")) return to_values<float>(checkpoint.floats(name, {count}));
  return rotary_frequencies(count, json.positive("rope_theta").value_or(10000));
}

}  // namespace detail

inline bool H3Config::describes(const Checkpoint& checkpoint) {
  if (detail::h3_prefix(checkpoint)) return true;
  const std::optional<std::string> name = checkpoint.config().text("_class_name");
  return name == "MiniMaxH3Transformer3DModel" || name == detail::original_h3_class;
}

inline H3Config H3Config::read(const Config& json) {
  H3Config config;
  detail::read_h3_settings(config, json);
  config.rope_frequencies = detail::h3_frequencies(Checkpoint(TensorMap{}, json), config);
  return config;
}

inline H3Config H3Config::read(const Checkpoint& checkpoint) {
  H3Config config;
  config.prefix = detail::h3_prefix(checkpoint).value_or("");
  if (detail::has_prefix(checkpoint, config.prefix + "blocks.")) config.naming = H3Naming::original;
  detail::read_h3_shapes(config, checkpoint);
  detail::read_h3_settings(config, detail::h3_settings(checkpoint));
  require_blocks(checkpoint, std::max(config.layers, config.refiner_layers));
  config.rope_frequencies = detail::h3_frequencies(checkpoint, config);
  return config;
}

}  // namespace tpkit
