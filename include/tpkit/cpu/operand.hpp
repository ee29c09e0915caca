#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "tpkit/cpu/settings.hpp"
#include "tpkit/quant/matrix.hpp"
#include "tpkit/quant/runs.hpp"

namespace tpkit::cpu::detail {

using namespace tpkit::detail;

/// How the vector kernels read an element: a matrix's format, or a dense one's type. `runs` is any
/// format with inline scales, in interleaved rows, which only a `RunKernel` reads.
enum class Encoding : std::uint8_t { f32, bf16, f16, e4m3, e5m2, i8, nvfp4, runs };

inline Encoding encoding_of(DType dtype) {
  require(is_compute_type(dtype), "expected elements of f32, bf16, f16, got ", dtype);
  return dtype == DType::f32    ? Encoding::f32
         : dtype == DType::bf16 ? Encoding::bf16
                                : Encoding::f16;
}

/// How many bytes of a row hold `count` columns.
constexpr Index bytes_for(Encoding format, Index count) {
  if (format == Encoding::nvfp4) return count >> 1;
  return count * (format == Encoding::f32 ? 4 : format >= Encoding::e4m3 ? 1 : 2);
}

inline constexpr std::array<float, 256> e4m3_values = [] {
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < 128; ++code) {
    const std::size_t in_512ths = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
    values[code] =
        code == 127 ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(in_512ths) / 512;
    values[code + 128] = -values[code];
  }
  return values;
}();

/// A matrix of any built-in format, as the vector kernels read it.
struct Operand {
  Operand(const std::byte* first, DType dtype, Index row_count, Index column_count, Index stride)
      : format(encoding_of(dtype)),
        data(first),
        rows(row_count),
        columns(column_count),
        row_bytes(stride * size_of(dtype)) {}

  explicit Operand(const Matrix& matrix) : runs(matrix.format) {
    require_valid(matrix);
    locate(matrix.codes);
    require(!transposed || !matrix.scales.values,
            "a matrix with block scales needs contiguous rows");
    columns = matrix.columns;
    format =
        matrix.is_dense() ? encoding_of(matrix.codes.dtype()) : encoding_of_codes(matrix.format);
    if (!matrix.codes.empty()) grid = ScaleGrid(matrix);
    if (!matrix.global_scale) return;
    const auto global = load<float>(matrix.global_scale.value.address());
    const ScaleRule rule = matrix.global_scale.rule;
    scale = apply_scale(1, global, rule);
    if (format != Encoding::nvfp4) return;
    scales = reinterpret_cast<const std::uint8_t*>(matrix.scales.values.address());
    scale_index = {matrix.scales.layout, matrix.scales.values.stride(0)};
    nibble_order = matrix.nibble_order;
    steps.resize(e4m3_values.size());
    std::ranges::transform(e4m3_values, steps.begin(),
                           [&](float value) { return apply_scale(value, global, rule); });
  }

  const std::byte* row(Index index) const { return data + index * row_bytes; }

  /// The scale of an element of 8 bits. Those of the later blocks of its row follow it.
  const float* scale_at(Index row_index, Index column) const {
    if (!grid.values.data) return &scale;
    return grid.values[row_index / grid.rows] + (grid.first_column + column) / grid.columns;
  }

  /// How many columns from this one on share its scale, if the row were endless.
  Index run_from(Index column) const {
    if (!grid.values.data) return std::numeric_limits<Index>::max();
    return grid.columns - (grid.first_column + column) % grid.columns;
  }

  bool has_blocks_in_rows() const { return run_from(0) < columns; }

  /// Whether the kernels for few tokens can read it. They know the blocks that files have.
  bool can_stream() const {
    return !transposed &&
           (!has_blocks_in_rows() || (format == Encoding::e4m3 && grid.columns >= nvfp4_block &&
                                      std::has_single_bit(to_size(grid.columns))));
  }

  Encoding format = Encoding::f32;
  RunDecoder runs{formats::dense};
  const std::byte* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index row_bytes = 0;
  bool transposed = false;  // Then `row` and the decoders give columns.
  float scale = 1;          // What multiplies the whole,
  ScaleGrid grid;           // or else each block. The rest is NVFP4's.
  const std::uint8_t* scales = nullptr;
  ScaleIndex scale_index;
  NibbleOrder nibble_order = NibbleOrder::low_first;
  std::vector<float> steps;  // By scale code.

 private:
  void locate(const Tensor& matrix) {
    require(matrix.memory() == Memory::host, "the CPU cannot multiply tensors in device memory");
    transposed = matrix.stride(1) != 1 && matrix.size(1) > 1 && !matrix.empty();
    require(!transposed || matrix.stride(0) == 1 || matrix.size(0) == 1,
            "a product needs contiguous rows or columns, got shape ", matrix.shape(),
            " with strides ", matrix.strides());
    data = matrix.address();
    rows = matrix.size(0);
    row_bytes = matrix.stride(transposed ? 1 : 0) * size_of(matrix.dtype());
  }

  static Encoding encoding_of_codes(const Format& quantized) {
    if (quantized.has_inline_scales()) return Encoding::runs;
    if (quantized.codes == DType::e4m3) return Encoding::e4m3;
    if (quantized.codes == DType::e5m2) return Encoding::e5m2;
    return quantized.codes == DType::i8 ? Encoding::i8 : Encoding::nvfp4;
  }
};

/// Where a kernel's results go: a matrix of f32, bf16 or f16.
struct Target {
  std::byte* data;
  Encoding format;
  Index row_bytes;
  const float* bias;  // One per column, or null.
  float scale = 1;    // Multiplies a result before the bias is added.

  Target from_column(Index first) const {
    return {data + bytes_for(format, first), format, row_bytes, bias ? bias + first : nullptr,
            scale};
  }
};

}  // namespace tpkit::cpu::detail
