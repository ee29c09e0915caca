#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cuda/runtime/no_device.hpp"
#include "tpkit/nccl/communicator.cuh"

namespace tpkit::nccl {

namespace detail {

/// Calls `start`, which is `tpkit::run` or `tpkit::run_threads`, with rank r on GPU r.
inline auto on_gpus(auto start, int ranks, const std::function<void(const Communicator&)>& body,
                    const Options& options) {
  require(ranks >= 1, "a job needs at least one rank, got ", ranks);
  const auto aborting = std::make_shared<std::atomic<bool>>(false);
  const auto on_gpu = [&](const ThreadCommunicator<cuda::NoDevice>& host) {
    const cuda::Device device({.gpu = host.rank()});
    {
      const Communicator world(host, device, options);
      session_of(world).share_process(aborting);
      body(world);
    }
    device.synchronize();
  };
  return start(std::vector<cuda::NoDevice>(to_size(ranks)), on_gpu, CommOptions{options.timeout});
}

}  // namespace detail

/// Runs `body(world)` on `ranks` threads, rank r on GPU r, and returns when all are done. If one
/// throws, all stop, and the first cause is rethrown here.
inline void run_threads(int ranks, const std::function<void(const Communicator&)>& body,
                        const Options& options = {}) {
  detail::on_gpus(tpkit::run_threads<cuda::NoDevice>, ranks, body, options);
}

/// Runs `body(world)` on `ranks` threads, rank r on GPU r, and returns the exit status for `main`.
/// If a rank throws, all stop, the first cause is printed once and the status is 1. See
/// `tpkit::run`.
inline int run(int ranks, const std::function<void(const Communicator&)>& body,
               const Options& options = {}) {
  return detail::on_gpus(tpkit::run<cuda::NoDevice>, ranks, body, options);
}

}  // namespace tpkit::nccl
