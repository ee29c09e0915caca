#pragma once

#include <string>

#include "tpkit/models/h3/config.hpp"

namespace tpkit::detail {

inline QkvOrder hinted_qkv_order(const Checkpoint& checkpoint) {
  const auto hint = checkpoint.options().hints.find("qkv-order");
  const std::string word = hint == checkpoint.options().hints.end() ? "stacked" : hint->second;
  require(word == "stacked" || word == "interleaved", "qkv-order is stacked or interleaved, not ",
          word);
  return word == "stacked" ? QkvOrder::stacked : QkvOrder::interleaved;
}

/// Tells the user which order of a fused qkv_proj is taken, and why.
inline std::string qkv_note(const H3Config& config, const Checkpoint& checkpoint) {
  return config.naming == H3Naming::diffusers
             ? "qkv order: none to assume, since q, k and v are stored apart"
         : hinted_qkv_order(checkpoint) == QkvOrder::interleaved
             ? "qkv order: interleaved by head, as in the original release"
             : "qkv order: stacked, as ComfyUI has it; the original release needs "
               "--qkv-order original";
}

}  // namespace tpkit::detail
