#pragma once

#include <vector>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/comm/threads.hpp"
#include "tpkit/cpu/device.hpp"

namespace tpkit::cpu {

/// A rank that computes on the CPU. Every transport of `cpu::Device` converts to it, and
/// `Mesh(world, ...)` is then a `Mesh<cpu::Communicator>`.
using Communicator = AnyCommunicator<Device>;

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
template <class Body>
void run_threads(int ranks, Body&& body, const CommOptions& options = {}) {
  tpkit::run_threads(
      detail::devices_for(ranks), [&](const Communicator& world) { body(world); }, options);
}

/// `run_threads` for use in `main`: it prints the first failure instead of throwing it, and returns
/// the exit status. See `tpkit::run`.
template <class Body>
int run(int ranks, Body&& body, const CommOptions& options = {}) {
  return tpkit::run(
      detail::devices_for(ranks), [&](const Communicator& world) { body(world); }, options);
}

}  // namespace tpkit::cpu
