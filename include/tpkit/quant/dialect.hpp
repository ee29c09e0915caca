#pragma once

#include <array>
#include <ostream>
#include <string_view>

#include "tpkit/quant/matrix.hpp"

namespace tpkit {

/// The tools that write quantised checkpoints. They differ in their tensors' names, in the layout
/// of NVFP4, and in how they round a block's scale.
enum class Dialect : std::uint8_t {
  modelopt,            ///< NVIDIA's ModelOpt: low nibble first, and row-major block scales.
  modelopt_tiled,      ///< ModelOpt with tiled block scales.
  compressed_tensors,  ///< As `modelopt`, but under other names, and the global scale divides.
  comfy,  ///< ComfyUI: high nibble first, tiled block scales, and a marker for each layer.
};

/// Each `Dialect` as the command and files spell it, in the order of the enumerators.
inline constexpr std::array<std::string_view, 4> dialect_names{"modelopt", "modelopt-tiled",
                                                               "compressed-tensors", "comfy"};

/// Prints the dialect as `dialect_names` spells it.
inline std::ostream& operator<<(std::ostream& out, Dialect dialect) {
  return out << dialect_names[static_cast<std::size_t>(dialect)];
}

namespace detail {

struct Conventions {
  NibbleOrder nibble_order;
  ScaleLayout scale_layout;
  ScaleRule rule;
};

constexpr Conventions conventions_of(Dialect dialect) {
  const bool tiled = dialect == Dialect::comfy || dialect == Dialect::modelopt_tiled;
  return {dialect == Dialect::comfy ? NibbleOrder::high_first : NibbleOrder::low_first,
          tiled ? ScaleLayout::tiled : ScaleLayout::row_major,
          dialect == Dialect::compressed_tensors ? ScaleRule::divides : ScaleRule::multiplies};
}

/// The dialect whose conventions an NVFP4 `matrix` follows, or the nearest.
inline Dialect dialect_of(const Matrix& matrix) {
  if (matrix.global_scale.rule == ScaleRule::divides) return Dialect::compressed_tensors;
  if (matrix.nibble_order == NibbleOrder::high_first) return Dialect::comfy;
  return matrix.scales.layout == ScaleLayout::tiled ? Dialect::modelopt_tiled : Dialect::modelopt;
}

}  // namespace detail
}  // namespace tpkit
