#pragma once

#include <string>

#include "tpkit/models/llama_like.hpp"

namespace tpkit {

/// The family `llama`: `llama_like` with the config's rope and biases. A window is refused.
inline DecoderSpec llama_spec(const Config& config) {
  if (config.has("sliding_window") && config.flag("use_sliding_window").value_or(true))
    config.refuse("sliding_window", "a Llama attends to all earlier tokens");
  DecoderSpec spec = llama_like(config);
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse("layer_types", "a Llama has only full_attention");
  }
  spec.span.rope = read_rope(config, spec.attention.head_dim);
  spec.attention.qkv_bias = spec.attention.out_bias = config.flag("attention_bias").value_or(false);
  spec.mlp.bias = config.flag("mlp_bias").value_or(false);
  return spec;
}

}  // namespace tpkit
