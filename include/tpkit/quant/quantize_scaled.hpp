#pragma once

#include <cmath>
#include <functional>
#include <variant>

#include "tpkit/quant/quantize.hpp"

// Into and out of codes with block scales, on any device. Arguments are on that device.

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

template <class T, class Code>
struct DequantizeRuns {
  Rows<const Code> codes;
  Rows<T> out;
  ScaleGrid grid;
  Index first_row;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    grid.for_each_run(first_row + row, [&](float scale, Index start, Index count) {
      const auto one = [&](Index i, T* to, const Code* in) {
        to[i] = T(static_cast<float>(in[i]) * scale);
      };
      for_elements(lanes, count, one, out[row] + start, codes[first_row + row] + start);
    });
  }
};

/// The matrix `x` as codes of `dtype` for the given `scales`. Large values saturate.
template <Device D>
ScaledView quantize_with(const D& device, const Tensor& x, DType dtype, const BlockScales& scales) {
  ScaledView view{device.empty(x.shape(), dtype), scales, x.dtype()};
  require_valid(view);
  dispatch(x.dtype(), [&]<class T>(T) {
    dispatch_among<std::int8_t, E4M3>(dtype, [&]<class Code>(Code) {
      device.for_rows(x.size(0), x.size(1),
                      QuantizeRuns<Code, T>{Rows<const T>(x), Rows<Code>(view.codes),
                                            ScaleGrid(scales, x.size(1))});
    });
  });
  return view;
}

/// One `scale` for all of a matrix of `shape`.
inline BlockScales as_one_block(const GlobalScale& scale, const Shape& shape) {
  require(scale.rule == ScaleRule::multiplies, "the scale of 8-bit inputs must multiply");
  return {scale.value.reshape({1, 1}).slice(0, {0, shape[0] > 0 ? 1 : 0}),
          std::max<Index>(shape[0], 1), std::max<Index>(shape[1], 1), /*first_column*/ 0};
}

/// `quantize_with` one scale for all of `x`.
template <Device D>
ScaledView quantize_whole(const D& device, const Tensor& x, DType dtype, const GlobalScale& scale) {
  return quantize_with(device, x, dtype, as_one_block(scale, x.shape()));
}

/// `quantize_with` a scale for each row and each block of columns that `like` has. `agree` turns
/// the scales that this rank's columns need into those to use.
template <Device D, class Agree>
ScaledView quantize_like(const D& device, const Tensor& x, DType dtype, const BlockScales& like,
                         Agree agree) {
  BlockScales scales{zeros(device, {x.size(0), like.values.size(1)}), 1, like.columns,
                     like.first_column};
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        x.size(0), x.size(1),
        ScalesForRuns<T>{Rows<const T>(x), ScaleGrid(scales, x.size(1)), largest_code(dtype)});
  });
  scales.values = agree(scales.values);
  return quantize_with(device, x, dtype, scales);
}

template <Device D>
Tensor dequantize_rows(const D& device, const ScaledView& view, Range rows, DType dtype) {
  require_valid(view);
  require_on(device, view.codes, "a scaled matrix");
  require_on(device, view.scales.values, "a matrix's scales");
  Tensor out = device.empty({rows.size(), view.codes.size(1)}, dtype);
  dispatch_among<std::int8_t, E4M3>(view.codes.dtype(), [&]<class Code>(Code) {
    dispatch(dtype, [&]<class T>(T) {
      device.for_rows(out.size(0), out.size(1),
                      DequantizeRuns<T, Code>{Rows<const Code>(view.codes), Rows<T>(out),
                                              ScaleGrid(view.scales, out.size(1)), rows.start});
    });
  });
  return out;
}

}  // namespace detail

/// The rows of `x` as a new matrix on `device`, with `codes` of i8 or e4m3. Each row has its own
/// scale, which takes its largest magnitude to the largest code.
template <Device D>
ScaledView quantize_rows(const D& device, const Tensor& x, DType codes) {
  const Index width = x.size(-1);
  const BlockScales whole_rows{host_tensor({0, width > 0 ? 1 : 0}), 1, std::max<Index>(width, 1)};
  return detail::quantize_like(device, detail::as_matrix(device, x), codes, whole_rows,
                               std::identity{});
}

/// The values of a block-scaled matrix on `device`, as a new tensor [rows, columns] of `dtype`.
/// They are computed in f32 and rounded once. The scales must be f32.
template <Device D>
Tensor dequantize(const D& device, const ScaledView& view, DType dtype = DType::f32) {
  return detail::dequantize_rows(device, view, {0, view.codes.size(0)}, dtype);
}

/// The values of an `AnyMatrix` on `device`, as a tensor [rows, columns] of `dtype`. A dense matrix
/// is returned as it is, in its own type.
template <Device D, std::same_as<AnyMatrix> Any>
Tensor dequantize(const D& device, const Any& matrix, DType dtype = DType::f32) {
  const auto convert = [&]<class Held>(const Held& held) {
    if constexpr (std::same_as<Held, Tensor>) {
      return held;
    } else {
      return dequantize(device, held, dtype);
    }
  };
  return std::visit(convert, matrix);
}

}  // namespace tpkit
