#pragma once

#include <vector>

#include "tpkit/decoder/generation.hpp"
#include "tpkit/models/gemma3.hpp"
#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"
#include "tpkit/models/mistral.hpp"
#include "tpkit/models/mixtures.hpp"
#include "tpkit/models/qwen.hpp"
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
  return {DecoderFamily{"llama", "Llama", llama_spec, unlabelled_llama},
          DecoderFamily{"mistral", "Mistral", mistral_spec},
          DecoderFamily{"qwen2", "Qwen2", qwen2_spec},
          DecoderFamily{"qwen3", "Qwen3", qwen3_spec},
          DecoderFamily{"gemma3_text", "Gemma 3", gemma3_spec},
          DecoderFamily{"qwen3_moe", "Qwen3-MoE", qwen3_moe_spec},
          DecoderFamily{"mixtral", "Mixtral", mixtral_spec}};
}

#endif

}  // namespace tpkit
