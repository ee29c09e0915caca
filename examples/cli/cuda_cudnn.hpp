#pragma once

#include "tpkit/cuda/attention/library.hpp"

// All that needs cudnn-frontend, compiled once for the command and the tests.

namespace cli {

tpkit::cuda::AttentionLibrary cudnn_library();

/// Each as 10000 major + 100 minor + patch.
struct CudnnVersions {
  std::size_t loaded;
  std::size_t compiled;
  std::size_t frontend;
};

CudnnVersions cudnn_versions();

}  // namespace cli
