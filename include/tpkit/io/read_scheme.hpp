#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "tpkit/io/compressed_tensors.hpp"
#include "tpkit/io/layer_tensors.hpp"
#include "tpkit/quant/hadamard.hpp"

// Finds and reads the marker or config that describes a layer's quantisation. Every key is either
// applied, known to be harmless, or refused.

namespace tpkit::detail {

/// The entry for `layer` in ComfyUI's header, which may leave out the prefix of its tensors.
inline Config header_marker(const Checkpoint& checkpoint, std::string layer) {
  const Config& layers = checkpoint.quantization().layers;
  for (const std::string_view prefix : {"model.", "diffusion_model."}) {
    if (!layers.has(layer) && layer.starts_with(prefix)) layer.erase(0, prefix.size());
  }
  if (!layers.has(layer)) return {};
  require_known_keys(checkpoint.quantization().comfy, {"format_version", "layers"});
  const Json& entry = layers.json()[layer];
  return entry.is_string() ? Config::parse(to_text({{"format", entry}}), layers.file())
                           : layers.section(layer);
}

/// ComfyUI's description of a layer: a tensor of its own, an entry in the header, or both.
inline Config comfy_marker(const Checkpoint& checkpoint, const std::string& layer) {
  const std::string name = layer + ".comfy_quant";
  const Tensor bytes = checkpoint.find(name);
  if (!bytes) return header_marker(checkpoint, layer);
  const std::vector<std::uint8_t> text = to_values<std::uint8_t>(bytes);
  return Config::parse(std::string(text.begin(), text.end()), name)
      .with_defaults(header_marker(checkpoint, layer));
}

/// ModelOpt's export for ComfyUI has ComfyUI's header beside its own, but keeps its own layout.
inline bool is_modelopt_single_file(const Checkpoint& checkpoint) {
  return checkpoint.quantization().header.text("quant_method") == "modelopt";
}

/// The quantization_config of the header, or else that of config.json under any of its spellings.
inline Config quantization_settings(const Checkpoint& checkpoint) {
  if (checkpoint.quantization().header.has("quant_method")) return checkpoint.quantization().header;
  const Config& config = checkpoint.config();
  return config.section(config.has("quantization_config") ? "quantization_config"
                                                          : "compression_config");
}

/// ModelOpt's settings, from each place where it put them. Empty if it did not write the files.
inline std::vector<Config> modelopt_settings(const Checkpoint& checkpoint) {
  const auto by_modelopt = [](const Config& config) {
    return config.text("quant_method").value_or("").starts_with("modelopt") ||
           config.text("quant_library") == "modelopt" ||
           config.section("producer").text("name") == "modelopt";
  };
  std::vector<Config> all;
  for (const Config& config : {quantization_settings(checkpoint), checkpoint.quantization().file}) {
    if (!by_modelopt(config)) continue;
    if (config.has("quantization"))
      require_known_keys(config, {"quantization", "producer", "quant_method"});
    all.push_back(config.has("quantization") ? config.section("quantization") : config);
    if (is_modelopt_single_file(checkpoint)) break;
  }
  return all;
}

inline LayerScheme comfy_scheme(const Config& written) {
  // ComfyUI also looks for the settings under "params".
  const Config marker = written.with_defaults(written.section("params"));
  const std::string format =
      one_of(marker, "format", {"nvfp4", "float8_e4m3fn", "int8_tensorwise"});
  require_known_keys(marker, {"format", "full_precision_matrix_mult", "convrot",
                              "convrot_groupsize", "group_size", "params",
                              // These restate the tensors' shapes, or the type that they came from.
                              "per_row", "orig_shape", "orig_dtype"});
  LayerScheme scheme{.stated = !format.empty()};
  if (scheme.stated)
    scheme.codes = format == "nvfp4" ? DType::u8 : format[0] == 'f' ? DType::e4m3 : DType::i8;
  if (scheme.codes == DType::u8) require_nvfp4_block(marker);
  if (scheme.codes == DType::i8) scheme.inputs = InputScheme::by_token;
  if (marker.flag("convrot").value_or(false)) {
    scheme.rotation = marker.size("convrot_groupsize").value_or(256);
    if (!is_power_of_4(scheme.rotation))
      marker.refuse("convrot_groupsize", "expected a power of 4");
  }
  return scheme;
}

inline LayerScheme modelopt_scheme(Config settings, const std::string& layer) {
  const auto require_known = [](const Config& config) {
    require_known_keys(
        config, {"quant_method", "quant_algo", "quantized_layers", "group_size", "has_zero_point",
                 // These restate the algorithm, or what the tensors show.
                 "config_groups", "quant_type", "pre_quant_scale", "ignore", "exclude_modules",
                 "producer", "quant_library",
                 // tpkit does not quantise the cache.
                 "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers",
                 "kv_cache_schema_version", "kv_cache_deployment_supported"});
  };
  if (settings.text("quant_algo") == "MIXED_PRECISION") {
    require_known(settings);
    settings = settings.section("quantized_layers").section(layer);
  }
  std::string algorithm = settings.text("quant_algo").value_or("");
  for (char& letter : algorithm)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));

  LayerScheme scheme{.stated = !algorithm.empty()};
  if (algorithm == "NVFP4" || algorithm == "NVFP4_AWQ" || algorithm == "W4A16_NVFP4") {
    require_nvfp4_block(settings);
  } else if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN" || algorithm == "FP8_PC_PT") {
    scheme = {.stated = true, .codes = DType::e4m3, .inputs = InputScheme::by_token};
  } else if (algorithm == "FP8_PB_WO") {
    const Index side = settings.size("group_size").value_or(128);
    scheme = {.stated = true, .codes = DType::e4m3, .block = Shape{side, side}};
  } else if (algorithm == "W8A16" || algorithm == "W8A8_SQ_PER_CHANNEL") {
    scheme.codes = DType::i8;
  } else if (algorithm != "FP8" && !algorithm.empty()) {
    settings.refuse("quant_algo",
                    "tpkit reads NVFP4, NVFP4_AWQ, W4A16_NVFP4, FP8, FP8_PER_CHANNEL_PER_TOKEN, "
                    "FP8_PB_WO, W8A16 and W8A8_SQ_PER_CHANNEL");
  }
  require_known(settings);
  if (settings.flag("has_zero_point").value_or(false))
    settings.refuse("has_zero_point", "tpkit applies no zero points");
  const Config groups = settings.section("config_groups");
  for (const std::string& key : groups.keys_besides({})) {
    const Config group = groups.section(key);
    require_known_keys(group, {"targets", "weights", "input_activations"});
    for (const char* part : {"weights", "input_activations"})
      require_known_rounding(group.section(part));
  }
  if (algorithm == "W4A16_NVFP4" || algorithm == "W8A16" || algorithm == "FP8_PB_WO")
    scheme.inputs = InputScheme::none;
  return scheme;
}

