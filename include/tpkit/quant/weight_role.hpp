#pragma once

#include <cstdint>

namespace tpkit {

/// How much rounding a model's tensor can take, which decides what `convert` does with it.
enum class WeightRole : std::uint8_t {
  bulk,       ///< A linear of a block. It may be quantised, or trained in FP8.
  sensitive,  ///< Quantising harms it much and saves little: embeddings, norms, modulation, heads.
  exact,      ///< It keeps its type even when all else becomes bf16, as a table of angles must.
};

}  // namespace tpkit
