#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tpkit/io/facts.hpp"
#include "tpkit/train/shard_files.hpp"

// What is different when a trainer's checkpoint has adapters, and it trains the last of them.

namespace tpkit::detail {

/// The layer of `adapter` that has the parameter `name`; null for any other parameter.
inline const AdapterLayer* layer_with(const Adapter& adapter, std::string_view name) {
  return name.starts_with(peft_prefix) ? adapter.find(name.substr(0, name.rfind(".lora_")))
                                       : nullptr;
}

inline bool is_down(std::string_view name) { return name.ends_with(".lora_A.weight"); }

inline const Tensor& tensor_named(const AdapterLayer& layer, std::string_view name) {
  return is_down(name) ? layer.down : layer.up;
}

/// All that the trained adapter is added to, quantised weights too, and its scales.
inline Facts facts_of_base(const Checkpoint& checkpoint) {
  Facts facts;
  for (const auto& [name, tensor] : checkpoint.tensors())
    facts[name] = summary_of(tensor, weight_sample_bytes);
  const std::vector<Adapter>& adapters = checkpoint.adapters();
  for (std::size_t i = 0; i + 1 < adapters.size(); ++i)
    facts[concat("adapter", i + 1)] = summary_of(adapters[i]);
  for (const auto& [key, layer] : adapters.back().layers)
    facts[key + ".lora_scale"] = to_text(layer.scale);
  return facts;
}

/// Throws a FileError if only one of `snapshot` and the run that trains `names` is of an adapter.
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

/// Rank 0 writes the trained adapter, as PEFT would, to the first two of its `exported_files`. All
/// ranks must call it.
template <Communicator Comm>
void export_adapter(Shards<Comm>& shards, const std::vector<Path>& files,
                    const Checkpoint& original, DType dtype) {
  const Adapter& adapter = original.adapters().back();
  TensorMap frozen;
  std::vector<AdapterLayer> layers;
  for (const Shard& shard : shards) {
    const AdapterLayer* layer = layer_with(adapter, shard.name);
    if (layer == nullptr) continue;
    if (shard.frozen) frozen[shard.name] = tensor_named(*layer, shard.name);
    if (!is_down(shard.name)) continue;
    layers.push_back(*layer);
    layers.back().name =
        shard.name.substr(0, shard.name.rfind(".lora_")).substr(peft_prefix.size());
  }
  Metadata metadata{{"format", "pt"}};
  if (adapter.interleaved_qkv) metadata[interleaved_key] = "true";
  write_shards<SafetensorsWriter>(shards, files[0], weights_alone, dtype, frozen, metadata);
  if (shards.mesh().world().rank() != 0) return;
  const Path base = original.files().empty() ? Path() : absolute(original.files()[0]).parent_path();
  peft_config(layers, base).write(files[1]);
}

}  // namespace tpkit::detail
