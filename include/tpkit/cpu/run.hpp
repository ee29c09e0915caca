#pragma once

#include <functional>
#include <vector>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cpu/device.hpp"

namespace tpkit::cpu {

using Communicator = ThreadCommunicator<Device>;

/// Runs `body(world)` on `ranks` threads, which divide the process's cores among them, and returns
/// when all are done. If one throws, all stop, and the first cause is rethrown here.
inline void run_threads(int ranks, const std::function<void(const Communicator&)>& body,
                        const CommOptions& options = {}) {
  const Options share{.threads = threads_per_rank(ranks)};
  std::vector<Device> devices;
  for (int rank = 0; rank < ranks; ++rank) devices.emplace_back(share);
  tpkit::run_threads(devices, body, options);
}

}  // namespace tpkit::cpu
