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
  const Matrix& weight = linear.weight;
  const DType stored = weight.codes.dtype();
  if (weight.is_dense())
    return upload(device, weight.codes, is_compute_type(stored) ? stored : DType::f32);
  return dequantize(device, upload_matrix(device, weight, DType::f32));
}

/// One matrix equivalent to a host linear without its bias: folds in rotation, scales and adapters.
template <Device D>
Tensor effective_weight(const D& device, const Linear& linear) {
  if (linear.input.rotation == 0 && !linear.input.pre_quant_scale && linear.adapters.empty())
    return stored_values(device, linear);
  Tensor weight = linear.weight.is_dense() ? device.upload(linear.weight.codes, DType::f32)
                                           : stored_values(device, linear);
  const Index rows = weight.size(0);
  const Index width = weight.size(1);
  if (linear.input.rotation != 0) weight = hadamard(device, weight, linear.input.rotation);
  if (const Tensor scales = upload(device, linear.input.pre_quant_scale, DType::f32))
    device.for_rows(rows, width, ScaleColumns{Rows<float>(weight), scales.data<float>(), width});
  for (const LowRank& adapter : linear.adapters) {
    const Tensor update = device.empty(weight.shape(), DType::f32);
    matmul(device, update, upload(device, spread(adapter, rows).up, DType::f32),
           upload(device, adapter.down.transpose(0, 1), DType::f32));
    device.for_rows(
        rows, width,
        AddUpdate{Rows<float>(weight), Rows<const float>(update), adapter.scale, width});
  }
  return weight;
}

/// The device's `weight` in `format`. `largest` is the magnitude that sets the one scale of FP8 or
/// NVFP4; int8 has a scale for each row.
template <Device D>
Matrix quantize_weight(const D& device, const Tensor& weight, WeightFormat format, Dialect dialect,
                       const Tensor& largest) {
  if (format == WeightFormat::int8) return quantize_rows(device, weight, DType::i8);
  if (format == WeightFormat::fp8) return quantize_fp8(device, weight, fp8_scale(device, largest));
  return quantize_nvfp4(device, weight,
                        nvfp4_global_scale(device, largest, dialect, weight.dtype()), dialect);
}

}  // namespace tpkit::detail
