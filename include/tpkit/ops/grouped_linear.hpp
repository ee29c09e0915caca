#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tpkit/ops/indexing.hpp"
#include "tpkit/ops/linear.hpp"

namespace tpkit::detail {

/// Some rows of a matrix, and the uploaded linear that they go through.
struct LinearGroup {
  Range rows;
  Linear layer;
  std::shared_ptr<const Fp8Scales> fp8{};  ///< If it is being trained in FP8.
  /// For per-tensor input quantisation: the amax to use, if not that of `rows` alone.
  Tensor largest{};
};

inline auto agreement_of(const LinearGroup& group) {
  return [&group](const Tensor& own) { return group.largest ? group.largest : own; };
}

/// `grouped_linear` straight into `out`, for groups with no adapter and no gradient.
template <Device D>
void grouped_linear_into(const D& device, const Tensor& out, const Tensor& x,
                         std::span<const LinearGroup> groups) {
  const auto multiply = [&](const D& on, Index index) {
    const LinearGroup& group = groups[to_size(index)];
    const Linear& layer = group.layer;
    const MatmulOutput only{out.slice(0, group.rows), layer.weight, layer.bias};
    round_and_multiply(on, transformed_input(on, x.slice(0, group.rows), layer), layer, {&only, 1},
                       agreement_of(group));
  };
  if constexpr (capabilities_of<D>.tasks) {
    constexpr Index reading = 8;  // A weight takes as long to read as to multiply by so many rows.
    std::vector<Index> costs;
    for (const LinearGroup& group : groups) costs.push_back(reading + group.rows.size());
    device.run_tasks(costs, multiply);
  } else {
    for (Index index = 0; index < std::ssize(groups); ++index) multiply(device, index);
  }
}

/// [rows, inputs] -> [rows, outputs], where the `groups` cover the rows of `x` in order. Each may
/// have its own weight format.
template <Device D>
Tensor grouped_linear(const D& device, const Tensor& x, std::span<const LinearGroup> groups,
                      Index outputs, const ExactBackward& exact = {}) {
  const auto is_plain = [](const LinearGroup& group) {
    return group.layer.adapters.empty() && !group.fp8;
  };
  if (groups.empty() || (!recording_of(x) && std::ranges::all_of(groups, is_plain))) {
    Tensor out = device.empty({x.size(0), outputs}, x.dtype());
    grouped_linear_into(device, out, x, groups);
    return out;
  }
  Tensors parts;
  for (const LinearGroup& group : groups) {
    parts.push_back(apply_linear(device, x.slice(0, group.rows), group.layer, x.dtype(),
                                 agreement_of(group), group.fp8, {}, exact));
  }
  return concatenate(device, parts, 0);
}

}  // namespace tpkit::detail
