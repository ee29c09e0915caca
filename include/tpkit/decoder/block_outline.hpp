#pragma once

#include <optional>
#include <variant>

#include "tpkit/decoder/block_spec.hpp"
#include "tpkit/runtime/outline.hpp"

namespace tpkit::detail {

/// The sizes of a `block`, for plans. Absent if it has a layer that the planner does not know in
/// that place.
inline std::optional<BlockOutline> outline_of_block(const BlockSpec& block) {
  BlockOutline sizes;
  if (const auto* attention = std::get_if<AttentionSpec>(&block.mixer.layer)) {
    sizes = {.heads = attention->heads,
             .kv_heads = attention->kv_heads,
             .head_dim = attention->head_dim,
             .value_dim = attention->head_dim,
             .kv_projections = attention->keys_from         ? 0
                               : attention->qkv.size() == 2 ? 1
                                                            : 2,
             .output_gate = attention->gated};
  } else if (const auto* delta = std::get_if<DeltaNetSpec>(&block.mixer.layer)) {
    sizes = {.mixer = MixerKind::delta_net,
             .heads = delta->heads,
             .kv_heads = delta->key_heads,
             .head_dim = delta->key_dim,
             .value_dim = delta->value_dim,
             .output_gate = true};
  } else if (const auto* latent = std::get_if<LatentAttentionSpec>(&block.mixer.layer)) {
    sizes = {.mixer = MixerKind::latent_attention,
             .heads = latent->heads,
             .kv_heads = latent->heads,
             .head_dim = latent->key_dim + latent->rotated_dim,
             .value_dim = latent->value_dim,
             .query_rank = latent->query_rank,
             .latent_rank = latent->rank,
             .rotated_dim = latent->rotated_dim};
  } else {
    return {};
  }
  const auto* experts = std::get_if<ExpertsSpec>(&block.feed_forward.layer);
  const MlpSpec* mlp = experts ? &experts->shared : std::get_if<MlpSpec>(&block.feed_forward.layer);
  const auto* per_layer = block.last ? std::get_if<PerLayerSpec>(&block.last->layer) : nullptr;
  if (!mlp || (block.last && !per_layer)) return {};
  sizes.features = mlp->features;
  sizes.gated = !mlp->gate.empty();
  sizes.has_experts = experts != nullptr;
  sizes.per_layer_width = per_layer ? per_layer->width : 0;
  return sizes;
}

}  // namespace tpkit::detail
