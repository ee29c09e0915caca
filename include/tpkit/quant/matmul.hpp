#pragma once

#include <algorithm>
#include <span>

#include "tpkit/quant/dequantize.hpp"
#include "tpkit/quant/int8.hpp"

namespace tpkit {

/// One of the products of a `MatmulProblem`.
struct MatmulOutput {
  Tensor out;     ///< [M, N], to be written: f32 or of the activations' type, with contiguous rows.
  Matrix weight;  ///< [N, K]
  Tensor bias{};  ///< f32 [N], or absent.
};

/// The arguments of a device's `matmul`: out = x weight^T + bias for each of the `outputs`, summed
/// in f32 and rounded once. The operands may differ in format and in type. Each has contiguous rows
/// or, if it has no block scales, contiguous columns.
struct MatmulProblem {
  Matrix x;                               ///< [M, K]
  std::span<const MatmulOutput> outputs;  ///< Such as those of q, k and v.
  /// The type that `x` had before it was quantised. A device may decode both operands to it.
  DType activations = DType::f32;
  /// Whether to multiply `round_to_int8(x)`, for a dense `x`. Its blocks have 16 elements if the
  /// weights are all NVFP4, and 32 if they all have inline scales. A device may skip the rounding
  /// back to x's type, and may give NaN for a negative block scale of NVFP4.
  bool round_x_to_int8 = false;
};

/// Sets `out` to x weight^T + bias, all on `device`. See `MatmulProblem`.
template <Device D>
void matmul(const D& device, const Tensor& out, const Matrix& x, const Matrix& weight,
            const Tensor& bias = {}) {
  const MatmulOutput only{out, weight, bias};
  device.matmul(MatmulProblem{x, {&only, 1}});
}

namespace detail {

/// Whether the operands' formats are all built in, and have their scales apart from their codes.
/// With `or_interleaved`, the weights may instead be `Matrix::interleaved`.
inline bool has_only_built_in_formats(const MatmulProblem& problem, bool or_interleaved = false) {
  const auto fits = [](const Format& format) {
    return formats::is_built_in(format) && !format.has_inline_scales();
  };
  return fits(problem.x.format) &&
         std::ranges::all_of(problem.outputs, [&](const MatmulOutput& output) {
           return fits(output.weight.format) || (or_interleaved && output.weight.interleaved);
         });
}

/// The block in which `round_x_to_int8` rounds.
inline Index int8_block(const MatmulProblem& problem) {
  Index block = nvfp4_block;
  for (const MatmulOutput& output : problem.outputs) {
    block = int8_block(output.weight.format);
    require(block > 0 && block == int8_block(problem.outputs[0].weight.format),
            "inputs in 8 bits need weights that are all NVFP4, or all have inline scales; got ",
            output.weight.format.name);
  }
  return block;
}

/// Solves `problem` by calls of `multiply(out, x, weight, bias)` on dense tensors. Quantised
/// operands are decoded to `dtype`, a weight a tile at a time so that no whole copy of it exists.
template <Device D, class Multiply>
void matmul_by_decoding(const D& device, const MatmulProblem& problem, DType dtype,
                        const Multiply& multiply) {
  Tensor x = dequantize(device, problem.x, dtype);
  if (problem.round_x_to_int8) x = round_to_int8(device, x, int8_block(problem));
  constexpr Index tile_elements = Index{1} << 22;
  const Index tile = round_up(tile_elements / (x.size(1) + 1) + 1, 128);
  for (const auto& [out, weight, bias] : problem.outputs) {
    const Index outputs = weight.shape()[0];
    require(weight.columns == x.size(1), "cannot multiply ", x.size(1),
            " inputs by a weight of shape ", weight.shape());
    require_shape(out, {x.size(0), outputs}, "a product's output");
    if (bias) require_shape(bias, {outputs}, "a product's bias");
    for (Index first = 0; first < outputs; first += tile) {
      const Range rows{first, std::min(first + tile, outputs)};
      multiply(out.slice(1, rows), x, dequantize_rows(device, weight, rows, dtype),
               bias ? bias.slice(0, rows) : bias);
    }
  }
}

/// For a device that has no kernel for a format in `problem`: decodes it for the dense kernels.
template <Device D>
void matmul_as_dense(const D& device, const MatmulProblem& problem) {
  const DType dtype = problem.x.is_dense() ? problem.x.codes.dtype() : problem.activations;
  matmul_by_decoding(device, problem, dtype,
                     [&](const Tensor& out, const Tensor& x, const Tensor& weight,
                         const Tensor& bias) { tpkit::matmul(device, out, x, weight, bias); });
}

}  // namespace detail
}  // namespace tpkit
