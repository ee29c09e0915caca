#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/io/adapter.hpp"
#include "tpkit/io/config.hpp"
#include "tpkit/io/pattern.hpp"

// PEFT's adapter_config.json, which diffusers also puts into a file's metadata.

namespace tpkit::detail {

/// Throws a FileError unless `config` describes a LoRA with none of PEFT's variants.
inline void require_plain_lora(const Config& config) {
  if (config.text("peft_type").value_or("LORA") != "LORA")
    config.refuse("peft_type", "tpkit applies LoRA and no other kind of adapter");
  if (config.flag("use_dora") == true) config.refuse("use_dora", "tpkit does not apply DoRA");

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
                                                     "target_parameters",
                                                     "modules_to_save",
                                                     "lora_bias",
                                                     "ensure_weight_tying",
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

/// A setting that has one value for most layers, and others under regular expressions.
class LayerSetting {
 public:
  LayerSetting(const Config& config, const char* key, const char* patterns_key)
      : usual_(config.number(key).value_or(8)) {
    const Config patterns = config.section(patterns_key);
    for (const std::string& source : patterns.keys_besides({})) {
      // PEFT matches a layer's whole name, or what follows a dot in it.
      std::optional<Pattern> pattern = Pattern::parse("(.*\\.)?(" + source + ")$");
      if (!pattern) {
        patterns.refuse(source, concat("tpkit cannot read that key of ", patterns_key,
                                       " as a regular expression"));
      }
      others_.emplace_back(*std::move(pattern), patterns.number(source).value_or(usual_));
    }
  }

  double of(const std::string& layer) const {
    for (const auto& [pattern, value] : others_) {
      if (pattern.matches_start(layer)) return value;
    }
    return usual_;
  }

  bool lists(const std::string& layer) const {
    return std::ranges::any_of(others_,
                               [&](const auto& other) { return other.first.matches_start(layer); });
  }

 private:
  double usual_;
  std::vector<std::pair<Pattern, double>> others_;
};

/// Whether `name`, or a module that holds it, is one of `targets` or ends in a dot and one of them.
inline bool is_within(const std::string& name, const std::vector<std::string>& targets) {
  return std::ranges::any_of(targets, [path = '.' + name + '.'](const std::string& target) {
    return path.find('.' + target + '.') != std::string::npos;
  });
}

inline bool is_router(std::string_view layer) { return layer.ends_with(".gate"); }

/// The name of the module or the parameter that PEFT adapts for `layer`.
inline std::string peft_target(const AdapterLayer& layer) {
  if (layer.fused_as.empty()) return layer.name;
  const std::size_t last = layer.name.rfind('.');  // The expert's number comes before it.
  return layer.name.substr(0, layer.name.rfind('.', last - 1)) + layer.name.substr(last);
}

}  // namespace tpkit::detail
