#pragma once

#include <concepts>
#include <optional>
#include <utility>

#include "tpkit/layers/attention.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/layers/norm.hpp"

namespace tpkit {

/// A whole block of the usual kind, on the host.
///
/// When listing the members in braces, name their types, as in `AttentionWeights{...}`: if a later
/// one throws, g++ 12 destroys bare nested braces twice.
struct BlockWeights {
  NormWeights attention_norm{};  ///< Of the attention's input.
  AttentionWeights attention{};  ///< The block's first half.
  NormWeights mlp_norm{};        ///< Of the MLP's input.
  MlpWeights mlp{};              ///< The block's second half.
};

/// A diffusion transformer's adaptive norms and gates. Without them a block is an ordinary one.
struct BlockModulation {
  Modulation before_attention{};  ///< Shifts and scales the attention's normalised input.
  TaggedRows attention_gate{};    ///< Multiplies the attention's result before it is added.
  Modulation before_mlp{};        ///< Shifts and scales the MLP's normalised input.
  TaggedRows mlp_gate{};          ///< Multiplies the MLP's result before it is added.

  /// Views an f32 `table` [tags, 6, width] of shift, scale and gate for the attention and then for
  /// the MLP. `tags` says which of its rows each of the rank's own tokens takes.
  static BlockModulation from_table(const Tensor& table, const Tensor& tags) {
    detail::require_shape(table, {table.size(0), 6, table.size(-1)}, "a block's modulation table");
    const auto part = [&](Index index) { return TaggedRows{table.select(1, index), tags}; };
    return {Modulation{part(0), part(1)}, part(2), Modulation{part(3), part(4)}, part(5)};
  }
};

/// The norms around a block's two halves. An absent one leaves its rows as they are.
struct BlockNorms {
  std::optional<NormWeights> before_attention{};  ///< Of the attention's input.
  std::optional<NormWeights> after_attention{};  ///< Of the attention's result, before it is added.
  std::optional<NormWeights> before_mlp{};       ///< Of the MLP's input.
  std::optional<NormWeights> after_mlp{};        ///< Of the MLP's result, before it is added.
};

/// A layer that mixes a block's tokens, as `Attention` does. Its input and output are [batch, own
/// tokens, width].
template <class Layer>
concept Mixer = requires(const Layer layer, const Tensor& x, const TokenShare& tokens,
                         const AttentionInputs& inputs, KvCache* cache) {
  { layer.forward(x, tokens, inputs, cache) } -> std::same_as<Tensor>;
  { layer.parameters() } -> std::same_as<Parameters>;
};

/// A layer that works on each token alone, as `Mlp` does. Its input and output are [batch, own
/// tokens, width].
template <class Layer>
concept FeedForward = requires(const Layer layer, const Tensor& x, const TokenShare& tokens) {
  { layer.forward(x, tokens) } -> std::same_as<Tensor>;
  { layer.parameters() } -> std::same_as<Parameters>;
};

/// x += attention(norm(x)), then x += mlp(norm(x)), with any layers in those two places. The
/// functions that take `x` take and return [batch, own tokens, width], and all ranks must call
/// them.
template <Communicator Comm, Mixer Mixing = Attention<Comm>, FeedForward Feeding = Mlp<Comm>>
class TransformerBlock {
 public:
  /// Takes over two layers built on `mesh`, and uploads the `norms`. Does not communicate.
  TransformerBlock(const Mesh<Comm>& mesh, const BlockNorms& norms, Mixing attention, Feeding mlp)
      : device_(mesh.device()),
        before_attention_(norm_of(mesh, norms.before_attention)),
        attention_(std::move(attention)),
        after_attention_(norm_of(mesh, norms.after_attention)),
        before_mlp_(norm_of(mesh, norms.before_mlp)),
        mlp_(std::move(mlp)),
        after_mlp_(norm_of(mesh, norms.after_mlp)) {}

  /// Builds both layers from the whole `weights`, with a norm before each. `dtype` is the
  /// activations' type. Does not communicate.
  TransformerBlock(const Mesh<Comm>& mesh, const BlockWeights& weights, DType dtype = DType::f32)
      : TransformerBlock(
            mesh,
            BlockNorms{.before_attention = weights.attention_norm, .before_mlp = weights.mlp_norm},
            Mixing(mesh, weights.attention, dtype), Feeding(mesh, weights.mlp, dtype)) {}

  /// The layer of the first half.
  const Mixing& attention() const { return attention_; }
  /// The layer of the second half.
  const Feeding& mlp() const { return mlp_; }
  /// This rank's parameters of the norms and of both layers.
  Parameters parameters() const {
    return parameters_of(before_attention_, attention_, after_attention_, before_mlp_, mlp_,
                         after_mlp_);
  }

  /// Applies `mix` and then `feed_forward`. `inputs` and `cache` go to the attention. All ranks
  /// must call it.
  Tensor forward(Tensor x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 const BlockModulation& modulation = {}, KvCache* cache = nullptr) const {
    x = mix(x, tokens, inputs, modulation, cache);
    return feed_forward(x, tokens, modulation);
  }

  /// Returns x + attention(norm(x)): the first half of `forward`, for a model that does more
  /// between the halves.
  Tensor mix(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
             const BlockModulation& modulation = {}, KvCache* cache = nullptr) const {
    const Tensor update = after_norm(attention_, before_attention_, modulation.before_attention, x,
                                     tokens, inputs, cache);
    return add(device_, x, normed(after_attention_, update), modulation.attention_gate);
  }

  /// Returns x + mlp(norm(x)): the second half of `forward`. Any `extra` arguments go to the MLP's
  /// `forward`.
  template <class... Extra>
  Tensor feed_forward(const Tensor& x, const TokenShare& tokens,
                      const BlockModulation& modulation = {}, const Extra&... extra) const {
    const Tensor update = after_norm(mlp_, before_mlp_, modulation.before_mlp, x, tokens, extra...);
    return add(device_, x, normed(after_mlp_, update), modulation.mlp_gate);
  }

 private:
  using OptionalNorm = std::optional<Norm<Comm>>;

  static OptionalNorm norm_of(const Mesh<Comm>& mesh, const std::optional<NormWeights>& weights) {
    return weights ? OptionalNorm(std::in_place, mesh, *weights) : std::nullopt;
  }

  static Tensor normed(const OptionalNorm& norm, const Tensor& x, const Modulation& by = {}) {
    detail::require(norm || (!by.shift && !by.scale),
                    "a block cannot modulate a norm that it lacks");
    return norm ? norm->forward(x, by) : x;
  }

  /// `layer.forward(normed(x), rest...)`. tpkit's own layers are left to apply the norm, if the
  /// device can make something of that.
  template <class Layer, class... Rest>
  static Tensor after_norm(const Layer& layer, const OptionalNorm& norm, const Modulation& by,
                           const Tensor& x, const Rest&... rest) {
    if constexpr (NormFusingDevice<typename Comm::Device> &&
                  (std::same_as<Layer, Attention<Comm>> || std::same_as<Layer, Mlp<Comm>>)) {
      if (norm && !detail::recording_of(x)) {
        const InputNorm first{norm->weights(x), by};
        return layer.forward(x, rest..., &first);
      }
    }
    return layer.forward(normed(norm, x, by), rest...);
  }

  typename Comm::Device device_;
  OptionalNorm before_attention_;
  Mixing attention_;
  OptionalNorm after_attention_;
  OptionalNorm before_mlp_;
  Feeding mlp_;
  OptionalNorm after_mlp_;
};

}  // namespace tpkit
