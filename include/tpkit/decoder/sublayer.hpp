#pragma once

#include "tpkit/layers/delta_net.hpp"
#include "tpkit/layers/experts.hpp"
#include "tpkit/layers/latent_attention.hpp"
#include "tpkit/layers/per_layer_inputs.hpp"
#include "tpkit/runtime/rank_share.hpp"

namespace tpkit {

/// What a layer caches about earlier tokens while a decoder generates.
enum class StateKind : std::uint8_t {
  none,       ///< Nothing: it treats each token alone.
  keys,       ///< Keys and values for each token, so the state can be truncated.
  recurrent,  ///< A summary of all the tokens so far, which can be saved but not truncated.
  latents,    ///< Like `keys`, but one for all heads, as `LatentAttention` caches them.
};

/// The cached state of one layer on one rank. A `SequenceCache` owns it.
struct LayerState {
  KvCache keys{};  ///< For `StateKind::keys`. Pass it to `parallel_attention`.
  /// For `StateKind::recurrent`: the state of each of the pass's sequences, which is empty at first
  /// and the layer's to fill. Forks share these tensors, so replace them and never write to them.
  std::vector<Tensors> recurrent{};
};

/// What a decoder's pass tells a layer, besides its input.
struct SublayerInputs {
  TokenShare tokens{};  ///< Which of the pass's tokens this rank holds.
  /// Where each sequence lies among the pass's tokens, with the batch items end to end. There is no
  /// padding. A mixer must not let one sequence see another.
  Ranges sequences{};
  AttentionInputs attention{};      ///< The block's rotary embedding, and the sequences' starts.
  RouterObserver observer{};        ///< Set if a load-balancing loss wants to see the routers.
  const InputNorm* norm = nullptr;  ///< If set, a layer that `fuses_norm` must apply it first.
  Tensor per_layer_input{};  ///< The block's, [batch, own tokens, width], if the model has such
                             ///< inputs.
};

/// The mixer or the feed-forward layer of a decoder's block: attention, an MLP, experts, or one of
/// your own. The block adds the norms and the residual.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  /// [batch, own tokens, width] -> [batch, own tokens, width]. With a `state`, the tokens follow
  /// the cached ones, and the layer must add them to the state. All ranks must call it.
  virtual Tensor forward(const Tensor& x, const SublayerInputs& inputs,
                         LayerState* state) const = 0;
  /// This rank's parts of the weights that can be trained.
  virtual Parameters parameters() const = 0;
  /// Records in `share` the heads, features or experts that this rank holds, for reports.
  virtual void describe(RankShare& /*share*/) const {}
  /// Whether `forward` can apply the input norm itself, which saves a GPU one pass over the data.
  virtual bool fuses_norm() const { return false; }
};

namespace detail {

template <Communicator Comm>
struct AttentionSublayer final : Sublayer {
  AttentionSublayer(const Mesh<Comm>& mesh, const AttentionWeights& weights, DType dtype)
      : layer(mesh, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* state) const override {
    return layer.forward(x, in.tokens, in.attention, state ? &state->keys : nullptr, in.norm);
  }
  Parameters parameters() const override { return layer.parameters(); }
  void describe(RankShare& share) const override { share.heads = layer.heads(); }
  bool fuses_norm() const override { return true; }

  Attention<Comm> layer;
};

template <Communicator Comm>
struct LatentSublayer final : Sublayer {
  LatentSublayer(const Mesh<Comm>& mesh, const LatentAttentionWeights& weights, DType dtype)
      : layer(mesh, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* state) const override {
    return layer.forward(x, in.tokens, in.attention, state ? &state->keys : nullptr);
  }
  Parameters parameters() const override { return layer.parameters(); }
  void describe(RankShare& share) const override { share.heads = layer.heads(); }

  LatentAttention<Comm> layer;
};

template <Communicator Comm>
struct DeltaNetSublayer final : Sublayer {
  DeltaNetSublayer(const Mesh<Comm>& mesh, const DeltaNetWeights& weights, DType dtype)
      : layer(mesh, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* state) const override {
    return layer.forward(x, in.tokens, in.sequences, state ? &state->recurrent : nullptr, in.norm);
  }
  Parameters parameters() const override { return layer.parameters(); }
  void describe(RankShare& share) const override { share.heads = layer.heads(); }
  bool fuses_norm() const override { return true; }

  DeltaNet<Comm> layer;
};

template <Communicator Comm>
struct PerLayerSublayer final : Sublayer {
  PerLayerSublayer(const Mesh<Comm>& mesh, const PerLayerGateWeights& weights, DType dtype)
      : layer(mesh, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* /*state*/) const override {
    return layer.forward(x, in.per_layer_input, in.tokens);
  }
  Parameters parameters() const override { return layer.parameters(); }

  PerLayerGate<Comm> layer;
};

template <Communicator Comm>
struct MlpSublayer final : Sublayer {
  MlpSublayer(const Mesh<Comm>& mesh, const MlpWeights& weights, DType dtype)
      : layer(mesh, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* /*state*/) const override {
    return layer.forward(x, in.tokens, in.norm);
  }
  Parameters parameters() const override { return layer.parameters(); }
  void describe(RankShare& share) const override { share.features = layer.features(); }
  bool fuses_norm() const override { return true; }

  Mlp<Comm> layer;
};

template <Communicator Comm>
struct ExpertsSublayer final : Sublayer {
  ExpertsSublayer(const ExpertGroup<Comm>& group, const ExpertsWeights& weights, DType dtype)
      : layer(group, weights, dtype) {}
  Tensor forward(const Tensor& x, const SublayerInputs& in, LayerState* /*state*/) const override {
    return layer.forward(x, in.tokens, in.observer);
  }
  Parameters parameters() const override { return layer.parameters(); }
  void describe(RankShare& share) const override {
    share.experts = layer.own_experts();
    if (share.features.empty()) share.features = layer.shared_features();
  }

  Experts<Comm> layer;
};

}  // namespace detail
}  // namespace tpkit
