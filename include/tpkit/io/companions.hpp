#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

// A model's folder also holds its tokenizer, its chat template and the ids at which it stops.
// Other tools need these companions beside any weights that are made from the model.

namespace tpkit {

/// The files beside the weights of `checkpoint` that other tools need with any weights made from
/// it: the tokenizer's, the chat templates and generation_config.json. One may be a folder.
inline std::vector<Path> companion_files(const Checkpoint& checkpoint) {
  if (checkpoint.files().empty()) return {};
  const Path& weights = checkpoint.files().front();
  // A converted file under a name of its own may lie in another model's folder.
  if (checkpoint.metadata().contains(detail::version_key) &&
      weights.filename() != "model.safetensors") {
    return {};
  }
  std::vector<Path> found;
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
        "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
        "spiece.model", "sentencepiece.bpe.model", "tekken.json", "chat_template.jinja",
        "chat_template.json", "additional_chat_templates"}) {
    if (Path path = weights.parent_path() / name; detail::is_present(path))
      found.push_back(std::move(path));
  }
  return found;
}

/// Copies one of the `companion_files` to the path `to`, following links. Of a folder it copies the
/// files. Each file appears whole or not at all. Throws a FileError.
inline void copy_companion(const Path& from, const Path& to) {
  std::error_code error;
  if (std::filesystem::equivalent(from, to, error)) return;
  if (detail::is_folder(from)) {
    create_folder(to);
    for (const auto& entry : std::filesystem::directory_iterator(from, error)) {
      if (!detail::is_folder(entry)) copy_companion(entry, to / entry.path().filename());
    }
    if (error) detail::fail_in(from.native(), "cannot list it: ", error.message());
    return;
  }
  const detail::MappedFile source(from);
  detail::AtomicFile copy(to);
  copy.write(0, source.bytes.data(), std::ssize(source.bytes));
  copy.commit();
}

}  // namespace tpkit
