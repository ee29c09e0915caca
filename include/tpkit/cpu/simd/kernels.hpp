#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "tpkit/core/band.hpp"
#include "tpkit/cpu/operand.hpp"
#include "tpkit/cpu/prefetch.hpp"
#include "tpkit/cpu/simd/attributes.hpp"

// The vector kernels are written once, in the .inl files here. Each instruction set's header
// defines a few primitives and includes them in its own namespace, compiled for that set whatever
// the command line says. This header has what they share.

namespace tpkit::cpu::detail {

/// Columns of the weight decoded at a time: a tile's rows of them stay in the L1 cache.
inline constexpr Index depth_block = 384;
/// Rows of a transposed weight decoded at a time: whole tiles, vectors and cache lines.
inline constexpr Index column_block = 48;
/// Keys decoded at a time.
inline constexpr Index key_block = 96;
inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// Some queries of one batch item, with all of their heads that read one KV head.
struct AttentionTask {
  const AttentionProblem& problem;
  Index batch;
  Index kv_head;
  Range heads;
  Range queries;
};

/// One instruction set's kernels. Tokens lie along the vector lanes, in panels of `panel`; weights
/// and keys are broadcast from their rows, so no format needs more than a row decoder.
struct Kernels {
  Index panel;
  Index tile_rows;
  /// Columns [first, first + count) of a row, as floats. In NVFP4, 16 divides `first`.
  void (*decode)(const Operand& matrix, Index row, Index first, Index count, float* out);
  /// Adds the bias to `count` floats and writes them to a row of `target` from column `first`.
  void (*encode)(const Target& target, Index row, Index first, Index count, const float* values);
  /// sums[n] = the product of the float row `x` and row `outputs.start + n` of `weight`.
  void (*dot_rows)(const float* x, const Operand& weight, Range outputs, float* sums);
  /// Writes panel number `index` of the rows `tokens` of `x` into its places in `packed`.
  void (*pack_panel)(const Operand& x, Range tokens, Index index, float* packed);
  /// The rows `tokens` and columns `outputs` of a product, from all of those tokens' panels.
  void (*multiply)(const float* packed, Range tokens, const Operand& weight, Range outputs,
                   const Target& target, float* scratch);
  void (*attend)(const AttentionTask& task, float* scratch);
  /// Adds the task's share to the gradients.
  void (*differentiate)(const AttentionTask& task, const AttentionGradientProblem& gradient,
                        float* scratch);
  /// Floats of scratch that either needs for `columns` = queries x heads.
  Index (*attention_scratch)(Index columns, Index head_dim);
};

}  // namespace tpkit::cpu::detail
