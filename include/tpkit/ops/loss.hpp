#pragma once

#include "tpkit/ops/elementwise.hpp"

namespace tpkit {
namespace detail {

/// out = (x - subtrahend) * factor * *scale, where each part may be left out.
struct ScaledDifference {
  Rows<const float> x;
  Rows<const float> subtrahend;
  float factor;
  const float* scale;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float times = scale ? factor * *scale : factor;
    const float* a = x.data ? x[row] : nullptr;
    const float* b = subtrahend.data ? subtrahend[row] : nullptr;
    float* to = out[row];
    lanes.for_each(width, [&](Index i) { to[i] = ((a ? a[i] : 1) - (b ? b[i] : 0)) * times; });
  }
};

/// `x` and `subtrahend` are contiguous f32 of `shape`, or absent.
template <Device D>
Tensor scaled_difference(const D& device, const Shape& shape, const Tensor& x,
                         const Tensor& subtrahend, float factor, const Tensor& scale = {}) {
  const Index width = shape.dims() == 0 ? 1 : std::max<Index>(shape[-1], 1);
  const Shape matrix{shape.count() / width, width};
  const auto rows = [&](const Tensor& t) { return t ? t.reshape(matrix) : t; };
  Tensor out = device.empty(shape, DType::f32);
  device.for_rows(
      matrix[0], width,
      ScaledDifference{Rows<const float>(rows(x)), Rows<const float>(rows(subtrahend)), factor,
                       scale ? scale.data<float>() : nullptr, Rows<float>(rows(out)), width});
  return out;
}

}  // namespace detail

/// An f32 scalar: `scale` times the sum of all of `x`.
template <Device D>
Tensor sum(const D& device, const Tensor& x, float scale = 1) {
  return record(detail::sum_all(device, x, {.scale = scale}), {x},
                [device, scale, shape = x.shape()](const Tensor& d) {
                  return Tensors{detail::scaled_difference(device, shape, {}, {}, scale, d)};
                });
}

/// An f32 scalar: `scale` times the sum of (x - target)^2. Pass 1 / x.count() for the mean.
template <Device D>
Tensor squared_error(const D& device, const Tensor& x, const Tensor& target, float scale = 1) {
  detail::require_shape(target, x.shape(), "the target of a squared error");
  detail::require_on(device, x, "the input of a squared error");
  detail::require_on(device, target, "the target of a squared error");
  const auto floats = [&](const Tensor& t) {
    return contiguous(device, cast(device, t.detached(), DType::f32));
  };
  const Tensor error = detail::scaled_difference(device, x.shape(), floats(x), floats(target), 1);
  return record(detail::sum_all(device, error, {.square = true, .scale = scale}), {x, target},
                [device, error, scale, both = needs_gradient(target)](const Tensor& d) {
                  const auto times = [&](float factor) {
                    return detail::scaled_difference(device, error.shape(), error, {}, factor, d);
                  };
                  return Tensors{times(2 * scale), both ? times(-2 * scale) : Tensor{}};
                });
}

}  // namespace tpkit
