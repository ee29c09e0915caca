#pragma once

#include <cmath>
#include <functional>

#include "tpkit/quant/quantize.hpp"

// Quantising to 8-bit codes with a grid of scales, on any device. Arguments are on that device.

namespace tpkit {
namespace detail {

inline float largest_code(DType codes) { return codes == DType::i8 ? 127 : E4M3::largest(); }

template <class T>
struct ScalesForRuns {
  Rows<const T> x;
  ScaleGrid grid;
  float largest_code;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const { measure(x[row], row, lanes); }

  /// With `values` in the place of x's `row`.
  TPKIT_HOST_DEVICE void measure(const T* values, Index row, auto lanes) const {
    grid.for_each_run(row, [&](float& scale, Index start, Index count) {
      const T* in = values + start;
      const auto size = [](Index i, const T* of) { return magnitude(of[i]); };
      const float largest = max_elements(lanes, count, size, in);
      // No code stands for NaN in int8, so the scale carries it.
      const float nan_or_zero =
          sum_elements(lanes, count, [](Index i, const T* of) { return of[i] * 0.F; }, in);
      const float exact = largest / largest_code;
      lanes.for_each(1, [&](Index) { scale = (exact > 1e-30F ? exact : 1e-30F) + nan_or_zero; });
    });
  }
};

template <class Code, class T>
struct QuantizeRuns {
  Rows<const T> x;
  Rows<Code> codes;
  ScaleGrid grid;

  TPKIT_HOST_DEVICE static Code nearest(float value) {
    if constexpr (std::is_integral_v<Code>) {
      return static_cast<Code>(rintf(value > -128 ? value < 127 ? value : 127 : -128));
    } else {
      return Code(value);
    }
  }

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const { encode(x[row], row, lanes); }

  /// With `values` in the place of x's `row`.
  TPKIT_HOST_DEVICE void encode(const T* values, Index row, auto lanes) const {
    grid.for_each_run(row, [&](float scale, Index start, Index count) {
      const auto one = [&](Index i, Code* to, const T* in) { to[i] = nearest(in[i] / scale); };
      for_elements(lanes, count, one, codes[row] + start, values + start);
    });
  }
};

/// Room for a matrix of `shape`, with codes of `dtype` and the given `scales`.
template <Device D>
Matrix empty_block_scaled(const D& device, const Shape& shape, DType dtype,
                          const BlockScales& scales) {
  Matrix matrix = Matrix::block_scaled(device.empty(shape, dtype), scales);
  require_valid(matrix);
  return matrix;
}

/// Fills the codes of `matrix` from `x`, for the scales that it has. Large values saturate.
template <Device D>
Matrix encode_into(const D& device, Matrix matrix, const Tensor& x) {
  dispatch(x.dtype(), [&]<class T>(T) {
    dispatch_among<std::int8_t, E4M3>(matrix.codes.dtype(), [&]<class Code>(Code) {
      device.for_rows(
          x.size(0), x.size(1),
          QuantizeRuns<Code, T>{Rows<const T>(x), Rows<Code>(matrix.codes), ScaleGrid(matrix)});
    });
  });
  return matrix;
}

/// One `scale` for all of a matrix of `shape`.
inline BlockScales as_one_block(const GlobalScale& scale, const Shape& shape) {
  require(scale.rule == ScaleRule::multiplies, "the scale of 8-bit inputs must multiply");
  return {scale.value.reshape({1, 1}).slice(0, {0, shape[0] > 0 ? 1 : 0}),
          std::max<Index>(shape[0], 1), std::max<Index>(shape[1], 1), /*first_column*/ 0};
}

/// `x` as codes of `dtype`, with one `scale` for all of them.
template <Device D>
Matrix quantize_whole(const D& device, const Tensor& x, DType dtype, const GlobalScale& scale) {
  return encode_into(
      device, empty_block_scaled(device, x.shape(), dtype, as_one_block(scale, x.shape())), x);
}

/// `x` as codes of `dtype`, with a scale for each row and each tile of columns that `like` has.
/// `agree` turns the scales that this rank's columns need into those to use.
template <Device D, class Agree>
Matrix quantize_like(const D& device, const Tensor& x, DType dtype, const BlockScales& like,
                     Agree agree) {
  const Tensor own = zeros(device, {x.size(0), like.values.size(1)});
  Matrix matrix =
      empty_block_scaled(device, x.shape(), dtype, {own, 1, like.columns, like.first_column});
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(x.size(0), x.size(1),
                    ScalesForRuns<T>{Rows<const T>(x), ScaleGrid(matrix), largest_code(dtype)});
  });
  matrix.scales.values = agree(own);
  return encode_into(device, std::move(matrix), x);
}

}  // namespace detail

/// The rows of `x` as a new matrix on `device`, with `codes` of i8 or e4m3. Each row has its own
/// scale, which takes its largest magnitude to the largest code.
template <Device D>
Matrix quantize_rows(const D& device, const Tensor& x, DType codes) {
  const Index width = x.size(-1);
  const BlockScales whole_rows{host_tensor({0, width > 0 ? 1 : 0}), 1, std::max<Index>(width, 1)};
  return detail::quantize_like(device, detail::as_matrix(device, x), codes, whole_rows,
                               std::identity{});
}

}  // namespace tpkit
