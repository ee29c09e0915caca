#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/core/device.hpp"
#include "tpkit/quant/format.hpp"
#include "tpkit/quant/interleave.hpp"

namespace tpkit {

/// The scales of a `Matrix`, each of which multiplies a part of it. See `ScaleKind`.
struct BlockScales {
  /// For a grid, floats [tiles down, tiles across], which are contiguous f32 on a device. Per
  /// block, e4m3 of `nvfp4_scale_shape`.
  Tensor values{};
  Index rows = 1;     ///< The height of a grid's tile. Tiles at the matrix's edges may be short.
  Index columns = 1;  ///< The width of a grid's tile.
  /// For a grid whose matrix is a slice of a wider one: the column at which the slice starts.
  /// `values` still covers the whole width, so a cut may fall inside a tile.
  std::optional<Index> first_column{};
  ScaleLayout layout = ScaleLayout::row_major;  ///< Only scales per block can be tiled.
};

namespace detail {

/// Makes the codes of a matrix, or of a part of one, whose file arranges them in another way.
struct Rearranger {
  /// Fills the contiguous `codes` with the rows and blocks of the whole matrix from these on.
  using Fill = std::function<void(const Tensor& codes, Index first_row, Index first_block)>;

  std::shared_ptr<const Fill> fill{};
  Ranges rows{};  ///< Those that the part has.
  Index first_block = 0;

  explicit operator bool() const { return fill != nullptr; }
};

}  // namespace detail

/// A matrix [rows, columns] in any `Format`: a weight, or a product's quantised input. An element
/// is its decoded code times any block scale and any global scale. It refers to its tensors and
/// copies none of them.
struct Matrix {
  Format format = formats::dense;  ///< What the other members hold.
  Index columns = 0;               ///< Without padding, so the last block may be only partly used.
  /// [rows, blocks * codes per block]. For a dense matrix, the elements themselves.
  Tensor codes{};
  BlockScales scales{};                               ///< If the format has them.
  GlobalScale global_scale{};                         ///< If the format has one.
  NibbleOrder nibble_order = NibbleOrder::low_first;  ///< Of NVFP4 codes.
  /// Set in a weight from a `WeightSource` whose file arranges the codes in another way. `codes`
  /// then only has their shape, also after a cut, and uploading or decoding the weight rearranges
  /// just the part that is needed. Only a format with inline scales may have it.
  detail::Rearranger rearrange{};
  /// Set by uploading a format with inline scales; see quant/interleave.hpp. Such a weight can be
  /// multiplied and decoded, but not cut.
  bool interleaved = false;

  Matrix() = default;

  /// A matrix of `width` columns, whose tensors are as the format `kind` says.
  Matrix(const Format& kind, Index width, Tensor packed, BlockScales by_block = {},
         GlobalScale overall = {})
      : format(kind),
        columns(width),
        codes(std::move(packed)),
        scales(std::move(by_block)),
        global_scale(std::move(overall)) {}

  /// A dense matrix of the `elements` [rows, columns].
  Matrix(Tensor elements) : columns(width_of(elements)), codes(std::move(elements)) {}

  /// The matrix that `view` describes.
  Matrix(const Nvfp4View& view)
      : format(formats::nvfp4),
        columns(view.columns),
        codes(view.codes),
        scales{.values = view.scales, .layout = view.scale_layout},
        global_scale(view.global_scale),
        nibble_order(view.nibble_order) {}

  /// The e4m3 or e5m2 `elements` [rows, columns], all multiplied by `scale`.
  static Matrix fp8(const Tensor& elements, const GlobalScale& scale) {
    const bool e5m2 = elements.dtype() == DType::e5m2;
    return {e5m2 ? formats::fp8_e5m2 : formats::fp8, width_of(elements), elements, {}, scale};
  }

  /// The i8 or e4m3 `elements` [rows, columns], each multiplied by its tile's scale in `grid`.
  static Matrix block_scaled(const Tensor& elements, const BlockScales& grid) {
    const bool int8 = elements.dtype() == DType::i8;
    return {int8 ? formats::int8 : formats::fp8_blocks, width_of(elements), elements, grid};
  }

  /// [rows, columns]: for a weight, [outputs, inputs].
  Shape shape() const {
    detail::require_dims(codes, 2, "a weight", "[outputs, inputs]");
    return {codes.size(0), columns};
  }

  /// Whether the matrix is not quantised, so that `codes` holds its elements.
  bool is_dense() const { return format == formats::dense; }
  /// Whether `scales` is a `ScaleKind::grid`.
  bool has_scale_grid() const { return format.scales == ScaleKind::grid; }

  /// The same tensors as an `Nvfp4View`. Throws unless the format is NVFP4.
  Nvfp4View as_nvfp4() const {
    detail::require(format == formats::nvfp4, "expected an NVFP4 matrix, got ", format.name);
    return {codes, scales.values, global_scale, columns, nibble_order, scales.layout};
  }

