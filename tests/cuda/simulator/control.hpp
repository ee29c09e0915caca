#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <driver_types.h>

#include "tpkit/core/base.hpp"

// What tests can set and observe in the simulated machine, beyond NVIDIA's own interfaces.

namespace tpkit::simulator {

/// Streams run only when the host waits, and then only what that wait needs. When work needs both
/// its own stream's past and another stream, either may go first; each order exposes other faults.
enum class Order : std::uint8_t { other_streams_first, own_stream_first };

struct Settings {
  int gpus = 8;                 ///< Or TPKIT_SIMULATED_GPUS.
  int compute_capability = 90;  ///< Or TPKIT_SIMULATED_SM.
  int least_product_bits = 0;   ///< cuBLASLt offers no algorithm for narrower operands.
  Index memory_bytes = Index{8} << 30;
  int faulty_gpu = -1;  ///< Or TPKIT_SIMULATED_FAULTY_GPU. Its large downloads start wrongly.
  Order order = Order::other_streams_first;
  double patience = 30;  ///< The seconds after which a wait for all GPUs counts as a hang.
};

struct Counters {
  Index launches = 0;  ///< Of kernels, one by one. Those in a graph count only when it is captured.
  Index products = 0;  ///< By cuBLASLt, counted likewise.
  Index captures = 0;
  Index graph_launches = 0;
  Index bank_conflicts = 0;
  Index tensor_core_launches = 0;  ///< Of kernels that execute an `mma`.
  Index host_waits = 0;            ///< Synchronisations and queries.
  Index device_allocations = 0;
  Index narrow_products = 0;  ///< In int8, FP8 or FP4.
  Index pageable_copies = 0;
  Index nccl_groups = 0;  ///< Counted like `launches`.
  Index nccl_collectives = 0;
  Index nccl_communicators = 0;  ///< Made by a split, and counted on each member.
  Index nccl_threads = 0;        ///< One for each group on a non-blocking communicator.
  Index pools_opened = 0;        ///< To another GPU.
};

Settings settings();

/// Applies `settings`, zeroes the counters and forgets any fault.
void reset(const Settings& settings);

Counters counters();

/// Makes every NCCL communicator report a network error from now on.
void cut_network();

cudaError_t launch(const cudaLaunchConfig_t& config, const void* entry, std::size_t argument_bytes,
                   std::function<void()> kernel);

}  // namespace tpkit::simulator
