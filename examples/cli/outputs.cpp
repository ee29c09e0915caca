#include <filesystem>
#include <iostream>
#include <vector>

#include "tpkit/train/export.hpp"
#include "tpkit/train/log.hpp"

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
std::vector<Path> saved_files(const Job& job, const TrainOptions& train,
                              const std::vector<Path>& inputs) {
  const Path folder = train.save;
  if (folder.empty()) return {};
  try {
    for (const Path& path : {folder, snapshot_in(folder)}) refuse_to_overwrite(path, inputs);
    exported_files(folder, job.checkpoint, inputs, {}, /*overwrite=*/true);
  } catch (const FileError& error) {
    throw FileError(text(error.what(), "; choose another folder for --save, or to go on in this ",
                         "one name the original ",
                         job.checkpoint.adapters().empty() ? "MODEL" : "MODEL and --lora",
                         " and --resume it"));
  }
  std::vector<Path> files =
      exported_files(folder, job.checkpoint, inputs, train.resume, job.options.overwrite);
  files.insert(files.begin(), snapshot_in(folder));
  return files;
}

}  // namespace

std::shared_ptr<FolderLock> prepare_outputs(const Job& job, std::ostream& warnings) {
  const RunOptions& options = job.options;
  const TrainOptions train = options.train.value_or(TrainOptions{});
  // A folder that is in use has a snapshot as a rule, but the job that uses it is the better cause.
  std::error_code unknown;
  auto lock =
      is_directory(Path(train.save), unknown) ? std::make_shared<FolderLock>(train.save) : nullptr;
  std::vector<Path> inputs = job.checkpoint.files();
  inputs.insert(inputs.end(), {options.model, options.input, train.validation});
  const std::vector<Path> saved = saved_files(job, train, inputs);
  std::ranges::copy(companion_files(job.checkpoint), std::back_inserter(inputs));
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

  for (const std::string& result : {options.trace, options.output}) {
    if (!result.empty()) require_replaceable(result, options.overwrite);
  }
  if (job.train && !train.log.empty())
    TrainingLog::bytes_to_keep(train.log, job.train->first_step, job.train->last_loss,
                               options.overwrite);

  // This makes the folder, in which the other outputs may lie.
  if (!lock && !saved.empty()) lock = std::make_shared<FolderLock>(train.save);
  for (const Path& file : all) require_writable(file);
  if (lock && !lock->held()) {
    warnings << "warning: " << escaped(train.save)
             << " is on a file system without locks; see that no other job saves there\n";
  }
  return lock;
}

}  // namespace cli
