#include <filesystem>
#include <iostream>
#include <vector>

#include "tpkit/io/companions.hpp"
#include "tpkit/train/snapshot.hpp"

#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// Whether two paths name one file, which need not exist yet.
bool same_place(const Path& a, const Path& b) {
  const auto place = [](const Path& path) {
    return weakly_canonical(absolute(detail::link_target(path)));
  };
  return !a.empty() && !b.empty() && place(a) == place(b);
}

/// The files that --save writes.
std::vector<Path> saved_files(const Path& folder, bool of_adapter, const std::vector<Path>& inputs,
                              const std::vector<Path>& companions) {
  if (folder.empty()) return {};
  std::vector<Path> files{folder / Snapshot::file_name,
                          folder / (of_adapter ? detail::peft_weights_file : "model.safetensors"),
                          folder / (of_adapter ? detail::peft_config_file : "config.json")};
  try {
    refuse_to_overwrite(folder, inputs);
    for (const Path& file : files) refuse_to_overwrite(file, inputs);
  } catch (const FileError& error) {
    throw FileError(text(error.what(), "; choose another folder for --save, or to go on in this ",
                         "one name the original ", of_adapter ? "MODEL and --lora" : "MODEL",
                         " and --resume it"));
  }
  refuse_to_hide_shards(files[1]);
  for (const Path& companion : companions) {
    if (detail::is_folder(companion)) continue;
    const detail::MappedFile readable(companion);
    if (Path copy = folder / companion.filename(); !same_place(copy, companion))
      files.push_back(std::move(copy));
  }
  return files;
}

}  // namespace

void refuse_to_hide_shards(const Path& output) {
  const Path index = output.native() + ".index.json";
  if (!std::filesystem::exists(index)) return;
  throw FileError(text(escaped(output), ": it would hide the sharded model that ",
                       escaped(index.filename()), " lists; choose another folder"));
}

std::shared_ptr<FolderLock> prepare_outputs(const RunOptions& options, const Checkpoint& checkpoint,
                                            std::ostream& warnings) {
  const TrainOptions train = options.train.value_or(TrainOptions{});
  const Path resumed = train.resume.empty() ? Path() : Path(train.resume) / Snapshot::file_name;
  const std::vector<Path> companions = companion_files(checkpoint);
  std::vector<Path> inputs = checkpoint.files();
  inputs.insert(inputs.end(), {options.model, options.input, train.validation});
  const std::vector<Path> saved =
      saved_files(train.save, !checkpoint.adapters().empty(), inputs, companions);
  inputs.insert(inputs.end(), companions.begin(), companions.end());
  inputs.push_back(resumed);  // Only --save may replace it.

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
    if (detail::is_present(copy)) {
      std::cout << "left " << escaped(copy) << " as it was\n";
    } else {
      copy_companion(companion, copy);
      std::cout << "wrote " << escaped(copy) << '\n';
    }
  }
}

}  // namespace cli
