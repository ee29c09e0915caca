#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "tpkit/partition/experts.hpp"

// What the cost model is given, and what it gives back.

namespace tpkit {

/// One forward pass over one sequence, and the speeds and sizes of the ranks that run it.
struct Workload {
  Index tokens = 4096;    ///< The length of the sequence.
  Index timesteps = 2;    ///< Distinct diffusion timesteps that the pass modulates.
  double flops = 1e12;    ///< A rank's operations per second.
  double link = 1e10;     ///< Bytes a rank sends per second.
  double latency = 1e-5;  ///< Seconds for each exchange.
  double memory = std::numeric_limits<double>::infinity();  ///< Bytes that each rank has.
  Index context = 512;  ///< The tokens that cross-attention reads.
  /// Above zero, the pass is one of this many denoising steps of a video clip. Sampling a clip
  /// keeps the modulation of all steps, and does not keep weights that are used only once.
  Index steps = 0;
  bool keyframes = false;  ///< Whether the clip has keyframes.
  bool offload = false;    ///< Whether the blocks are offloaded.
  double fetch = 1e10;     ///< Bytes of offloaded blocks that a rank fetches per second.
  bool exact = false;      ///< Whether the mesh is exact; see `MeshOptions::exact`.
  /// Above zero, each host has this many consecutive ranks, and `link` applies only inside a host.
  int ranks_per_host = 0;
  double network = 1e9;     ///< Bytes a rank sends per second to other hosts.
  ExpertOptions experts{};  ///< Where the experts of a mixture go.
};

/// What one rank holds and sends in a pass.
struct RankCost {
  Index tokens = 0;               ///< The tokens that it holds between layers.
  HeadShare heads{};              ///< The heads that it attends with.
  Range features{};               ///< Its part of the MLP's inner width.
  Range blocks{};                 ///< The blocks of its pipeline stage.
  Index weight_bytes = 0;         ///< Its weights as the device holds them.
  Index activation_bytes = 0;     ///< Its activations at their peak, without the device's scratch.
  Index sent_per_block = 0;       ///< Bytes of tensors, without the agreement checks' messages.
  Index modulation_bytes = 0;     ///< Its blocks' modulation for all the steps of a clip.
  Index sent_to_other_hosts = 0;  ///< The part of `sent_per_block` that leaves the rank's host.
  Index messages_per_block = 0;   ///< The messages that it sends, agreement checks included.
  Index experts = 0;              ///< The experts that it holds in each block that has experts.
  /// Like `sent_per_block`, for a forward and a backward in training. Only for an exact workload,
  /// and a decoder whose blocks are all alike, with plain attention and no experts.
  std::optional<Index> sent_in_training{};
};

/// What a pass costs on one mesh, by its busiest ranks.
struct MeshCost {
  MeshShape mesh;            ///< The axes and their sizes.
  double seconds = 0;        ///< The time of a pass, as `estimate` works it out.
  double imbalance = 1;      ///< The busiest rank's FLOPs divided by the mean.
  Index memory = 0;          ///< The most bytes of weights, modulation and activations on any rank.
  Index sent_per_block = 0;  ///< The most bytes that any rank sends in a block.
  bool fits = true;          ///< Whether `memory` is within the workload's.
};

/// What `estimate` returns.
struct PlanCost {
  MeshCost total;                 ///< For the mesh as a whole.
  std::vector<RankCost> ranks{};  ///< For each rank, in order.
};

}  // namespace tpkit
