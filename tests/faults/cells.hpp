#pragma once

namespace faults {

/// Returns the exit status. It is apart from `main` so that two programs can link its object.
int run_cell(int argc, char** argv);

}  // namespace faults
