#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "tpkit/io/write_scheme.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

// The arithmetic of `convert`: from a host linear to its values on a device, and back to codes.

namespace tpkit::detail {

/// Per row: the dot products of a - origin with b - origin and with itself.
template <class Origin, class B>
struct ChangeDots {
  Rows<const Origin> origin;
  Rows<const float> a;
  Rows<const B> b;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto from = [&](const auto* x, Index i) { return float{x[i]} - float{origin[row][i]}; };
    const float both = lanes.sum(width, [&](Index i) { return from(a[row], i) * from(b[row], i); });
    const float own = lanes.sum(width, [&](Index i) { return from(a[row], i) * from(a[row], i); });
    lanes.for_each(2, [&](Index i) { out[row][i] = i == 0 ? both : own; });
  }
};

/// Per row: the sum of squares of got - want, and of want.
template <class T>
struct SquaredError {
  Rows<const float> got;
  Rows<const T> want;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* a = got[row];
    const T* b = want[row];
    const float wrong = lanes.sum(width, [&](Index i) { return (a[i] - b[i]) * (a[i] - b[i]); });
    const float total = lanes.sum(width, [&](Index i) { return float{b[i]} * b[i]; });
    lanes.for_each(2, [&](Index i) { out[row][i] = i == 0 ? wrong : total; });
  }
};

template <Device D>
double column_sum(const D& device, const Tensor& matrix, Index column) {
  const std::vector<double> rows = to_values<double>(device.download(matrix.select(1, column)));
  return std::reduce(rows.begin(), rows.end());
}

template <Device D>
double relative_error(const D& device, const Tensor& got, const Tensor& want) {
  const Tensor squares = device.empty({want.size(0), 2}, DType::f32);
  dispatch(want.dtype(), [&]<class T>(T) {
    device.for_rows(want.size(0), want.size(1),
                    SquaredError<T>{Rows<const float>(got), Rows<const T>(want),
                                    Rows<float>(squares), want.size(1)});
  });
  const double wrong = column_sum(device, squares, 0);
  return wrong == 0 ? 0 : std::sqrt(wrong / column_sum(device, squares, 1));
}

/// kept / whole is the share of a wanted change that an actual change contains.
struct Projection {
  double kept = 0;
  double whole = 0;
};

/// Projects the change from `before` to `got` onto the change from `before` to the f32 `wanted`.
template <Device D>
Projection project_change(const D& device, const Tensor& before, const Tensor& wanted,
                          const Tensor& got) {
  const Tensor sums = device.empty({wanted.size(0), 2}, DType::f32);
  dispatch(before.dtype(), [&]<class Before>(Before) {
    dispatch(got.dtype(), [&]<class Got>(Got) {
      device.for_rows(
          wanted.size(0), wanted.size(1),
          ChangeDots<Before, Got>{Rows<const Before>(before), Rows<const float>(wanted),
                                  Rows<const Got>(got), Rows<float>(sums), wanted.size(1)});
    });
  });
  return {column_sum(device, sums, 0), column_sum(device, sums, 1)};
}

struct ScaleColumns {
  Rows<float> weight;
  const float* scales;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(width, [&](Index i) { weight[row][i] *= scales[i]; });
  }
};

struct AddUpdate {
  Rows<float> weight;
  Rows<const float> update;
  float scale;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(width, [&](Index i) { weight[row][i] += scale * update[row][i]; });
  }
};

/// The values of a host linear's weight as it is stored, in a type that kernels take.
template <Device D>
Tensor stored_values(const D& device, const Linear& linear) {
  if (const Tensor* dense = dense_weight(linear))
    return upload(device, *dense, is_compute_type(dense->dtype()) ? dense->dtype() : DType::f32);
  const Linear bare{.weight = linear.weight, .weight_scales = linear.weight_scales};
  return dequantize(device, weight_of(upload(device, bare, DType::f32)));
}

/// The one matrix that does all that a host linear does to its input, but for adding the bias.
template <Device D>
Tensor effective_weight(const D& device, const Linear& linear) {
  if (linear.input_rotation == 0 && !linear.pre_quant_scale && linear.adapters.empty())
    return stored_values(device, linear);
  const Tensor* dense = dense_weight(linear);
  Tensor weight = dense ? device.upload(*dense, DType::f32) : stored_values(device, linear);
  const Index rows = weight.size(0);
  const Index width = weight.size(1);
  if (linear.input_rotation != 0) weight = hadamard(device, weight, linear.input_rotation);
  if (const Tensor scales = upload(device, linear.pre_quant_scale, DType::f32))
    device.for_rows(rows, width, ScaleColumns{Rows<float>(weight), scales.data<float>(), width});
  for (const LowRank& adapter : linear.adapters) {
    const Tensor update = device.empty(weight.shape(), DType::f32);
    device.matmul(update, Matrix(upload(device, spread(adapter, rows).up, DType::f32)),
                  Matrix(upload(device, adapter.down.transpose(0, 1), DType::f32)), Tensor{});
    device.for_rows(
        rows, width,
        AddUpdate{Rows<float>(weight), Rows<const float>(update), adapter.scale, width});
  }
  return weight;
}

/// Gives the host linear `into` the device's `weight` in `format`. `largest` is the magnitude that
/// sets the one scale of FP8 or NVFP4; int8 has a scale for each row.
template <Device D>
void quantize_into(const D& device, Linear& into, const Tensor& weight, WeightFormat format,
                   Dialect dialect, const Tensor& largest) {
  if (format == WeightFormat::int8) {
    const ScaledView view = quantize_rows(device, weight, DType::i8);
    into.weight = device.download(view.codes);
    into.weight_scales = {device.download(view.scales.values), 1, view.scales.columns};
  } else if (format == WeightFormat::fp8) {
    const Fp8View view = quantize_fp8(device, weight, fp8_scale(device, largest));
    into.weight = Fp8View{device.download(view.codes), {device.download(view.scale.value)}};
  } else {
    const GlobalScale scale = nvfp4_global_scale(device, largest, dialect, weight.dtype());
    Nvfp4View view = quantize_nvfp4(device, weight, scale, dialect);
    for (Tensor* part : {&view.codes, &view.scales, &view.global_scale.value})
      *part = device.download(*part);
    into.weight = view;
  }
}

}  // namespace tpkit::detail
