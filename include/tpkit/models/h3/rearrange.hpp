#pragma once

#include <string>

#include "tpkit/io/convert_options.hpp"
#include "tpkit/models/h3/config.hpp"

namespace tpkit::detail {

/// Reorders a fused qkv_proj for the tool that will read the converted file: stacked for ComfyUI's
/// quantised formats, and interleaved for an unquantised file with the original release's config.
inline Rearrangement h3_rearrangement(const Checkpoint& checkpoint, WeightFormat to,
                                      Dialect dialect) {
  const std::optional<std::string> prefix = h3_prefix(checkpoint);
  if (!prefix || !has_prefix(checkpoint, *prefix + "blocks.")) return {};
  const QkvOrder stored = known_qkv_order(checkpoint);
  QkvOrder wanted = stored;
  if (is_quantized(to)) {
    if (dialect == Dialect::comfy) wanted = QkvOrder::stacked;
  } else if (checkpoint.config().text("_class_name") == original_h3_class) {
    wanted = QkvOrder::interleaved;
  }
  Rearrangement result{.notes = {{qkv_order_key, qkv_word(wanted)}}};
  if (wanted == stored) return result;

  const H3Config config = H3Config::read(checkpoint);
  // Going from one order to the other transposes the grid of heads by (q, k, v).
  const Index across = stored == QkvOrder::stacked ? config.heads : 3;
  Ranges rows;
  for (Index column = 0; column < across; ++column) {
    for (Index place = column; place < 3 * config.heads; place += across)
      rows.push_back(Range{place, place + 1}.scaled(config.head_dim));
  }
  const H3Names names{config.naming, config.prefix};
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (const std::string layer = name.substr(0, name.rfind('.')); layer.ends_with(names.qkv[0]))
      result.outputs[layer] = rows;
  }
  return result;
}

}  // namespace tpkit::detail
