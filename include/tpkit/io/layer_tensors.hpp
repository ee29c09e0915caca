#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

// The tensors that writers put beside a linear's weight, by what follows the layer's name.

namespace tpkit::detail {

/// The name suffixes of a linear's tensors, except its bias, in all formats and dialects.
inline constexpr std::array<std::string_view, 18> weight_suffixes{
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    "weight_shape",
    "scale_weight",
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "scale_input",
    "activation_scale",
    "pre_quant_scale",
    "input_quantizer._pre_quant_scale",
    "comfy_quant"};

/// Whether the tensor is for quantising attention and its cache, which tpkit does not do.
inline bool is_attention_scale(std::string_view name) {
  return std::ranges::any_of(
      std::array{".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale", ".k_zero_point",
                 ".v_zero_point", ".q_zero_point", ".k_proj.k_bias", ".v_proj.v_bias",
                 ".k_proj.output_scale", ".v_proj.output_scale", "_bmm_quantizer._amax"},
      [&](const char* ending) { return name.ends_with(ending); });
}

/// Whether the tensor changes no result: it restates a shape or a scale, or is for attention.
inline bool is_harmless(std::string_view name) {
  return is_attention_scale(name) || name.ends_with(".weight_shape") ||
         name.ends_with(".weight_quantizer._amax") || name.ends_with(".input_quantizer._amax");
}

/// The suffixes of the tensors whose names start with `layer` and a dot.
inline std::vector<std::string> suffixes_of(const Checkpoint& checkpoint,
                                            const std::string& layer) {
  const std::string start = layer + '.';
  std::vector<std::string> suffixes;
  const auto add = [&](const auto& by_name) {
    for (auto next = by_name.lower_bound(start);
         next != by_name.end() && next->first.starts_with(start); ++next)
      suffixes.push_back(next->first.substr(start.size()));
  };
  add(checkpoint.tensors());
  add(checkpoint.opaque());
  return suffixes;
}

/// The tensor by which early ComfyUI files say that they hold scaled FP8. Empty if there is none.
inline std::string scaled_fp8_marker(const Checkpoint& checkpoint) {
  for (const char* name : {"scaled_fp8", "model.diffusion_model.scaled_fp8",
                           "diffusion_model.scaled_fp8", "model.scaled_fp8"}) {
    if (checkpoint.contains(name)) return name;
  }
  return "";
}

}  // namespace tpkit::detail
