#pragma once

#include <optional>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/partition/ranges.hpp"

// Matrices of 8-bit codes with a scale for each block of rows and columns. One description covers
// a scale for the whole, for each row, and for tiles such as 128 x 128.

namespace tpkit {

/// The scales of a matrix of 8-bit codes: one for each block of `rows` x `columns`. Blocks at the
/// matrix's edges may be short.
struct BlockScales {
  Tensor values{};    ///< Floats [blocks of rows, blocks of columns]; contiguous f32 on a device.
  Index rows = 1;     ///< The height of a block.
  Index columns = 1;  ///< The width of a block.
  /// Set if the codes are a slice of a wider matrix: the column at which the slice starts. `values`
  /// still covers the whole width, so a cut may fall inside a block.
  std::optional<Index> first_column{};

  /// Whether there are any scales: false if `values` is absent.
  explicit operator bool() const { return static_cast<bool>(values); }
};

/// A [rows, columns] matrix whose elements are codes times their block's scale. It copies nothing.
struct ScaledView {
  Tensor codes;        ///< i8 or e4m3 [rows, columns], with contiguous rows.
  BlockScales scales;  ///< Required.
  /// If the matrix is a product's input: its type before it was quantised. A device may decode both
  /// operands to that type.
  DType source = DType::f32;
};

namespace detail {

inline void require_valid(const ScaledView& view) {
  const auto& [codes, scales, source] = view;
  require_dims(codes, 2, "a scaled matrix's codes", "[rows, columns]");
  require(codes.dtype() == DType::i8 || codes.dtype() == DType::e4m3,
          "a scaled matrix needs i8 or e4m3 codes, got ", codes.dtype());
  require_dims(scales.values, 2, "a scaled matrix's scales", "[blocks of rows, blocks of columns]");
  const Index first = scales.first_column.value_or(0);
  require(scales.rows >= 1 && scales.columns >= 1 && first >= 0, "there are no blocks of ",
          scales.rows, " x ", scales.columns, " from column ", first);
  const Index across = ceil_div(first + codes.size(1), scales.columns);
  require_shape(scales.values,
                {ceil_div(codes.size(0), scales.rows),
                 scales.first_column ? std::max(across, scales.values.size(1)) : across},
                "the tensor of block scales");
}

/// `BlockScales` inside a kernel.
struct ScaleGrid {
  Rows<float> values;
  Index rows = 1;
  Index columns = 1;
  Index first_column = 0;
  Index width = 0;  ///< Of the codes.

  ScaleGrid() = default;
  ScaleGrid(const BlockScales& scales, Index codes_in_row)
      : values(scales.values),
        rows(scales.rows),
        columns(scales.columns),
        first_column(scales.first_column.value_or(0)),
        width(codes_in_row) {}

  TPKIT_HOST_DEVICE float at(Index row, Index column) const {
    return values[rows == 1 ? row : row / rows][block_of(column)];
  }

  TPKIT_HOST_DEVICE Index block_of(Index column) const {
    return first_column + column < columns ? 0 : (first_column + column) / columns;
  }

  bool has_one_scale_a_row() const { return block_of(0) == block_of(width - 1); }

  /// Whether each run of `length` codes has one scale.
  bool keeps_runs_of(Index length) const {
    return has_one_scale_a_row() || (columns % length == 0 && first_column % length == 0);
  }

  /// Calls `visit(scale, start, count)` for each run of a row's codes that share a scale.
  TPKIT_HOST_DEVICE void for_each_run(Index row, auto visit) const {
    for (Index start = 0; start < width;) {
      const Index block = (first_column + start) / columns;
      const Index edge = (block + 1) * columns - first_column;
      const Index stop = edge < width ? edge : width;
      visit(values[row / rows][block], start, stop - start);
      start = stop;
    }
  }
};

/// The scales of some `rows`. They need not be whole blocks, so each row gets scales of its own.
inline BlockScales select_rows(const BlockScales& scales, std::span<const Range> rows) {
  const Tensor all = host_clone(scales.values, DType::f32);
  BlockScales part = scales;
  part.rows = 1;
  part.values = host_tensor({total_length(rows), all.size(1)});
  auto* to = part.values.data<float>();
  for (const Index row : indices_of(rows))
    to = std::copy_n(all.data<float>() + row / scales.rows * all.size(1), all.size(1), to);
  return part;
}

}  // namespace detail
}  // namespace tpkit
