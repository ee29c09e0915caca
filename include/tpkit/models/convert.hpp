#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "tpkit/io/converter.hpp"
#include "tpkit/io/overwriting.hpp"
#include "tpkit/models/experts_apart.hpp"
#include "tpkit/models/h3/rearrange.hpp"

// Converts the checkpoint of any model. Weights that the model's `Statement` gives no role for get
// a role guessed from the names that well-known models use.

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
  // Rope angles and interpolation magnify any rounding of these tensors.
  if (name.ends_with("inv_freq") || name.ends_with("adaln_t_table")) return WeightRole::exact;
  return is_sensitive(layer) ? WeightRole::sensitive : WeightRole::bulk;
}

/// `checkpoint` with the tensors and config settings that its adapters replace.
inline Checkpoint with_updates(const Checkpoint& checkpoint, const AdapterUpdates& updates) {
  require(checkpoint.adapters().empty() || !updates.empty(),
          "merging the checkpoint's adapters takes ConvertOptions::updates, from the Statement of "
          "its model");
  TensorMap tensors = checkpoint.tensors();
  for (const auto& [name, tensor] : updates.tensors) {
    const auto [layer, is_bias] = layer_of(name);
    if (is_bias && !tensors.contains(name))
      checkpoint.fail("an adapter adds the bias ", name, ", which the model has no place for");
    if (!is_bias) {
      for (const std::string_view suffix : weight_suffixes)
        tensors.erase(concat(layer, '.', suffix));
    }
    tensors[name] = tensor;
  }
  Json config = checkpoint.config().json();
  config.update(updates.settings);
  if (config.contains("text_config")) config["text_config"].update(updates.settings);
  return checkpoint.with_tensors(std::move(tensors))
      .with_config(Config::parse(to_text(config), checkpoint.config().file()));
}

}  // namespace detail

/// The dialect that a model's own tools read: compressed-tensors for a model of transformers, and
/// ComfyUI's for any other.
inline Dialect usual_dialect(const Checkpoint& checkpoint) {
  const Config& config = checkpoint.config();
  const bool of_transformers = (config.has("model_type") || config.has("architectures")) &&
                               !config.has("_class_name") && !detail::h3_prefix(checkpoint);
  return of_transformers ? Dialect::compressed_tensors : Dialect::comfy;
}

/// Rewrites a checkpoint of any model as one safetensors file, holding one layer in memory at a
/// time. Layers that are already in the target format are only rearranged, if the dialect can hold
/// them and no adapter is merged into them. Newly quantised layers are weight-only, and fused
/// experts are unfused to be quantised. The file is written atomically, and embeds the model's
/// config.
///
/// The output's folder is created. If the file is named model.safetensors or
/// diffusion_pytorch_model.safetensors, the folder also gets the config and the `companion_files`.
/// Throws a FileError before any work if that would lose a model, and `options` do not say to
/// `overwrite`. Throws an InvalidArgument if rounding would lose a tenth of the adapters' update.
///
/// Returns the config for other tools. If transformers would misread the weights, this config makes
/// it refuse to load them.
template <Device D>
Config convert(const D& device, const Checkpoint& original, const Path& output,
               const ConvertOptions& options) {
  refuse_to_overwrite(output, original.files());
  if (!original.files().empty() && original.files()[0].filename() == detail::peft_weights_file)
    original.fail(
        "it is an adapter, whose scale would be lost; to merge it, convert its model with --lora");
  const bool by_expert = detail::is_quantized(options.to) || !options.updates.low_rank.empty();
  const Checkpoint updated = detail::with_updates(original, options.updates);
  const Checkpoint checkpoint = by_expert ? detail::with_experts_apart(updated) : updated;
  ConvertOptions complete = options;
  for (const auto& [name, tensor] : checkpoint.tensors())
    complete.roles[name] = detail::role_of(name, options);
  const Dialect dialect = options.dialect.value_or(usual_dialect(original));
  const detail::Rearrangement rearrangement =
      detail::h3_rearrangement(checkpoint, options.to, dialect);
  detail::Converter<D> converter(device, checkpoint, complete, dialect, rearrangement);

  const Path folder = output.parent_path();
  detail::FolderContent content{{output.filename()}};
  std::vector<Path> stale;
  if (detail::speaks_for_folder(output)) {
    content.small = detail::read_companions(original);
    if (!original.config().empty())
      content.small[detail::config_file] = detail::to_text(converter.config().json(), 2) + '\n';
    stale = detail::claim_folder(
        folder, content, detail::files_read(original),
        options.overwrite ? detail::Replace::everything : detail::Replace::nothing);
  } else {
    require_replaceable(output, options.overwrite);
  }
  if (!folder.empty()) create_folder(folder);
  converter.write(output);
  detail::finish_folder(folder, content, stale);
  return converter.config();
}

}  // namespace tpkit
