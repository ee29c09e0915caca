#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "tpkit/quant/matrix.hpp"

// A matrix of any format is cut on the host without being requantised. A cut shares memory with the
// whole wherever the layout allows.

namespace tpkit::detail {

/// Several ranges of a host tensor's dimension `dim` are copied together; one is a view.
inline Tensor select_rows(const Tensor& tensor, std::span<const Range> rows, int dim = 0) {
  if (rows.size() <= 1) return tensor.slice(dim, rows.empty() ? Range{} : rows[0]);
  for (const Range range : rows) tensor.slice(dim, range);  // Checks it before allocating.
  Tensor selected = host_tensor(tensor.shape().with(dim, total_length(rows)), tensor.dtype());
  for_each_range(rows, [&](Range range, Range local) {
    host_copy(selected.slice(dim, local), tensor.slice(dim, range));
  });
  return selected;
}

/// Some `rows` and `blocks` of a `matrix` that has `rearrange`. Nothing is copied yet.
inline Matrix rearranging_part(Matrix matrix, std::span<const Range> rows, Range blocks) {
  Ranges chosen;
  for (const Range range : rows) {
    matrix.codes.slice(0, range);  // Checks it.
    for (const Range part : subranges(matrix.rearrange.rows, range)) append(chosen, part);
  }
  matrix.rearrange.rows = std::move(chosen);
  matrix.rearrange.first_block += blocks.start;
  const Shape shape{total_length(rows), blocks.size() * matrix.format.block_bytes};
  matrix.codes = {matrix.codes.address(), DType::u8,           shape, {0, 0},
                  Memory::host,           matrix.codes.owner()};
  return matrix;
}

inline Matrix select_rows(const Matrix& matrix, std::span<const Range> rows) {
  require_cuttable(matrix);
  if (matrix.rearrange)
    return rearranging_part(matrix, rows, {0, matrix.format.blocks(matrix.columns)});
  Matrix part = matrix;
  part.codes = select_rows(matrix.codes, rows);
  Tensor& scales = part.scales.values;
  if (matrix.has_scale_grid()) {
    // The rows need not be whole tiles, so each gets a copy of its tile's scales.
    const Tensor all = host_clone(scales, DType::f32);
    const Index height = std::exchange(part.scales.rows, 1);
    scales = host_tensor({total_length(rows), all.size(1)});
    auto* to = scales.data<float>();
    for (const Index row : indices_of(rows))
      to = std::copy_n(all.data<float>() + row / height * all.size(1), all.size(1), to);
  } else if (matrix.scales.layout == ScaleLayout::row_major) {
    if (scales) scales = select_rows(scales, rows);
  } else if (rows.size() == 1 && rows[0].start % 128 == 0 &&
             (rows[0].stop % 128 == 0 || rows[0].stop == matrix.codes.size(0))) {
    scales = scales.slice(0, {rows[0].start, round_up(rows[0].stop, 128)});
  } else {
    scales = gather_scales(scales, ScaleLayout::tiled, rows,
                           {0, matrix.format.blocks(matrix.columns)}, ScaleLayout::tiled);
  }
  return part;
}

inline Matrix slice_columns(const Matrix& matrix, Range columns) {
  require_cuttable(matrix);
  const Format& format = matrix.format;
  require(columns.within({0, matrix.columns}), "the inputs ", columns, " are outside the ",
          matrix.columns, " of a weight");
  for (const Index cut : {columns.start, columns.stop}) {
    const Index below = cut / format.block_columns * format.block_columns;
    require(cut == below || cut == matrix.columns, "a cut at input ", cut, " would split one of ",
            format.name, "'s blocks of ", format.block_columns, "; the nearest valid cuts are ",
            below, " and ", std::min(below + format.block_columns, matrix.columns));
  }
  const Range blocks{format.blocks(columns.start), format.blocks(columns.stop)};
  Matrix part = matrix;
  part.columns = columns.size();
  if (const Range all{0, matrix.codes.size(0)}; matrix.rearrange)
    return rearranging_part(part, {&all, 1}, blocks);
  part.codes = matrix.codes.slice(1, blocks.scaled(format.codes_per_block()));
  Tensor& scales = part.scales.values;
  if (matrix.has_scale_grid()) {
    part.scales.first_column =
        matrix.scales.first_column.value_or(0) + blocks.start * format.block_columns;
  } else if (matrix.scales.layout == ScaleLayout::row_major) {
    if (scales) scales = scales.slice(1, blocks);
  } else if (blocks.size() != format.blocks(matrix.columns)) {
    scales = gather_scales(scales, ScaleLayout::tiled, Ranges{{0, matrix.codes.size(0)}}, blocks,
                           ScaleLayout::tiled);
  }
  return part;
}

}  // namespace tpkit::detail
