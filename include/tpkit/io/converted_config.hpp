#pragma once

#include <string>

#include "tpkit/io/convert_options.hpp"

// Builds the config and the safetensors metadata of a converted file.

namespace tpkit::detail {

class ConvertedConfig {
 public:
  ConvertedConfig(const Checkpoint& source, const ConvertOptions& options, Dialect dialect)
      : source_(source), options_(options), dialect_(dialect), scheme_(dialect) {
    const std::string type = source.config().text("model_type").value_or("");
    needs_fused_experts_ = type == "gpt_oss" || type.starts_with("gemma4");
    for (const auto& [name, tensor] : source.tensors())
      misread_experts_ = misread_experts_ || (needs_fused_experts_ && is_one_expert(name));
  }

  void add(const std::string& layer, const Linear& linear, WeightFormat format) {
    scheme_.add(layer, linear, format);
    quantized_ = quantized_ || is_quantized(format);
    // As it fuses experts, transformers drops NVFP4's global scales, and fails on int8.
    const bool unfusable = is_quantized(format) && format != WeightFormat::fp8;
    misread_experts_ =
        misread_experts_ || ((unfusable || needs_fused_experts_) && is_one_expert(layer));
    smoothed_ = smoothed_ || linear.input.pre_quant_scale;
  }

  /// The config that is embedded in the file's metadata.
  Config own() const {
    Json json = source_.config().json();
    for (const char* key : {"quantization_config", "compression_config"}) json.erase(key);
    for (const char* text : {guard, experts_guard}) {
      if (json.value(guard_key, Json()) == text) json.erase(guard_key);
    }
    if (!is_quantized(options_.to))
      set_stored_dtype(json, options_.to == WeightFormat::f32 ? "float32" : "bfloat16");
    if (quantized_ && dialect_ != Dialect::comfy) {
      json["quantization_config"] = scheme_.scheme();
      if (keeps_kv_scheme())
        json["quantization_config"]["kv_cache_scheme"] = kv_cache_scheme(source_);
    }
    return Config::parse(to_text(json), source_.config().file());
  }

  /// The config to put beside the file. transformers silently ignores unexpected scales and an
  /// unknown quant_method, but fails on a quantization_config with no method, so that prevents
  /// misreading.
  Config for_other_tools() const {
    Json json = own().json();
    Json& scheme = json["quantization_config"];
    if (json.size() == 1 && scheme.is_null()) return {};
    if (quantized_ && dialect_ == Dialect::comfy) {
      scheme = {{"note", "The weights are in ComfyUI's format."}};
    } else if (!quantized_ && smoothed_) {
      scheme = {{"note", "Each pre_quant_scale must multiply its layer's input."}};
    } else if (!quantized_) {
      json.erase("quantization_config");
      if (misread_experts_) json[guard_key] = experts_guard;
    } else if (dialect_ == Dialect::compressed_tensors && misread_experts_) {
      json[guard_key] = experts_guard;
    } else if (dialect_ != Dialect::compressed_tensors && options_.to != WeightFormat::nvfp4) {
      // 8-bit codes have the weights' shapes, so transformers would load them. ModelOpt's engines
      // need quant_method, but run 8-bit weights only together with input scales.
      if (scheme_.rounds_inputs()) {
        json[guard_key] = guard;
      } else {
        scheme.erase("quant_method");
      }
    }
    return Config::parse(to_text(json), source_.config().file());
  }

  Metadata metadata(const Json& padded_shapes) const {
    Metadata notes = source_.metadata();
    for (const char* key :
         {"_quantization_metadata", "quantization_config", dialect_key, shapes_key})
      notes.erase(key);
    const Config config = own();
    notes.try_emplace("format", "pt");
    notes[version_key] = format_version;
    notes[config_key] = to_text(config.json());
    notes[generation_key] = to_text(source_.generation_config().json());
    if (quantized_) notes[dialect_key] = concat(dialect_);
    if (!padded_shapes.empty()) notes[shapes_key] = to_text(padded_shapes);
    if (const Config scheme = config.section("quantization_config"); !scheme.empty())
      notes["quantization_config"] = to_text(scheme.json());
    return notes;
  }

  bool drops_kv_scheme() const { return !kv_cache_scheme(source_).is_null() && !keeps_kv_scheme(); }

 private:
  // transformers refuses an unknown attn_implementation, while other engines ignore the key.
  static constexpr const char* guard_key = "attn_implementation";
  static constexpr const char* guard = "none, since transformers cannot read ModelOpt's weights";
  static constexpr const char* experts_guard = "none, since transformers cannot read these experts";

  static bool is_one_expert(const std::string& name) {
    return name.find(".experts.0.") != std::string::npos;
  }

  /// Kept only if the dialect stays, since each dialect names the KV cache's scales differently.
  bool keeps_kv_scheme() const {
    if (!quantized_ || dialect_ == Dialect::comfy) return false;
    const Json scheme = kv_cache_scheme(source_);
    if (dialect_ != Dialect::compressed_tensors)
      return !scheme.is_null() && !modelopt_settings(source_).empty();
    return scheme.is_object() && quantization_method(source_) == "compressed-tensors";
  }

  const Checkpoint& source_;
  const ConvertOptions& options_;
  Dialect dialect_;
  SchemeWriter scheme_;
  bool quantized_ = false;
  bool needs_fused_experts_ = false;  // Whether transformers would leave separate ones unread.
  bool misread_experts_ = false;
  bool smoothed_ = false;  // Whether a layer has a pre_quant_scale.
};

}  // namespace tpkit::detail
