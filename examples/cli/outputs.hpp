#pragma once

#include <ostream>

#include "options.hpp"

// Finds out before the work what would otherwise go wrong after it.

namespace cli {

/// A folder's model.safetensors is read in place of its shards, so writing one would hide them.
void refuse_to_hide_shards(const tpkit::Path& output);

/// Throws unless every file of a run can be written and is no input. Makes the folder of --save.
void prepare_outputs(const RunOptions& options, const tpkit::Checkpoint& checkpoint,
                     std::ostream& warnings);

}  // namespace cli
