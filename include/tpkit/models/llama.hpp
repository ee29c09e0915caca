#pragma once

#include "tpkit/model/generation.hpp"
#include "tpkit/models/llama_config.hpp"

namespace tpkit {

using LlamaOptions = ModelOptions;
using LlamaInputs = DecoderInputs;

/// The decoder of the family `llama`, built from a `LlamaConfig`.
template <Communicator Comm>
class Llama : public Decoder<Comm> {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate.
  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaOptions& options = {})
      : Llama(mesh, checkpoint, LlamaConfig::read(checkpoint), options) {}

  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaConfig& config,
        const LlamaOptions& options)
      : Decoder<Comm>(mesh, checkpoint, config.spec(), options), config_(config) {}

  const LlamaConfig& config() const { return config_; }

  /// The `count` most likely next ids, i64 [batch, count] on the host, with no stop at an end
  /// token. All ranks must call it.
  Tensor generate(const LlamaInputs& prompt, Index count, const Progress& progress = {}) const {
    return tpkit::generate(*this, prompt, {.count = count, .progress = progress});
  }

 private:
  LlamaConfig config_;
};

}  // namespace tpkit
