// Included once per instruction set, inside its namespace. See kernels.hpp.

// clang-format off: each builds on those before it
#include "tpkit/cpu/simd/vectors.inl"
#include "tpkit/cpu/simd/rows.inl"
#include "tpkit/cpu/simd/product.inl"
#include "tpkit/cpu/simd/attention.inl"
// clang-format on

inline constexpr Kernels kernels{panel,      tile_rows, decode, encode,           dot_rows,
                                 pack_panel, multiply,  attend, attention_scratch};
