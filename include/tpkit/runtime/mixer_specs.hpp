#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "tpkit/layers/delta_net.hpp"
#include "tpkit/layers/latent_attention.hpp"
#include "tpkit/runtime/layer_specs.hpp"

// The specs of the mixers besides plain attention. Where a field is "usually" some key, that is a
// key of transformers' config.json.

namespace tpkit {

/// The sizes and options of a gated delta net. Under `layer` it has the linears "in_proj_qkv",
/// "in_proj_z", "in_proj_a", "in_proj_b" and "out_proj", and "conv1d", "A_log", "dt_bias" and
/// "norm".
struct DeltaNetSpec {
  Index heads = 0;      ///< The value heads. Usually `linear_num_value_heads`.
  Index key_heads = 0;  ///< They must divide `heads`. Usually `linear_num_key_heads`.
  Index key_dim = 0;    ///< The width of a key head. Usually `linear_key_head_dim`.
  Index value_dim = 0;  ///< The width of a value head. Usually `linear_value_head_dim`.
  Index taps = 4;       ///< The length of the convolution. Usually `linear_conv_kernel_dim`.
  std::string layer = "linear_attn";         ///< Its name within a block.
  Activation activation = Activation::silu;  ///< Follows the convolution. Usually `hidden_act`.
  NormSpec norm{};                           ///< Of each head's result.

  /// Reads the layer's tensors from the source of a `block`. `width` is the hidden size.
  DeltaNetWeights weights(const WeightSource& block, Index width) const {
    const WeightSource source = block.under(layer + '.');
    const Index keys = key_heads * key_dim;
    const Index values = heads * value_dim;
    const LinearUse by_heads{.outputs = WeightCut::heads};
    // A small error in a decay grows with every token.
    const LinearUse for_gates{.outputs = WeightCut::heads, .sensitive = true};
    const std::vector<LinearPart> qkv = unfuse(
        source.linear("in_proj_qkv", {2 * keys + values, width}, by_heads), {keys, keys, values});
    DeltaNetWeights all{
        .q = qkv[0], .k = qkv[1], .v = qkv[2], .key_dim = key_dim, .activation = activation};
    all.gate = source.linear("in_proj_z", {values, width}, by_heads);
    all.a = source.linear("in_proj_a", {heads, width}, for_gates);
    all.b = source.linear("in_proj_b", {heads, width}, for_gates);
    all.out = source.linear("out_proj", {width, values}, {.inputs = WeightCut::heads});
    all.convolution = detail::named_tensor(source, "conv1d.weight", {2 * keys + values, 1, taps});
    all.a_log = detail::named_tensor(source, "A_log", {heads});
    all.dt_bias = detail::named_tensor(source, "dt_bias", {heads});
    all.norm = norm.weights(source, "norm", value_dim);
    return all;
  }
};

/// The sizes and options of latent attention. Under `layer` it has "q_a_proj", "q_a_layernorm" and
/// "q_b_proj", or else "q_proj"; "kv_a_proj_with_mqa", "kv_a_layernorm" and "kv_b_proj"; and
/// "o_proj".
struct LatentAttentionSpec {
  Index heads = 0;        ///< Usually `num_attention_heads`.
  Index query_rank = 0;   ///< The queries' bottleneck; 0 for none. Usually `q_lora_rank`.
  Index rank = 0;         ///< The width of a latent. Usually `kv_lora_rank`.
  Index key_dim = 0;      ///< A head's channels that are not rotated. Usually `qk_nope_head_dim`.
  Index rotated_dim = 0;  ///< Those that are. Usually `qk_rope_head_dim`.
  Index value_dim = 0;    ///< The width of a head of values. Usually `v_head_dim`.
  std::string layer = "self_attn";  ///< Its name within a block.
  /// Whether the linears that read or write the hidden state have biases, except "q_proj". Usually
  /// `attention_bias`.
  bool bias = false;
  NormSpec norm{};               ///< Of the latent and of the queries' bottleneck.
  std::optional<float> scale{};  ///< As in `LatentAttentionWeights`.

  /// Reads the layer's tensors from the source of a `block`. `width` is the hidden size.
  LatentAttentionWeights weights(const WeightSource& block, Index width) const {
    const WeightSource source = block.under(layer + '.');
    const LinearUse by_heads{.outputs = WeightCut::heads};
    const Index queries = heads * (key_dim + rotated_dim);
    LatentAttentionWeights all{
        .heads = heads, .scale = scale, .attends_in_bf16 = block.checkpoint().rounds_for_speed()};
    if (query_rank > 0) {
      all.q_down = source.linear("q_a_proj", {query_rank, width}, {.bias = bias});
      all.q_norm = norm.weights(source, "q_a_layernorm", query_rank);
      all.q = source.linear("q_b_proj", {queries, query_rank}, by_heads);
    } else {
      all.q = source.linear("q_proj", {queries, width}, by_heads);
    }
    all.kv_down = source.linear("kv_a_proj_with_mqa", {rank + rotated_dim, width}, {.bias = bias});
    all.kv_norm = norm.weights(source, "kv_a_layernorm", rank);
    all.kv_up = source.linear("kv_b_proj", {heads * (key_dim + value_dim), rank}, by_heads);
    all.out = source.linear("o_proj", {width, heads * value_dim},
                            {.bias = bias, .inputs = WeightCut::heads});
    return all;
  }
};

}  // namespace tpkit
