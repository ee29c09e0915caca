#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tpkit/io/facts.hpp"
#include "tpkit/io/write_adapter.hpp"
#include "tpkit/train/shard_files.hpp"

// Support for training an adapter: a trainer whose checkpoint has adapters trains the last one.

namespace tpkit::detail {

/// Where an adapter holds one of a model's parameters.
struct AdapterTensor {
  std::string key;         // The layer's key in `Adapter::layers`.
  std::string layer_name;  // The layer's name in a PEFT file.
  Tensor AdapterLayer::* member;
};

/// Finds the parameter `name` in `adapter`. Absent unless it is trained as part of that adapter.
inline std::optional<AdapterTensor> find_trained(const Adapter& adapter, std::string_view name) {
  const bool low_rank = name.starts_with(peft_prefix) && name.rfind(".lora_") != std::string::npos;
  const auto [whole_layer, is_bias] = layer_of(name);
  const std::string_view layer = low_rank ? name.substr(0, name.rfind(".lora_")) : whole_layer;
  const bool is_down = name.ends_with("_A") || name.ends_with("_A.weight");
  const auto member = low_rank ? (is_down ? &AdapterLayer::down : &AdapterLayer::up)
                               : (is_bias ? &AdapterLayer::bias : &AdapterLayer::weight);
  const AdapterLayer* own = adapter.find(layer);
  if (own == nullptr || !(own->*member) || !(low_rank || own->is_copy)) return {};
  return AdapterTensor{layer_key(layer), concat(low_rank ? "" : peft_prefix, layer), member};
}

/// Whether `layer` holds an unchanged copy of a weight of `base`. PEFT saves such a copy for an
/// adapted embedding or head.
inline bool repeats_base_weight(const AdapterLayer& layer, const Checkpoint& base) {
  if (!layer.weight || layer.is_copy) return false;
  return std::ranges::any_of(base.tensors(), [&](const auto& named) {
    return named.second.shape() == layer.weight.shape() &&
           layer_key(layer_of(named.first).first) == layer_key(layer.name) &&
           to_values<float>(named.second) == to_values<float>(layer.weight);
  });
}

/// An in-memory copy of the last adapter of `weights`, with PEFT's layer names. Throws a FileError
/// if the adapter has a tensor that training the model's `shards` could not update.
template <Communicator Comm>
Adapter adapter_to_train(const Checkpoint& weights, Shards<Comm>& shards) {
  Adapter adapter = weights.adapters().back();
  std::set<std::string> met;
  for (const Shard& shard : shards) {
    const std::optional<AdapterTensor> found = find_trained(adapter, shard.name);
    if (!found) continue;
    met.insert(found->key);
    std::string& name = adapter.layers.at(found->key).name;
    if (!name.starts_with(peft_prefix)) name = found->layer_name;
  }
  for (auto& [key, layer] : adapter.layers) {
    if (adapter.strength != 1 && repeats_base_weight(layer, weights)) layer.weight = {};
    const bool whole_tensors = layer.weight || layer.bias;
    const char* fault = layer.weight_difference || layer.bias_difference ? "a difference"
                        : layer.bias && !layer.is_copy                   ? "a trained bias"
                        : whole_tensors && adapter.strength != 1 ? "a scaled copy of a weight"
                        : layer.is_copy && !met.contains(key) && !is_other_model(layer.name)
                            ? "a copy of a weight under another name"
                            : nullptr;
    if (fault) {
      fail_in(
          adapter.title, "layer ", layer.name, " has ", fault, ", which tpkit applies but cannot ",
          "train; train a new adapter on top of this one (--lora-rank), or merge it with convert");
    }
    if (!layer.name.starts_with(peft_prefix)) layer.name.insert(0, peft_prefix);
    // A file of the decoder alone lacks the prefix that its layers have in a causal language model.
    const std::string_view module = std::string_view(layer.name).substr(peft_prefix.size());
    if (weights.config().has("model_type") &&
        (module.starts_with("layers.") || module == "embed_tokens" || module == "norm"))
      layer.name.insert(peft_prefix.size(), "model.");
    for (const auto member : adapter_members) {
      if (layer.*member) layer.*member = host_clone(layer.*member, (layer.*member).dtype());
    }
  }
  return adapter;
}

/// Summaries of the trained adapter's base (all weights, quantised too, and earlier adapters), and
/// the trained adapter's LoRA scales.
inline Facts facts_of_base(const Checkpoint& checkpoint) {
  Facts facts;
  for (const auto& [name, tensor] : checkpoint.tensors())
    facts[name] = summary_of(tensor, weight_sample_bytes);
  const std::vector<Adapter>& adapters = checkpoint.adapters();
  for (std::size_t i = 0; i + 1 < adapters.size(); ++i)
    facts[concat("adapter", i + 1)] = summary_of(adapters[i]);
  for (const auto& [key, layer] : adapters.back().layers) {
    if (layer.down) facts[key + ".lora_scale"] = to_text(layer.scale);
  }
  return facts;
}

/// Throws a FileError if `snapshot` trained an adapter and this run (`names`) does not, or vice
/// versa.
inline void require_same_kind(const Snapshot& snapshot, const std::vector<std::string>& names) {
  const std::string prefix = concat(optimiser_state[0].prefix, peft_prefix);
  const bool then = std::ranges::any_of(
      snapshot.tensors(), [&](const auto& named) { return named.first.starts_with(prefix); });
  const bool now = std::ranges::any_of(
      names, [](const std::string& name) { return name.starts_with(peft_prefix); });
  if (then == now) return;
  fail_in(snapshot.path().native(),
          then ? "it trained an adapter, and this run has none; name the one that it began with"
               : "it trained the model itself, and this run trains an adapter");
}

/// Rank 0 writes `adapter`, with its trained tensors in `dtype`, to `path`. All ranks must call it.
template <Communicator Comm>
void export_adapter(const Shards<Comm>& shards, const Path& path, Adapter adapter, DType dtype) {
  const Comm& world = shards.mesh().world();
  for (const Shard* shard : shards.trained()) {
    const Tensor whole = shards.whole(*shard, cast(world.device(), shard->master, dtype));
    require_finite(whole, shard->name, path);
    if (const auto place = find_trained(adapter, shard->name))
      adapter.layers.at(place->key).*place->member = whole;
  }
  if (world.rank() != 0) return;
  Metadata metadata{{"format", "pt"}};
  if (adapter.interleaved_qkv) metadata[interleaved_key] = "true";
  create_folder(path.parent_path());
  write_safetensors(path, peft_tensors(adapter), metadata);
}

}  // namespace tpkit::detail
