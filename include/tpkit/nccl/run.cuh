#pragma once

#include <functional>
#include <vector>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cuda/no_device.hpp"
#include "tpkit/nccl/communicator.cuh"

namespace tpkit::nccl {

/// Runs `body(world)` on `ranks` threads, rank r on GPU r, and returns when all are done. If one
/// throws, all stop, and the first cause is rethrown here.
inline void run_threads(int ranks, const std::function<void(const Communicator&)>& body,
                        const Options& options = {}) {
  detail::require(ranks >= 1, "a job needs at least one rank, got ", ranks);
  const auto on_gpu = [&](const ThreadCommunicator<cuda::NoDevice>& host) {
    const cuda::Device device({.gpu = host.rank()});
    body(Communicator(host, device, options));
    device.synchronize();
  };
  tpkit::run_threads(std::vector<cuda::NoDevice>(detail::to_size(ranks)), on_gpu,
                     {.timeout = options.timeout});
}

}  // namespace tpkit::nccl
