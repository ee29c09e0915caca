// Included once per instruction set, inside its namespace. See kernels.hpp.

// clang-format off: each builds on those before it
#include "tpkit/cpu/simd/vectors.inl"
#include "tpkit/cpu/simd/rows.inl"
#include "tpkit/cpu/simd/product.inl"
#include "tpkit/cpu/simd/attention_blocks.inl"
#include "tpkit/cpu/simd/attention.inl"
#include "tpkit/cpu/simd/attention_gradient.inl"
// clang-format on

inline constexpr Kernels kernels{panel,      tile_rows, decode, encode,        dot_rows,
                                 pack_panel, multiply,  attend, differentiate, attention_scratch};
