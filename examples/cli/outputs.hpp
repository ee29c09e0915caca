#pragma once

#include <memory>
#include <ostream>

#include "tpkit/io/folder_lock.hpp"

#include "options.hpp"

// Finds out before the work what would otherwise go wrong after it.

namespace cli {

/// Whether anything is at `path`, be it only a broken link.
bool is_taken(const tpkit::Path& path);

/// A folder's model.safetensors is read in place of its shards, so writing one would hide them.
void refuse_to_hide_shards(const tpkit::Path& output);

/// Whether --save will replace a snapshot that is not the one resumed. If so, it warns.
bool replaces_another_run(const TrainOptions& options, std::ostream& warnings);

/// Throws unless every file of a run can be written and is no input. Makes the folder of --save,
/// and returns the lock that keeps other jobs out of it.
std::shared_ptr<tpkit::FolderLock> prepare_outputs(const RunOptions& options,
                                                   const tpkit::Checkpoint& checkpoint,
                                                   std::ostream& warnings);

/// Copies the companions of `original` that `folder` lacks, and says so.
void add_companions(const tpkit::Checkpoint& original, const tpkit::Path& folder);

}  // namespace cli
