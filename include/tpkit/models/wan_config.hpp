#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/models/wan_names.hpp"
#include "tpkit/runtime/input_checks.hpp"
#include "tpkit/runtime/layer_specs.hpp"
#include "tpkit/runtime/named_inputs.hpp"
#include "tpkit/runtime/outline.hpp"
#include "tpkit/runtime/pieces.hpp"

namespace tpkit {

/// What a `Wan` is built from: whole weights on the host.
struct WanWeights {
  /// The weights of one block.
  struct Block {
    BlockWeights plain;  ///< The self-attention and the MLP, whose norms have no weights.
    std::optional<NormWeights> cross_norm;  ///< Of the cross-attention's input, if there is one.
    AttentionWeights cross;                 ///< From the video's tokens to the text.
    Tensor table;            ///< [1, 6, hidden]: the block's offset to the shared modulation.
    std::string table_name;  ///< In the checkpoint.
  };

  Tensor patches;     ///< The convolution that embeds a patch: [hidden, in_channels, patch...].
  Tensor patch_bias;  ///< The bias of that convolution, [hidden].
  Linear time_in;     ///< The time embedder's first linear, which takes `sinusoids`.
  Linear time_out;    ///< The time embedder's second linear.
  Linear modulation;  ///< From a time's embedding to the six vectors that all blocks share.
  Linear text_in;     ///< The text embedder's first linear.
  Linear text_out;    ///< The text embedder's second linear.
  std::vector<Block> blocks{};  ///< All the model's blocks, in order.
  Tensor final_table{};  ///< [1, 2, hidden]: the last norm's shift and scale, before adding time.
  Linear out{};          ///< From a token to the values of its patch.
  bool rounds_inputs = false;  ///< Whether some linear quantises its input.
};

/// The sizes of diffusers' WanTransformer3DModel. The defaults are the 14B model's.
struct WanConfig {
  Shape patch{1, 2, 2};     ///< The frames, rows and columns of the latents that make one token.
  Index heads = 40;         ///< The number of attention heads, which are not grouped.
  Index head_dim = 128;     ///< The width of one head.
  Index ffn = 13824;        ///< The inner width of the MLP.
  Index layers = 40;        ///< The number of blocks.
  Index in_channels = 16;   ///< Of the latents that go in.
  Index out_channels = 16;  ///< Of the velocity that comes out.
  Index text_width = 4096;  ///< The width of the text encoder's output.
  Index time_frequencies = 256;  ///< The width of a time's `sinusoids`.
  bool cross_norm = true;        ///< Whether a layer norm comes before each cross-attention.
  float epsilon = 1e-6F;         ///< Of every norm.

  bool original_names = false;  ///< Whether tensors are named as in the original release.
  std::string prefix{};  ///< Starts the name of every tensor, as "model.diffusion_model." may.

  /// Whether the checkpoint's tensors are named as in Wan's original release.
  static bool has_original_names(const Checkpoint& checkpoint) {
    return detail::wan_prefix(checkpoint, true).has_value();
  }

  /// Reads the checkpoint's config.json; under the original names, the sizes come from the tensors.
  /// Settings that tpkit does not follow, such as an image encoder's, are refused by name with a
  /// FileError.
  static WanConfig read(const Checkpoint& checkpoint) {
    if (const auto prefix = detail::wan_prefix(checkpoint, true))
      return read_original(checkpoint, *prefix);
    const Config json = checkpoint.config().with_defaults(R"({"out_channels": 16})");
    for (const std::string& key : json.keys_besides(
             {"patch_size", "num_attention_heads", "attention_head_dim", "ffn_dim", "num_layers",
              "in_channels", "out_channels", "text_dim", "freq_dim", "cross_attn_norm", "eps",
              "qk_norm", "rope_max_seq_len", "quantization_config"})) {
      if (!key.starts_with('_'))
        json.refuse(key, "tpkit's Wan is conditioned on text and time only");
    }
    if (json.text("qk_norm").value_or("rms_norm_across_heads") != "rms_norm_across_heads")
      json.refuse("qk_norm", "tpkit's Wan implements rms_norm_across_heads");
    WanConfig config{.prefix = detail::wan_prefix(checkpoint, false).value_or("")};
    if (json.product("patch_size")) {
      const std::vector<Index> patch = json.sizes("patch_size");
      if (patch.size() != 3) json.refuse("patch_size", "expected frames, height and width");
      config.patch = {patch[0], patch[1], patch[2]};
    }
    const auto size = [&](Index& value, const char* key) {
      value = json.size(key).value_or(value);
    };
    size(config.heads, "num_attention_heads");
    size(config.head_dim, "attention_head_dim");
    size(config.ffn, "ffn_dim");
    size(config.layers, "num_layers");
    size(config.in_channels, "in_channels");
    size(config.text_width, "text_dim");
    size(config.time_frequencies, "freq_dim");
    config.out_channels = json.size("out_channels").value_or(config.in_channels);
    config.cross_norm = json.flag("cross_attn_norm").value_or(true);
    config.epsilon = static_cast<float>(json.positive("eps", true).value_or(1e-6));
    if (config.head_dim % 2 != 0) json.refuse("attention_head_dim", "rotation needs an even size");
    require_blocks(checkpoint, config.layers);
    return config;
  }

