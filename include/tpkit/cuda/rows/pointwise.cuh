#pragma once

#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/quant/quantize.hpp"

// The fused kernels that the layers run, for code that has raw pointers and a stream, and no tpkit
// device. Each queues one kernel and allocates nothing. T is float, BFloat16 or Float16; matrices
// are row-major with no gaps; every pointer is to device memory, and optional ones may be null.

namespace tpkit::cuda {

/// A vector for each row of a matrix, as pointers to device memory: row r takes the one at `table +
/// tags[r] * width`.
struct TaggedVectors {
  const float* table = nullptr;  ///< [vectors, width]. Null if there are none.
  const Index* tags = nullptr;   ///< [rows]: each row's index into `table`.
};

/// What `cuda::normalize` applies. Each pointer is to device memory, or null to leave that out.
struct NormOptions {
  const float* weight = nullptr;  ///< The gain, [width].
  const float* bias = nullptr;    ///< Added after the gain, [width].
  TaggedVectors shift{};          ///< Added last.
  TaggedVectors scale{};          ///< One plus this multiplies the normalised row.
  float epsilon = 1e-5F;          ///< Added to the mean square, under the root.
  NormKind kind = NormKind::rms;  ///< Whether the mean is subtracted first.
  float gain_offset = 0;          ///< Added to each element of `weight`.
};

/// What `cuda::normalize_and_rotate` applies to each head. Pointers are to device memory.
struct HeadOptions {
  const float* gain = nullptr;        ///< [head_dim]. Null: no norm.
  float epsilon = 1e-5F;              ///< Added to the mean square, under the root.
  const float* cos = nullptr;         ///< The cosines of the angles, [tokens, pairs].
  const float* sin = nullptr;         ///< The sines of the angles, [tokens, pairs].
  Index pairs = 0;                    ///< The pairs of channels to turn; 0 for no rotation.
  Pairing pairing = Pairing::halves;  ///< Which two channels each angle turns.
  float gain_offset = 0;              ///< Added to each element of `gain`.
};

namespace detail {

template <class T>
Rows<T> rows_of(T* data, Index width) {
  Rows<T> rows;
  rows.data = data;
  rows.stride = width;
  return rows;
}

inline TagLookup lookup_of(TaggedVectors vectors, Index rows, Index width) {
  return {rows_of(vectors.table, width), vectors.table ? vectors.tags : nullptr, rows};
}

}  // namespace detail

/// Queues out = norm(x) * (1 + scale) + shift. `out` and `x` are [rows, width] in device memory
/// with no gaps, and T is float, BFloat16 or Float16.
template <class T>
void normalize(T* out, const T* x, Index rows, Index width, const NormOptions& options,
               cudaStream_t stream) {
  using namespace detail;
  for_rows(
      rows, width,
      Normalize<T>{{rows_of(x, width), options.weight, options.gain_offset, options.bias,
                    lookup_of(options.shift, rows, width), lookup_of(options.scale, rows, width),
                    options.epsilon, options.kind, width},
                   rows_of(out, width)},
      stream);
}

/// Queues the RMS norm of each head, and then its rotation. `out` and `x` are [tokens, heads,
/// head_dim] in device memory with no gaps, and T is float, BFloat16 or Float16.
template <class T>
void normalize_and_rotate(T* out, const T* x, Index tokens, Index heads, Index head_dim,
                          const HeadOptions& options, cudaStream_t stream) {
  using namespace detail;
  require(0 <= options.pairs && 2 * options.pairs <= head_dim, "cannot rotate ", options.pairs,
          " pairs of channels in heads of ", head_dim);
  const Index width = heads * head_dim;
  for_rows(tokens * heads, head_dim,
           NormalizeAndRotate<T>{{rows_of(x, width), heads, head_dim, options.gain, 0,
                                  options.gain_offset, nullptr, heads, options.epsilon, options.cos,
                                  options.sin, options.pairs, tokens, options.pairing},
                                 rows_of(out, width)},
           stream);
}

/// Queues out [rows, width] = silu(gate) * up, in device memory. The rows of `gate` and of `up` are
/// `stride` elements apart: twice the width for the halves of one fused product.
template <class T>
void swiglu(T* out, const T* gate, const T* up, Index rows, Index width, Index stride,
            cudaStream_t stream) {
  using namespace detail;
  for_rows(rows, width,
           Activate<T>{rows_of(gate, stride), rows_of(up, stride), rows_of(out, width),
                       Activation::silu, width},
           stream);
}

/// Queues out = x + gate * update, all [rows, width] in device memory. `out` may be `x`.
template <class T>
void gated_residual(T* out, const T* x, const T* update, TaggedVectors gate, Index rows,
                    Index width, cudaStream_t stream) {
  using namespace detail;
  for_rows(rows, width,
           AddResidual<T>{rows_of(x, width), rows_of(update, width), lookup_of(gate, rows, width),
                          rows_of(out, width), width},
           stream);
}

/// Queues codes = x / *scale, both [rows, width]. All three pointers are to device memory.
template <class T>
void quantize_fp8(E4M3* codes, const T* x, const float* scale, Index rows, Index width,
                  cudaStream_t stream) {
  using namespace detail;
  for_rows(
      rows, width,
      Rescale<E4M3, T>{rows_of(x, width), rows_of(codes, width), scale, ScaleRule::divides, width},
      stream);
}

/// Queues the quantising of x [rows, width], as `dialect` rounds and lays it out: 8 bytes of
/// `codes` for each block of 16, and `scales` of `nvfp4_scale_shape`, whose padding is left as it
/// is. All pointers are to device memory.
template <class T>
void quantize_nvfp4(std::uint8_t* codes, E4M3* scales, const T* x, const float* global_scale,
                    Index rows, Index width, Dialect dialect, cudaStream_t stream) {
  using namespace detail;
  const Index blocks = ceil_div(width, nvfp4_block);
  const ScaleLayout layout = conventions_of(dialect).scale_layout;
  for_rows(rows, blocks,
           QuantizeNvfp4<T>{rows_of(x, width),
                            rows_of(codes, blocks * nvfp4_block / 2),
                            scales,
                            {layout, nvfp4_scale_shape(rows, blocks, layout)[1]},
                            global_scale,
                            width,
                            dialect},
           stream);
}

}  // namespace tpkit::cuda