 private:
  static Index width_of(const Tensor& x) { return x.dims() == 2 ? x.size(1) : 0; }
};

/// Weights by name.
using MatrixMap = std::map<std::string, Matrix, std::less<>>;

namespace detail {

inline void require_valid_scales(const Matrix& matrix) {
  const auto& [values, rows, columns, first_column, layout] = matrix.scales;
  const Format& format = matrix.format;
  if (format.scales == ScaleKind::none)
    return require(!values, "a matrix in the format ", format.name, " has no block scales");
  if (format.scales == ScaleKind::per_block) {
    const Index blocks = format.blocks(matrix.columns);
    require_shape(values, nvfp4_scale_shape(matrix.codes.size(0), blocks, layout),
                  "the tensor of block scales");
    const bool packed = layout == ScaleLayout::tiled ? values.is_contiguous()
                                                     : values.stride(1) == 1 || blocks <= 1;
    return require(values.dtype() == DType::e4m3 && packed && rows == 1, format.name,
                   " needs e4m3 scales with contiguous rows, and tiled scales must be contiguous");
  }
  require_dims(values, 2, "the tensor of block scales", "[tiles down, tiles across]");
  const Index first = first_column.value_or(0);
  require(rows >= 1 && columns >= 1 && first >= 0 && layout == ScaleLayout::row_major &&
              columns % format.block_columns == 0 && first % format.block_columns == 0,
          format.name, " cannot have scales for tiles of ", rows, " x ", columns, " from column ",
          first);
  const Index across = ceil_div(first + matrix.columns, columns);
  require_shape(values,
                {ceil_div(matrix.codes.size(0), rows),
                 first_column ? std::max(across, values.size(1)) : across},
                "the tensor of block scales");
}

/// Throws unless the tensors of `matrix` are what its format needs.
inline void require_valid(const Matrix& matrix) {
  const Format& format = matrix.format;
  const Tensor& codes = matrix.codes;
  require(format.block_columns >= 1 && format.codes_per_block() >= 1, "the format ", format.name,
          " has empty blocks");
  require_shape(codes,
                {matrix.shape()[0], format.blocks(matrix.columns) * format.codes_per_block()},
                "the tensor of codes");
  require(codes.dtype() == format.codes || matrix.is_dense(), format.name, " needs codes of ",
          format.codes, ", got ", codes.dtype());
  require(format.block_columns == 1 || codes.stride(1) == 1 || codes.empty() || matrix.rearrange,
          format.name, " needs codes with contiguous rows");
  require_valid_scales(matrix);
  const GlobalScale& global = matrix.global_scale;
  if (!format.has_global_scale)
    return require(!global, "a matrix in the format ", format.name, " has no global scale");
  require_scale(global, "a matrix's global scale");
  require(global.rule == ScaleRule::multiplies || format.scales != ScaleKind::none, "the scale of ",
          format.name, " must multiply");
}

/// A grid of `BlockScales` inside a kernel.
struct ScaleGrid {
  Rows<float> values;  ///< Null if the matrix has no grid.
  Index rows = 1;
  Index columns = 1;
  Index first_column = 0;
  Index width = 0;  ///< Of the matrix.

  ScaleGrid() = default;
  explicit ScaleGrid(const Matrix& matrix) {
    if (!matrix.has_scale_grid()) return;
    values = Rows<float>(matrix.scales.values);
    rows = matrix.scales.rows;
    columns = matrix.scales.columns;
    first_column = matrix.scales.first_column.value_or(0);
    width = matrix.columns;
  }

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

/// Some `rows` of the codes of a host `matrix`, in a form that can be read.
inline Tensor codes_of(const Matrix& matrix, Range rows) {
  if (!matrix.rearrange) return matrix.codes.slice(0, rows);
  // They need no alignment, and glibc seldom reuses a freed block for an aligned one.
  const Shape shape = matrix.codes.slice(0, rows).shape();
  const std::shared_ptr<void> bytes(::operator new(to_size(shape.count())),
                                    [](void* block) { ::operator delete(block); });
  Tensor codes(bytes.get(), DType::u8, shape, row_major_strides(shape), Memory::host, bytes);
  const Rearranger& from = matrix.rearrange;
  for_each_range(subranges(from.rows, rows), [&](Range range, Range local) {
    (*from.fill)(codes.slice(0, local), range.start, from.first_block);
  });
  return codes;
}

/// `matrix` with codes that can be read.
inline Matrix rearranged(Matrix matrix) {
  if (matrix.rearrange) matrix.codes = codes_of(matrix, {0, matrix.codes.size(0)});
  matrix.rearrange = {};
  return matrix;
}

inline void require_cuttable(const Matrix& matrix) {
  require_valid(matrix);
  require(!matrix.interleaved, "a weight in ", matrix.format.name,
          " must be cut before it is uploaded");
}

/// A view of a dense or `Matrix::fp8` matrix with its rows and columns swapped.
inline Matrix transposed(Matrix matrix) {
  matrix.columns = matrix.codes.size(0);
  matrix.codes = matrix.codes.transpose(0, 1);
  return matrix;
}

/// A copy on `device`, for use with activations of type `activations`. Packed formats stay packed.
template <Device D>
Matrix upload_matrix(const D& device, Matrix matrix, DType activations) {
  require_cuttable(matrix);
  if (matrix.format.has_inline_scales()) {
    matrix.codes = upload_interleaved(device, matrix.codes.shape(),
                                      [&](Range rows) { return codes_of(matrix, rows); });
    matrix.rearrange = {};
    matrix.interleaved = true;
    return matrix;
  }
  const DType stored = matrix.codes.dtype();
  matrix.codes = device.upload(
      matrix.codes, matrix.is_dense() ? device.weight_dtype(stored, activations) : stored);
  matrix.scales.values =
      upload(device, matrix.scales.values, matrix.has_scale_grid() ? DType::f32 : DType::e4m3);
  matrix.global_scale.value = upload(device, matrix.global_scale.value);
  return matrix;
}

template <Device D>
Matrix download_matrix(const D& device, Matrix matrix) {
  for (Tensor* part : {&matrix.codes, &matrix.scales.values, &matrix.global_scale.value}) {
    if (*part) *part = device.download(*part);
  }
  return matrix;
}

}  // namespace detail
}  // namespace tpkit
