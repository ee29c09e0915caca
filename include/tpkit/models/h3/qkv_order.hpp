#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "tpkit/runtime/layer_specs.hpp"

// A fused qkv_proj has two possible row orders, which neither its name nor its shape tells apart.

namespace tpkit::detail {

/// In the metadata of a converted file: "stacked", "interleaved", or "unknown".
inline constexpr const char* qkv_order_key = "tpkit.qkv_order";

/// In the original release's config.json.
inline constexpr const char* original_h3_class = "MiniMaxH3DiTModel";

inline const char* qkv_word(QkvOrder order) {
  return order == QkvOrder::stacked ? "stacked" : "interleaved";
}

struct QkvEvidence {
  std::optional<QkvOrder> order{};
  const char* source = "";
};

/// Whether the checkpoint has a prefix, a curve table or markers that only ComfyUI's files have.
inline bool is_of_comfy(const Checkpoint& checkpoint) {
  const bool converted = checkpoint.metadata().contains(version_key);
  return !checkpoint.quantization().layers.empty() ||
         std::ranges::any_of(checkpoint.tensors(), [&](const auto& named) {
           return named.first.ends_with("adaln_t_table") ||
                  named.first.starts_with("model.diffusion_model.") ||
                  (!converted && named.first.ends_with(".comfy_quant"));
         });
}

/// Whether config.json belongs to these weights. Other files often lie in the release's folder.
inline bool config_is_its_own(const Checkpoint& checkpoint) {
  const bool converted = checkpoint.metadata().contains(version_key);
  if (converted || checkpoint.tensors().empty() || checkpoint.files().empty()) return true;
  const Path weights = absolute(checkpoint.files().front());
  try {
    return find_weights(weights.parent_path()).filename() == weights.filename();
  } catch (const FileError&) {
    return false;  // The folder has several models.
  }
}

/// The qkv order, from the first of these that tells it: metadata, hints, writer, config.
inline QkvEvidence qkv_evidence(const Checkpoint& checkpoint) {
  const auto order_in = [](const Metadata& notes, const char* key) -> std::optional<QkvOrder> {
    const auto found = notes.find(key);
    for (const QkvOrder order : {QkvOrder::stacked, QkvOrder::interleaved}) {
      if (found != notes.end() && found->second == qkv_word(order)) return order;
    }
    return {};
  };
  const Metadata& hints = checkpoint.options().hints;
  const std::optional<QkvOrder> hinted = order_in(hints, "qkv-order");
  if (!hinted && hints.contains("qkv-order"))
    fail("qkv-order is stacked or interleaved, not ", hints.at("qkv-order"));
  // The metadata overrides the hint, since converting may have reordered the rows.
  if (const auto recorded = order_in(checkpoint.metadata(), qkv_order_key))
    return {recorded, "as the converted file records"};
  if (hinted) return {hinted, "as asked"};
  if (is_of_comfy(checkpoint)) return {QkvOrder::stacked, "since the file is ComfyUI's"};
  if (!checkpoint.metadata().contains(qkv_order_key) &&
      checkpoint.config().text("_class_name") == original_h3_class && config_is_its_own(checkpoint))
    return {QkvOrder::interleaved, "since the config is the original release's"};
  return {};
}

/// The order that the evidence gives. Without any it is a FileError.
inline QkvOrder known_qkv_order(const Checkpoint& checkpoint) {
  if (const std::optional<QkvOrder> order = qkv_evidence(checkpoint).order) return *order;
  checkpoint.fail(
      "nothing tells the row order of its fused qkv_proj, and the wrong one gives plausible "
      "numbers; pass --qkv-order (or the hint qkv-order) as stacked for ComfyUI's rows, or as "
      "interleaved for the original release's");
}

/// Tells the user which order is taken, and why.
inline std::string qkv_note(const Checkpoint& checkpoint, bool fused) {
  if (!fused) return "qkv order: none to assume, since q, k and v are stored apart";
  const auto [order, source] = qkv_evidence(checkpoint);
  return order ? concat("qkv order: ", qkv_word(*order), ", ", source) : "qkv order: unknown";
}

}  // namespace tpkit::detail
