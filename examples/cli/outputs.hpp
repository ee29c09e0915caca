#pragma once

#include <filesystem>

#include "tpkit/io/files.hpp"

#include "terminal.hpp"

namespace cli {

/// A folder's model.safetensors is read in place of its shards, so writing one would hide them.
inline void refuse_to_hide_shards(const tpkit::Path& output) {
  const tpkit::Path index = output.native() + ".index.json";
  if (!std::filesystem::exists(index)) return;
  throw tpkit::FileError(text(escaped(output), ": it would hide the sharded model that ",
                              escaped(index.filename()), " lists; choose another folder"));
}

}  // namespace cli
