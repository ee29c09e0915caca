#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

namespace tpkit::detail {

/// The names of Wan's layers: diffusers', or those of the original release, which ComfyUI and most
/// adapters follow. Those of a block come after its number and a dot.
struct WanNames {
  bool original;

  std::string time_in = pick("condition_embedder.time_embedder.linear_1", "time_embedding.0");
  std::string time_out = pick("condition_embedder.time_embedder.linear_2", "time_embedding.2");
  std::string modulation = pick("condition_embedder.time_proj", "time_projection.1");
  std::string text_in = pick("condition_embedder.text_embedder.linear_1", "text_embedding.0");
  std::string text_out = pick("condition_embedder.text_embedder.linear_2", "text_embedding.2");
  std::string out = pick("proj_out", "head.head");
  std::string final_table = pick("scale_shift_table", "head.modulation");

  std::string self = pick("attn1.", "self_attn.");
  std::string cross = pick("attn2.", "cross_attn.");
  std::string cross_norm = pick("norm2", "norm3");
  std::string mlp_up = pick("ffn.net.0.proj", "ffn.0");
  std::string mlp_down = pick("ffn.net.2", "ffn.2");
  std::string table = pick("scale_shift_table", "modulation");
  /// q, k, v and the output of an attention.
  std::vector<std::string> projections{pick("to_q", "q"), pick("to_k", "k"), pick("to_v", "v"),
                                       pick("to_out.0", "o")};

  const char* pick(const char* of_diffusers, const char* of_original) const {
    return original ? of_original : of_diffusers;
  }
};

/// The prefix of all tensor names, if the checkpoint is a Wan in that naming.
inline std::optional<std::string> wan_prefix(const Checkpoint& checkpoint, bool original) {
  const std::string known = WanNames{original}.modulation + ".bias";
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    std::string prefix = name.substr(0, name.ends_with(known) ? name.size() - known.size() : 0);
    if (name.ends_with(known) && checkpoint.contains(prefix + "patch_embedding.weight"))
      return prefix;
  }
  return {};
}

}  // namespace tpkit::detail
