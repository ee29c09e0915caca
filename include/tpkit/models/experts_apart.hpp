#pragma once

#include <algorithm>
#include <string>

#include "tpkit/models/families.hpp"

namespace tpkit::detail {

/// `checkpoint` with a known family's fused experts split into separate linears, so that they can
/// be quantised. The new tensors are views of the old.
inline Checkpoint with_experts_apart(const Checkpoint& checkpoint) {
  const auto is_fused = [](const auto& named) { return named.first.ends_with(".gate_up_proj"); };
  if (std::ranges::none_of(checkpoint.tensors(), is_fused)) return checkpoint;
  const std::vector<DecoderFamily> known = decoder_families();
  const DecoderFamily* family = find_family(checkpoint, known);
  if (family == nullptr) return checkpoint;

  const DecoderSpec spec = family->read(checkpoint);
  const WeightSource body =
      WeightSource(Checkpoint(checkpoint.tensors(), checkpoint.config())).under(spec.names.prefix);
  TensorMap tensors = checkpoint.tensors();
  for (Index index = 0; index < spec.layers; ++index) {
    const SublayerSpec own = spec.block(index).feed_forward.layer;
    const auto* experts = std::get_if<ExpertsSpec>(&own);
    if (experts == nullptr) continue;
    const WeightSource block = body.block(spec.names.blocks, index);
    const ExpertsWeights weights = experts->weights(block, spec.hidden);
    const FusedExperts& fused = weights.fused;
    if (!fused.down) continue;
    // The router moves with the experts, to the name that published files have.
    const std::string& layer = experts->layer;
    const std::string router =
        block.full_name((layer.empty() ? layer : layer + '.') + experts->router.linear);
    for (const std::string& suffix : suffixes_of(checkpoint, weights.router.name)) {
      const std::string old_name = concat(weights.router.name, '.', suffix);
      tensors.erase(old_name);
      tensors[concat(router, '.', suffix)] = checkpoint.tensor(old_name);
    }
    for (const std::string& suffix : suffixes_of(checkpoint, fused.name))
      tensors.erase(concat(fused.name, '.', suffix));
    for (const MlpWeights& expert : experts->apart(block, fused)) {
      for (const Linear* view : {&expert.gate.whole(), &expert.up.whole(), &expert.down}) {
        tensors[view->name + ".weight"] = view->weight.codes;
        if (view->bias) tensors[view->name + ".bias"] = view->bias;
      }
    }
  }
  return checkpoint.with_tensors(std::move(tensors));
}

}  // namespace tpkit::detail
