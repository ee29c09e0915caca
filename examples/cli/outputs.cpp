#include <filesystem>
#include <iostream>
#include <vector>

#include "tpkit/train/export.hpp"

#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// Empty if `folder` is.
Path snapshot_in(const Path& folder) {
  return folder.empty() ? Path() : folder / Snapshot::file_name;
}

/// The files that --save writes. Throws if it could not write them without harm.
std::vector<Path> saved_files(const Path& folder, const Checkpoint& checkpoint,
                              const std::vector<Path>& inputs) {
  if (folder.empty()) return {};
  std::vector<Path> files;
  try {
    for (const Path& path : {folder, snapshot_in(folder)}) refuse_to_overwrite(path, inputs);
    files = exported_files(folder, checkpoint, inputs);
  } catch (const FileError& error) {
    throw FileError(text(error.what(), "; choose another folder for --save, or to go on in this ",
                         "one name the original ",
                         checkpoint.adapters().empty() ? "MODEL" : "MODEL and --lora",
                         " and --resume it"));
  }
  refuse_to_hide_shards(files[0]);
  for (const Path& companion : companion_files(checkpoint)) {
    if (std::error_code unknown; !is_directory(companion, unknown)) require_readable(companion);
  }
  files.insert(files.begin(), snapshot_in(folder));
  return files;
}

}  // namespace

bool is_taken(const Path& path) {
  std::error_code unknown;
  return exists(symlink_status(path, unknown));
}

void refuse_to_hide_shards(const Path& output) {
  const Path index = output.native() + ".index.json";
  if (!std::filesystem::exists(index)) return;
  throw FileError(text(escaped(output), ": it would hide the sharded model that ",
                       escaped(index.filename()), " lists; choose another folder"));
}

bool replaces_another_run(const TrainOptions& options, std::ostream& warnings) {
  const Path file = snapshot_in(options.save);
  std::error_code missing;
  if (!exists(file, missing) || equivalent(file, snapshot_in(options.resume), missing))
    return false;
  warnings << text("warning: ", escaped(file),
                   " will be replaced; to go on from it, stop now and pass --resume\n");
  return true;
}

std::shared_ptr<FolderLock> prepare_outputs(const RunOptions& options, const Checkpoint& checkpoint,
                                            std::ostream& warnings) {
  const TrainOptions train = options.train.value_or(TrainOptions{});
  const std::vector<Path> companions = companion_files(checkpoint);
  std::vector<Path> inputs = checkpoint.files();
  inputs.insert(inputs.end(), {options.model, options.input, train.validation});
  const std::vector<Path> saved = saved_files(train.save, checkpoint, inputs);
  inputs.insert(inputs.end(), companions.begin(), companions.end());
  inputs.push_back(snapshot_in(train.resume));  // Only --save may replace it.

  const std::vector<std::pair<const char*, Path>> named{
      {"--trace", options.trace}, {"--output", options.output}, {"--log", train.log}};
  std::vector<Path> all = saved;
  for (const auto& [flag, output] : named) {
    if (output.empty()) continue;
    refuse_to_overwrite(all.emplace_back(output), inputs);
    for (const auto& [other_flag, other] : named) {
      if (&other != &output && same_place(output, other))
        throw InvalidArgument(text(flag, " and ", other_flag, " name the same file"));
    }
    for (const Path& file : saved) {
      if (same_place(output, file))
        throw FileError(text(escaped(file), ": --save writes that file too"));
    }
  }

  // This makes the folder, in which the other outputs may lie.
  auto lock = saved.empty() ? nullptr : std::make_shared<FolderLock>(train.save);
  for (const Path& file : all) require_writable(file);
  if (lock && !lock->held()) {
    warnings << "warning: " << escaped(train.save)
             << " is on a file system without locks; see that no other job saves there\n";
  }
  return lock;
}

void add_companions(const Checkpoint& original, const Path& folder) {
  for (const Path& companion : companion_files(original)) {
    const Path copy = folder / companion.filename();
    if (same_place(copy, companion)) continue;
    if (is_taken(copy)) {
      std::cout << "left " << escaped(copy) << " as it was\n";
    } else {
      copy_companion(companion, copy);
      std::cout << "wrote " << escaped(copy) << '\n';
    }
  }
}

}  // namespace cli
