#pragma once

#include <cmath>
#include <numbers>

#include "tpkit/layers/norm.hpp"
#include "tpkit/layers/vocabulary.hpp"

// Per-layer embeddings, as in Gemma 4's small sizes: each token has a short vector for each block.

namespace tpkit {

/// The whole weights that make every block's per-layer input, on the host.
struct PerLayerEmbeddingWeights {
  Linear table{};              ///< [vocabulary, blocks * width], which may be packed.
  EmbeddingOptions options{};  ///< Of the table.
  Linear projection{};         ///< [blocks * width, hidden]
  NormWeights norm{};          ///< [width]
};

/// (table(id) + norm(projection(x) / sqrt(hidden))) / sqrt(2) for each token and block, where x is
/// the token's embedding. tp divides the table's vocabulary.
template <Communicator Comm>
class PerLayerEmbedding {
 public:
  /// Uploads this rank's part of the whole `weights`. Does not communicate.
  PerLayerEmbedding(const Mesh<Comm>& mesh, const PerLayerEmbeddingWeights& weights,
                    DType dtype = DType::f32)
      : device_(mesh.device()),
        width_(weights.norm.weight.count()),
        table_(mesh, weights.table, dtype, weights.options),
        projection_(mesh, weights.projection, dtype),
        norm_(mesh, weights.norm) {}

  /// This rank's rows of the table, the projection and the norm.
  Parameters parameters() const { return parameters_of(table_, projection_, norm_); }

  /// `ids` is [batch, tokens] on the host, and `x` [batch, own tokens, hidden]. Returns [batch, own
  /// tokens, blocks, width]. All ranks must call it.
  Tensor forward(const Tensor& ids, const Tensor& x, const TokenShare& tokens) const {
    const Shape blocks{projection_.out_features() / width_, width_};
    const Tensor projected = detail::times(device_, projection_.forward(x, tokens),
                                           1 / std::sqrt(static_cast<float>(x.size(-1))));
    const Tensor looked_up = table_.forward(ids, tokens, Tape::of(x));
    const Tensor both = add(device_, norm_.forward(projected.unflatten(-1, blocks)),
                            looked_up.unflatten(-1, blocks));
    return detail::times(device_, both, 1 / std::numbers::sqrt2_v<float>);
  }

 private:
  typename Comm::Device device_;
  Index width_;
  VocabParallelEmbedding<Comm> table_;
  ReplicatedLinear<Comm> projection_;
  Norm<Comm> norm_;
};

/// The whole weights by which a block takes in its per-layer input, on the host.
struct PerLayerGateWeights {
  Linear gate{};                                  ///< [width, hidden]
  Linear out{};                                   ///< [hidden, width]
  Activation activation = Activation::gelu_tanh;  ///< Applied to the gate's outputs.
};

/// out(activation(gate(x)) * the block's per-layer input). Every rank holds the small linears
/// whole.
template <Communicator Comm>
class PerLayerGate {
 public:
  /// Uploads the `weights`. Does not communicate.
  PerLayerGate(const Mesh<Comm>& mesh, const PerLayerGateWeights& weights, DType dtype = DType::f32)
      : device_(mesh.device()),
        gate_(mesh, weights.gate, dtype),
        out_(mesh, weights.out, dtype),
        activation_(weights.activation) {}

  /// Those of both linears.
  Parameters parameters() const { return parameters_of(gate_, out_); }

  /// [batch, own tokens, hidden] -> the same, with the block's `input` [batch, own tokens, width].
  Tensor forward(const Tensor& x, const Tensor& input, const TokenShare& tokens) const {
    detail::require(static_cast<bool>(input),
                    "a block has a per-layer gate, but the model has no per-layer embedding");
    return out_.forward(activate(device_, gate_.forward(x, tokens), activation_, input), tokens);
  }

 private:
  typename Comm::Device device_;
  ReplicatedLinear<Comm> gate_;
  ReplicatedLinear<Comm> out_;
  Activation activation_;
};

}  // namespace tpkit
