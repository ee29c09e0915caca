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

/// What an adapter does to one layer. To a linear's output it adds scale * up(down(x)); for an
/// embedding, x is one-hot. It may also replace the layer's tensors, or add to them. Its tensors
/// are on the host, and each may be absent.
struct AdapterLayer {
  std::string name{};          ///< The layer's name, as the adapter's file spells it.
  Tensor down{};               ///< [rank, inputs], also known as A.
  Tensor up{};                 ///< [outputs, rank], also known as B.
  float scale = 1;             ///< Multiplies the low-rank update: usually alpha / rank.
  Tensor weight{};             ///< Takes the place of the model's weight.
  Tensor bias{};               ///< Takes the place of the model's bias.
  Tensor weight_difference{};  ///< Is added to the model's weight.
  Tensor bias_difference{};    ///< Is added to the model's bias.
  /// Whether `weight` and `bias` are trained with the adapter, as those of PEFT's `modules_to_save`
  /// are. They are then a copy of the layer, and no longer tied to any other.
  bool is_copy = false;
  bool of_embedding = false;  ///< Whether `down` and `up` are for an embedding.
  /// If this is one expert of an adapter on fused experts: the fused layer's name in the file.
  std::string fused_as{};
};

namespace detail {

/// PEFT's prefix for an adapter's tensor names. The adapter being trained uses it too.
inline constexpr std::string_view peft_prefix = "base_model.model.";

inline constexpr std::array adapter_members{&AdapterLayer::down,
                                            &AdapterLayer::up,
                                            &AdapterLayer::weight,
                                            &AdapterLayer::bias,
                                            &AdapterLayer::weight_difference,
                                            &AdapterLayer::bias_difference};

/// How the names of an adapter's tensors end, and which member of its layer each tensor is.
inline constexpr std::array<std::pair<std::string_view, Tensor AdapterLayer::*>, 17>
    adapter_endings{{{".lora_A.weight", &AdapterLayer::down},
                     {".lora_B.weight", &AdapterLayer::up},
                     {".lora_A.default.weight", &AdapterLayer::down},
                     {".lora_B.default.weight", &AdapterLayer::up},
                     {".lora_down.weight", &AdapterLayer::down},
                     {".lora_up.weight", &AdapterLayer::up},
                     {".lora.down.weight", &AdapterLayer::down},
                     {".lora.up.weight", &AdapterLayer::up},
                     {".lora_embedding_A", &AdapterLayer::down},
                     {".lora_embedding_B", &AdapterLayer::up},
                     {".base_layer.weight", &AdapterLayer::weight},
                     {".base_layer.bias", &AdapterLayer::bias},
                     {".diff", &AdapterLayer::weight_difference},
                     {".diff_b", &AdapterLayer::bias_difference},
                     {".lora_B.bias", &AdapterLayer::bias_difference},
                     {".lora_B.default.bias", &AdapterLayer::bias_difference},
                     {".alpha", nullptr}}};

/// A layer's name in a form that all writers agree on: no known prefix, and underscores for dots.
inline std::string layer_key(std::string_view name) {
  constexpr std::array<std::string_view, 9> prefixes{
      peft_prefix,        "pretrained_model.", "model.",     "language_model.",  "text_model.",
      "diffusion_model.", "transformer.",      "lora_unet_", "lora_transformer_"};
  for (const std::string_view prefix : prefixes) {
    if (name.starts_with(prefix)) return layer_key(name.substr(prefix.size()));
  }
  std::string key(name);
  std::ranges::replace(key, '.', '_');
  return key;
}

/// The layer that the model's tensor `name` belongs to, and whether it is that layer's bias. A
/// tensor that is neither a weight nor a bias, such as a table, counts as a layer's weight.
inline std::pair<std::string_view, bool> layer_of(std::string_view name) {
  const bool is_bias = name.ends_with(".bias");
  return {is_bias || name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name, is_bias};
}

}  // namespace detail

/// A low-rank adapter (LoRA) on the host. See `read_adapter` and `new_adapter`.
struct Adapter {
  std::string title{};  ///< Names the adapter in error messages.
  /// The adapted layers, under keys that leave out each writer's prefix. Look one up with `find`.
  std::map<std::string, AdapterLayer, std::less<>> layers{};
  /// Whether a fused QKV weight's rows are interleaved by head. Otherwise all of q comes first.
  bool interleaved_qkv = false;
  std::vector<Path> files{};  ///< The files that the adapter was read from, if any.
  /// While the adapter is trained, each input of its linears is dropped with this probability.
  float dropout = 0;
  /// The adapter's strength. A replaced tensor becomes lerp(model's, adapter's, strength), and each
  /// difference is multiplied by it. The layers' `scale` includes it already.
  float strength = 1;
  std::vector<std::string>
      modules_to_save{};  ///< PEFT's list, which names the layers that are copies.

  /// What the adapter does to the model's `layer`, or null. Writers' prefixes are ignored, and dots
  /// match underscores.
  const AdapterLayer* find(std::string_view layer) const {
    const auto found = layers.find(detail::layer_key(layer));
    return found == layers.end() ? nullptr : &found->second;
  }
};

}  // namespace tpkit
