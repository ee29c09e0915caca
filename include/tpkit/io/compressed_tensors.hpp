#pragma once

#include <optional>
#include <string>
#include <utility>

#include "tpkit/io/layer_scheme.hpp"
#include "tpkit/io/pattern.hpp"

// The quantization_config of compressed-tensors, which llm-compressor writes.

namespace tpkit::detail {

/// `may_reorder` says whether the layer has a weight_g_idx that tpkit follows.
inline void require_known_rounding(const Config& config, bool may_reorder = false) {
  require_known_keys(config, {"type", "num_bits", "symmetric", "strategy", "group_size",
                              "block_structure", "dynamic", "actorder",
                              // The tensors show these types, and observers only calibrate.
                              "scale_dtype", "zp_dtype", "observer", "observer_kwargs"});
  if (!may_reorder && config.json().value("actorder", Json()) != false)
    one_of(config, "actorder", {"weight", "static"});
}

/// How a config group quantises its weights or its inputs.
class RoundingArguments {
 public:
  explicit RoundingArguments(Config config) : config_(std::move(config)) {
    require_known_rounding(config_);
  }

  /// The type of the quantised values, with u8 for NVFP4. Absent if tpkit does not support it.
  std::optional<DType> codes() const {
    const bool floats = one_of(config_, "type", {"int", "float"}) == "float";
    const Index bits = config_.size("num_bits").value_or(8);
    if (bits == 8) return floats ? DType::e4m3 : DType::i8;
    return floats && bits == 4 ? std::optional(DType::u8) : std::nullopt;
  }

  bool symmetric() const { return config_.flag("symmetric").value_or(true); }
  bool dynamic() const {
    return config_.json().value("dynamic", Json()) != "local" && config_.flag("dynamic") == true;
  }
  Index group() const { return config_.size("group_size", -1).value_or(0); }

  std::string strategy() const {
    if (!config_.has("strategy")) return group() > 0 ? "group" : group() < 0 ? "channel" : "tensor";
    return one_of(config_, "strategy",
                  {"tensor", "channel", "token", "group", "tensor_group", "block"});
  }

 private:
  Config config_;
};

/// The group that names `layer`, or else matches it by a pattern, or else takes all linears.
inline Config group_of(const Config& settings, const std::string& layer) {
  const Config groups = settings.section("config_groups");
  std::pair<int, Config> best;
  for (const std::string& key : groups.keys_besides({})) {
    const Config group = groups.section(key);
    require_known_keys(group,
                       {"targets", "weights", "input_activations", "output_activations", "format"});
    if (!group.has("weights")) continue;
    for (const std::string& target : group.texts("targets")) {
      bool matches = false;
      if (target.starts_with("re:")) {
        const std::optional<Pattern> pattern = Pattern::parse(target.substr(3));
        if (!pattern) group.refuse("targets", "tpkit cannot read the regular expression " + target);
        matches = pattern->matches_start(layer);
      }
      const int closeness = target == layer ? 3 : matches ? 2 : target == "Linear" ? 1 : 0;
      if (closeness > best.first) best = {closeness, group};
    }
  }
  if (best.first == 0 && !groups.empty())
    settings.refuse("config_groups", "none of them targets the quantised layer " + layer);
  return best.second;
}

inline void read_weight_rounding(const Config& config, LayerScheme& scheme) {
  const RoundingArguments weights(config);
  scheme.codes = weights.codes();
  if (!scheme.codes)
    config.refuse(
        "num_bits",
        "tpkit reads weights of int8, FP8 and NVFP4, and 4-bit integers that are pack-quantized");
  if (!weights.symmetric()) config.refuse("symmetric", "tpkit applies no zero points");
  if (scheme.codes == DType::u8) return require_nvfp4_block(config);
  const std::string strategy = weights.strategy();
  if (strategy == "tensor_group") config.refuse("strategy", "tpkit reads that only for NVFP4");
  if (strategy == "block") scheme.block = block_under(config, "block_structure");
  if (strategy == "group") scheme.block = Shape{1, config.size("group_size").value_or(1)};
}

inline void read_input_rounding(const Config& config, LayerScheme& scheme) {
  const RoundingArguments inputs(config);
  const std::string strategy = inputs.strategy();
  if (!inputs.symmetric()) {
    scheme.unfollowed = "input_activations that are not symmetric";
  } else if (inputs.codes() != scheme.codes) {
    scheme.unfollowed = "input_activations of another type than the weights";
  } else if (scheme.codes == DType::u8 || (!inputs.dynamic() && strategy == "tensor")) {
    scheme.inputs = InputScheme::by_stored_scale;
  } else if (inputs.dynamic() && strategy == "tensor") {
    scheme.inputs = InputScheme::by_tensor;
  } else if (inputs.dynamic() && (strategy == "token" || strategy == "group")) {
    scheme.inputs = InputScheme::by_token;
    scheme.input_group = strategy == "group" ? inputs.group() : 0;
  } else {
    scheme.unfollowed = "input_activations with the strategy " + strategy;
  }
}

/// Refuses settings that would change the meaning of all weights, such as transforms or sparsity.
inline void require_plain_compression(const Config& settings) {
  require_known_keys(
      settings, {"quant_method", "config_groups", "format", "sparsity_config", "transform_config",
                 // The tensors show what was ignored and how far compressing went.
                 "ignore", "quantization_status", "kv_cache_scheme", "global_compression_ratio",
                 "version", "run_compressed", "dequantize", "use_optimized_inference"});
  if (!settings.section("transform_config").empty())
    settings.refuse("transform_config", "tpkit applies no transforms");
  if (settings.section("sparsity_config").text("format").value_or("dense") != "dense")
    settings.refuse("sparsity_config", "tpkit reads sparse weights only if they are stored dense");
}

inline LayerScheme compressed_tensors_scheme(const Config& settings, const std::string& layer) {
  require_plain_compression(settings);
  const Config group = group_of(settings, layer);
  one_of(group.has("format") ? group : settings, "format",
         {"float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized",
          "mixed-precision", "dense"});
  if (group.empty()) return {};
  LayerScheme scheme{.stated = true, .inputs = InputScheme::none};
  read_weight_rounding(group.section("weights"), scheme);
  if (group.has("input_activations"))
    read_input_rounding(group.section("input_activations"), scheme);
  if (group.has("output_activations")) scheme.unfollowed = "output_activations";
  return scheme;
}

}  // namespace tpkit::detail
