#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/io/adapter.hpp"
#include "tpkit/io/config.hpp"
#include "tpkit/io/pattern.hpp"

// PEFT's adapter_config.json, which diffusers also puts into a file's metadata.

namespace tpkit::detail {

/// Throws a FileError unless `config` describes a plain LoRA.
inline void require_plain_lora(const Config& config) {
  if (config.text("peft_type").value_or("LORA") != "LORA")
    config.refuse("peft_type", "tpkit applies LoRA and no other kind of adapter");
  if (config.flag("use_dora") == true) config.refuse("use_dora", "tpkit does not apply DoRA");
  if (config.text("bias").value_or("none") != "none")
    config.refuse("bias", "tpkit does not apply biases that were trained with an adapter");
  if (config.has("init_lora_weights")) {
    const Json& start = config.json().at("init_lora_weights");
    if (!start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal") {
      config.refuse("init_lora_weights",
                    "that changes the base model too; have PEFT save it as a plain LoRA");
    }
  }
  // The tensors tell the layers and their ranks. PEFT's variants are all off when false or empty.
  for (const std::string& key : config.keys_besides({"peft_type",
                                                     "bias",
                                                     "init_lora_weights",
                                                     "lora_alpha",
                                                     "alpha_pattern",
                                                     "use_rslora",
                                                     "r",
                                                     "rank_pattern",
                                                     "target_modules",
                                                     "exclude_modules",
                                                     "layers_to_transform",
                                                     "layers_pattern",
                                                     "fan_in_fan_out",
                                                     "lora_dropout",
                                                     "eva_config",
                                                     "inference_mode",
                                                     "task_type",
                                                     "auto_mapping",
                                                     "base_model_name_or_path",
                                                     "revision",
                                                     "peft_version",
                                                     "megatron_core",
                                                     "qalora_group_size",
                                                     "runtime_config"})) {
    const Json& value = config.json().at(key);
    if (value != false && !value.empty())
      config.refuse(key, "tpkit applies plain LoRA, and does not know what that changes");
  }
}

/// Whether a key of `patterns`, which is one of Python's regular expressions, matches `layer` or
/// what follows a dot in it.
inline bool pattern_matches(const Config& patterns, const std::string& key,
                            const std::string& layer) {
  const std::optional<bool> matches = starts_with_pattern(layer, "(.*\\.)?(" + key + ")$");
  if (!matches)
    patterns.refuse(key, "tpkit cannot read that key of alpha_pattern as a regular expression");
  return *matches;
}

/// What PEFT multiplies the update of `layer` by.
inline double peft_scale(const Config& config, const std::string& layer, Index rank) {
  const Config patterns = config.section("alpha_pattern");
  double alpha = config.number("lora_alpha").value_or(8);
  for (const std::string& key : patterns.keys_besides({})) {
    if (!pattern_matches(patterns, key, layer)) continue;
    alpha = patterns.number(key).value_or(alpha);
    break;
  }
  const auto size = static_cast<double>(rank);
  return alpha / (config.flag("use_rslora") == true ? std::sqrt(size) : size);
}

/// The config with which PEFT applies `layers`, which are named as the modules of the model in the
/// folder `base` are.
inline Config peft_config(const std::vector<AdapterLayer>& layers, const Path& base) {
  Json json{{"peft_type", "LORA"}, {"bias", "none"}, {"lora_dropout", 0.0}};
  if (!base.empty()) json["base_model_name_or_path"] = base.lexically_normal().native();
  for (const AdapterLayer& layer : layers) {
    json["target_modules"].push_back(layer.name);
    const Index rank = layer.down.size(0);
    const float alpha = layer.scale * static_cast<float>(rank);
    if (*json.emplace("r", rank).first != rank) json["rank_pattern"]['^' + layer.name] = rank;
    if (*json.emplace("lora_alpha", alpha).first != alpha)
      json["alpha_pattern"]['^' + layer.name] = alpha;
  }
  return Config::parse(to_text(json), "adapter_config.json");
}

}  // namespace tpkit::detail
