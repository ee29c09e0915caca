#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/runtime/weight_source.hpp"

// The names, sizes and options of the usual layers, as plain data. Each `weights` asks a source for
// the layer's tensors, and returns what the layer is built from.

namespace tpkit {

namespace detail {

/// The tensor `name` of `source`; absent if the name is empty.
inline NamedTensor named_tensor(const WeightSource& source, const std::string& name,
                                const Shape& shape) {
  return name.empty() ? NamedTensor{}
                      : NamedTensor{source.tensor(name, shape), source.full_name(name)};
}

/// `count` runs of `length`, with a gap of that length after each. The first is run number `first`.
inline Ranges every_other(Index first, Index count, Index length) {
  Ranges runs;
  for (Index run = first; run < 2 * count; run += 2)
    runs.push_back(Range{run, run + 1}.scaled(length));
  return runs;
}

}  // namespace detail

/// A kind of norm. The name and the width of each such layer are given to `weights`.
struct NormSpec {
  NormKind kind = NormKind::rms;  ///< An RMS norm, or a layer norm, which also subtracts the mean.
  /// Added to the mean square, under the root. Usually `rms_norm_eps` or `layer_norm_epsilon` in
  /// config.json.
  float epsilon = 1e-6F;
  bool bias = false;      ///< Whether the layer has a ".bias" as well as its ".weight".
  float gain_offset = 0;  ///< The gain is this plus the stored weight: 1 in Gemma, and otherwise 0.

  /// Asks `source` for `layer`.weight and any `layer`.bias, both [width]. `cut` tells the planner
  /// how tp splits these tensors.
  NormWeights weights(const WeightSource& source, const std::string& layer, Index width,
                      WeightCut cut = WeightCut::none) const {
    return {source.tensor(layer + ".weight", {width}, cut),
            bias ? source.tensor(layer + ".bias", {width}, cut) : Tensor{},
            epsilon,
            kind,
            source.full_name(layer),
            gain_offset};
  }

  /// `weights`, or nothing if the name `layer` is empty.
  std::optional<NormWeights> weights_if_named(const WeightSource& source, const std::string& layer,
                                              Index width) const {
    return layer.empty() ? std::nullopt : std::optional(weights(source, layer, width));
  }
};

/// The order of the weight rows in a fused QKV linear.
enum class QkvOrder : std::uint8_t {
  stacked,      ///< All of q, then all of k, then all of v, as in GPT-2 and Phi-3.
  interleaved,  ///< For each KV head in turn: the q heads that read it, then its k, then its v.
};

/// The names, sizes and options of a self-attention layer. Names are those within a block, without
/// the final ".weight". Where a field is "usually" some key, that is a key of transformers'
/// config.json.
struct AttentionSpec {
  Index heads = 0;  ///< The number of query heads. Usually `num_attention_heads`.
  /// The number of key and value heads, which must divide `heads`. It must be set, to `heads` if
  /// they are not grouped. Usually `num_key_value_heads`.
  Index kv_heads = 0;
  /// The width of one head. Usually `head_dim`, or else `hidden_size` / `num_attention_heads`.
  Index head_dim = 0;
  /// The names of the q, k and v projections, such as "self_attn.q_proj"; or the name of one fused
  /// linear that holds all three in some `order`, such as Phi-3's "self_attn.qkv_proj". With only
  /// the first two names, the k projection gives the values too.
  std::vector<std::string> qkv{};
  std::string out{};  ///< The name of the output projection, such as "self_attn.o_proj".
  /// Whether the `qkv` linears have biases. If not, a file that has one is refused. Usually
  /// `attention_bias`.
  bool qkv_bias = false;
  bool out_bias = false;  ///< Whether the `out` linear has a bias. Usually `attention_bias` too.
  /// The names of the norms of q and of k, such as "self_attn.q_norm" and "self_attn.k_norm", which
  /// apply before the rope. Empty if there are none.
  std::vector<std::string> head_norms{};
  /// The epsilon and gain offset of the `head_norms`, which must be RMS norms with no bias.
  NormSpec head_norm{};
  /// Whether each of the `head_norms` normalises all of a token's heads together, with a gain for
  /// each output of its linear, as in OLMo 2. If not, each head is normalised separately, and the
  /// heads share one gain of [head_dim], as in Qwen3.
  bool norms_span_heads = false;
  /// Multiplies the products of q and k before the softmax. If absent, 1 / sqrt(`head_dim`).
  std::optional<float> scale{};
  QkvOrder order = QkvOrder::stacked;  ///< The weight rows' order, if `qkv` is one linear.
  /// Whether the file holds these linears as [inputs, outputs], as GPT-2's Conv1D layers are. They
  /// can then be neither quantised nor trained.
  bool transposed = false;
  /// Whether the q projection follows each head with as many outputs for a gate, as in Qwen3.5. See
  /// `AttentionWeights::gate`.
  bool gated = false;
  std::string
      sinks{};  ///< The whole name of a tensor of sinks, such as "self_attn.sinks", or empty.
  float score_cap = 0;      ///< As in `AttentionOptions`. Usually `attn_logit_softcapping`.
  bool value_norm = false;  ///< Whether each head of v gets `head_norm` too, but with no gain.
  /// In a decoder: the number of an earlier block whose keys and values this layer reads, from the
  /// same cache. Its own k and v, and the norm of k, are then not read.
  std::optional<Index> keys_from{};

