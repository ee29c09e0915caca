#pragma once

#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

// Products of matrices in any format, on a device that may know only those of `Matrix`.

namespace tpkit::detail {

/// `matrix` as every device's `matmul` takes it. Codes with block scales become `dtype`.
template <Device D>
Matrix for_matmul(const D& device, const AnyMatrix& matrix, DType dtype) {
  const auto convert = [&]<class Held>(const Held& held) -> Matrix {
    if constexpr (std::same_as<Held, ScaledView>) {
      return dequantize(device, held, dtype);
    } else {
      return held;
    }
  };
  return std::visit(convert, matrix);
}

/// Dequantises some rows of `weight` at a time, so that a whole copy never exists.
template <Device D>
void matmul_in_tiles(const D& device, const Tensor& out, const Matrix& x, const ScaledView& weight,
                     const Tensor& bias, DType dtype) {
  constexpr Index tile_elements = Index{1} << 23;
  const Index tile = round_up(tile_elements / (weight.codes.size(1) + 1) + 1, 128);
  for (Index first = 0; first < out.size(1); first += tile) {
    const Range rows{first, std::min(first + tile, out.size(1))};
    device.matmul(out.slice(1, rows), x, Matrix(dequantize_rows(device, weight, rows, dtype)),
                  bias ? bias.slice(0, rows) : bias);
  }
}

/// `matmul_each` on any device. `narrow` is the activations' type.
template <Device D>
void multiply_each(const D& device, const AnyMatrix& x, std::span<const WeightedOutput> outputs,
                   bool int8, DType narrow) {
  if constexpr (FusingDevice<D>) {
    device.matmul_each(x, outputs, int8);
  } else {
    const Matrix input =
        int8 ? round_to_int8(device, std::get<Tensor>(x)) : for_matmul(device, x, narrow);
    for (const auto& [out, weight, bias] : outputs) {
      if (const auto* scaled = std::get_if<ScaledView>(&weight)) {
        matmul_in_tiles(device, out, input, *scaled, bias, narrow);
      } else {
        device.matmul(out, input, for_matmul(device, weight, narrow), bias);
      }
    }
  }
}

inline Matrix transposed(const Matrix& matrix) {
  const auto* fp8 = std::get_if<Fp8View>(&matrix);
  if (fp8) return Fp8View{fp8->codes.transpose(0, 1), fp8->scale};
  return std::get<Tensor>(matrix).transpose(0, 1);
}

template <Device D>
Tensor product(const D& device, const Matrix& x, const Matrix& weight, DType dtype,
               const Tensor& bias = {}) {
  Tensor out = device.empty({shape_of(x)[0], shape_of(weight)[0]}, dtype);
  device.matmul(out, x, weight, bias);
  return out;
}

}  // namespace tpkit::detail
