#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "tpkit/train/best_record.hpp"
#include "tpkit/train/export.hpp"
#include "tpkit/train/trained_adapter.hpp"

namespace tpkit::detail {

/// Does `action` on rank 0. If that throws a FileError, all ranks throw it, and can go on after it.
template <Communicator Comm>
void on_first_rank(const Comm& world, const std::function<void()>& action) {
  std::string error;
  try {
    if (world.rank() == 0) action();
  } catch (const FileError& failure) {
    error = failure.what();
  }
  const Tensor own = from_values(std::vector<std::uint8_t>(error.begin(), error.end()));
  const Tensor all = all_gather_along_dim(world, upload(world.device(), own), 0);
  const auto letters = to_values<std::uint8_t>(world.device().download(all));
  if (!letters.empty()) throw FileError(std::string(letters.begin(), letters.end()));
}

/// Tracks, on rank 0, which output folders belong to this training run and so may be overwritten.
class RunFolders {
 public:
  explicit RunFolders(bool overwrite) : overwrite_(overwrite) {}

  /// Records that the run resumes the snapshot in `folder`, so it may replace its files there.
  void resumed(const Path& folder) {
    own_snapshots_.insert(place_of(folder));
    own_exports_.insert(place_of(folder));
    if (exists(BestRecord::file_in(folder))) own_exports_.insert(place_of(best_folder(folder)));
    resumed_ = place_of(folder);
  }

  bool has_resumed(const Path& folder) const { return resumed_ == place_of(folder); }

  /// Throws a FileError if `folder` has another run's snapshot.
  void claim_snapshot(const Path& folder) {
    if (!overwrite_ && !own_snapshots_.contains(place_of(folder)) && exists(folder / snapshot_file))
      refuse_to_replace(folder / snapshot_file, "a snapshot");
    own_snapshots_.insert(place_of(folder));
  }

  /// Throws a FileError if `folder` holds work that is not this run's. Returns the files to remove.
  std::vector<Path> claim_export(const Path& folder, FolderContent content,
                                 const std::vector<Path>& inputs) {
    const Path place = place_of(folder);
    const bool own_snapshot = own_snapshots_.contains(place);
    // Another run's snapshot may not stay beside these weights.
    std::erase(content.large, Path(snapshot_file));
    std::vector<Path> stale = claim_folder(
        folder, content, inputs, what_to_replace(overwrite_, own_exports_.contains(place)),
        own_snapshot ? folder / snapshot_file : Path());
    own_exports_.insert(place);
    return stale;
  }

 private:
  bool overwrite_;
  Path resumed_;
  std::set<Path> own_snapshots_;
  std::set<Path> own_exports_;
};

}  // namespace tpkit::detail
