#pragma once

#include "tpkit/models/llama_like.hpp"

namespace tpkit {

/// The family `mistral`: a Llama whose blocks may have a window.
inline DecoderSpec mistral_spec(const Config& file) {
  const Config config = file.with_defaults(R"({"intermediate_size": 14336, "num_key_value_heads": 8,
      "max_position_embeddings": 131072, "sliding_window": 4096})");
  DecoderSpec spec = llama_like(config);
  spec.span.rope = read_rope(config, spec.attention.head_dim);
  use_windows(spec, config, config.size("sliding_window"), [](Index) { return true; });
  return spec;
}

}  // namespace tpkit
