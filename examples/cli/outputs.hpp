#pragma once

#include <memory>
#include <ostream>

#include "job.hpp"

namespace cli {

/// Finds out before the work what would otherwise go wrong after it: throws unless every file of
/// the job can be written, is no input, and may be replaced. Makes the folder of --save, and
/// returns the lock that keeps other jobs out of it.
std::shared_ptr<tpkit::FolderLock> prepare_outputs(const Job& job, std::ostream& warnings);

}  // namespace cli
