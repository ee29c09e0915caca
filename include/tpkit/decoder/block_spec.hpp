#pragma once

#include <any>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "tpkit/decoder/sublayer.hpp"
#include "tpkit/runtime/experts_spec.hpp"
#include "tpkit/runtime/mixer_specs.hpp"
#include "tpkit/runtime/per_layer_spec.hpp"
#include "tpkit/runtime/rope.hpp"

// One block of a decoder, as plain data.

namespace tpkit {

/// A block's attention window and rotary position embedding.
struct AttentionSpan {
  /// The most keys that a query sees, its own included; 0 for all earlier ones. Usually
  /// `sliding_window`.
  Index window = 0;
  /// Rotates q and k by position; see `read_rope`. The default rotates nothing, so a family with a
  /// rope must set it.
  Rope rope{};
};

/// The spec of a `Sublayer` of your own, as `custom_sublayer` makes it.
struct CustomSpec {
  /// Holds the layer's whole weights, and builds a rank's part. `mesh` is a `const Mesh<Comm>*`.
  using Weights = std::function<std::shared_ptr<const Sublayer>(const std::any& mesh, DType dtype)>;

  /// Reads the layer's tensors from the block's `source`. `width` is the hidden size.
  std::function<Weights(const WeightSource& source, Index width)> weights;
  StateKind state;  ///< What the layer keeps in its `LayerState`.
};

/// Lets a `BlockSpec` hold your `Layer`, a `Sublayer` that caches the given kind of `state`. As
/// with tpkit's own layers, `spec.weights(source, width)` reads the layer's tensors, and
/// `Layer<Comm>(mesh, weights, dtype)` builds a rank's part.
template <template <class> class Layer, Communicator Comm, class Spec>
CustomSpec custom_sublayer(const Spec& spec, StateKind state) {
  const auto weights = [spec](const WeightSource& source, Index width) -> CustomSpec::Weights {
    return [whole = spec.weights(source, width)](const std::any& any, DType dtype) {
      const auto* mesh = std::any_cast<const Mesh<Comm>*>(&any);
      detail::require(
          mesh != nullptr,
          "a custom sublayer was made for another type of communicator than the mesh has");
      return std::make_shared<const Layer<Comm>>(**mesh, whole, dtype);
    };
  };
  return {weights, state};
}

/// The description of either layer of a block.
using SublayerSpec = std::variant<AttentionSpec, MlpSpec, ExpertsSpec, CustomSpec, DeltaNetSpec,
                                  LatentAttentionSpec, PerLayerSpec>;
/// What a `SublayerSpec` reads: whole weights on the host.
using SublayerWeights =
    std::variant<AttentionWeights, MlpWeights, ExpertsWeights, CustomSpec::Weights, DeltaNetWeights,
                 LatentAttentionWeights, PerLayerGateWeights>;

/// Half of a block: x += after(layer(before(x))).
struct HalfBlockSpec {
  /// What a `HalfBlockSpec` reads.
  struct Weights {
    std::optional<NormWeights> before;  ///< Absent if there is no such norm.
    SublayerWeights layer;              ///< For attention: causal, with the block's window.
    std::optional<NormWeights> after;   ///< Absent if there is no such norm.
    StateKind state;                    ///< What the layer caches.
  };

  SublayerSpec layer{};  ///< The layer between the norms.
  std::string before{};  ///< The name of the norm of its input. Empty if there is none.
  std::string after{};   ///< The name of the norm of its result. Empty if there is none.

  /// The kind of state that the layer caches for earlier tokens.
  StateKind state() const {
    if (const auto* custom = std::get_if<CustomSpec>(&layer)) return custom->state;
    if (std::holds_alternative<DeltaNetSpec>(layer)) return StateKind::recurrent;
    if (std::holds_alternative<LatentAttentionSpec>(layer)) return StateKind::latents;
    return std::holds_alternative<AttentionSpec>(layer) ? StateKind::keys : StateKind::none;
  }

  /// Reads the tensors of the layer and its norms from a block's `source`. `norm` is the norm type.
  Weights weights(const WeightSource& source, Index width, const NormSpec& norm,
                  Index window) const {
    detail::require(window == 0 || state() != StateKind::latents,
                    "latent attention cannot have a window");
    const auto read = [&](const auto& spec) -> SublayerWeights {
      return spec.weights(source, width);
    };
    Weights all{norm.weights_if_named(source, before, width), std::visit(read, layer),
                norm.weights_if_named(source, after, width), state()};
    if (auto* attention = std::get_if<AttentionWeights>(&all.layer)) {
      attention->causal = true;
      attention->window = window;
    }
    return all;
  }
};

/// One block of a decoder: a token mixer, then a feed-forward layer.
struct BlockSpec {
  /// What a `BlockSpec` reads.
  struct Weights {
    HalfBlockSpec::Weights mixer;                  ///< Of the first half.
    HalfBlockSpec::Weights feed_forward;           ///< Of the second half.
    std::optional<HalfBlockSpec::Weights> last{};  ///< Absent if there is no third layer.
    float scale = 1;                               ///< Multiplies the block's output.
  };

  HalfBlockSpec mixer{};         ///< Usually attention.
  HalfBlockSpec feed_forward{};  ///< Usually an MLP or experts.
  NormSpec norm{};               ///< The kind of the block's norms.
  AttentionSpan span{};          ///< The window and the rope of the block's attention.
  /// An optional third layer, which keeps no state: usually the gate of a per-layer input.
  std::optional<HalfBlockSpec> last{};
  /// The whole name of a tensor of one element that multiplies the block's output, and is not
  /// trained: Gemma 4's "layer_scalar". Empty if there is none.
  std::string scale{};

  /// The earlier block whose keys this block's mixer reads, if any.
  std::optional<Index> keys_from() const {
    const auto* attention = std::get_if<AttentionSpec>(&mixer.layer);
    return attention ? attention->keys_from : std::nullopt;
  }

  /// Reads all the block's tensors from its `source`. `width` is the hidden size.
  Weights weights(const WeightSource& source, Index width) const {
    Weights all{mixer.weights(source, width, norm, span.window),
                feed_forward.weights(source, width, norm, span.window)};
    detail::require(!last || last->state() == StateKind::none,
                    "a block's third layer cannot keep a state");
    if (last) all.last = last->weights(source, width, norm, span.window);
    if (!scale.empty()) all.scale = to_values<float>(source.tensor(scale, {1}))[0];
    return all;
  }
};

}  // namespace tpkit
