#pragma once

#include <string>
#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/layers/h3_final_layer.hpp"
#include "tpkit/models/h3_config.hpp"

namespace tpkit {

/// The row order of a fused qkv_proj, which its name and shape do not reveal.
enum class QkvOrder : std::uint8_t {
  stacked,      ///< All of q, then k, then v: ComfyUI's files.
  interleaved,  ///< q, k and v of one head, then of the next: the original release's.
};

namespace detail {

/// Picks each layer's weights out of a checkpoint in either naming.
struct H3Weights : WeightReader {
  H3Weights(const Checkpoint& checkpoint, const H3Config& sizes, QkvOrder qkv_order)
      : WeightReader(checkpoint, sizes.schema()),
        config(sizes),
        names(sizes.naming, sizes.prefix),
        order(qkv_order) {}

  std::vector<LinearPart> qkv(const std::string& block) const {
    const Linear first = linear(block + names.q);
    if (!names.fused) return {first, linear(block + "attn.to_k"), linear(block + "attn.to_v")};
    const Index inner = config.heads * config.head_dim;
    if (order == QkvOrder::stacked) return unfuse(first, {inner, inner, inner});
    std::vector<LinearPart> parts;
    for (Index part = 0; part < 3; ++part) {
      Ranges rows;
      for (Index head = 0; head < config.heads; ++head)
        rows.push_back(Range{0, 1}.shifted(3 * head + part).scaled(config.head_dim));
      parts.emplace_back(first, rows);
    }
    return parts;
  }

  BlockWeights block(const std::string& name) const {
    const std::vector<LinearPart> parts = qkv(name);
    const std::vector<LinearPart> halves =
        unfuse(linear(name + names.mlp_in), {config.ffn, config.ffn});
    const std::size_t gate = names.fused ? 0 : 1;  // diffusers puts it second.
    return {
        norm(name + "norm1", config.norm_epsilon),
        AttentionWeights{.q = parts[0],
                         .k = parts[1],
                         .v = parts[2],
                         .out = linear(name + names.attention_out),
                         .head_dim = config.head_dim,
                         .q_norm = norm(name + names.q_norm, config.qk_norm_epsilon),
                         .k_norm = norm(name + names.k_norm, config.qk_norm_epsilon)},
        norm(name + "norm2", config.norm_epsilon),
        MlpWeights{
            .gate = halves[gate], .up = halves[1 - gate], .down = linear(name + names.mlp_out)}};
  }

  H3TimeWeights time() const {
    if (config.time_table_rows > 0) return {.table = tensor(names.time_table)};
    return {.first = linear(names.time_first), .second = linear(names.time_second)};
  }

  H3FinalWeights final_layer() const {
    return {time(), norm(names.final_norm, config.final_norm_epsilon),
            linear(names.final_modulation), linear(names.video_out), linear(names.audio_out)};
  }

  H3Config config;
  H3Names names;
  QkvOrder order;
};

}  // namespace detail

}  // namespace tpkit
