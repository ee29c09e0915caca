#pragma once

#include <concepts>
#include <optional>
#include <utility>

#include "tpkit/layers/attention.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/layers/residual.hpp"

namespace tpkit {

/// A whole block of the usual kind, on the host.
///
/// When listing the members in braces, name their types, as in `AttentionWeights{...}`: if a later
/// one throws, g++ 12 destroys bare nested braces twice.
struct BlockWeights {
  NormWeights attention_norm{};  ///< Normalises the attention's input.
  AttentionWeights attention{};  ///< The block's first half.
  NormWeights mlp_norm{};        ///< Normalises the MLP's input.
  MlpWeights mlp{};              ///< The block's second half.
};

/// A diffusion transformer's adaptive norms and gates. Without them a block is an ordinary one.
struct BlockModulation {
  Modulation before_attention{};  ///< Shifts and scales the attention's normalised input.
  TaggedRows attention_gate{};    ///< Multiplies the attention's result before it is added.
  Modulation before_mlp{};        ///< Shifts and scales the MLP's normalised input.
  TaggedRows mlp_gate{};          ///< Multiplies the MLP's result before it is added.

  /// Views an f32 `table` [tags, 6, width] of shift, scale and gate for the attention and then for
  /// the MLP. `tags` gives the table's row for each of the rank's own tokens.
  static BlockModulation from_table(const Tensor& table, const Tensor& tags) {
    detail::require_shape(table, {table.size(0), 6, table.size(-1)}, "a block's modulation table");
    const auto part = [&](Index index) { return TaggedRows{table.select(1, index), tags}; };
    return {Modulation{part(0), part(1)}, part(2), Modulation{part(3), part(4)}, part(5)};
  }
};

/// The norms around a block's two halves. An absent norm is the identity.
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
      : first_half_(mesh, norms.before_attention, norms.after_attention),
        second_half_(mesh, norms.before_mlp, norms.after_mlp),
        attention_(std::move(attention)),
        mlp_(std::move(mlp)) {}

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
    return parameters_of(first_half_.parameters_with(attention_),
                         second_half_.parameters_with(mlp_));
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
    return half(first_half_, attention_, modulation.before_attention, modulation.attention_gate, x,
                tokens, inputs, cache);
  }

  /// Returns x + mlp(norm(x)): the second half of `forward`. Any `extra` arguments go to the MLP's
  /// `forward`.
  template <class... Extra>
  Tensor feed_forward(const Tensor& x, const TokenShare& tokens,
                      const BlockModulation& modulation = {}, const Extra&... extra) const {
    return half(second_half_, mlp_, modulation.before_mlp, modulation.mlp_gate, x, tokens,
                extra...);
  }

 private:
  template <class Layer, class... Rest>
  static Tensor half(const detail::Residual<Comm>& residual, const Layer& layer,
                     const Modulation& by, const TaggedRows& gate, const Tensor& x,
                     const Rest&... rest) {
    constexpr bool fuses = std::same_as<Layer, Attention<Comm>> || std::same_as<Layer, Mlp<Comm>>;
    const auto apply = [&](const Tensor& rows, [[maybe_unused]] const InputNorm* norm) {
      if constexpr (fuses) {
        return layer.forward(rows, rest..., norm);
      } else {
        return layer.forward(rows, rest...);
      }
    };
    return residual.forward(x, apply, fuses, by, gate);
  }

  detail::Residual<Comm> first_half_;
  detail::Residual<Comm> second_half_;
  Mixing attention_;
  Feeding mlp_;
};

}  // namespace tpkit
