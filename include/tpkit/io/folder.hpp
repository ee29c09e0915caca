#pragma once

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "tpkit/io/config.hpp"
#include "tpkit/io/gguf_file.hpp"

// The files of a model's folder, as transformers, diffusers, PEFT and tpkit name them.

namespace tpkit {
namespace detail {

inline constexpr const char* config_file = "config.json";
inline constexpr const char* generation_config_file = "generation_config.json";
inline constexpr const char* transformers_weights_file = "model.safetensors";
inline constexpr const char* diffusers_weights_file = "diffusion_pytorch_model.safetensors";
inline constexpr const char* peft_weights_file = "adapter_model.safetensors";
inline constexpr const char* peft_config_file = "adapter_config.json";
inline constexpr const char* diffusers_adapter_file = "pytorch_lora_weights.safetensors";
inline constexpr const char* pipeline_file = "model_index.json";
inline constexpr const char* snapshot_file = "snapshot.safetensors";

/// What other tools need beside a model's weights and config. The last is a folder.
inline constexpr std::array companion_names{generation_config_file,
                                            "tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "special_tokens_map.json",
                                            "added_tokens.json",
                                            "vocab.json",
                                            "vocab.txt",
                                            "merges.txt",
                                            "spiece.model",
                                            "sentencepiece.bpe.model",
                                            "tekken.json",
                                            "preprocessor_config.json",
                                            "processor_config.json",
                                            "chat_template.jinja",
                                            "chat_template.json",
                                            "additional_chat_templates"};

/// Whether `file` has one of the standard names that libraries load a folder's weights from.
inline bool speaks_for_folder(const Path& file) {
  return file.filename() == transformers_weights_file || file.filename() == diffusers_weights_file;
}

/// The names that the folder's own library tries, in its order: transformers prefers a single file
/// to an index of shards, and diffusers the index.
inline std::vector<std::string> usual_weight_names(const Config& config) {
  if (const auto named = config.text("transformers_weights")) {
    if (Path(*named).filename() != *named)
      config.refuse("transformers_weights", "the weights must lie beside the config");
    return {*named};
  }
  std::vector<std::string> names{
      transformers_weights_file, concat(transformers_weights_file, ".index.json"),
      concat(diffusers_weights_file, ".index.json"), diffusers_weights_file};
  if (config.has("_class_name")) std::rotate(names.begin(), names.begin() + 2, names.end());
  return names;
}

/// Wan 2.2 has one model for high noise and one for low, and either alone gives plausible numbers.
inline void refuse_two_models(const Path& folder) {
  for (const auto& [high, low] :
       {std::pair{"transformer", "transformer_2"}, {"high_noise_model", "low_noise_model"}}) {
    if (!is_folder(folder / high) || !is_folder(folder / low)) continue;
    fail_in(folder.native(), "it holds two models, ", high, " for timesteps from its boundary up ",
            "and ", low, " for those below; name the subfolder that the timestep needs");
  }
}

/// The file or index that holds the weights in `folder`. If there are none, it may be
/// a file that the caller will refuse for what it is, such as an adapter.
inline Path find_weights(const Path& folder) {
  const std::set<std::string> names = names_in(folder);
  const Config config = names.contains(config_file) ? Config::read(folder / config_file) : Config{};
  for (const std::string& name : usual_weight_names(config)) {
    if (names.contains(name)) return folder / name;
  }
  refuse_two_models(folder);
  if (names.contains(pipeline_file) && is_folder(folder / "transformer"))
    return find_weights(folder / "transformer");  // A diffusers pipeline, whatever else lies there.
  const auto ending_in = [&](std::string_view ending) {
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(name);
    }
    return found;
  };
  if (names.contains(peft_weights_file) && !names.contains(config_file))
    return folder / peft_weights_file;
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found = ending_in(ending);
    for (const char* other : {snapshot_file, peft_weights_file}) {
      if (found.size() > 1) std::erase(found, other);
    }
    if (found.size() == 1) return folder / found[0];
    if (found.size() > 1)
      fail_in(folder.native(), "it holds ", join(found), " and no index of them; name one file");
  }
  if (is_folder(folder / "transformer")) return find_weights(folder / "transformer");

  std::vector<std::string> models = ending_in(".gguf");
  std::erase_if(models, [&](const std::string& name) {
    const Path first = gguf_part(name, 1);
    return name.starts_with("mmproj") || (first != name && names.contains(first));
  });
  if (models.size() == 1) return folder / models[0];
  if (models.size() > 1) fail_in(folder.native(), "it holds ", join(models), "; name one file");

  for (const char* ending : {".bin", ".pt", ".pth", ".ckpt"}) {
    const std::vector<std::string> found = ending_in(ending);
    if (!found.empty())
      fail_in(folder.native(), found[0], " is a pickle; save the model as safetensors");
  }
  fail_in(folder.native(), "it holds no .safetensors file, and no .gguf");
}

/// The keys of a config that `convert` sets, to say how the weights are stored.
inline constexpr std::array storage_keys{"quantization_config", "compression_config",
                                         "attn_implementation"};

/// Tells transformers and diffusers the type in which to load the weights.
inline void set_stored_dtype(Json& config, const char* dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key) && config[key].is_string()) config[key] = dtype;
  }
  for (Json& section : config) {
    if (section.is_object()) set_stored_dtype(section, dtype);
  }
}

}  // namespace detail

/// Whether two configs differ at most in how the weights are stored, as those of a model and of its
/// conversion do.
inline bool same_model(const Config& a, const Config& b) {
  const auto model_part = [](detail::Json json) {
    for (const char* key : detail::storage_keys) json.erase(key);
    detail::set_stored_dtype(json, "");
    return json;
  };
  return model_part(a.json()) == model_part(b.json());
}

namespace detail {

/// The config of a converted folder. Users edit the config.json `beside` the weights, which other
/// tools read, so it wins if it is of the same family as the file's embedded config, `own`. The
/// keys that say how the weights are stored always come from `own`.
inline Config as_edited(const Config& own, const Config& beside) {
  const auto family = [](const Config& config) {
    return std::pair(config.text("model_type"), config.text("_class_name"));
  };
  if (own.empty() || beside.empty() || family(own) != family(beside) || same_model(own, beside))
    return own;
  Json json = beside.json();
  for (const char* key : storage_keys) {
    json.erase(key);
    if (own.has(key)) json[key] = own.json().at(key);
  }
  return Config::parse(to_text(json), beside.file());
}

}  // namespace detail
}  // namespace tpkit
