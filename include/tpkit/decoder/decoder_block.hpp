#pragma once

#include <array>
#include <memory>
#include <variant>
#include <vector>

#include "tpkit/decoder/block_spec.hpp"
#include "tpkit/layers/residual.hpp"

namespace tpkit {

/// A block's cached state: its mixer's, then its feed-forward layer's.
using BlockState = std::array<LayerState, 2>;

/// A rank's part of one block of a `Decoder`, with any sublayers.
template <Communicator Comm>
class DecoderBlock {
 public:
  /// Uploads this rank's part of the whole `weights`, on the mesh of `group`. Does not communicate.
  DecoderBlock(const ExpertGroup<Comm>& group, const BlockSpec::Weights& weights, DType dtype)
      : device_(group.mesh().device()),
        halves_{half_of(group, weights.mixer, dtype), half_of(group, weights.feed_forward, dtype)},
        scale_(weights.scale) {
    if (weights.last) halves_.push_back(half_of(group, *weights.last, dtype));
  }

  /// The layer of the first half.
  const Sublayer& mixer() const { return *halves_[0].layer; }
  /// The layer of the second half.
  const Sublayer& feed_forward() const { return *halves_[1].layer; }
  /// This rank's parameters of the norms and of the layers.
  Parameters parameters() const { return parameters_of(halves_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. All ranks must call it.
  ///
  /// In a decoding step, an `update` saves launches: the input is then `x` plus any tensor there,
  /// and the output is the result plus any tensor that is left there.
  Tensor forward(Tensor x, SublayerInputs inputs, BlockState* states = nullptr,
                 Tensor* update = nullptr) const {
    for (std::size_t i = 0; i < halves_.size(); ++i) {
      const Half& half = halves_[i];
      LayerState* state = states && i < states->size() ? &(*states)[i] : nullptr;
      const auto apply = [&](const Tensor& rows, const InputNorm* norm) {
        inputs.norm = norm;
        return half.layer->forward(rows, inputs, state);
      };
      if (update) {
        half.residual.step(x, *update, apply);
      } else {
        x = half.residual.forward(x, apply, half.layer->fuses_norm());
      }
      // Otherwise the cache would allow truncating a recurrent state, and give wrong results.
      detail::require(
          !state || state->recurrent.empty() || half.state == StateKind::recurrent,
          "a sublayer keeps a recurrent state, so its spec must say StateKind::recurrent");
      detail::require(!state || state->keys.length() == 0,
                      "a sublayer keeps keys, so its spec must say StateKind::keys");
    }
    if (update && scale_ != 1) x = add(device_, x, std::exchange(*update, {}));
    return detail::times(device_, x, scale_);
  }

 private:
  struct Half {
    detail::Residual<Comm> residual;
    std::shared_ptr<const Sublayer> layer;
    StateKind state;

    Parameters parameters() const { return residual.parameters_with(*layer); }
  };

  static Half half_of(const ExpertGroup<Comm>& group, const HalfBlockSpec::Weights& weights,
                      DType dtype) {
    return {detail::Residual(group.mesh(), weights.before, weights.after),
            build(group, weights.layer, dtype), weights.state};
  }

  static std::shared_ptr<const Sublayer> build(const ExpertGroup<Comm>& group,
                                               const SublayerWeights& weights, DType dtype) {
    if (const auto* attention = std::get_if<AttentionWeights>(&weights))
      return std::make_shared<detail::AttentionSublayer<Comm>>(group.mesh(), *attention, dtype);
    if (const auto* mlp = std::get_if<MlpWeights>(&weights))
      return std::make_shared<detail::MlpSublayer<Comm>>(group.mesh(), *mlp, dtype);
    if (const auto* experts = std::get_if<ExpertsWeights>(&weights))
      return std::make_shared<detail::ExpertsSublayer<Comm>>(group, *experts, dtype);
    if (const auto* delta = std::get_if<DeltaNetWeights>(&weights))
      return std::make_shared<detail::DeltaNetSublayer<Comm>>(group.mesh(), *delta, dtype);
    if (const auto* latent = std::get_if<LatentAttentionWeights>(&weights))
      return std::make_shared<detail::LatentSublayer<Comm>>(group.mesh(), *latent, dtype);
    if (const auto* gate = std::get_if<PerLayerGateWeights>(&weights))
      return std::make_shared<detail::PerLayerSublayer<Comm>>(group.mesh(), *gate, dtype);
    return std::get<CustomSpec::Weights>(weights)(&group.mesh(), dtype);
  }

  typename Comm::Device device_;
  std::vector<Half> halves_;
  float scale_;
};

}  // namespace tpkit
