#pragma once

#include <cstdint>

#include "tpkit/cuda/matmul/packed.cuh"

// What a product needs before and after cuBLASLt's part.

namespace tpkit::cuda::detail {

/// Writes cuBLASLt's alpha and beta: the product of two global scales, and zero.
struct CombineScales {
  float* factors;
  Scale x;
  Scale weight;

  __device__ void operator()(Index /*row*/, Lanes lanes) const {
    lanes.for_each(2, [&](Index i) { factors[i] = i == 0 ? x.apply(weight.apply(1)) : 0.0F; });
  }
};

/// Lists the scale of each row of a matrix whose columns are all in one block.
struct ListRowScales {
  float* out;
  ScaleGrid grid;
  Index rows;

  __device__ void operator()(Index /*row*/, Lanes lanes) const {
    lanes.for_each(rows, [&](Index i) { out[i] = grid.at(i, 0); });
  }
};

/// out = sums * x_scales * weight_scales + bias, of which all may be absent.
template <class T>
struct FinishSums {
  Rows<T> out;
  Rows<const float> sums;
  bool integers;  ///< Whether the bits of `sums` are those of i32.
  ScaleGrid x_scales;
  const float* weight_scales;
  const float* bias;
  Index columns;

  __device__ void operator()(Index row, Lanes lanes) const {
    const float* own = sums.data ? sums[row] : nullptr;
    const float factor = x_scales.values.data ? x_scales.at(row, 0) : 1;
    const auto finish = [&](Index i, T* to, const float* sum, const float* scale,
                            const float* add) {
      float value = own ? sum[i] : 0.0F;
      if (integers) value = static_cast<float>(bit_cast<std::int32_t>(value));
      if (weight_scales) value *= factor * scale[i];
      to[i] = T(bias ? value + add[i] : value);
    };
    for_elements(lanes, columns, finish, out[row], own, weight_scales, bias);
  }
};

}  // namespace tpkit::cuda::detail
