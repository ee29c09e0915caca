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
  H3Naming naming;
  std::string prefix;

  std::string video_in = prefix + pick("proj_in", "video_patch_proj");
  std::string audio_in = prefix + pick("audio_proj_in", "audio_patch_proj");
  std::string text_in = prefix + pick("context_embedder", "condition_proj");
  std::string time_first = prefix + pick("time_embedder.linear_1", "time_embedder.proj_in");
  std::string time_second = prefix + pick("time_embedder.linear_2", "time_embedder.proj_out");
  std::string time_table = prefix + "adaln_t_table";
  std::string frequencies = prefix + "rope.inv_freq";
  std::string refiner_norm = prefix + "token_refiner.final_norm";
  std::string final_norm = prefix + pick("norm_out.norm", "final_layer.norm");
  std::string final_modulation = prefix + pick("norm_out.linear", "final_layer.adaln_proj.linear");
  std::string video_out = prefix + pick("proj_out", "final_layer.video_out");
  std::string audio_out = prefix + pick("audio_proj_out", "final_layer.audio_out");
  std::string blocks = prefix + pick("transformer_blocks.", "blocks.");
  std::string refiner_blocks =
      prefix + pick("token_refiner.refiner_blocks.", "token_refiner.blocks.");

  // Within a block:
  std::vector<std::string> qkv =
      naming == H3Naming::original
          ? std::vector<std::string>{"attn.qkv_proj"}
          : std::vector<std::string>{"attn.to_q", "attn.to_k", "attn.to_v"};
  std::string q_norm = pick("attn.norm_q", "attn.q_norm");
  std::string k_norm = pick("attn.norm_k", "attn.k_norm");
  std::string attention_out = pick("attn.to_out.0", "attn.out_proj");
  std::string mlp_in = pick("ff.net.0.proj", "mlp.fc1");
  std::string mlp_out = pick("ff.net.2", "mlp.fc2");

  const char* pick(const char* diffusers, const char* original) const {
    return naming == H3Naming::original ? original : diffusers;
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
};

}  // namespace detail

}  // namespace tpkit
