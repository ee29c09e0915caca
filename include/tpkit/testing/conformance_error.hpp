#pragma once

#include "tpkit/core/error.hpp"

namespace tpkit {

/// A communicator, or its device, broke a rule of its concept. `check_conformance` throws it.
struct ConformanceError : Error {
  using Error::Error;
};

}  // namespace tpkit
