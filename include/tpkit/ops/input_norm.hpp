#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tpkit/ops/linear.hpp"
#include "tpkit/ops/norm.hpp"

// A norm fused into the linears after it, so that a device can quantise their input as it
// normalises, and never write the normalised activations.

namespace tpkit {

/// The `normalize` that a layer is to apply to its input first.
struct InputNorm {
  NormWeights weights;      ///< In f32 on the device.
  Modulation modulation{};  ///< Optional; it follows the norm.
};

namespace detail {

/// `norm` restricted to the range `tokens` of its input.
template <Device D>
InputNorm of_tokens(const D& device, InputNorm norm, Range tokens) {
  for (TaggedRows* rows : {&norm.modulation.shift, &norm.modulation.scale}) {
    if (*rows) rows->tags = contiguous(device, rows->tags.slice(-1, tokens));
  }
  return norm;
}

/// The outputs of `layers` for `x` after `norm`, or none if the norm needs a pass of its own. The
/// device has `Capabilities::fused_norm`, and the layers have no adapters and no input rotation.
template <Device D>
Tensors apply_normed(const D& device, const Tensor& x, const InputNorm& norm,
                     std::span<const Linear> layers) {
  if (!share_input(x, layers) || x.size(-1) != layers[0].in_features()) return {};
  const std::optional<Matrix> input =
      device.quantize_normed(x, norm.weights, norm.modulation, layers[0]);
  if (!input) return {};
  Tensors results;
  std::vector<MatmulOutput> outputs;
  for (const Linear& layer : layers) {
    results.push_back(device.empty(x.shape().with(-1, layer.out_features()), x.dtype()));
    outputs.push_back({results.back().flatten(0, -2), layer.weight, layer.bias});
  }
  device.matmul(MatmulProblem{*input, outputs, x.dtype()});
  return results;
}

}  // namespace detail
}  // namespace tpkit
