#pragma once

#include "tpkit/model/generation.hpp"
#include "tpkit/models/llama_config.hpp"

namespace tpkit {

/// The options of a `Llama`, which are those of any model.
using LlamaOptions = ModelOptions;
/// The inputs of a `Llama`, which are those of any decoder.
using LlamaInputs = DecoderInputs;

/// The decoder of the family `llama`, built from a `LlamaConfig`.
template <Communicator Comm>
class Llama : public Decoder<Comm> {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate.
  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaOptions& options = {})
      : Llama(mesh, checkpoint, LlamaConfig::read(checkpoint), options) {}

  /// Builds the model from a given `config`, in place of the checkpoint's own. Does not
  /// communicate.
  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaConfig& config,
        const LlamaOptions& options)
      : Decoder<Comm>(mesh, checkpoint, config.spec(), options), config_(config) {}

  /// What the model was built from.
  const LlamaConfig& config() const { return config_; }

  /// Continues each row of `prompt` by `count` words, each the most likely one, with no stop at an
  /// end token. Returns the new ids, i64 [batch, count] on the host. All ranks must call it.
  Tensor generate(const LlamaInputs& prompt, Index count, const Progress& progress = {}) const {
    return tpkit::generate(*this, prompt, {.count = count, .progress = progress});
  }

 private:
  LlamaConfig config_;
};

}  // namespace tpkit
