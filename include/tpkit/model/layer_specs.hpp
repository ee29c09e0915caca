#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/model/weight_source.hpp"

// The names, sizes and options of the usual layers, as plain data. Each `weights` asks a source for
// the layer's tensors, and returns what the layer is built from.

namespace tpkit {

struct NormSpec {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-6F;
  bool bias = false;
  float gain_offset = 0;  ///< The gain is this plus the stored weight.

  NormWeights weights(const WeightSource& source, const std::string& layer, Index width,
                      WeightCut cut = WeightCut::none) const {
    return {source.tensor(layer + ".weight", {width}, cut),
            bias ? source.tensor(layer + ".bias", {width}, cut) : Tensor{},
            epsilon,
            kind,
            source.full_name(layer),
            gain_offset};
  }
};

/// The order of the rows of a linear that holds q, k and v.
enum class QkvOrder : std::uint8_t {
  stacked,      ///< All of q, then k, then v.
  interleaved,  ///< q, k and v of one KV head, then of the next.
};

struct AttentionSpec {
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  std::vector<std::string> qkv{};  ///< The three linears, or one that holds all three.
  std::string out{};
  bool qkv_bias = false;
  bool out_bias = false;
  std::vector<std::string> head_norms{};  ///< None, or the RMS norms of q and of k.
  NormSpec head_norm{};
  bool norms_span_heads = false;  ///< Or else they take each head alone.
  std::optional<float> scale{};   ///< 1 / sqrt(head_dim) by default.
  QkvOrder order = QkvOrder::stacked;
  bool transposed = false;  ///< See `LinearUse`.

  /// For tokens of `width` features. The result is not causal and has no window.
  AttentionWeights weights(const WeightSource& source, Index width) const {
    detail::require(heads >= 1 && kv_heads >= 1 && heads % kv_heads == 0 && head_dim >= 1,
                    "attention cannot have ", heads, " heads of ", head_dim, " over ", kv_heads,
                    " KV heads");
    detail::require(qkv.size() == 1 || qkv.size() == 3,
                    "attention needs the names of 1 or 3 linears for q, k and v, got ", qkv.size());
    detail::require(head_norms.empty() || head_norms.size() == 2,
                    "attention needs the names of 0 or 2 head norms, got ", head_norms.size());
    const auto inward = [&](std::size_t which, Index count, WeightCut cut) {
      return source.linear(qkv[which], {count * head_dim, width},
                           {.bias = qkv_bias, .outputs = cut, .transposed = transposed});
    };
    const auto norm = [&](std::size_t which, Index count, WeightCut cut) {
      if (head_norms.empty()) return NormWeights{};
      return norms_span_heads ? head_norm.weights(source, head_norms[which], count * head_dim, cut)
                              : head_norm.weights(source, head_norms[which], head_dim);
    };
    const std::vector<LinearPart> parts =
        qkv.size() == 1 ? parts_of(inward(0, heads + 2 * kv_heads, WeightCut::heads))
                        : std::vector<LinearPart>{inward(0, heads, WeightCut::heads),
                                                  inward(1, kv_heads, WeightCut::kv_heads),
                                                  inward(2, kv_heads, WeightCut::kv_heads)};
    return {.q = parts[0],
            .k = parts[1],
            .v = parts[2],
            .out = source.linear(
                out, {width, heads * head_dim},
                {.bias = out_bias, .inputs = WeightCut::heads, .transposed = transposed}),
            .head_dim = head_dim,
            .q_norm = norm(0, heads, WeightCut::heads),
            .k_norm = norm(1, kv_heads, WeightCut::kv_heads),
            .scale = scale};
  }

  /// The outputs that are q, those that are k and those that are v, in a linear that holds all.
  std::vector<Ranges> fused_rows() const {
    // Stacked, they lie as those of a single, wide KV head would.
    const Index groups = order == QkvOrder::stacked ? 1 : kv_heads;
    const Index q = heads / groups * head_dim;
    const Index kv = kv_heads / groups * head_dim;
    std::vector<Ranges> parts;
    for (const Range place : {Range{0, q}, {q, q + kv}, {q + kv, q + 2 * kv}}) {
      Ranges& rows = parts.emplace_back();
      for (Index group = 0; group < groups; ++group)
        rows.push_back(place.shifted(group * (q + 2 * kv)));
    }
    return parts;
  }

 private:
  std::vector<LinearPart> parts_of(const Linear& fused) const {
    std::vector<LinearPart> parts;
    for (const Ranges& rows : fused_rows()) parts.emplace_back(fused, rows);
    return parts;
  }
};

struct MlpSpec {
  Index features = 0;
  /// Empty in a plain MLP. If it is the same as `up`, that linear holds both.
  std::string gate{};
  std::string up{};
  std::string down{};
  bool bias = false;
  Activation activation = Activation::silu;
  bool gate_first = true;   ///< In a linear that holds both.
  bool transposed = false;  ///< See `LinearUse`.

  /// For tokens of `width` features.
  MlpWeights weights(const WeightSource& source, Index width) const {
    const auto inward = [&](const std::string& layer, Index outputs) {
      return source.linear(
          layer, {outputs, width},
          {.bias = bias, .outputs = WeightCut::features, .transposed = transposed});
    };
    MlpWeights mlp{.activation = activation};
    if (gate == up) {
      const std::vector<LinearPart> halves = unfuse(inward(up, 2 * features), {features, features});
      mlp.gate = halves[gate_first ? 0 : 1];
      mlp.up = halves[gate_first ? 1 : 0];
    } else {
      if (!gate.empty()) mlp.gate = inward(gate, features);
      mlp.up = inward(up, features);
    }
    mlp.down =
        source.linear(down, {width, features},
                      {.bias = bias, .inputs = WeightCut::features, .transposed = transposed});
    return mlp;
  }
};

}  // namespace tpkit
