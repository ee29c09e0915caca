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
AnyMatrix aim(NormalizeAndQuantize<T>& kernel, const D& device, const Shape& shape,
              const Linear& layer) {
  const GlobalScale& stored = layer.input_scale;
  if (const auto* weight = std::get_if<Nvfp4View>(&layer.weight)) {
    Nvfp4View view = empty_nvfp4(device, shape, stored, dialect_of(*weight));
    kernel.nvfp4 = nvfp4_quantizer<T>(device, {}, view, dialect_of(*weight));
    return view;
  }
  const BlockScales& like = layer.weight_scales;
  const DType type = like ? std::get<Tensor>(layer.weight).dtype() : DType::e4m3;
  const Tensor codes = device.empty(shape, type);
  const BlockScales scales =
      stored ? as_one_block(stored, shape)
             : BlockScales{device.empty({shape[0], like.values.size(1)}), 1, like.columns};
  const ScaleGrid grid(scales, shape[1]);
  if (!stored) kernel.scales = {{}, grid, largest_code(type)};
  if (type == DType::i8) {
    kernel.int8 = {{}, Rows<std::int8_t>(codes), grid};
  } else {
    kernel.fp8 = {{}, Rows<E4M3>(codes), grid};
  }
  if (like) return ScaledView{codes, scales, dtype_of<T>};
  return Fp8View{codes, stored};
}

inline Index bytes_of_row(const Tensor& x) {
  return round_up(x.size(-1) * size_of(x.dtype()), scratch_start);
}

/// Not if the scales need other rows or ranks, or if few blocks would fit on a multiprocessor.
inline bool fuses_with_norm(const Tensor& x, const Linear& layer) {
  const InputRounding rounding = input_rounding(layer);
  const bool by_token = rounding == InputRounding::by_token && layer.weight_scales;
  return (rounding == InputRounding::as_stored || by_token) && bytes_of_row(x) <= Index{32} << 10;
}

/// See `NormFusingDevice`, for a `layer` that `fuses_with_norm`.
template <class D>
AnyMatrix quantize_normed(const D& device, const Tensor& x, const NormWeights& norm,
                          const Modulation& modulation, const Linear& layer) {
  const Index row_bytes = bytes_of_row(x);
  const Tensor matrix = as_matrix(device, x);
  AnyMatrix result;
  dispatch(x.dtype(), [&]<class T>(T type) {
    NormalizeAndQuantize<T> kernel{norm_inputs(device, x, matrix, norm, modulation)(type),
                                   row_bytes};
    result = aim(kernel, device, matrix.shape(), layer);
    for_rows_with_scratch(matrix.size(0), matrix.size(1), row_bytes, kernel, device.stream());
  });
  return result;
}

}  // namespace tpkit::cuda::detail
