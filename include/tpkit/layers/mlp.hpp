#pragma once

#include <vector>

#include "tpkit/layers/linear.hpp"

namespace tpkit {

struct MlpWeights {
  LinearPart gate{};  ///< Absent in a plain MLP.
  LinearPart up{};
  Linear down{};
  Activation activation = Activation::silu;
};

/// down(activation(gate(x)) * up(x)), or down(activation(up(x))), with the inner width cut over tp.
template <Communicator Comm>
class Mlp {
 public:
  Mlp(const Mesh<Comm>& mesh, const MlpWeights& weights, DType dtype = DType::f32)
      : device_(mesh.device()),
        activation_(weights.activation),
        down_(mesh, weights.down, dtype),
        up_(mesh, inner_parts(weights, down_.inputs()), dtype) {}

  /// This rank's part of the inner width.
  Range features() const { return down_.inputs(); }
  Parameters parameters() const { return parameters_of(up_, down_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens) const {
    Tensors inner = up_.forward(x, tokens);
    inner = {activate(device_, inner[0], activation_, inner.size() == 2 ? inner[1] : Tensor{})};
    return down_.forward(inner[0], tokens);
  }

 private:
  using Parts = std::vector<typename ColumnParallelLinear<Comm>::Part>;

  static Parts inner_parts(const MlpWeights& weights, Range features) {
    detail::require(static_cast<bool>(weights.up), "an MLP needs an up projection");
    Parts parts;
    if (weights.gate) parts.push_back({weights.gate, features});
    parts.push_back({weights.up, features});
    for (const auto& part : parts) {
      detail::require(part.whole.out_features() == weights.down.in_features(), "an MLP widens to ",
                      part.whole.out_features(), " features but narrows from ",
                      weights.down.in_features());
    }
    return parts;
  }

  typename Comm::Device device_;
  Activation activation_;
  RowParallelLinear<Comm> down_;
  ColumnParallelLinear<Comm> up_;
};

}  // namespace tpkit
