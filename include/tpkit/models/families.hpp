#pragma once

#include <vector>

#include "tpkit/decoder/generation.hpp"
#include "tpkit/models/deepseek_v3.hpp"
#include "tpkit/models/gemma4.hpp"
#include "tpkit/models/gpt_oss.hpp"
#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"
#include "tpkit/models/mistral.hpp"
#include "tpkit/models/mixtures.hpp"
#include "tpkit/models/qwen3_5.hpp"
#include "tpkit/models/wan.hpp"

namespace tpkit {

/// The families of decoders that tpkit knows, for `read_decoder`. Append your own to the result.
std::vector<DecoderFamily> decoder_families();

template <Communicator Comm>
Decoder<Comm>::Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint,
                       const ModelOptions& options)
    : Decoder(mesh, checkpoint, read_decoder(checkpoint, decoder_families()), options) {}

/// All the families that tpkit knows, for `read_model`: the `decoder_families`, MiniMax-H3 and Wan.
/// Append your own to the result.
template <Communicator Comm>
std::vector<Family<Comm>> families() {
  std::vector<Family<Comm>> all;
  for (const DecoderFamily& family : decoder_families()) all.push_back(family_of<Comm>(family));
  all.push_back(h3_family<Comm>());
  all.push_back(wan_family<Comm>());
  return all;
}

#if TPKIT_DEFINITIONS

TPKIT_INLINE std::vector<DecoderFamily> decoder_families() {
  const auto unlabelled_llama = [](const Checkpoint& checkpoint) {
    return !checkpoint.config().has("model_type") &&
           (checkpoint.contains("model.layers.0.input_layernorm.weight") ||
            checkpoint.contains("layers.0.input_layernorm.weight"));
  };
  const auto unified_gemma4 = [](const Config& config) {
    return gemma4_spec(
        config.with_defaults(R"({"hidden_size_per_layer_input": 0, "sliding_window": 1024})"));
  };
  return {DecoderFamily{"llama", "Llama", llama_spec, unlabelled_llama},
          DecoderFamily{"mistral", "Mistral", mistral_spec},
          DecoderFamily{"qwen2", "Qwen2", qwen2_spec},
          DecoderFamily{"qwen3", "Qwen3", qwen3_spec},
          DecoderFamily{"gemma3_text", "Gemma 3", gemma3_spec},
          DecoderFamily{"qwen3_moe", "Qwen3-MoE", qwen3_moe_spec},
          DecoderFamily{"mixtral", "Mixtral", mixtral_spec},
          DecoderFamily{"qwen3_5_text", "Qwen3.5", qwen3_5_spec},
          DecoderFamily{"qwen3_5_moe_text", "Qwen3.5-MoE", qwen3_5_moe_spec},
          DecoderFamily{"gemma4_text", "Gemma 4", gemma4_spec},
          DecoderFamily{"gemma4_unified_text", "Gemma 4", unified_gemma4},
          DecoderFamily{"gpt_oss", "gpt-oss", gpt_oss_spec},
          DecoderFamily{"deepseek_v3", "DeepSeek-V3", deepseek_v3_spec},
          DecoderFamily{"kimi_k2", "Kimi K2", deepseek_v3_spec}};
}

#endif

}  // namespace tpkit
