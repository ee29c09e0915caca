#pragma once

#include <algorithm>

#include "tpkit/partition/axes.hpp"
#include "tpkit/planning/block_share.hpp"

namespace tpkit::detail {

/// A mesh's ranks, assigned to hosts in consecutive groups.
class Hosts {
 public:
  /// With `ranks_per_host` zero, there is one host.
  Hosts(const MeshShape& mesh, int ranks_per_host)
      : ranks_(ranks_per_host == 0 ? mesh.ranks() : ranks_per_host),
        tp_(mesh.size("tp")),
        sp_(mesh.size("sp")),
        ring_(mesh.size("ring")) {}

  bool together(Index rank, Index other) const { return rank / ranks_ == other / ranks_; }

  /// The bytes per block that `rank` sends to other hosts, if peers on an axis get equal amounts.
  double leaving(Index rank, const BlockShare& share) const {
    const Index stride = tp_ * sp_;
    const Index next = rank + stride * (rank / stride % ring_ + 1 < ring_ ? 1 : 1 - ring_);
    const double of_ring = share.exact ? far(rank, stride, ring_) : together(rank, next) ? 0 : 1;
    return share.sent_over_tp() * far(rank, 1, tp_) + share.sent_over_sp() * far(rank, tp_, sp_) +
           share.sent_over_ring() * of_ring;
  }

  /// The fraction of the rank's peers along several `axes` that are on other hosts.
  double far_along(const MeshShape& mesh, const AxisNames& axes, int rank) const {
    const int size = size_along(mesh, axes);
    if (size == 1 || ranks_ >= mesh.ranks()) return 0;
    const AxisNames others = other_axes(mesh, axes);
    const int group = position_along(mesh, others, rank);
    int near = 0;  // Includes the rank itself.
    for (auto peer = static_cast<int>(rank - rank % ranks_);
         peer < mesh.ranks() && together(rank, peer); ++peer)
      near += position_along(mesh, others, peer) == group ? 1 : 0;
    return static_cast<double>(size - near) / (size - 1);
  }

 private:
  /// The fraction of the rank's peers along an axis that are on other hosts.
  double far(Index rank, Index stride, Index size) const {
    if (size == 1) return 0;
    const Index before = rank / stride % size;
    const Index place = rank % ranks_;
    const Index near = std::min(before, place / stride) +
                       std::min(size - 1 - before, (ranks_ - 1 - place) / stride);
    return static_cast<double>(size - 1 - near) / static_cast<double>(size - 1);
  }

  Index ranks_;  // Ranks on each host.
  Index tp_;
  Index sp_;
  Index ring_;
};

}  // namespace tpkit::detail