/// `quant_method: fp8`, as DeepSeek, Qwen, Mistral and AutoFP8 write it.
inline LayerScheme fp8_scheme(const Config& settings) {
  require_known_keys(
      settings, {"quant_method", "activation_scheme", "weight_block_size", "fmt", "scale_fmt",
                 // The tensors show which layers are quantised.
                 "modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize",
                 "expert_dtype", "kv_cache_scheme", "kv_cache_quant_method"});
  one_of(settings, "fmt", {"e4m3"});
  LayerScheme scheme{.stated = true, .codes = DType::e4m3};
  if (settings.has("weight_block_size")) scheme.block = block_under(settings, "weight_block_size");
  if (one_of(settings, "activation_scheme", {"dynamic", "static"}) != "static") {
    scheme.inputs = scheme.block ? InputScheme::by_token : InputScheme::by_tensor;
    if (scheme.block) scheme.input_group = (*scheme.block)[1];
    if (one_of(settings, "scale_fmt", {"float", "ue8m0"}) == "ue8m0")
      scheme.unfollowed = "scale_fmt ue8m0";
  }
  return scheme;
}

/// The quant_method of a checkpoint that has `quantization_settings`, in today's spelling.
inline std::string quantization_method(const Checkpoint& checkpoint) {
  if (!modelopt_settings(checkpoint).empty()) return "modelopt";
  const Config settings = quantization_settings(checkpoint);
  std::string method = settings.text("quant_method").value_or("");
  if (method == "compressed_tensors" || method == "sparseml") method = "compressed-tensors";
  if (method != "compressed-tensors" && method != "fp8" && method != "fbgemm_fp8")
    settings.refuse("quant_method", "tpkit reads compressed-tensors, modelopt, fp8 and fbgemm_fp8");
  return method;
}

/// Whether the config lists `layer`, by its full name, among those that are not quantised.
inline bool is_exempt(const Checkpoint& checkpoint, const std::string& layer) {
  return std::ranges::count(quantization_settings(checkpoint).texts("ignore"), layer) > 0;
}

/// What the configs say of `layer`, which has no marker.
inline LayerScheme configured_scheme(const Checkpoint& checkpoint, const std::string& layer) {
  std::vector<LayerScheme> said;
  for (const Config& settings : modelopt_settings(checkpoint))
    said.push_back(modelopt_scheme(settings, layer));
  if (!said.empty()) return said.front().stated ? said.front() : said.back();

  const Config settings = quantization_settings(checkpoint);
  if (settings.empty()) return {};
  const std::string method = quantization_method(checkpoint);
  if (method == "compressed-tensors") return compressed_tensors_scheme(settings, layer);
  if (method == "fp8") return fp8_scheme(settings);
  require_known_keys(settings, {"quant_method", "activation_scale_ub", "modules_to_not_convert"});
  return {.stated = true, .codes = DType::e4m3, .unfollowed = "activation_scale_ub"};
}

}  // namespace tpkit::detail
