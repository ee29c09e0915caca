#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "tpkit/io/write_scheme.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

// The arithmetic of `convert`: from a host linear to its values on a device, and back to codes.

namespace tpkit::detail {

/// Per row, the three members of a `Projection`: the dot products of a - origin with b - origin
/// and with itself, and that of origin with itself.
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
    const Origin* start = origin[row];
    const float size = lanes.sum(width, [&](Index i) { return float{start[i]} * start[i]; });
    lanes.for_each(3, [&](Index i) { out[row][i] = i == 0 ? both : i == 1 ? own : size; });
  }
};

/// kept / whole is the share of a wanted change that an actual change contains.
struct Projection {
  double kept = 0;
  double whole = 0;
  double before = 0;  ///< The sum of squares of what was changed.
};

/// Projects the change from `before` to `got` onto the change from `before` to the f32 `wanted`.
template <Device D>
Projection project_change(const D& device, const Tensor& before, const Tensor& wanted,
                          const Tensor& got) {
  const Tensor sums = device.empty({wanted.size(0), 3}, DType::f32);
  dispatch(before.dtype(), [&]<class Before>(Before) {
    dispatch(got.dtype(), [&]<class Got>(Got) {
      device.for_rows(
          wanted.size(0), wanted.size(1),
          ChangeDots<Before, Got>{Rows<const Before>(before), Rows<const float>(wanted),
                                  Rows<const Got>(got), Rows<float>(sums), wanted.size(1)});
    });
  });
  const auto total = [&](Index column) {
    const std::vector<double> rows = to_values<double>(device.download(sums.select(1, column)));
    return std::reduce(rows.begin(), rows.end());
  };
  return {total(0), total(1), total(2)};
}

/// The RMS of `got` - `want`, over that of `want`. `got` is f32.
template <Device D>
double relative_error(const D& device, const Tensor& got, const Tensor& want) {
  const Projection change = project_change(device, want, got, got);
  return change.whole == 0 ? 0 : std::sqrt(change.whole / change.before);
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
  if (linear.input.order)
    return upload(device, in_input_order(host_values(weight), linear.input.order));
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
