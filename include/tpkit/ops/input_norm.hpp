#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tpkit/ops/linear.hpp"
#include "tpkit/ops/norm.hpp"

// A norm that is left to the linears after it, so that a device can quantise their input as it
// normalises, and never write the normalised rows.

namespace tpkit {

/// Optional: a device whose `quantize_normed(x, norm, modulation, layer)` gives, in one pass, what
/// `layer` would quantise `normalize(x, norm, modulation)` to, or nothing if it declines. The layer
/// neither scales nor rotates its input.
template <class D>
concept NormFusingDevice =
    FusingDevice<D> && requires(const D device, const Tensor& x, const NormWeights& norm,
                                const Modulation& modulation, const Linear& layer) {
      {
        device.quantize_normed(x, norm, modulation, layer)
      } -> std::same_as<std::optional<AnyMatrix>>;
    };

/// The `normalize` that a layer is to apply to its input first.
struct InputNorm {
  NormWeights weights;      ///< In f32 on the device.
  Modulation modulation{};  ///< Optional; it follows the norm.
};

namespace detail {

/// `norm` for some `tokens` of those that it covers.
template <Device D>
InputNorm of_tokens(const D& device, InputNorm norm, Range tokens) {
  for (TaggedRows* rows : {&norm.modulation.shift, &norm.modulation.scale}) {
    if (*rows) rows->tags = contiguous(device, rows->tags.slice(-1, tokens));
  }
  return norm;
}

/// The outputs of `layers` for `x` after `norm`, or none if the norm needs a pass of its own. They
/// have no adapters, and do not rotate their input.
template <NormFusingDevice D>
Tensors apply_normed(const D& device, const Tensor& x, const InputNorm& norm,
                     std::span<const Linear> layers) {
  if (!share_input(x, layers) || x.size(-1) != layers[0].in_features()) return {};
  const std::optional<AnyMatrix> input =
      device.quantize_normed(x, norm.weights, norm.modulation, layers[0]);
  if (!input) return {};
  Tensors results;
  std::vector<WeightedOutput> outputs;
  for (const Linear& layer : layers) {
    results.push_back(device.empty(x.shape().with(-1, layer.out_features()), x.dtype()));
    outputs.push_back({results.back().flatten(0, -2), weight_of(layer), layer.bias});
  }
  device.matmul_each(*input, outputs, /*int8*/ false);
  return results;
}

}  // namespace detail
}  // namespace tpkit
