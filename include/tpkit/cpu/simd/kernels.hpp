#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/cpu/attention_task.hpp"
#include "tpkit/cpu/operand.hpp"
#include "tpkit/cpu/prefetch.hpp"
#include "tpkit/cpu/simd/attributes.hpp"

// The vector kernels are written once, in the .inl files here. Each instruction set's header
// defines a few primitives and includes them in its own namespace, compiled for that set whatever
// the command line says. This header has what they share.
//
// A product's sum has one order, whatever the numbers of tokens, outputs and threads. A row is cut
// into chunks of nearly equal length. With L lanes, a chunk has L chains: chain c adds the terms c,
// c + L, c + 2 L... The chains then join the total one by one, chunk after chunk. So a vector can
// hold the chains of one sum, which suits few tokens, or one chain of many sums. Products in 8
// bits use only the former, so their chains join as a tree, which is faster. run_products.inl has a
// simpler order of its own.

namespace tpkit::cpu::detail {

using ByteTable = std::array<std::int8_t, 16>;

/// Twice each E2M1 value, which is an integer, plus `offset`.
consteval ByteTable doubled_e2m1(int offset) {
  ByteTable table{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  for (std::int8_t& entry : table) entry = static_cast<std::int8_t>(entry + offset);
  return table;
}

/// Whether a kernel has the processor multiply and add several narrow numbers in each lane.
enum class Dots : std::uint8_t { unused, used };

/// The most tokens that `ProductKernel::streaming` takes, unless their rows are empty.
inline constexpr Index most_streamed_tokens = 16;

inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// Rows of x as a kernel wants them: in tiles of a few tokens, `stride` bytes apart.
struct PreparedInputs {
  std::byte* data;
  Index stride;
  Index chunk;  // The steps of a row are summed in chunks of this many.
};

/// Some rows and columns of a product.
struct ProductTask {
  PreparedInputs inputs;
  Range tokens;
  const Operand& weight;
  Range outputs;
  Index next_output;  // Where the thread's next task is likely to start.
  Target target;
  /// Scratch for tokens x outputs, both rounded up to whole tiles. If a row is one chunk, loops
  /// whose tiles have several tokens get it for only one tile.
  float* sums;
  std::byte* decoded;  // Scratch for a chunk of those outputs' weights, and a step more.
};

/// One arrangement of a product's loops.
struct ProductLoops {
  Index tile_tokens;
  Index tile_outputs;
  Index input_bytes;   // For a step of a tile of tokens.
  Index weight_bytes;  // For a step of one output; zero if weights are used where they are stored.
  /// Writes `rows` of `x`, which start a tile, as `multiply` wants them for `weight`.
  void (*prepare)(const Operand& x, Range rows, const Operand& weight, const PreparedInputs& out);
  void (*multiply)(const ProductTask& task);
  Index input_gap = 0;  // More bytes for each chunk of a tile of tokens.
};

/// One way to multiply, which goes along the rows in steps. Its two arrangements give the same
/// bits.
struct ProductKernel {
  Index step;              // In columns.
  Index longest_chunk;     // In steps.
  ProductLoops streaming;  // For few tokens, whose speed is the memory's.
  ProductLoops blocked;    // For many.
};

/// A `RunKernel` goes along the rows in chunks of so many runs, which are whole blocks.
inline constexpr Index chunk_runs = 16;

/// One way to multiply by a weight with inline scales, for any number of tokens. Its prepared
/// inputs are [chunk][token], with `stride` between chunks, and its sums are [token][strip].
struct RunKernel {
  Index strip;        // The outputs that it works on at once.
  Index input_bytes;  // For a chunk of one token.
  void (*prepare)(const Operand& x, Range rows, const Operand& weight, const PreparedInputs& out);
  void (*multiply)(const ProductTask& task);
};

/// One instruction set's kernels.
struct Kernels {
  /// Columns [first, first + count) of a row, as floats. In NVFP4, 16 divides `first`.
  void (*decode)(const Operand& matrix, Index row, Index first, Index count, float* out);
  /// Adds the bias to `count` floats and writes them to a row of `target` from column `first`.
  void (*encode)(const Target& target, Index row, Index first, Index count, const float* values);
  ProductKernel floats;     // For any operands.
  ProductKernel bf16_dots;  // For two in bf16, with contiguous rows.
  ProductKernel int8;       // Rounds x to 8 bits, for an NVFP4 weight.
  ProductKernel int8_dots;  // Likewise, and with the same result.
  RunKernel runs;           // `floats`, `int8` and `int8_dots` for a weight with inline scales.
  RunKernel int8_runs;
  RunKernel int8_dot_runs;
  Index panel;  // How many pairs of query and head attention works on at once.
  void (*attend)(const AttentionTask& task, float* scratch);
  /// For q, k and v in bf16, with an even number of channels.
  void (*attend_with_dots)(const AttentionTask& task, float* scratch);
  /// Writes the results of the queries from the consecutive `partials` of all their segments.
  void (*join)(const AttentionTask& first);
  /// Adds the task's share to the gradients.
  void (*differentiate)(const AttentionTask& task, const AttentionGradientProblem& gradient,
                        float* scratch);
  /// Floats of scratch that `attend`, or `differentiate` if `backward`, needs for `columns` =
  /// queries x heads.
  Index (*attention_scratch)(Index columns, Index head_dim, bool backward);
};

}  // namespace tpkit::cpu::detail
