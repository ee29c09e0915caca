#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/comm/require_same.hpp"
#include "tpkit/io/other_kinds.hpp"
#include "tpkit/quant/delayed_scaling.hpp"
#include "tpkit/train/adamw.hpp"
#include "tpkit/train/rate_schedule.hpp"
#include "tpkit/train/row_order.hpp"

namespace tpkit {

/// What a snapshot says about the run that wrote it.
struct SnapshotHeader {
  Index steps = 0;  ///< How many steps the run had taken.
  AdamW adamw{};    ///< The optimiser's settings, with the full learning rate.
  std::optional<double> max_gradient_norm{};  ///< The clipping threshold, if the run clipped.
  std::optional<Fp8Recipe> fp8{};             ///< The recipe, if the run trained in FP8.
  Metadata notes{};                           ///< The `notes` that were given to `Trainer::save`.
  RateSchedule rates{};                       ///< The warm-up and decay of the learning rate.
  bool decay_vectors = true;  ///< Whether weight decay applied to norms and biases too.
  std::optional<DataPosition> position{};  ///< In the data, if `Trainer::save` was given one.
  /// By name, the type, shape and a checksum of each frozen tensor. The snapshot does not hold
  /// their values, so a run that resumes it must bring the same tensors.
  Facts frozen{};
  /// The config settings that affect what the model computes, as JSON by key. A run that resumes
  /// the snapshot must have equal settings. Absent in the snapshots of releases before 0.3.
  std::optional<Facts> config{};
};

namespace detail {

inline constexpr Index snapshot_version = 2;
inline constexpr std::array<std::pair<const char*, double AdamW::*>, 5> adamw_keys{
    {{"learning_rate", &AdamW::learning_rate},
     {"beta1", &AdamW::beta1},
     {"beta2", &AdamW::beta2},
     {"epsilon", &AdamW::epsilon},
     {"weight_decay", &AdamW::weight_decay}}};

/// Adds the settings of `config` that could change what a model computes, by their dotted keys.
inline void add_settings(Facts& settings, const Json& config, const std::string& path = "") {
  constexpr std::array labels{"architectures",
                              "auto_map",
                              "attn_implementation",
                              "bos_token_id",
                              "cache_implementation",
                              "dtype",
                              "eos_token_id",
                              "initializer_range",
                              "torch_dtype",
                              "transformers_version",
                              "use_cache"};
  for (const auto& [key, value] : config.items()) {
    if (value.is_null() || key.starts_with('_') || std::ranges::count(labels, key) > 0) continue;
    if (value.is_object()) {
      add_settings(settings, value, path + key + '.');
    } else {
      settings[path + key] = to_text(value.is_number() ? Json(value.get<double>()) : value);
    }
  }
}

/// Serialises `header` as safetensors metadata.
inline Metadata metadata_of(const SnapshotHeader& header) {
  Json json{{"version", snapshot_version},
            {"steps", header.steps},
            {"decay_vectors", header.decay_vectors}};
  for (const auto& [name, setting] : adamw_keys) json["adamw"][name] = header.adamw.*setting;
  if (header.max_gradient_norm) json["max_gradient_norm"] = *header.max_gradient_norm;
  if (header.fp8) {
    json["fp8"] = {{"format", "hybrid"},
                   {"history", header.fp8->history},
                   {"rule", header.fp8->rule == AmaxRule::max ? "max" : "most_recent"},
                   {"margin", header.fp8->margin}};
  }
  json["rates"] = {{"warmup", header.rates.warmup},
                   {"decay", rate_decay_names[static_cast<std::size_t>(header.rates.decay)]},
                   {"total_steps", header.rates.total_steps},
                   {"final_fraction", header.rates.final_fraction}};
  if (header.position)
    json["position"] = {{"epoch", header.position->epoch}, {"row", header.position->row}};
  for (const auto& [name, summary] : header.frozen) json["frozen"][name] = summary;
  if (header.config) json["config"] = *header.config;
  Metadata all = header.notes;
  all[snapshot_key] = to_text(json);
  return all;
}

/// Undoes `metadata_of`. `json` is what `metadata` holds under `snapshot_key`. Throws a FileError.
inline SnapshotHeader snapshot_header(const Config& json, Metadata metadata) {
  const auto number = [&](const Config& section, const char* name) {
    const std::optional<double> value = section.number(name);
    if (!value) fail_in(json.file(), "its header lacks ", name);
    return *value;
  };
  const auto count = [&](const Config& section, const char* name, double most = 0x1p53) {
    const double value = number(section, name);
    if (!(value >= 0 && value <= most && value == std::floor(value)))
      section.refuse(name, "it is no valid count");
    return static_cast<Index>(value);
  };
  metadata.erase(snapshot_key);
  SnapshotHeader header{.steps = count(json, "steps"),
                        .max_gradient_norm = json.positive("max_gradient_norm"),
                        .notes = std::move(metadata),
                        .decay_vectors = json.flag("decay_vectors").value_or(true)};
  for (const auto& [name, setting] : adamw_keys)
    header.adamw.*setting = number(json.section("adamw"), name);
  if (const Config fp8 = json.section("fp8"); !fp8.empty()) {
    header.fp8 = {count(fp8, "history", 0x1p31),
                  fp8.text("rule") == "most_recent" ? AmaxRule::most_recent : AmaxRule::max,
                  static_cast<int>(count(fp8, "margin", 100))};
  }
  if (const Config rates = json.section("rates"); !rates.empty()) {
    const auto* decay = std::ranges::find(rate_decay_names, rates.text("decay").value_or(""));
    if (decay == rate_decay_names.end())
      rates.refuse("decay", "expected one of " + join(rate_decay_names));
    header.rates = {count(rates, "warmup"),
                    static_cast<RateDecay>(decay - rate_decay_names.begin()),
                    count(rates, "total_steps"), number(rates, "final_fraction")};
  }
  if (const Config position = json.section("position"); !position.empty())
    header.position = {count(position, "epoch"), count(position, "row")};
  const auto facts = [&](const char* key) {
    const Config section = json.section(key);
    Facts all;
    for (const auto& item : section.json().items())
      all[item.key()] = section.text(item.key()).value_or("");
    return all;
  };
  header.frozen = facts("frozen");
  if (json.has("config")) header.config = facts("config");
  return header;
}

}  // namespace detail
}  // namespace tpkit
