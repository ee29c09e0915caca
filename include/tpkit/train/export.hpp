#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "tpkit/io/companions.hpp"
#include "tpkit/train/shard_files.hpp"

// Which files an export has, and what they take from the original besides its trained weights.

namespace tpkit {

/// The files that `Trainer::export_weights(folder, original)` writes: the weights, then the config,
/// then the copies of the `companion_files` that are not folders. Call it before training to learn
/// early of a bad `folder`. It writes nothing and does not communicate.
///
/// Throws a FileError if the weights or the config would overwrite a file of `original`, or one of
/// `other_inputs`.
inline std::vector<Path> exported_files(const Path& folder, const Checkpoint& original,
                                        const std::vector<Path>& other_inputs = {}) {
  const bool of_adapter = !original.adapters().empty();
  std::vector<Path> files{folder / (of_adapter ? detail::peft_weights_file : "model.safetensors"),
                          folder / (of_adapter ? detail::peft_config_file : "config.json")};
  for (const Path& file : files) {
    refuse_to_overwrite(file, original.files());
    refuse_to_overwrite(file, other_inputs);
  }
  for (const Path& companion : companion_files(original)) {
    Path copy = folder / companion.filename();
    if (!detail::is_folder(companion) && !same_place(copy, companion))
      files.push_back(std::move(copy));
  }
  return files;
}

namespace detail {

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

/// Rank 0 writes the trained model to the first two of its `exported_files`. All ranks must call
/// it.
template <Communicator Comm>
void export_model(const Shards<Comm>& shards, const std::vector<Path>& files,
                  const Checkpoint& original, DType dtype) {
  write_shards<SafetensorsWriter>(shards, files[0], weights_alone, dtype,
                                  untrained_tensors(original, shards.trained()),
                                  {{"format", "pt"}});
  if (shards.mesh().world().rank() != 0 || original.config().empty()) return;
  Json config = original.config().json();
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key))
      config[key] = std::array{"float32", "bfloat16", "float16"}[static_cast<std::size_t>(dtype)];
  }
  Config::parse(to_text(config), original.config().file()).write(files[1]);
}

}  // namespace detail
}  // namespace tpkit
