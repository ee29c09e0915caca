#pragma once

#include "tpkit/testing/communicator_checks.hpp"
#include "tpkit/testing/device_checks.hpp"

namespace tpkit {

/// Tries a communicator and its device against the rules that tpkit relies on. Throws a
/// ConformanceError that names the first rule broken. All ranks must call it; three or more ranks
/// test the most.
template <Communicator Comm>
void check_conformance(const Comm& comm) {
  detail::check_communicator(comm);
  detail::check_device(comm.device());
}

}  // namespace tpkit
