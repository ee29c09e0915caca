#pragma once

#include "tpkit/models/llama_like.hpp"

namespace tpkit {

/// The family `qwen2`, which includes Qwen2.5: a Llama with biases on q, k and v, and optionally
/// windows in its later blocks.
inline DecoderSpec qwen2_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"vocab_size": 151936, "intermediate_size": 22016,
      "num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096})");
  DecoderSpec spec = llama_like(config);
  spec.span.rope = read_rope(config, spec.attention.head_dim);
  spec.attention.qkv_bias = true;
  const bool windowed = config.flag("use_sliding_window").value_or(false);
  const Index first = config.size("max_window_layers", 0).value_or(28);
  use_windows(spec, config, windowed ? config.size("sliding_window") : std::nullopt,
              [first](Index block) { return block >= first; });
  return spec;
}

/// The family `qwen3`: a Qwen2 with a norm on each head of q and k, and as a rule no biases.
inline DecoderSpec qwen3_spec(const Config& config) {
  DecoderSpec spec = qwen2_spec(config.with_defaults(R"({"head_dim": 128})"));
  spec.attention.qkv_bias = spec.attention.out_bias = config.flag("attention_bias").value_or(false);
  spec.attention.head_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  return spec;
}

}  // namespace tpkit