  /// Reads the layer's tensors from `source`. `width` is the hidden size. The result is not causal
  /// and has no window. Throws an InvalidArgument if the head sizes, or the numbers of names in
  /// `qkv` or `head_norms`, are invalid.
  AttentionWeights weights(const WeightSource& source, Index width) const {
    detail::require(heads >= 1 && kv_heads >= 1 && heads % kv_heads == 0 && head_dim >= 1,
                    "attention cannot have ", heads, " heads of ", head_dim, " over ", kv_heads,
                    " KV heads");
    detail::require(!qkv.empty() && qkv.size() <= 3,
                    "attention needs the names of 1 to 3 linears for q, k and v, got ", qkv.size());
    detail::require(
        qkv.size() > 1 || !(gated || keys_from),
        "attention with a gate or another block's keys cannot have q, k and v in one linear");
    detail::require(head_norms.empty() || head_norms.size() == 2,
                    "attention needs the names of 0 or 2 head norms, got ", head_norms.size());
    const auto norm = [&](std::size_t which, Index count, WeightCut cut) {
      if (head_norms.empty()) return NormWeights{};
      return norms_span_heads ? head_norm.weights(source, head_norms[which], count * head_dim, cut)
                              : head_norm.weights(source, head_norms[which], head_dim);
    };
    AttentionWeights all = inward_linears(source, width);
    all.out =
        source.linear(out, {width, heads * head_dim},
                      {.bias = out_bias, .inputs = WeightCut::heads, .transposed = transposed});
    all.head_dim = head_dim;
    all.q_norm = norm(0, heads, WeightCut::heads);
    all.scale = scale;
    all.sinks = detail::named_tensor(source, sinks, {heads});
    all.score_cap = score_cap;
    all.attends_in_bf16 = source.checkpoint().rounds_for_speed();
    if (!keys_from) {
      all.k_norm = norm(1, kv_heads, WeightCut::kv_heads);
      if (value_norm) all.value_epsilon = head_norm.epsilon;
      return all;
    }
    all.shared_kv_heads = kv_heads;
    // Published files still hold what such a layer would need for keys of its own.
    for (const std::vector<std::string>* names : {&qkv, &head_norms}) {
      for (std::size_t i = 1; i < names->size(); ++i)
        source.pass_over(source.full_name((*names)[i] + '.'));
    }
    return all;
  }

  /// Three lists: the outputs that are q, k and v, in a linear that holds all three in `order`.
  std::vector<Ranges> fused_rows() const {
    // The stacked order is the interleaved order with a single, wide KV head.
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
  /// Weights that have only q, k, v and the gate.
  AttentionWeights inward_linears(const WeightSource& source, Index width) const {
    const auto inward = [&](std::size_t which, Index count, WeightCut cut) {
      return source.linear(qkv[which], {count * head_dim, width},
                           {.bias = qkv_bias, .outputs = cut, .transposed = transposed});
    };
    AttentionWeights all;
    if (qkv.size() == 1) {
      const Linear fused = inward(0, heads + 2 * kv_heads, WeightCut::heads);
      const std::vector<Ranges> rows = fused_rows();
      all.q = {fused, rows[0]};
      all.k = {fused, rows[1]};
      all.v = {fused, rows[2]};
      return all;
    }
    all.q = inward(0, gated ? 2 * heads : heads, WeightCut::heads);
    if (gated) {
      all.gate = {all.q.whole(), detail::every_other(1, heads, head_dim)};
      all.q = {all.gate.whole(), detail::every_other(0, heads, head_dim)};
    }
    if (keys_from) return all;
    all.k = inward(1, kv_heads, WeightCut::kv_heads);
    if (qkv.size() == 3) all.v = inward(2, kv_heads, WeightCut::kv_heads);
    return all;
  }
};

/// The names, sizes and options of an MLP: `down(activation(gate(x)) * up(x))`, or with no gate
/// `down(activation(up(x)))`. Names are those within a block, without the final ".weight". Where a
/// field is "usually" some key, that is a key of transformers' config.json.
struct MlpSpec {
  /// The width between `up` and `down`, also where one linear holds both the gate and `up`. Usually
  /// `intermediate_size`.
  Index features = 0;
  /// The name of the linear whose result is activated, such as "mlp.gate_proj". Empty in a plain
  /// MLP. If it equals `up`, that one linear holds both, as Phi-3's "mlp.gate_up_proj" does.
  std::string gate{};
  std::string up{};    ///< The name of the up projection, such as "mlp.up_proj".
  std::string down{};  ///< The name of the down projection, such as "mlp.down_proj".
  /// Whether all the linears have biases. If not, a file that has one is refused. Usually
  /// `mlp_bias`.
  bool bias = false;
  Activation activation = Activation::silu;  ///< Usually `hidden_act`; see `read_activation`.
  /// In a linear that holds both the gate and `up`: whether the gate is the first half of its
  /// outputs, as in Phi-3.
  bool gate_first = true;
  /// Whether the file holds these linears as [inputs, outputs], as GPT-2's Conv1D layers are. They
  /// can then be neither quantised nor trained.
  bool transposed = false;
  SwigluClamp
      clamp{};  ///< By default there is none. gpt-oss's is `swiglu_limit` and `swiglu_alpha`.

  /// Reads the layer's tensors from `source`. `width` is the hidden size.
  MlpWeights weights(const WeightSource& source, Index width) const {
    const auto inward = [&](const std::string& layer, Index outputs) {
      return source.linear(
          layer, {outputs, width},
          {.bias = bias, .outputs = WeightCut::features, .transposed = transposed});
    };
    MlpWeights mlp{.activation = activation, .clamp = clamp};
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
