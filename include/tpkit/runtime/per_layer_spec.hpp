#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "tpkit/layers/per_layer_inputs.hpp"
#include "tpkit/runtime/layer_specs.hpp"

namespace tpkit {

/// The sizes of a decoder's per-layer embeddings, whose tensors have Gemma 4's names.
struct PerLayerSpec {
  /// Of a block's input; 0 if the model has none. Usually `hidden_size_per_layer_input`.
  Index width = 0;
  Index vocabulary = 0;  ///< The rows of the table. Usually `vocab_size_per_layer_input`.
  Activation activation = Activation::gelu_tanh;  ///< Of each block's gate.

  /// Reads the weights that make the inputs of `blocks` blocks. `source` is under the decoder's
  /// prefix.
  PerLayerEmbeddingWeights embedding_weights(const WeightSource& source, Index hidden, Index blocks,
                                             const NormSpec& norm,
                                             std::optional<Index> padding_id) const {
    const std::string table = "embed_tokens_per_layer";
    const Shape shape{vocabulary, blocks * width};
    PerLayerEmbeddingWeights all{source.table(table, shape)};
    all.options = {std::sqrt(static_cast<float>(width)), padding_id,
                   source.embedding_adapters(table, shape)};
    all.projection = source.linear("per_layer_model_projection", {shape[1], hidden});
    all.norm = norm.weights(source, "per_layer_projection_norm", width);
    return all;
  }

  /// Reads the gate of one `block`.
  PerLayerGateWeights weights(const WeightSource& block, Index hidden) const {
    PerLayerGateWeights all{.gate = block.linear("per_layer_input_gate", {width, hidden}),
                            .activation = activation};
    all.out = block.linear("per_layer_projection", {hidden, width});
    return all;
  }
};

}  // namespace tpkit
