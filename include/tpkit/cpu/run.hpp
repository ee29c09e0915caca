#pragma once

#include <functional>
#include <vector>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cpu/device.hpp"

namespace tpkit::cpu {

/// A rank that is a thread of this process, and computes on the CPU.
using Communicator = ThreadCommunicator<Device>;

namespace detail {

inline std::vector<Device> devices_for(int ranks) {
  Options share{.threads = threads_per_rank(ranks)};
  std::vector<Device> devices;
  for (int rank = 0; rank < ranks; ++rank) {
    share.cores = cores_of_rank(rank, ranks);
    devices.emplace_back(share);
  }
  return devices;
}

}  // namespace detail

/// Runs `body(world)` on `ranks` threads, which divide the process's cores among them, and returns
/// when all are done. If one throws, all stop, and the first cause is rethrown here.
inline void run_threads(int ranks, const std::function<void(const Communicator&)>& body,
                        const CommOptions& options = {}) {
  tpkit::run_threads(detail::devices_for(ranks), body, options);
}

/// `run_threads` for use in `main`: it prints the first failure instead of throwing it, and returns
/// the exit status. See `tpkit::run`.
inline int run(int ranks, const std::function<void(const Communicator&)>& body,
               const CommOptions& options = {}) {
  return tpkit::run(detail::devices_for(ranks), body, options);
}

}  // namespace tpkit::cpu
