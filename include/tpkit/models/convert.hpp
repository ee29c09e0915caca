#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "tpkit/io/converter.hpp"
#include "tpkit/models/h3/rearrange.hpp"
#include "tpkit/models/mixtures.hpp"

// Converts the checkpoint of any model. Where the model's own statement of its weights is not at
// hand, their roles are guessed from the names that well-known models use.

namespace tpkit {

/// Whether a layer's name marks it as one that quantising harms most and shrinks least: embeddings
/// and other inputs, norms, modulation, routers and output heads.
inline bool is_sensitive(std::string_view layer) {
  constexpr std::array parts{"embed",         "norm",       "adaln",      "modulation",
                             "time_",         "head",       "patch_proj", "condition_proj",
                             "token_refiner", "final_layer"};
  constexpr std::array leaves{"proj_in", "proj_out", "audio_proj_in", "audio_proj_out", "wte",
                              "wpe",     "gate",     "router",        "classifier",     "shared"};
  const std::string_view leaf = layer.substr(layer.rfind('.') + 1);
  return std::ranges::count(leaves, leaf) > 0 || std::ranges::any_of(parts, [&](const char* part) {
           return layer.find(part) != std::string_view::npos;
         });
}

namespace detail {

inline WeightRole role_of(const std::string& name, const ConvertOptions& options) {
  const std::string layer = name.substr(0, name.rfind('.'));
  const auto stated =
      options.roles.find(name.ends_with(".weight_packed") ? layer + ".weight" : name);
  if (stated != options.roles.end()) return stated->second;
  // Angles and interpolation magnify any rounding of these.
  if (name.ends_with("inv_freq") || name.ends_with("adaln_t_table")) return WeightRole::exact;
  return is_sensitive(layer) ? WeightRole::sensitive : WeightRole::bulk;
}

}  // namespace detail

/// Rewrites a checkpoint of any model as one safetensors file, holding one layer in memory at a
/// time. Layers that are already in the target format are only rearranged, if the dialect can hold
/// them and no adapter is merged into them. Newly quantised ones are weight-only, and fused experts
/// are taken apart for that. The file appears whole or not at all, and carries the model's config.
/// Returns the config to put beside the file for other tools, which makes transformers refuse
/// weights that it would misread.
template <Device D>
Config convert(const D& device, const Checkpoint& original, const Path& output,
               const ConvertOptions& options) {
  refuse_to_overwrite(output, original.files());
  const Checkpoint checkpoint =
      detail::is_quantized(options.to) ? detail::with_experts_apart(original) : original;
  ConvertOptions complete = options;
  for (const auto& [name, tensor] : checkpoint.tensors())
    complete.roles[name] = detail::role_of(name, options);
  const detail::Rearrangement rearrangement = detail::h3_rearrangement(checkpoint, options);
  return detail::Converter<D>(device, checkpoint, complete, rearrangement).write(output);
}

}  // namespace tpkit
