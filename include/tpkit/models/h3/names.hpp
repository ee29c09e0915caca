#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// Which names an H3 checkpoint's tensors have: diffusers', or those of the original release and
/// ComfyUI.
enum class H3Naming : std::uint8_t { diffusers, original };

namespace detail {

struct H3Names {
  H3Names(H3Naming naming, const std::string& prefix) {
    const bool fused = naming == H3Naming::original;
    const auto pick = [&](const char* diffusers, const char* original) {
      return fused ? original : diffusers;
    };
    video_in = prefix + pick("proj_in", "video_patch_proj");
    audio_in = prefix + pick("audio_proj_in", "audio_patch_proj");
    text_in = prefix + pick("context_embedder", "condition_proj");
    time_first = prefix + pick("time_embedder.linear_1", "time_embedder.proj_in");
    time_second = prefix + pick("time_embedder.linear_2", "time_embedder.proj_out");
    time_table = prefix + "adaln_t_table";
    frequencies = prefix + "rope.inv_freq";
    refiner_norm = prefix + "token_refiner.final_norm";
    final_norm = prefix + pick("norm_out.norm", "final_layer.norm");
    final_modulation = prefix + pick("norm_out.linear", "final_layer.adaln_proj.linear");
    video_out = prefix + pick("proj_out", "final_layer.video_out");
    audio_out = prefix + pick("audio_proj_out", "final_layer.audio_out");
    blocks = prefix + pick("transformer_blocks.", "blocks.");
    refiner_blocks = prefix + pick("token_refiner.refiner_blocks.", "token_refiner.blocks.");
    qkv = {pick("attn.to_q", "attn.qkv_proj")};
    if (!fused) qkv.insert(qkv.end(), {"attn.to_k", "attn.to_v"});
    q_norm = pick("attn.norm_q", "attn.q_norm");
    k_norm = pick("attn.norm_k", "attn.k_norm");
    attention_out = pick("attn.to_out.0", "attn.out_proj");
    mlp_in = pick("ff.net.0.proj", "mlp.fc1");
    mlp_out = pick("ff.net.2", "mlp.fc2");
  }

  std::string block(Index index, bool refiner = false) const {
    return (refiner ? refiner_blocks : blocks) + std::to_string(index) + '.';
  }

  std::vector<std::string> all_blocks(Index layers, Index refiner_layers) const {
    std::vector<std::string> all;
    for (Index index = 0; index < layers; ++index) all.push_back(block(index));
    for (Index index = 0; index < refiner_layers; ++index) all.push_back(block(index, true));
    return all;
  }

  std::string video_in, audio_in, text_in, time_first, time_second, time_table, frequencies;
  std::string refiner_norm, final_norm, final_modulation, video_out, audio_out, blocks,
      refiner_blocks;
  // Within a block:
  std::vector<std::string> qkv;
  std::string q_norm, k_norm, attention_out, mlp_in, mlp_out;
};

}  // namespace detail

}  // namespace tpkit
