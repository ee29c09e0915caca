// Included once per instruction set, inside its namespace. See kernels.hpp.

// clang-format off: each builds on those before it
#include "tpkit/cpu/simd/vectors.inl"
#include "tpkit/cpu/simd/rows.inl"
#include "tpkit/cpu/simd/arithmetic.inl"
#include "tpkit/cpu/simd/panels.inl"
#include "tpkit/cpu/simd/int8.inl"
#include "tpkit/cpu/simd/row_products.inl"
#include "tpkit/cpu/simd/panel_products.inl"
#include "tpkit/cpu/simd/runs.inl"
#include "tpkit/cpu/simd/run_products.inl"
#include "tpkit/cpu/simd/softmax.inl"
#include "tpkit/cpu/simd/attention_blocks.inl"
#include "tpkit/cpu/simd/attention_step.inl"
#include "tpkit/cpu/simd/attention.inl"
#include "tpkit/cpu/simd/attention_gradient.inl"
// clang-format on

template <class Kind>
inline constexpr Index input_bytes = Kind::parts * Index{sizeof(typename Kind::Input)};

template <class Kind, void (*streamed)(const ProductTask&)>
inline constexpr ProductKernel panel_kernel{
    Kind::step,
    longest_chain / Kind::parts,
    {1, tile_outputs, input_bytes<Kind>, 0, prepare_rows<Kind>, streamed},
    {tile_rows, panel, tile_rows* input_bytes<Kind>, input_bytes<Kind>, prepare_chains<Kind>,
     multiply_in_panels<Kind>, 4 * lanes* lanes}};

/// Its chains are too short for panels. A chunk of a tile's inputs fits the L1 cache.
template <class Kind>
inline constexpr ProductKernel int8_kernel{
    Kind::step,
    /*longest_chunk*/ 20,
    {1, tile_outputs, input_bytes<Kind>, 0, prepare_rows<Kind>, within_bounds<stream<Kind>>},
    {1, tile_outputs, input_bytes<Kind>, Index{sizeof(ByteWeight)}, prepare_rows<Kind>,
     within_bounds<multiply_in_rows<Kind>>}};

/// The kinds are parameters so that no kernel is compiled before this is used.
template <class Later, class Singles = InFloats, class Pairs = InPairs,
          class Bytes = InBytes<Dots::unused>, class DottedBytes = InBytes<Dots::used>>
constexpr Kernels all_kernels() {
  constexpr ProductKernel floats = panel_kernel<Singles, stream_floats<Singles>>;
  constexpr ProductKernel int8 = int8_kernel<Bytes>;
  constexpr RunKernel runs = run_kernel<RunsInFloats<Later>, Later>;
  constexpr RunKernel int8_runs = run_kernel<RunsInBytes<Dots::unused, Later>, Later>;
  Kernels all{decode,
              encode,
              floats,
              floats,
              int8,
              int8,
              runs,
              int8_runs,
              int8_runs,
              panel,
              attend<Singles>,
              attend<Singles>,
              join,
              differentiate<Later>,
              attention_scratch};
  if constexpr (has_dots) {
    all.bf16_dots = panel_kernel<Pairs, stream<Pairs>>;
    all.attend_with_dots = attend<Pairs>;
    all.int8_dots = int8_kernel<DottedBytes>;
    all.int8_dot_runs = run_kernel<RunsInBytes<Dots::used, Later>, Later>;
  }
  return all;
}

template <class Later>
inline constexpr Kernels kernels = all_kernels<Later>();
