#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tpkit/partition/plan.hpp"

// Treats several axes of a mesh as one flattened axis.

namespace tpkit::detail {

using AxisNames = std::vector<std::string>;

inline int size_along(const MeshShape& mesh, const AxisNames& names) {
  int size = 1;
  for (const std::string& name : names) size *= mesh.size(name);
  return size;
}

/// The index of `rank` among the ranks that differ from it only along the axes `names`.
inline int position_along(const MeshShape& mesh, const AxisNames& names, int rank) {
  int position = 0;
  int stride = 1;
  for (const Axis& axis : mesh.axes()) {
    if (std::ranges::count(names, axis.name) > 0) {
      position += rank % axis.size * stride;
      stride *= axis.size;
    }
    rank /= axis.size;
  }
  return position;
}

/// The axes of `mesh` that are not among `names`.
inline AxisNames other_axes(const MeshShape& mesh, const AxisNames& names) {
  AxisNames others;
  for (const Axis& axis : mesh.axes()) {
    if (std::ranges::count(names, axis.name) == 0) others.push_back(axis.name);
  }
  return others;
}

/// The weight of each position along the axes `names`: the sum of its ranks' shares.
inline std::vector<double> weights_along(const Plan& plan, const AxisNames& names) {
  std::vector<double> sums(to_size(size_along(plan.mesh(), names)));
  for (int rank = 0; rank < plan.mesh().ranks(); ++rank)
    at(sums, position_along(plan.mesh(), names, rank)) += at(plan.shares(), rank);
  return sums;
}

}  // namespace tpkit::detail
