#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "tpkit/cpu/settings.hpp"
#include "tpkit/quant/matrix.hpp"

namespace tpkit::cpu::detail {

using namespace tpkit::detail;

enum class Format : std::uint8_t { f32, bf16, f16, e4m3, e5m2, i8, nvfp4 };

inline Format format_of(DType dtype) {
  require(is_compute_type(dtype), "expected elements of f32, bf16, f16, got ", dtype);
  return dtype == DType::f32 ? Format::f32 : dtype == DType::bf16 ? Format::bf16 : Format::f16;
}

/// How many bytes of a row hold `count` columns.
constexpr Index bytes_for(Format format, Index count) {
  if (format == Format::nvfp4) return count >> 1;
  return count * (format == Format::f32 ? 4 : format >= Format::e4m3 ? 1 : 2);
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

/// A matrix of any format, as the vector kernels read it.
struct Operand {
  Operand(const std::byte* first, DType dtype, Index row_count, Index column_count, Index stride)
      : format(format_of(dtype)),
        data(first),
        rows(row_count),
        columns(column_count),
        row_bytes(stride * size_of(dtype)) {}

  explicit Operand(const AnyMatrix& matrix) {
    tpkit::detail::visit_format([this](const auto& held) { describe(held); }, matrix);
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
           (!has_blocks_in_rows() || (format == Format::e4m3 && grid.columns >= nvfp4_block &&
                                      std::has_single_bit(to_size(grid.columns))));
  }

  Format format = Format::f32;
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
    require_dims(matrix, 2, "an operand of a product", "[rows, columns]");
    require(matrix.memory() == Memory::host, "the CPU cannot multiply tensors in device memory");
    transposed = matrix.stride(1) != 1 && matrix.size(1) > 1 && !matrix.empty();
    require(!transposed || matrix.stride(0) == 1 || matrix.size(0) == 1,
            "a product needs contiguous rows or columns, got shape ", matrix.shape(),
            " with strides ", matrix.strides());
    data = matrix.address();
    rows = matrix.size(0);
    columns = matrix.size(1);
    row_bytes = matrix.stride(transposed ? 1 : 0) * size_of(matrix.dtype());
  }

  void describe(const Tensor& matrix) {
    locate(matrix);
    format = format_of(matrix.dtype());
  }

  void describe(const Fp8View& matrix) {
    require_valid(matrix);
    locate(matrix.codes);
    format = matrix.codes.dtype() == DType::e4m3 ? Format::e4m3 : Format::e5m2;
    scale = load<float>(matrix.scale.value.address());
  }

  void describe(const ScaledView& matrix) {
    require_valid(matrix);
    locate(matrix.codes);
    require(!transposed, "a matrix with block scales needs contiguous rows");
    format = matrix.codes.dtype() == DType::i8 ? Format::i8 : Format::e4m3;
    if (!matrix.codes.empty()) grid = {matrix.scales, columns};
  }

  void describe(const Nvfp4View& matrix) {
    require_valid(matrix);
    locate(matrix.codes);
    require(!transposed, "an NVFP4 matrix needs contiguous rows");
    format = Format::nvfp4;
    columns = matrix.columns;
    scales = reinterpret_cast<const std::uint8_t*>(matrix.scales.address());
    scale_index = {matrix.scale_layout, matrix.scales.stride(0)};
    nibble_order = matrix.nibble_order;
    const auto global = load<float>(matrix.global_scale.value.address());
    const ScaleRule rule = matrix.global_scale.rule;
    scale = apply_scale(1, global, rule);
    steps.resize(e4m3_values.size());
    std::ranges::transform(e4m3_values, steps.begin(),
                           [&](float value) { return apply_scale(value, global, rule); });
  }
};

/// Where a kernel's results go: a matrix of f32, bf16 or f16.
struct Target {
  std::byte* data;
  Format format;
  Index row_bytes;
  const float* bias;  // One per column, or null.
  float scale = 1;    // Multiplies a result before the bias is added.

  Target from_column(Index first) const {
    return {data + bytes_for(format, first), format, row_bytes, bias ? bias + first : nullptr,
            scale};
  }
};

}  // namespace tpkit::cpu::detail
