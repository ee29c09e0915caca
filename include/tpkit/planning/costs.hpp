#pragma once

#include <limits>
#include <vector>

#include "tpkit/partition/experts.hpp"
#include "tpkit/partition/plan.hpp"

// What the cost model is given, and what it gives back.

namespace tpkit {

/// The work, and the ranks that do it.
struct Workload {
  Index tokens = 4096;
  Index timesteps = 2;                                      ///< Distinct ones, for modulation.
  double flops = 1e12;                                      ///< Of each rank, per second.
  double link = 1e10;                                       ///< Bytes a rank sends per second.
  double latency = 1e-5;                                    ///< Seconds for each exchange.
  double memory = std::numeric_limits<double>::infinity();  ///< Bytes that each rank has.
  Index context = 512;  ///< The tokens that cross-attention reads.
  /// Above zero, the pass is one of so many steps of a clip, which keeps its modulation and not the
  /// weights that are used once.
  Index steps = 0;
  bool keyframes = false;  ///< Whether the clip has any.
  bool offload = false;    ///< Whether the blocks are offloaded,
  double fetch = 1e10;     ///< and the bytes of them that a rank fetches per second.
  bool exact = false;      ///< See `MeshOptions::exact`.
  /// Above zero, each host has so many consecutive ranks, and `link` holds only inside a host.
  int ranks_per_host = 0;
  double network = 1e9;  ///< Bytes a rank sends per second to other hosts.
  ExpertOptions experts{};
};

struct RankCost {
  Index tokens = 0;   ///< Between layers.
  HeadShare heads{};  ///< That it attends with.
  Range features{};   ///< Of the MLP.
  Range blocks{};
  Index weight_bytes = 0;
  Index activation_bytes = 0;  ///< At their peak, without the device's scratch.
  Index sent_per_block = 0;  ///< Bytes of tensors, without the ranks' small messages of agreement.
  Index modulation_bytes = 0;     ///< For all the steps of a clip.
  Index sent_to_other_hosts = 0;  ///< The part of `sent_per_block` that leaves the rank's host.
  Index messages_per_block = 0;   ///< Sent, with those of agreement.
  Index experts = 0;              ///< Of each block that has them.
};

struct MeshCost {
  MeshShape mesh;
  double seconds = 0;
  double imbalance = 1;      ///< The busiest rank's arithmetic over the mean.
  Index memory = 0;          ///< The most weights, modulation and activations on any rank.
  Index sent_per_block = 0;  ///< The most by any rank.
  bool fits = true;
};

struct PlanCost {
  MeshCost total;
  std::vector<RankCost> ranks{};
};

}  // namespace tpkit