  /// The width of a token between layers.
  Index hidden() const { return heads * head_dim; }
  /// The layer norm with no weights that precedes each modulation.
  NormWeights plain_norm() const { return {.epsilon = epsilon, .kind = NormKind::layer}; }

  /// Asks `source` for every weight of the model, and copies none.
  WanWeights weights(const WeightSource& whole) const {
    if (!whole.checkpoint().adapters().empty()) whole.add_aliases(aliases());
    const WeightSource source = whole.under(prefix);
    const detail::WanNames names{original_names};
    const Index width = hidden();
    const AttentionSpec attention{
        .heads = heads,
        .kv_heads = heads,
        .head_dim = head_dim,
        .qkv = std::vector(names.projections.begin(), names.projections.end() - 1),
        .out = names.projections.back(),
        .qkv_bias = true,
        .out_bias = true,
        .head_norms = std::vector<std::string>{"norm_q", "norm_k"},
        .head_norm = NormSpec{.epsilon = epsilon},
        .norms_span_heads = true};
    const MlpSpec mlp{.features = ffn,
                      .up = names.mlp_up,
                      .down = names.mlp_down,
                      .bias = true,
                      .activation = Activation::gelu_tanh};
    const NormSpec norm{NormKind::layer, epsilon, true};
    const LinearUse in_f32{.bias = true, .in_f32 = true};
    WanWeights all{
        source.tensor("patch_embedding.weight", {width, in_channels, patch[0], patch[1], patch[2]}),
        source.tensor("patch_embedding.bias", {width}),
        source.linear(names.time_in, {width, time_frequencies}, in_f32),
        source.linear(names.time_out, {width, width}, in_f32),
        source.linear(names.modulation, {6 * width, width}, in_f32),
        source.linear(names.text_in, {width, text_width}, {.bias = true}),
        source.linear(names.text_out, {width, width}, {.bias = true})};
    for (Index index = 0; index < layers; ++index) {
      const WeightSource block = source.block("blocks.", index);
      all.blocks.push_back(WanWeights::Block{
          BlockWeights{plain_norm(), attention.weights(block.under(names.self), width),
                       plain_norm(), mlp.weights(block, width)},
          cross_norm ? std::optional(norm.weights(block, names.cross_norm, width)) : std::nullopt,
          attention.weights(block.under(names.cross), width),
          block.tensor(names.table, {1, 6, width}), block.full_name(names.table)});
    }
    const WeightSource last = source.for_piece(layers + 1);
    all.final_table = last.tensor(names.final_table, {1, 2, width});
    all.out = last.linear(names.out, {out_channels * patch.count(), width}, in_f32);
    source.require_nothing_left();
    all.rounds_inputs = source.statement().rounds_inputs;
    return all;
  }

  /// Each layer's names in diffusers and in the original release, since an adapter may have either.
  LayerAliases aliases() const {
    using Names = detail::WanNames;
    const std::array both{Names{original_names}, Names{!original_names}};
    LayerAliases all;
    const auto add = [&](Index outputs, const std::function<std::string(const Names&)>& name) {
      for (const Names& names : both)
        all.emplace(prefix + name(both[0]), LayerAlias::whole(name(names), outputs));
    };
    for (const auto layer : {&Names::time_in, &Names::time_out, &Names::text_in, &Names::text_out,
                             &Names::final_table})
      add(hidden(), layer);
    add(6 * hidden(), &Names::modulation);
    add(out_channels * patch.count(), &Names::out);
    for (Index index = 0; index < layers; ++index) {
      const std::string block = detail::concat("blocks.", index, '.');
      add(ffn, [&](const Names& names) { return block + names.mlp_up; });
      for (const auto layer : {&Names::mlp_down, &Names::cross_norm, &Names::table})
        add(hidden(), [&](const Names& names) { return block + names.*layer; });
      for (const auto attention : {&Names::self, &Names::cross}) {
        for (std::size_t i = 0; i < 4; ++i)
          add(hidden(),
              [&](const Names& names) { return block + names.*attention + names.projections[i]; });
        for (const char* norm : {"norm_q", "norm_k"})
          add(hidden(), [&](const Names& names) { return block + names.*attention + norm; });
      }
    }
    return all;
  }

  /// The model's sizes and the costs of its pieces, for cutting stages and for `outline_of`.
  ModelOutline sizes() const {
    return {.hidden = hidden(),
            .heads = heads,
            .kv_heads = heads,
            .head_dim = head_dim,
            .features = ffn,
            .rotated_pairs = head_dim / 2,
            .outputs = out_channels * patch.count(),
            .costs = piece_costs(0.05, layers, 1, 0),
            .gated = false,
            .cross_attention = true,
            .norms_span_heads = true};
  }

