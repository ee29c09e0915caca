#pragma once

#include <cmath>

#include "tpkit/models/llama_like.hpp"

namespace tpkit {

namespace detail {

/// `llama_like`, with what all Gemmas share: scaled embeddings, a norm on both sides of each half
/// of a block, and norms of q and k.
inline DecoderSpec gemma_like(const Config& config, float gain_offset,
                              const std::vector<std::string>& own_keys = {}) {
  DecoderSpec spec = llama_like(config, own_keys);
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.hidden));
  spec.norm.gain_offset = gain_offset;
  spec.names.after_attention = "post_attention_layernorm";
  spec.names.before_mlp = "pre_feedforward_layernorm";
  spec.names.after_mlp = "post_feedforward_layernorm";
  spec.mlp.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
  spec.attention.head_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  spec.attention.head_norm = spec.norm;
  spec.attention.qkv_bias = spec.attention.out_bias = config.flag("attention_bias").value_or(false);
  if (!config.section("rope_parameters")
           .keys_besides({"full_attention", "sliding_attention"})
           .empty())
    config.refuse("rope_parameters", "expected full_attention and sliding_attention in it");
  return spec;
}

}  // namespace detail

/// The family `gemma3_text`. Its gains are 1 + weight, each part of a block has a norm on both
/// sides, and blocks with a window have a rope of their own.
inline DecoderSpec gemma3_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 262208, "hidden_size": 2304,
      "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
      "sliding_window": 4096, "tie_word_embeddings": true, "pad_token_id": 0})");
  DecoderSpec spec = detail::gemma_like(config, /*gain_offset*/ 1);
  AttentionSpec& attention = spec.attention;
  attention.scale =
      static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar").value_or(256)));

  const Index period = config.size("sliding_window_pattern").value_or(6);
  use_windows(spec, config, config.size("sliding_window"),
              [period](Index block) { return (block + 1) % period != 0; });
  const Config ropes = config.section("rope_parameters");
  spec.span.rope =
      Rope::read(config.section("rope_scaling").with_defaults(ropes.section("full_attention")),
                 config, attention.head_dim, config.positive("rope_theta").value_or(1e6));
  spec.local_span.rope = Rope::read(ropes.section("sliding_attention"), config, attention.head_dim,
                                    config.positive("rope_local_base_freq").value_or(1e4));
  return spec;
}

}  // namespace tpkit
