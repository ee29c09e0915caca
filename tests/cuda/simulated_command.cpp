// The command's own GPU source, for a C++ compiler. The checks of decoding are here too, since they
// need the same decoder, which takes minutes to compile.
#include "checks/runner.cuh"
#include "checks/simulated_decoding.cuh"
#include "cli/cuda.cu"

// The linker starts tpkit_simulated_decoding here, in place of the command's `main`.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __wrap_main(int argc, char** argv) {
  return tpkit::checks::all_pass({argv + 1, argv + argc}) ? 0 : 1;
}
