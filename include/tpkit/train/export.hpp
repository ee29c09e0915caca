#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "tpkit/io/companions.hpp"
#include "tpkit/train/shard_files.hpp"

// What an exported model takes from the original, besides its trained weights.

namespace tpkit::detail {

/// The tensors that are exported as they are.
inline TensorMap untrained_tensors(const Checkpoint& original, const std::vector<Shard*>& trained) {
  TensorMap untrained = original.tensors();
  for (const Shard* shard : trained) untrained.erase(shard->name);
  // A second copy of a tied head would be out of date.
  if (original.config().flag("tie_word_embeddings") == true &&
      std::ranges::any_of(trained, [](const Shard* shard) {
        return shard->name.ends_with("embed_tokens.weight");
      })) {
    untrained.erase("lm_head.weight");
  }
  return untrained;
}

/// Writes the original's config, for weights in `dtype`, and its companions into `folder`.
inline void complete_export(const Path& folder, const Checkpoint& original, DType dtype) {
  if (!original.config().empty()) {
    Json config = original.config().json();
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config.contains(key))
        config[key] = std::array{"float32", "bfloat16", "float16"}[static_cast<std::size_t>(dtype)];
    }
    Config::parse(to_text(config), original.config().file()).write(folder / "config.json");
  }
  for (const Path& file : companion_files(original)) copy_companion(file, folder / file.filename());
}

/// Rank 0 writes the folder of the trained model. All ranks must call it.
template <Communicator Comm>
void export_model(const Shards<Comm>& shards, const Path& folder, const Checkpoint& original,
                  DType dtype) {
  refuse_to_overwrite(folder / "model.safetensors", original.files());
  refuse_to_overwrite(folder / "config.json", original.files());
  write_shards<SafetensorsWriter>(shards, folder / "model.safetensors", weights_alone, dtype,
                                  untrained_tensors(original, shards.trained()),
                                  {{"format", "pt"}});
  if (shards.mesh().world().rank() == 0) complete_export(folder, original, dtype);
}

}  // namespace tpkit::detail
