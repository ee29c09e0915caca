#pragma once

#include <memory>
#include <span>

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

/// [rows, inputs] -> [rows, outputs], where the `groups` cover the rows of `x` in order. Each may
/// have its own weight format.
template <Device D>
Tensor grouped_linear(const D& device, const Tensor& x, std::span<const LinearGroup> groups,
                      Index outputs, const ExactBackward& exact = {}) {
  const auto is_plain = [](const LinearGroup& group) {
    return group.layer.adapters.empty() && !group.fp8;
  };
  const bool in_place =
      groups.empty() || (!recording_of(x) && std::ranges::all_of(groups, is_plain));
  const Tensor out = in_place ? device.empty({x.size(0), outputs}, x.dtype()) : Tensor{};
  Tensors parts;
  for (const LinearGroup& group : groups) {
    const Linear& layer = group.layer;
    const Tensor rows = x.slice(0, group.rows);
    const auto agree = [&](const Tensor& own) { return group.largest ? group.largest : own; };
    if (in_place) {
      const MatmulOutput only{out.slice(0, group.rows), layer.weight, layer.bias};
      round_and_multiply(device, transformed_input(device, rows, layer), layer, {&only, 1}, agree);
    } else {
      parts.push_back(apply_linear(device, rows, layer, x.dtype(), agree, group.fp8, {}, exact));
    }
  }
  return in_place ? out : concatenate(device, parts, 0);
}

}  // namespace tpkit::detail
