#pragma once

#include <map>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

// A model's folder also holds its tokenizer, its chat template and its end-of-sequence ids. Other
// tools need these companion files beside any weights that are made from the model.

namespace tpkit {

/// The files beside the weights of `checkpoint` that other tools need with any weights made from
/// it: the tokenizer's, the chat templates and generation_config.json. One may be a folder.
inline std::vector<Path> companion_files(const Checkpoint& checkpoint) {
  if (checkpoint.files().empty() || checkpoint.is_guest()) return {};
  std::vector<Path> found;
  for (const char* name : detail::companion_names) {
    if (Path path = checkpoint.files().front().parent_path() / name; detail::is_present(path))
      found.push_back(std::move(path));
  }
  return found;
}

namespace detail {

/// The bytes of small files, by their path within a folder.
using SmallFiles = std::map<Path, std::string>;

/// The files at `path`: itself, or those that the folder holds.
inline std::vector<Path> files_at(const Path& path) {
  if (!is_folder(path)) return {path};
  std::vector<Path> files;
  for (const std::string& name : names_in(path)) {
    if (!is_folder(path / name)) files.push_back(path / name);
  }
  return files;
}

/// The files of `checkpoint` and its companions.
inline std::vector<Path> files_read(const Checkpoint& checkpoint) {
  std::vector<Path> all = checkpoint.files();
  for (const Path& companion : companion_files(checkpoint))
    std::ranges::copy(files_at(companion), std::back_inserter(all));
  return all;
}

/// Reads the `companion_files`, following links.
inline SmallFiles read_companions(const Checkpoint& checkpoint) {
  SmallFiles all;
  for (const Path& companion : companion_files(checkpoint)) {
    for (const Path& file : files_at(companion)) {
      const Path name = companion.filename();
      all[file == companion ? name : name / file.filename()] = MappedFile(file).bytes;
    }
  }
  if (!checkpoint.files().empty() && checkpoint.is_guest()) {
    if (const Config inside = checkpoint.generation_config(); !inside.empty())
      all[generation_config_file] = to_text(inside.json(), 2) + '\n';
  }
  return all;
}

}  // namespace detail
}  // namespace tpkit
