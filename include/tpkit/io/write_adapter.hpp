#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

// The reverse of read_adapter.hpp: an adapter as the two files of a PEFT folder. The names of its
// layers must be PEFT's, with its prefix.

namespace tpkit::detail {

/// The name of the tensor that is `member` of `layer`.
inline std::string peft_name(const AdapterLayer& layer, Tensor AdapterLayer::* member) {
  if (member == &AdapterLayer::down || member == &AdapterLayer::up) {
    const char letter = member == &AdapterLayer::down ? 'A' : 'B';
    return layer.of_embedding ? concat(layer.name, ".lora_embedding_", letter)
                              : concat(layer.name, ".lora_", letter, ".weight");
  }
  return concat(layer.name, layer.down ? ".base_layer" : "",
                member == &AdapterLayer::bias ? ".bias" : ".weight");
}

/// Fuses the `experts` of a layer into one pair of matrices, undoing `AdapterReader`'s split.
inline AdapterLayer fused_again(const std::vector<const AdapterLayer*>& experts) {
  const AdapterLayer& first = *experts[0];
  const Index count = std::ssize(experts);
  const Index rank = first.down.size(0);
  const Tensor down = host_tensor({count, rank, first.down.size(1)}, first.down.dtype());
  const Tensor up = host_tensor({first.up.size(0), rank, count}, first.up.dtype());
  for (const AdapterLayer* expert : experts) {
    const std::vector<std::string_view> path = components_of(expert->name);
    const Index number = std::stoll(std::string(path[path.size() - 2]));
    host_copy(down.select(0, number), expert->down);
    host_copy(up.select(2, number), expert->up);
  }
  return {first.fused_as, down.flatten(0, 1), up.flatten(1, 2)};
}

inline TensorMap peft_tensors(const Adapter& adapter) {
  TensorMap tensors;
  const auto add = [&](const AdapterLayer& layer) {
    for (const auto member : adapter_members) {
      if (layer.*member) tensors[peft_name(layer, member)] = layer.*member;
    }
  };
  std::map<std::string, std::vector<const AdapterLayer*>> fused;
  for (const auto& [key, layer] : adapter.layers)
    layer.fused_as.empty() ? add(layer) : fused[layer.fused_as].push_back(&layer);
  for (const auto& [name, experts] : fused) add(fused_again(experts));
  return tensors;
}

/// PEFT's `base_model_name_or_path`: the model's id if it lies in Hugging Face's cache, or else its
/// folder relative to the working directory. Null if transformers would not load this file from
/// that folder, or if the base has adapters of its own, which PEFT would leave out.
inline Json base_model_name(const Checkpoint& base) {
  if (base.files().empty() || base.config().empty() || base.is_guest() ||
      base.adapters().size() > 1)
    return {};
  const Path folder = absolute(base.files()[0]).parent_path().lexically_normal();
  if (std::ranges::count(usual_weight_names(base.config()), base.files()[0].filename().native()) ==
      0)
    return {};
  std::string cached = folder.parent_path().parent_path().filename();
  if (folder.parent_path().filename() == "snapshots" && cached.starts_with("models--")) {
    cached.erase(0, cached.find("--") + 2);
    const std::size_t slash = cached.find("--");
    return slash == std::string::npos ? cached : cached.replace(slash, 2, "/");
  }
  return std::filesystem::proximate(folder).native();
}

inline bool is_expert(const AdapterLayer& layer) { return is_within(layer.name, {"experts"}); }

/// The name of `layer` for `target_modules`. On loading, transformers renames a decoder's prefix
/// and routers and fuses its experts, and PEFT still finds the layer only by a short enough name.
inline std::string short_target(const AdapterLayer& layer, bool of_decoder) {
  std::string name = peft_target(layer).substr(peft_prefix.size());
  if (!of_decoder) return name;
  const std::size_t blocks = name.find("layers.");
  const bool by_leaf = layer.fused_as.empty() && (is_expert(layer) || is_router(name));
  return name.substr(by_leaf || blocks == std::string::npos ? name.rfind('.') + 1 : blocks);
}

/// The config with which PEFT applies `adapter` to the model in `base`.
inline Json peft_config(const Adapter& adapter, const Checkpoint& base) {
  const bool of_decoder = base.config().has("model_type") && !base.config().has("_class_name");
  Json json{{"peft_type", "LORA"},
            {"task_type", of_decoder ? Json("CAUSAL_LM") : Json()},
            {"base_model_name_or_path", base_model_name(base)},
            {"bias", "none"},
            {"lora_dropout", try_parse_json(concat(adapter.dropout))}};
  std::map<std::string, std::set<std::string>> lists;
  std::vector<const AdapterLayer*> low_rank;
  for (const auto& [key, layer] : adapter.layers) {
    // The first layer sets the default rank, which PEFT uses for experts that it has to fuse.
    if (layer.down) low_rank.insert(is_expert(layer) ? low_rank.begin() : low_rank.end(), &layer);
  }
  for (const AdapterLayer* layer : low_rank) {
    const std::string target = short_target(*layer, of_decoder);
    lists[layer->fused_as.empty() ? "target_modules" : "target_parameters"].insert(target);
    const Index rank = layer->down.size(0);
    const float alpha = layer->scale * static_cast<float>(rank);
    const std::string whole = peft_target(*layer).substr(peft_prefix.size());
    const std::string pattern =
        of_decoder ? whole.substr(std::min(whole.find("layers."), whole.rfind('.') + 1)) +
                         (is_router(whole) ? ".weight" : "")
                   : '^' + whole;
    if (*json.emplace("r", rank).first != rank) json["rank_pattern"][pattern] = rank;
    if (*json.emplace("lora_alpha", alpha).first != alpha) json["alpha_pattern"][pattern] = alpha;
  }
  json["target_modules"] = Json::array();
  if (!adapter.modules_to_save.empty()) json["modules_to_save"] = adapter.modules_to_save;
  for (const auto& [key, names] : lists) json[key] = names;
  return json;
}

}  // namespace tpkit::detail
