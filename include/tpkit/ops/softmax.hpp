#pragma once

#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

namespace tpkit {
namespace detail {

/// Returns a function that maps a column index to the softmax of the row `in` at that column.
template <class T>
TPKIT_HOST_DEVICE auto softmax_of_row(const T* in, Index width, auto lanes) {
  const float largest = lanes.max(width, [&](Index i) -> float { return in[i]; });
  const float top = largest == negative_infinity() ? 0 : largest;
  const float total = lanes.sum(width, [&](Index i) { return exponential(in[i] - top); });
  const float factor = total == 0 ? 0 : 1 / total;
  return [=](Index i) { return exponential(in[i] - top) * factor; };
}

template <class T>
struct Softmax {
  Rows<const T> x;
  Rows<T> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto share = softmax_of_row(x[row], width, lanes);
    T* to = out[row];
    lanes.for_each(width, [&](Index i) { to[i] = T(share(i)); });
  }
};

/// Computes the softmax again, because the forward's result may have been rounded to 16 bits.
template <class T>
struct SoftmaxBackward {
  Rows<const T> x;
  Rows<const float> d_out;
  Rows<float> d_x;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto share = softmax_of_row(x[row], width, lanes);
    const float* d = d_out[row];
    float* to = d_x[row];
    lanes.for_each(width, [&](Index i) { to[i] = share(i); });
    const float mean = lanes.sum(width, [&](Index i) { return to[i] * d[i]; });
    lanes.for_each(width, [&](Index i) { to[i] *= d[i] - mean; });
  }
};

}  // namespace detail

/// The softmax over the last dimension, computed in f32. The result is new, and shaped and typed
/// like `x`. A row that is all -infinity gives zeros.
template <Device D>
Tensor softmax(const D& device, const Tensor& x) {
  const Tensor matrix = detail::as_matrix(device, x);
  const Index rows = matrix.size(0);
  const Index width = matrix.size(1);
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(rows, width, detail::Softmax<T>{Rows<const T>(matrix), Rows<T>(out), width});
  });

  const auto backward = [=](const Tensor& d) {
    const Tensor d_x = device.empty(matrix.shape(), DType::f32);
    dispatch(matrix.dtype(), [&]<class T>(T) {
      device.for_rows(rows, width,
                      detail::SoftmaxBackward<T>{Rows<const T>(matrix), Rows<const float>(d),
                                                 Rows<float>(d_x), width});
    });
    return Tensors{d_x};
  };
  return record(out, {matrix}, backward).reshape(x.shape());
}

}  // namespace tpkit
