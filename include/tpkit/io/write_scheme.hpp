#pragma once

#include <map>
#include <set>
#include <string>

#include "tpkit/io/read_linear.hpp"

// The reverse of read_scheme.hpp: the markers and configs that each dialect's own tools look for.

namespace tpkit {

/// How `convert` stores the weights of linears.
enum class WeightFormat : std::uint8_t {
  f32,    ///< Plain floats. Quantised layers are decoded.
  bf16,   ///< Plain floats in 16 bits. Quantised layers are decoded.
  fp8,    ///< E4M3 codes. A newly quantised weight gets one scale.
  nvfp4,  ///< E2M1 codes, with an E4M3 scale for each 16 inputs and one global scale.
  int8,   ///< 8-bit integers. A newly quantised weight gets a scale for each row.
};

namespace detail {

constexpr bool is_quantized(WeightFormat format) { return format >= WeightFormat::fp8; }

/// Absent for a dense weight.
inline std::optional<WeightFormat> format_of(const Linear& linear) {
  const Format& format = linear.weight.format;
  if (format == formats::dense || format.has_inline_scales()) return {};
  if (format == formats::nvfp4) return WeightFormat::nvfp4;
  return format == formats::int8 ? WeightFormat::int8 : WeightFormat::fp8;
}

/// Which of a weight's elements share a scale, as a compressed-tensors "strategy".
inline std::string strategy_of(const Linear& linear) {
  const BlockScales& scales = linear.weight.scales;
  if (!linear.weight.has_scale_grid() || scales.rows == every_row) return "tensor";
  if (scales.rows > 1) return "block";
  return scales.columns >= linear.in_features() ? "channel" : "group";
}

inline std::string comfy_marker_of(const Linear& linear, WeightFormat format) {
  const char* name = format == WeightFormat::nvfp4  ? "nvfp4"
                     : format == WeightFormat::int8 ? "int8_tensorwise"
                                                    : "float8_e4m3fn";
  std::string text = concat(R"({"format": ")", name, '"');
  if (!linear.input.quantizes()) text += R"(, "full_precision_matrix_mult": true)";
  if (linear.input.rotation != 0)
    text += concat(R"(, "convrot": true, "convrot_groupsize": )", linear.input.rotation);
  return text + '}';
}

/// How the KV cache is quantised, as the checkpoint's configs say. Null if it is not.
inline Json kv_cache_scheme(const Checkpoint& checkpoint) {
  for (const Config& settings : {quantization_settings(checkpoint),
                                 checkpoint.quantization().file.section("quantization")}) {
    for (const char* key : {"kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_method"}) {
      if (settings.has(key)) return settings.json()[key];
    }
  }
  return nullptr;
}

/// Gathers layers into the quantization_config of ModelOpt or of compressed-tensors.
class SchemeWriter {
 public:
  explicit SchemeWriter(Dialect dialect) : modelopt_(dialect != Dialect::compressed_tensors) {}

  void add(const std::string& layer, const Linear& linear, WeightFormat format) {
    if (!is_quantized(format)) {
      ignored_.insert(layer);
      return;
    }
    if (layer == "lm_head") ignored_.erase(layer);
    format_ = format;
    smoothed_ = smoothed_ || linear.input.pre_quant_scale;
    Json group{{"weights", weight_rounding(linear)}};
    if (linear.input.quantizes()) {
      rounds_inputs_ = true;
      group["input_activations"] = input_rounding(linear);
    }
    groups_[to_text(group)].insert(layer);
  }

  bool rounds_inputs() const { return rounds_inputs_; }

  /// Null if no layer is quantised.
  Json scheme() const {
    if (groups_.empty()) return nullptr;
    Json scheme{{"ignore", ignored_}, {"config_groups", Json::object()}};
    for (const auto& [text, layers] : groups_) {
      Json group = try_parse_json(text);
      group["targets"] = groups_.size() > 1 ? Json(layers) : Json::array({"Linear"});
      // transformers would otherwise expect weight-only integers to be packed into int32.
      if (!modelopt_) group["format"] = packing(group.contains("input_activations"));
      const std::string name = concat("group_", scheme["config_groups"].size());
      scheme["config_groups"][name] = group;
    }
    if (modelopt_) {
      scheme.update({{"quant_method", "modelopt"},
                     {"producer", {{"name", "modelopt"}}},
                     {"quant_algo", algorithm()}});
    } else {
      scheme.update({{"quant_method", "compressed-tensors"},
                     {"format", packing(rounds_inputs_)},
                     {"quantization_status", "compressed"}});
    }
    return scheme;
  }

 private:
  Json elements() const {
    const bool nvfp4 = format_ == WeightFormat::nvfp4;
    Json rounding{{"type", format_ == WeightFormat::int8 ? "int" : "float"},
                  {"num_bits", nvfp4 ? 4 : 8},
                  {"dynamic", false}};
    if (nvfp4) rounding["group_size"] = nvfp4_block;
    if (modelopt_) return rounding;
    rounding.update({{"symmetric", true}, {"strategy", nvfp4 ? "tensor_group" : "tensor"}});
    if (nvfp4) rounding["scale_dtype"] = "torch.float8_e4m3fn";
    return rounding;
  }

  Json weight_rounding(const Linear& linear) const {
    Json rounding = elements();
    const BlockScales& scales = linear.weight.scales;
    if (!linear.weight.has_scale_grid()) return rounding;
    const std::string strategy = strategy_of(linear);
    rounding["strategy"] = strategy;
    if (strategy == "group") rounding["group_size"] = scales.columns;
    if (strategy == "block") rounding["block_structure"] = {scales.rows, scales.columns};
    return rounding;
  }

  Json input_rounding(const Linear& linear) const {
    Json rounding = elements();
    if (format_ == WeightFormat::nvfp4 && !modelopt_) rounding["dynamic"] = "local";
    if (linear.input.scale) return rounding;
    rounding["dynamic"] = true;
    if (!linear.weight.has_scale_grid()) return rounding;
    const std::string strategy = strategy_of(linear);
    const bool grouped = strategy == "group" || strategy == "block";
    rounding["strategy"] = grouped ? "group" : "token";
    if (grouped) rounding["group_size"] = linear.weight.scales.columns;
    return rounding;
  }

  const char* algorithm() const {
    if (format_ != WeightFormat::nvfp4) return format_ == WeightFormat::fp8 ? "FP8" : "W8A16";
    return !rounds_inputs_ ? "W4A16_NVFP4" : smoothed_ ? "NVFP4_AWQ" : "NVFP4";
  }

  const char* packing(bool with_inputs) const {
    if (format_ == WeightFormat::nvfp4) return "nvfp4-pack-quantized";
    if (!with_inputs) return "naive-quantized";
    return format_ == WeightFormat::fp8 ? "float-quantized" : "int-quantized";
  }

  bool modelopt_;
  WeightFormat format_{};  // Of the quantised layers.
  bool smoothed_ = false;  // Whether one has a pre_quant_scale.
  bool rounds_inputs_ = false;
  // A tied head has no tensor of its own, but other tools build a linear for it.
  std::set<std::string> ignored_{"lm_head"};
  std::map<std::string, std::set<std::string>> groups_;  // The layers, by their settings.
};

}  // namespace detail
}  // namespace tpkit
