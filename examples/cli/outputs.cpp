#include <filesystem>
#include <vector>

#include "tpkit/train/snapshot.hpp"

#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// Whether two paths name one file, which need not exist yet.
bool same_place(const Path& a, const Path& b) {
  return !a.empty() && !b.empty() && weakly_canonical(absolute(a)) == weakly_canonical(absolute(b));
}

/// The files that --save writes.
std::vector<Path> saved_files(const Path& folder, const std::vector<Path>& inputs) {
  if (folder.empty()) return {};
  std::vector<Path> files{folder / Snapshot::file_name, folder / "model.safetensors",
                          folder / "config.json"};
  try {
    refuse_to_overwrite(folder, inputs);
    for (const Path& file : files) refuse_to_overwrite(file, inputs);
  } catch (const FileError& error) {
    throw FileError(text(error.what(), "; choose another folder for --save, or to go on in this ",
                         "one name the original MODEL and --resume it"));
  }
  refuse_to_hide_shards(files[1]);
  return files;
}

}  // namespace

void refuse_to_hide_shards(const Path& output) {
  const Path index = output.native() + ".index.json";
  if (!std::filesystem::exists(index)) return;
  throw FileError(text(escaped(output), ": it would hide the sharded model that ",
                       escaped(index.filename()), " lists; choose another folder"));
}

void prepare_outputs(const RunOptions& options, const Checkpoint& checkpoint,
                     std::ostream& warnings) {
  const TrainOptions train = options.train.value_or(TrainOptions{});
  const Path resumed = train.resume.empty() ? Path() : Path(train.resume) / Snapshot::file_name;
  std::vector<Path> inputs = checkpoint.files();
  inputs.insert(inputs.end(), {options.model, options.input});
  const std::vector<Path> saved = saved_files(train.save, inputs);
  inputs.push_back(resumed);  // Only --save may replace it.

  if (same_place(options.trace, options.output))
    throw InvalidArgument("--trace and --output name the same file");
  std::vector<Path> all = saved;
  for (const std::string& output : {options.output, options.trace}) {
    if (output.empty()) continue;
    refuse_to_overwrite(all.emplace_back(output), inputs);
    for (const Path& file : saved) {
      if (same_place(output, file))
        throw FileError(text(escaped(file), ": --save writes that file too"));
    }
  }

  if (!saved.empty()) create_folder(train.save);  // The other outputs may lie in it.
  for (const Path& file : all) require_writable(file);
  if (!saved.empty() && exists(saved[0]) && !same_place(saved[0], resumed)) {
    warnings << "warning: " << escaped(saved[0])
             << " will be replaced; to go on from it, stop now and pass --resume\n";
  }
}

}  // namespace cli
