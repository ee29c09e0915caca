#pragma once

#include <span>
#include <variant>

#include "tpkit/core/device.hpp"
#include "tpkit/quant/nvfp4.hpp"
#include "tpkit/quant/scaled.hpp"

// What every weight format can do: state its shape and alignment, be cut on the host without being
// requantised, and go to a device. Cuts share memory with the whole wherever the layout allows.

namespace tpkit {

/// A [rows, columns] matrix whose elements are FP8 codes times one scale. It copies nothing.
struct Fp8View {
  Tensor codes;       ///< e4m3 or e5m2 [rows, columns], with contiguous rows or columns.
  GlobalScale scale;  ///< Multiplies every code. Its rule must be `ScaleRule::multiplies`.
};

/// A dense, FP8 or NVFP4 matrix: what every device's `matmul` takes, for both its operands. It will
/// never gain an alternative, so a device may visit it.
using Matrix = std::variant<Tensor, Fp8View, Nvfp4View>;

/// A matrix in any format, as a `FusingDevice` takes it. It gains an alternative with each new
/// format.
using AnyMatrix = std::variant<Tensor, Fp8View, Nvfp4View, ScaledView>;

/// One of the products of a `FusingDevice`'s `matmul_each`: out = x weight^T + bias.
struct WeightedOutput {
  Tensor out;        ///< [M, N], to be written: f32 or of x's type, with contiguous rows.
  AnyMatrix weight;  ///< [N, K], for an x of [M, K].
  Tensor bias;       ///< f32 [N], or absent.
};

/// Optional: a device with products of its own for every format. `matmul_each(x, outputs, int8)`
/// does a `matmul` of `x` for each `WeightedOutput`. If `int8` is true, the weights are NVFP4 and
/// the device multiplies `round_to_int8(x)`. It may then skip the rounding to x's type, and may
/// give NaN for a negative block scale, which NVFP4 does not allow. A device claims all this by
/// naming itself: `using Fusing = MyDevice;`.
///
/// Other devices get a `matmul` for each output, with a `ScaledView` dequantised tile by tile.
template <class D>
concept FusingDevice =
    Device<D> && std::same_as<typename D::Fusing, D> &&
    requires(const D device, const AnyMatrix& x, std::span<const WeightedOutput> outputs) {
      device.matmul_each(x, outputs, /*int8*/ true);
    };

namespace detail {

/// Like `std::visit`, but quicker to compile.
template <std::size_t index = 0, class Function, class... Formats>
auto visit_format(Function function, const std::variant<Formats...>& matrix) {
  if constexpr (index + 1 < sizeof...(Formats)) {
    if (matrix.index() != index) return visit_format<index + 1>(function, matrix);
  }
  return function(std::get<index>(matrix));
}

inline Shape shape_of(const Tensor& matrix) {
  require_dims(matrix, 2, "a weight", "[outputs, inputs]");
  return matrix.shape();
}
inline Shape shape_of(const Fp8View& matrix) { return shape_of(matrix.codes); }
inline Shape shape_of(const Nvfp4View& matrix) { return {matrix.rows(), matrix.columns}; }
inline Shape shape_of(const ScaledView& matrix) { return shape_of(matrix.codes); }
template <class... Formats>
Shape shape_of(const std::variant<Formats...>& matrix) {
  return visit_format([](const auto& held) { return shape_of(held); }, matrix);
}

inline AnyMatrix as_any(const Matrix& matrix) {
  return visit_format([](const auto& held) { return AnyMatrix(held); }, matrix);
}

inline void require_valid(const Fp8View& view) {
  require(shape_of(view).dims() == 2 &&
              (view.codes.dtype() == DType::e4m3 || view.codes.dtype() == DType::e5m2),
          "an FP8 matrix needs e4m3 or e5m2 codes, got ", view.codes.dtype());
  require_scale(view.scale, "an FP8 matrix's scale");
  require(view.scale.rule == ScaleRule::multiplies, "an FP8 matrix's scale must multiply");
}

/// The columns of `matrix` can be cut at multiples of the result.
inline Index column_alignment(const Matrix& matrix) {
  return std::holds_alternative<Nvfp4View>(matrix) ? nvfp4_block : 1;
}

/// Several ranges of a tensor's first dimension are copied together; one is a view.
inline Tensor select_rows(const Tensor& tensor, std::span<const Range> rows) {
  if (rows.size() <= 1) return tensor.slice(0, rows.empty() ? Range{} : rows[0]);
  for (const Range range : rows) tensor.slice(0, range);  // Checks it before allocating.
  Tensor selected = host_tensor(tensor.shape().with(0, total_length(rows)), tensor.dtype());
  for_each_range(rows, [&](Range range, Range local) {
    host_copy(selected.slice(0, local), tensor.slice(0, range));
  });
  return selected;
}

inline Fp8View select_rows(const Fp8View& matrix, std::span<const Range> rows) {
  return {select_rows(matrix.codes, rows), matrix.scale};
}

inline Nvfp4View select_rows(const Nvfp4View& matrix, std::span<const Range> rows) {
  require_valid(matrix);
  Nvfp4View part = matrix;
  part.codes = select_rows(matrix.codes, rows);
  if (matrix.scale_layout == ScaleLayout::row_major) {
    part.scales = select_rows(matrix.scales, rows);
  } else if (rows.size() == 1 && rows[0].start % 128 == 0 &&
             (rows[0].stop % 128 == 0 || rows[0].stop == matrix.rows())) {
    part.scales = matrix.scales.slice(0, {rows[0].start, round_up(rows[0].stop, 128)});
  } else {
    part.scales = gather_scales(matrix.scales, ScaleLayout::tiled, rows, {0, matrix.blocks()},
                                ScaleLayout::tiled);
  }
  return part;
}

inline ScaledView select_rows(const ScaledView& matrix, std::span<const Range> rows) {
  return {select_rows(matrix.codes, rows), select_rows(matrix.scales, rows)};
}

inline Matrix select_rows(const Matrix& matrix, std::span<const Range> rows) {
  return visit_format([&](const auto& held) { return Matrix(select_rows(held, rows)); }, matrix);
}

inline Tensor slice_columns(const Tensor& matrix, Range columns) {
  return matrix.slice(1, columns);
}

inline Fp8View slice_columns(const Fp8View& matrix, Range columns) {
  return {matrix.codes.slice(1, columns), matrix.scale};
}

inline Nvfp4View slice_columns(const Nvfp4View& matrix, Range columns) {
  require_valid(matrix);
  require(columns.within({0, matrix.columns}), "the inputs ", columns, " are outside the ",
          matrix.columns, " of an NVFP4 weight");
  for (const Index cut : {columns.start, columns.stop}) {
    const Index below = cut / nvfp4_block * nvfp4_block;
    require(cut == below || cut == matrix.columns, "a cut at input ", cut,
            " would split an NVFP4 block of 16; the nearest valid cuts are ", below, " and ",
            std::min(below + nvfp4_block, matrix.columns));
  }
  const Range blocks{ceil_div(columns.start, nvfp4_block), ceil_div(columns.stop, nvfp4_block)};
  Nvfp4View part = matrix;
  part.columns = columns.size();
  part.codes = matrix.codes.slice(1, blocks.scaled(nvfp4_block / 2));
  if (matrix.scale_layout == ScaleLayout::row_major) {
    part.scales = matrix.scales.slice(1, blocks);
  } else if (blocks.size() != matrix.blocks()) {
    part.scales = gather_scales(matrix.scales, ScaleLayout::tiled, Ranges{{0, matrix.rows()}},
                                blocks, ScaleLayout::tiled);
  }
  return part;
}

inline Matrix slice_columns(const Matrix& matrix, Range columns) {
  return visit_format([&](const auto& held) { return Matrix(slice_columns(held, columns)); },
                      matrix);
}

template <Device D>
GlobalScale upload_scale(const D& device, const GlobalScale& scale) {
  return {upload(device, scale.value), scale.rule};
}

/// A copy on `device`, for use with activations of type `activations`. Packed formats stay packed.
template <Device D>
Matrix upload_matrix(const D& device, const Matrix& matrix, DType activations) {
  if (const auto* fp8 = std::get_if<Fp8View>(&matrix)) {
    require_valid(*fp8);
    return Fp8View{upload(device, fp8->codes), upload_scale(device, fp8->scale)};
  }
  if (const auto* nvfp4 = std::get_if<Nvfp4View>(&matrix)) {
    require_valid(*nvfp4);
    Nvfp4View copy = *nvfp4;
    copy.codes = upload(device, nvfp4->codes);
    copy.scales = upload(device, nvfp4->scales);
    copy.global_scale = upload_scale(device, nvfp4->global_scale);
    return copy;
  }
  const auto& dense = std::get<Tensor>(matrix);
  return device.upload(dense, device.weight_dtype(dense.dtype(), activations));
}

}  // namespace detail
}  // namespace tpkit
