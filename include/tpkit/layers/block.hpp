#pragma once

#include "tpkit/layers/attention.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/layers/norm.hpp"

namespace tpkit {

/// When listing the members in braces, name their types, as in `AttentionWeights{...}`: if a later
/// one throws, g++ 12 destroys bare nested braces twice.
struct BlockWeights {
  NormWeights attention_norm{};
  AttentionWeights attention{};
  NormWeights mlp_norm{};
  MlpWeights mlp{};
};

/// A diffusion transformer's adaptive norms and gates. Without them a block is an ordinary one.
struct BlockModulation {
  Modulation before_attention{};
  TaggedRows attention_gate{};
  Modulation before_mlp{};
  TaggedRows mlp_gate{};

  /// From an f32 table [tags, 6, width] of shift, scale and gate for the attention and then the
  /// MLP, and the `tags` of the rank's own tokens.
  static BlockModulation from_table(const Tensor& table, const Tensor& tags) {
    detail::require_shape(table, {table.size(0), 6, table.size(-1)}, "a block's modulation table");
    const auto part = [&](Index index) { return TaggedRows{table.select(1, index), tags}; };
    return {Modulation{part(0), part(1)}, part(2), Modulation{part(3), part(4)}, part(5)};
  }
};

/// x += attention(norm(x)), then x += mlp(norm(x)).
template <Communicator Comm>
class TransformerBlock {
 public:
  TransformerBlock(const Mesh<Comm>& mesh, const BlockWeights& weights, DType dtype = DType::f32)
      : device_(mesh.device()),
        attention_norm_(mesh, weights.attention_norm),
        attention_(mesh, weights.attention, dtype),
        mlp_norm_(mesh, weights.mlp_norm),
        mlp_(mesh, weights.mlp, dtype) {}

  const Attention<Comm>& attention() const { return attention_; }
  const Mlp<Comm>& mlp() const { return mlp_; }
  Parameters parameters() const {
    return parameters_of(attention_norm_, attention_, mlp_norm_, mlp_);
  }

  /// [batch, own tokens, width] -> the same. All ranks must call it.
  Tensor forward(Tensor x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 const BlockModulation& modulation = {}, KvCache* cache = nullptr) const {
    x = add(device_, x,
            attention_.forward(attention_norm_.forward(x, modulation.before_attention), tokens,
                               inputs, cache),
            modulation.attention_gate);
    return add(device_, x, mlp_.forward(mlp_norm_.forward(x, modulation.before_mlp), tokens),
               modulation.mlp_gate);
  }

 private:
  typename Comm::Device device_;
  Norm<Comm> attention_norm_;
  Attention<Comm> attention_;
  Norm<Comm> mlp_norm_;
  Mlp<Comm> mlp_;
};

}  // namespace tpkit
