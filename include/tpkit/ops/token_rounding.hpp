#pragma once

#include "tpkit/ops/loss.hpp"
#include "tpkit/quant/quantize.hpp"

// Per-token rounding to a format that has one scale for a whole matrix, so that no token's result
// depends on the other tokens.

namespace tpkit::detail {

template <class T>
struct DivideByLargest {
  Rows<const T> x;
  Rows<float> out;
  float* divisors;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = x[row];
    float* to = out[row];
    const float largest = lanes.max(width, [&](Index i) { return magnitude(in[i]); });
    const float divisor = largest > 1e-30F ? largest : 1e-30F;
    lanes.for_each(width, [&](Index i) { to[i] = in[i] / divisor; });
    lanes.for_each(1, [&](Index) { divisors[row] = divisor; });
  }
};

/// The matrix `x`, in its own type, with each row rounded as if it were alone. `round(rows, amax)`
/// rounds an f32 matrix with that largest magnitude.
template <Device D, class Round>
Tensor round_each_row(const D& device, const Tensor& x, Round round) {
  const Index width = x.size(1);
  const Tensor unit = device.empty(x.shape(), DType::f32);
  const Tensor divisors = device.empty({x.size(0)}, DType::f32);
  Tensor out = device.empty(x.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        x.size(0), width,
        DivideByLargest<T>{Rows<const T>(x), Rows<float>(unit), divisors.data<float>(), width});
    const Tensor one = scaled_difference(device, {}, {}, {}, 1);
    const Tensor rounded = round(unit, one);
    device.for_rows(x.size(0), width,
                    ScaleEachRow<T, float>{Rows<const float>(rounded), divisors.data<float>(),
                                           /*scale*/ 1, Rows<T>(out), width});
  });
  return out;
}

}  // namespace tpkit::detail
