#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "tpkit/io/adapter.hpp"

// Safetensors files that are often mistaken for a model that tpkit runs.

namespace tpkit::detail {

/// In the metadata of a training snapshot.
inline constexpr const char* snapshot_key = "tpkit.snapshot";

inline bool looks_like_adapter(const TensorMap& tensors) {
  const auto of_adapter = [](const auto& named) {
    return std::ranges::any_of(adapter_endings, [&](const auto& known) {
      const auto& [ending, member] = known;
      // PEFT may put an adapter's own name before ".weight".
      return (member == &AdapterLayer::down || member == &AdapterLayer::up) &&
             ending.ends_with(".weight") &&
             named.first.find(ending.substr(0, ending.rfind('.') + 1)) != std::string::npos;
    });
  };
  return 3 * std::ranges::count_if(tensors, of_adapter) > std::ssize(tensors);
}

inline bool has_integer_matrix(const TensorMap& tensors) {
  return std::ranges::any_of(tensors, [](const auto& named) {
    return is_integer(named.second.dtype()) && named.second.dims() >= 2;
  });
}

/// The method, if the weights are packed by one that tpkit cannot read.
inline std::string other_quantizer(const TensorMap& tensors, const Config& config) {
  if (!has_integer_matrix(tensors)) return "";
  const Json settings = config.json().value("quantization_config", Json());
  const auto says = [&](const char* method) {
    return settings.contains("quant_method") && settings["quant_method"] == method;
  };
  const auto has = [&](std::string_view ending, std::optional<DType> dtype = {}) {
    return std::ranges::any_of(tensors, [&](const auto& named) {
      return named.first.ends_with(ending) && (!dtype || named.second.dtype() == dtype);
    });
  };
  if (says("bitsandbytes") || has(".absmax") || has(".SCB")) return "bitsandbytes";
  // With a quantization_config that names them, these have become matrices.
  if (has(".weight_packed", DType::i32))
    return "compressed-tensors' pack-quantized integers, but has no quantization_config for them";
  return has(".qweight") ? "AWQ or GPTQ, but has no quantization_config that says which" : "";
}

/// For a snapshot, an adapter or an unsupported quantisation: a message that says what the file is
/// and what to do about it. Otherwise empty.
inline std::string other_kind(const TensorMap& tensors, const Metadata& metadata,
                              const Config& config) {
  if (metadata.contains(snapshot_key)) {
    return "it is a training snapshot, not a model; name the exported weights, or name the "
           "original model and --resume the snapshot's folder";
  }
  if (looks_like_adapter(tensors)) {
    return "it is a LoRA adapter, not a model; name its base model, and add the adapter with "
           "--lora (CheckpointOptions::adapters)";
  }
  const std::string method = other_quantizer(tensors, config);
  return method.empty() ? ""
                        : concat("it is quantised with ", method, ", so tpkit does not read it; ",
                                 use_the_original);
}

}  // namespace tpkit::detail
