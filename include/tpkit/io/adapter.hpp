#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/io/safetensors.hpp"

namespace tpkit {

/// What an adapter adds to one linear layer's output: scale * up (down x). Its tensors are on the
/// host.
struct AdapterLayer {
  std::string name{};  ///< The layer's name, as the adapter's file spells it.
  Tensor down{};       ///< [rank, inputs], also known as A.
  Tensor up{};         ///< [outputs, rank], also known as B.
  float scale = 1;     ///< Multiplies the update: usually alpha / rank.
  Tensor base{};       ///< Optional: the model's weight, as PEFT saves it with an adapted head.
};

namespace detail {

/// How PEFT starts the names of an adapter's tensors, and so those of the adapter in training.
inline constexpr std::string_view peft_prefix = "base_model.model.";

/// How the names of an adapter's tensors end, and which member of its layer each tensor is.
inline constexpr std::array<std::pair<std::string_view, Tensor AdapterLayer::*>, 10>
    adapter_endings{{{".lora_A.weight", &AdapterLayer::down},
                     {".lora_B.weight", &AdapterLayer::up},
                     {".lora_A.default.weight", &AdapterLayer::down},
                     {".lora_B.default.weight", &AdapterLayer::up},
                     {".lora_down.weight", &AdapterLayer::down},
                     {".lora_up.weight", &AdapterLayer::up},
                     {".lora.down.weight", &AdapterLayer::down},
                     {".lora.up.weight", &AdapterLayer::up},
                     {".base_layer.weight", &AdapterLayer::base},
                     {".alpha", nullptr}}};

/// What the names that different writers give a layer have in common.
inline std::string layer_key(std::string_view name) {
  constexpr std::array<std::string_view, 6> prefixes{
      peft_prefix, "model.", "diffusion_model.", "transformer.", "lora_unet_", "lora_transformer_"};
  for (const std::string_view prefix : prefixes) {
    if (name.starts_with(prefix)) return layer_key(name.substr(prefix.size()));
  }
  std::string key(name);
  std::ranges::replace(key, '.', '_');
  return key;
}

}  // namespace detail

/// A low-rank adapter (LoRA) on the host. See `read_adapter` and `new_adapter`.
struct Adapter {
  std::string title{};  ///< Names the adapter in error messages.
  /// The adapted layers, under keys that leave out each writer's prefix. Look one up with `find`.
  std::map<std::string, AdapterLayer, std::less<>> layers{};
  /// Whether the rows of a fused q, k and v go head by head. Otherwise all of q comes first.
  bool interleaved_qkv = false;
  std::vector<Path> files{};  ///< The files that the adapter was read from, if any.

  /// What the adapter adds to the model's `layer`, or null. Writers' prefixes are ignored, and dots
  /// match underscores.
  const AdapterLayer* find(std::string_view layer) const {
    const auto found = layers.find(detail::layer_key(layer));
    return found == layers.end() ? nullptr : &found->second;
  }
};

}  // namespace tpkit