 private:
  /// Files with the original names usually have no config, so sizes come from the tensors' shapes.
  /// Only the number of heads does not show there; every released Wan has a head_dim of 128.
  static WanConfig read_original(const Checkpoint& checkpoint, const std::string& prefix) {
    const auto length = [&](const char* name) { return checkpoint.tensor(prefix + name).count(); };
    const auto inputs = [&](const char* layer) {
      return read_linear(checkpoint, prefix + layer).in_features();
    };
    const Shape patches = checkpoint.tensor(prefix + "patch_embedding.weight").shape();
    if (patches.dims() != 5 || patches.count() == 0)
      checkpoint.fail("tensor patch_embedding.weight has shape ", patches,
                      ", expected 5 dimensions");
    WanConfig config{.patch = patches.spliced(0, 2, {}),
                     .ffn = length("blocks.0.ffn.0.bias"),
                     .layers = 0,
                     .in_channels = patches[1],
                     .text_width = inputs("text_embedding.0"),
                     .time_frequencies = inputs("time_embedding.0"),
                     .cross_norm = checkpoint.contains(prefix + "blocks.0.norm3.weight"),
                     .original_names = true,
                     .prefix = prefix};
    config.out_channels = length("head.head.bias") / config.patch.count();
    while (checkpoint.contains(detail::concat(prefix, "blocks.", config.layers, ".modulation")))
      ++config.layers;

    // A config beside the file may be another model's.
    const std::string kind = checkpoint.config().text("_class_name").value_or("");
    const Config json = kind.starts_with("Wan") ? checkpoint.config() : Config{};
    if (json.has("window_size") && json.numbers("window_size") != std::vector{-1.0, -1.0})
      json.refuse("window_size", "tpkit's Wan attends to all tokens");
    const auto heads = json.size(json.has("num_heads") ? "num_heads" : "num_attention_heads");
    config.heads = heads.value_or(patches[0] / 128);
    if (config.heads == 0 || patches[0] % (heads ? 2 * config.heads : 128) != 0)
      checkpoint.fail("its width is ", patches[0],
                      ", so it needs a config.json with num_heads that fit");
    config.head_dim = patches[0] / config.heads;
    config.epsilon = static_cast<float>(json.positive("eps", true).value_or(1e-6));
    return config;
  }
};

/// The inputs of one pass of Wan: whole host tensors, the same on every rank, named as in
/// diffusers.
struct WanInputs {
  Tensor hidden_states{};          ///< [batch, channels, frames, height, width]
  Tensor timestep{};               ///< [batch] or [batch, tokens]. A batch of 1 is broadcast.
  Tensor encoder_hidden_states{};  ///< [batch, text tokens, text_width]

  /// The members by their names in a file, for `inputs_from`.
  static InputNames<WanInputs> names() {
    return {{"hidden_states", &WanInputs::hidden_states},
            {"timestep", &WanInputs::timestep},
            {"encoder_hidden_states", &WanInputs::encoder_hidden_states}};
  }

  /// Seeded inputs: a video that is one row of `tokens` patches, and 16 tokens of text.
  static WanInputs random(const WanConfig& config, Index tokens, std::uint64_t seed) {
    Random random(seed);
    const Shape& patch = config.patch;
    return {random.normal({1, config.in_channels, patch[0], patch[1], tokens * patch[2]}),
            from_values(std::vector{500.F}), random.normal({1, 16, config.text_width})};
  }

  /// The counts of patches along frames, height and width. Throws an InvalidArgument unless the
  /// inputs fit the model.
  Shape checked_grid(const WanConfig& config) const {
    const Shape video = checked_floats(hidden_states, {-1, config.in_channels, -1, -1, -1},
                                       "hidden_states", "[batch, channels, frames, height, width]");
    checked_floats(encoder_hidden_states, {video[0], -1, config.text_width},
                   "encoder_hidden_states", "[batch, text tokens, width]");
    const Shape& patch = config.patch;
    const Shape grid{video[2] / patch[0], video[3] / patch[1], video[4] / patch[2]};
    if (grid.count() == 0 || grid.count() * patch.count() != video[2] * video[3] * video[4])
      refuse_input("hidden_states has shape ", video, ", which patches of ", patch, " do not tile");
    const Shape times = timestep.dims() == 0 ? Shape{0} : timestep.shape();
    if ((times[0] != video[0] && times[0] != 1) ||
        (times.dims() > 1 && times != Shape{times[0], grid.count()})) {
      refuse_input("timestep has shape ", timestep.shape(), ", expected ", Shape{video[0]}, " or ",
                   Shape{video[0], grid.count()});
    }
    for (const float time : to_values<float>(timestep)) {
      if (!std::isfinite(time)) refuse_input("a timestep is ", time);
    }
    return grid;
  }
  /// The number of patches in one video, after the checks of `checked_grid`.
  Index checked_tokens(const WanConfig& config) const { return checked_grid(config).count(); }

  /// Views of the batch items in the range `rows`.
  WanInputs slice(Range rows) const {
    return {hidden_states.slice(0, rows),
            timestep.size(0) == 1 ? timestep : timestep.slice(0, rows),
            encoder_hidden_states.slice(0, rows)};
  }
};

}  // namespace tpkit
