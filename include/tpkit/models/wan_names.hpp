#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"

namespace tpkit::detail {

/// The names of Wan's layers: diffusers', or those of the original release, which ComfyUI and most
/// adapters follow. Those of a block come after its number and a dot.
struct WanNames {
  std::string time_in, time_out, modulation, text_in, text_out, out, final_table;
  std::string self, cross, cross_norm, mlp_up, mlp_down, table;
  std::vector<std::string> projections;  // q, k, v and the output of an attention.

  static WanNames of(bool original) {
    if (original) {
      return {"time_embedding.0",
              "time_embedding.2",
              "time_projection.1",
              "text_embedding.0",
              "text_embedding.2",
              "head.head",
              "head.modulation",
              "self_attn.",
              "cross_attn.",
              "norm3",
              "ffn.0",
              "ffn.2",
              "modulation",
              {"q", "k", "v", "o"}};
    }
    const std::string condition = "condition_embedder.";
    return {condition + "time_embedder.linear_1",
            condition + "time_embedder.linear_2",
            condition + "time_proj",
            condition + "text_embedder.linear_1",
            condition + "text_embedder.linear_2",
            "proj_out",
            "scale_shift_table",
            "attn1.",
            "attn2.",
            "norm2",
            "ffn.net.0.proj",
            "ffn.net.2",
            "scale_shift_table",
            {"to_q", "to_k", "to_v", "to_out.0"}};
  }
};

/// The prefix of all tensor names, if the checkpoint is a Wan in that naming.
inline std::optional<std::string> wan_prefix(const Checkpoint& checkpoint, bool original) {
  const std::string known = WanNames::of(original).modulation + ".bias";
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    std::string prefix = name.substr(0, name.ends_with(known) ? name.size() - known.size() : 0);
    if (name.ends_with(known) && checkpoint.contains(prefix + "patch_embedding.weight"))
      return prefix;
  }
  return {};
}

}  // namespace tpkit::detail
