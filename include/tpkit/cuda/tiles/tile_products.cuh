#pragma once

#include "tpkit/core/attention_items.hpp"
#include "tpkit/cuda/tiles/shared_tile.cuh"

// The two tensor-core products that larger kernels are made of. A warp works on
// `strips` strips of 16 rows, each a row of 16x8 subtiles.
//
// An accumulator `float[4]` is a lane's part of a subtile: element e is in row lane / 4 + 8 (e / 2)
// and column 2 (lane % 4) + e % 2, so four neighbouring lanes share a row.

namespace tpkit::cuda::detail {

inline constexpr float log2_e = 1.44269504F;

/// scores += this warp's strips of `left`, times the transpose of `right`.
template <class T, int strips, int left_rows, int rows, int columns>
__device__ void multiply_by_rows(float (&scores)[strips][rows / 8][4],
                                 const SharedTile<left_rows, columns>& left,
                                 const SharedTile<rows, columns>& right) {
#pragma unroll
  for (int depth = 0; depth < columns / 16; ++depth) {
    std::uint32_t a[strips][4];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      left.template load<Operand::a>(a[strip], warp_in_block() * strips + strip, depth);
    }
#pragma unroll
    for (int square = 0; square < rows / 16; ++square) {
      std::uint32_t b[4];
      right.template load<Operand::b>(b, square, depth);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        ptx::mma<T>(scores[strip][2 * square], a[strip], b[0], b[1]);
        ptx::mma<T>(scores[strip][2 * square + 1], a[strip], b[2], b[3]);
      }
    }
  }
}

/// sums += `weights` times `right`, where `sums[strip][subtile]` is an accumulator. Two
/// neighbouring accumulators, rounded in pairs, are an A operand: the weights never leave
/// registers.
template <class T, class Strip, int strips, int rows, int columns>
__device__ void multiply_by_columns(Strip (&sums)[strips],
                                    const float (&weights)[strips][rows / 8][4],
                                    const SharedTile<rows, columns>& right) {
#pragma unroll
  for (int depth = 0; depth < rows / 16; ++depth) {
    std::uint32_t a[strips][4];
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int e = i % 2 * 2;
        const auto& subtile = weights[strip][2 * depth + i / 2];
        a[strip][i] = ptx::pack<T>(subtile[e], subtile[e + 1]);
      }
    }
#pragma unroll
    for (int square = 0; square < columns / 16; ++square) {
      std::uint32_t b[4];
      right.template load<Operand::b_transposed>(b, depth, square);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        ptx::mma<T>(sums[strip][2 * square], a[strip], b[0], b[1]);
        ptx::mma<T>(sums[strip][2 * square + 1], a[strip], b[2], b[3]);
      }
    }
  }
}

inline bool heads_suit_tensor_cores(const Tensor& heads) {
  const Index head_dim = heads.size(3);
  return heads.dtype() != DType::f32 && (head_dim == 32 || head_dim == 64 || head_dim == 128);
}

inline bool inputs_fit_tensor_cores(const AttentionProblem& problem) {
  return is_standard(problem) && heads_suit_tensor_cores(problem.q) &&
         rows_aligned(problem.q, 16) && rows_aligned(problem.k, 16) && rows_aligned(problem.v, 16);
}

template <int head_dim>
struct HeadDim {};

/// Calls `function(T{}, HeadDim<head_dim>{})` for a tensor of heads that fits tensor cores.
template <class Function>
void dispatch_tensor_cores(const Tensor& heads, Function function) {
  dispatch_among<BFloat16, Float16>(heads.dtype(), [&](auto element) {
    switch (heads.size(3)) {
      case 32: return function(element, HeadDim<32>{});
      case 64: return function(element, HeadDim<64>{});
      default: return function(element, HeadDim<128>{});
    }
  });
}

}  // namespace tpkit::cuda::detail
