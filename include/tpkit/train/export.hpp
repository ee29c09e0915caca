#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "tpkit/io/facts.hpp"
#include "tpkit/io/overwriting.hpp"
#include "tpkit/io/write_adapter.hpp"
#include "tpkit/train/shard_files.hpp"

// Which files an export has, and what they take from the original besides its trained weights.

namespace tpkit {
namespace detail {

/// The files that a run writes, with weights in `dtype`. `adapter` is the trained one, or null.
inline FolderContent content_of_run(const Checkpoint& original, const Adapter* adapter, DType dtype,
                                    SmallFiles companions) {
  for (const auto& [name, matrix] : original.matrices()) {
    if (adapter || !matrix.format.has_inline_scales()) continue;
    original.fail("tensor ", name, " is in ", matrix.format.name,
                  ", which tpkit does not write; train an adapter, or convert the model first");
  }
  FolderContent content{{adapter ? peft_weights_file : transformers_weights_file, snapshot_file},
                        std::move(companions)};
  if (adapter) {
    content.small[peft_config_file] = to_text(peft_config(*adapter, original), 2) + '\n';
  } else if (!original.config().empty()) {
    Json config = original.config().json();
    set_stored_dtype(config,
                     std::array{"float32", "bfloat16", "float16"}[static_cast<std::size_t>(dtype)]);
    content.small[config_file] = to_text(config, 2) + '\n';
  }
  return content;
}

inline Replace what_to_replace(bool overwrite, bool is_own_folder) {
  return overwrite ? Replace::everything : is_own_folder ? Replace::own_files : Replace::nothing;
}

/// The canonical path of `folder`, for comparisons.
inline Path place_of(const Path& folder) { return weakly_canonical(absolute(folder / ".")) / ""; }

/// The tensors that are exported unchanged.
inline TensorMap untrained_tensors(const Checkpoint& original, const std::vector<Shard*>& trained,
                                   const Facts& frozen) {
  TensorMap untrained = original.tensors();
  for (const Shard* shard : trained) untrained.erase(shard->name);
  // A stored head that is not a parameter duplicates the tied embedding, and would be stale.
  std::erase_if(untrained, [&](const auto& named) {
    const bool in_block = named.first.find_first_of("0123456789") != std::string::npos;
    return !in_block && !frozen.contains(named.first) &&
           std::ranges::any_of(trained, [&](const Shard* shard) {
             return shard->of_linear && are_copies(original.find(shard->name), named.second);
           });
  });
  return untrained;
}

/// Copies `tensors` to an unlinked file in `folder`, which nothing can change, and returns views.
inline TensorMap private_copy(const TensorMap& tensors, const Path& folder) {
  if (tensors.empty()) return {};
  const Path path = folder / concat(".tpkit-", std::random_device{}(), ".partial");
  write_safetensors(path, tensors);
  TensorMap copy = read_safetensors(path).tensors;
  unlink(path.c_str());
  return copy;
}

}  // namespace detail

/// The files that `Trainer::export_weights(folder, original)` writes: the weights, then the config
/// and the copies of the `companion_files`. Call it before training to learn early of a bad
/// `folder`. It writes nothing and does not communicate.
///
/// Throws a FileError if those files would overwrite a file of `original`, one of `other_inputs`,
/// or, subject to `TrainerOptions::overwrite`, another run's output. `resumed` is the folder of the
/// snapshot that the run resumes, if any.
inline std::vector<Path> exported_files(const Path& folder, const Checkpoint& original,
                                        std::vector<Path> other_inputs = {},
                                        const Path& resumed = {}, bool overwrite = false) {
  const Adapter untitled;  // Only the files' names count here.
  const detail::FolderContent content =
      detail::content_of_run(original, original.adapters().empty() ? nullptr : &untitled,
                             DType::f32, detail::read_companions(original));
  std::ranges::copy(detail::files_read(original), std::back_inserter(other_inputs));
  const bool is_own = !resumed.empty() && detail::place_of(resumed) == detail::place_of(folder);
  detail::claim_folder(folder, content, other_inputs, detail::what_to_replace(overwrite, is_own));
  std::vector<Path> files{folder / content.large[0]};
  for (const auto& [name, bytes] : content.small) {
    const bool is_config = name == detail::config_file || name == detail::peft_config_file;
    if (is_config || !name.has_parent_path())
      files.insert(is_config ? files.begin() + 1 : files.end(), folder / name);
  }
  return files;
}

}  // namespace tpkit
