#pragma once

#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/ops/norm.hpp"
#include "tpkit/quant/linear.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

namespace tpkit::cuda::detail {

/// A norm, its modulation and a quantiser in one pass over memory. The normalised row stays in
/// shared memory, in x's type, so the codes are those of the separate kernels.
template <class T>
struct NormalizeAndQuantize {
  NormInputs<T> norm;
  Index row_bytes;
  ScalesForRuns<T> scales{};    ///< Absent if the scales are stored.
  QuantizeRuns<E4M3, T> fp8{};  ///< Only one of these three has codes.
  QuantizeRuns<std::int8_t, T> int8{};
  QuantizeNvfp4<T> nvfp4{};

  __device__ void operator()(Index row, Lanes lanes) const {
    T* const normed = lanes.scratch<T>(row_bytes);
    norm.write(normed, row, lanes);
    if (scales.grid.values.data) scales.measure(normed, row, lanes);
    if (fp8.codes.data) fp8.encode(normed, row, lanes);
    if (int8.codes.data) int8.encode(normed, row, lanes);
    if (nvfp4.codes.data) nvfp4.encode(normed, row, lanes);
  }
};

template <class T>
inline constexpr int resident_blocks<ForRows<NormalizeAndQuantize<T>>> = 3;

/// Gives `kernel` the quantiser for the input of `layer`, and returns the matrix that it will fill.
template <class T, class D>
Matrix aim(NormalizeAndQuantize<T>& kernel, const D& device, const Shape& shape,
           const Linear& layer) {
  const Matrix& weight = layer.weight;
  const GlobalScale& scale = layer.input.scale;
  if (weight.format == formats::nvfp4) {
    const Nvfp4View view = empty_nvfp4(device, shape, scale, dialect_of(weight));
    kernel.nvfp4 = nvfp4_quantizer<T>(device, {}, view, dialect_of(weight));
    return view;
  }
  const bool stored = layer.input.rounding == InputRounding::stored_scale;
  const DType type = weight.format == formats::int8 ? DType::i8 : DType::e4m3;
  const BlockScales& like = weight.scales;
  const Matrix input = empty_block_scaled(
      device, shape, type,
      stored ? as_one_block(scale, shape)
             : BlockScales{device.empty({shape[0], like.values.size(1)}), 1, like.columns});
  const ScaleGrid grid(input);
  if (!stored) kernel.scales = {{}, grid, largest_code(type)};
  if (type == DType::i8) {
    kernel.int8 = {{}, Rows<std::int8_t>(input.codes), grid};
  } else {
    kernel.fp8 = {{}, Rows<E4M3>(input.codes), grid};
  }
  return weight.has_scale_grid() ? input : Matrix::fp8(input.codes, scale);
}

inline Index bytes_of_row(const Tensor& x) {
  return round_up(x.size(-1) * size_of(x.dtype()), scratch_start);
}

/// Not if the scales need other rows or ranks, or if few blocks would fit on a multiprocessor.
inline bool fuses_with_norm(const Tensor& x, const Linear& layer) {
  const InputRounding rounding = layer.input.rounding;
  const bool per_token = rounding == InputRounding::per_token && layer.weight.has_scale_grid() &&
                         !splits_token_scales(layer);
  return (rounding == InputRounding::stored_scale || per_token) && bytes_of_row(x) <= Index{32}
                                                                                          << 10;
}

/// See `Capabilities::fused_norm`, for a `layer` that `fuses_with_norm`.
template <class D>
Matrix quantize_normed(const D& device, const Tensor& x, const NormWeights& norm,
                       const Modulation& modulation, const Linear& layer) {
  const Index row_bytes = bytes_of_row(x);
  const Tensor matrix = as_matrix(device, x);
  Matrix result;
  dispatch(x.dtype(), [&]<class T>(T type) {
    NormalizeAndQuantize<T> kernel{norm_inputs(device, x, matrix, norm, modulation)(type),
                                   row_bytes};
    result = aim(kernel, device, matrix.shape(), layer);
    for_rows_with_scratch(matrix.size(0), matrix.size(1), row_bytes, kernel, device.stream());
  });
  return result;
}

}  // namespace tpkit::cuda::detail
