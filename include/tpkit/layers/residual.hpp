#pragma once

#include <functional>
#include <optional>

#include "tpkit/layers/norm.hpp"
#include "tpkit/ops/input_norm.hpp"

namespace tpkit::detail {

/// Half of a block, without its layer: x + after(layer(before(x))). An absent norm changes nothing.
template <Communicator Comm>
class Residual {
 public:
  /// If the layer is given a `norm`, it must apply that to `x` first.
  using Layer = std::function<Tensor(const Tensor& x, const InputNorm* norm)>;

  Residual(const Mesh<Comm>& mesh, const std::optional<NormWeights>& before,
           const std::optional<NormWeights>& after)
      : device_(mesh.device()) {
    if (before) before_.emplace(mesh, *before);
    if (after) after_.emplace(mesh, *after);
  }

  /// The parameters of the norms and of `layer`, in the order of their use.
  Parameters parameters_with(const auto& layer) const {
    return parameters_of(before_, layer, after_);
  }

  /// With `fuses_norm`, the layer applies the first norm itself, if the device can fuse it.
  Tensor forward(const Tensor& x, const Layer& layer, bool fuses_norm, const Modulation& by = {},
                 const TaggedRows& gate = {}) const {
    require(before_ || (!by.shift && !by.scale), "a block cannot modulate a norm that it lacks");
    Tensor update;
    if (before_ && fuses_norm && capabilities_of<typename Comm::Device>.fused_norm &&
        !recording_of(x)) {
      const InputNorm norm{before_->weights(x), by};
      update = layer(x, &norm);
    } else {
      update = layer(before_ ? before_->forward(x, by) : x, nullptr);
    }
    return add(device_, x, after_ ? after_->forward(update) : update, gate);
  }

  /// `forward` of the sum of `x` and any `update`, for a few tokens and no tape. The result is left
  /// as such a sum, which the next half adds in the kernel of its norm.
  void step(Tensor& x, Tensor& update, const Layer& layer) const {
    Tensor normed;
    if (update && before_) {
      normed = add_and_normalize(device_, x, update, before_->weights(x));
    } else {
      if (update) x = add(device_, x, update);
      normed = before_ ? before_->forward(x) : x;
    }
    update = layer(normed, nullptr);
    if (after_) update = after_->forward(update);
  }

 private:
  typename Comm::Device device_;
  std::optional<Norm<Comm>> before_;
  std::optional<Norm<Comm>> after_;
};

}  // namespace tpkit::detail
