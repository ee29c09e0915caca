#pragma once

#include "tpkit/ops/activation.hpp"

// Functions of each element of an f32 tensor.

namespace tpkit::detail {

/// Writes `function` of each element or, given `d_out`, the element's gradient.
template <class Function>
struct Pointwise {
  Function function;  // From a float to its `Tangent`.
  const float* x;
  const float* d_out;
  float* out;

  TPKIT_HOST_DEVICE void operator()(Index i) const {
    const Tangent at = function(x[i]);
    out[i] = d_out ? d_out[i] * at.slope : at.value;
  }
};

template <Device D, class Function>
Tensor pointwise(const D& device, const Tensor& x, Function function) {
  const auto run = [device, function, in = contiguous(device, x.detached())](const Tensor& d_out) {
    Tensor out = device.empty(in.shape(), DType::f32);
    for_each_index(device, in.count(),
                   Pointwise<Function>{function, in.template data<float>(),
                                       d_out ? d_out.data<float>() : nullptr, out.data<float>()});
    return out;
  };
  return record(run({}), {x}, [run](const Tensor& d) { return Tensors{run(d)}; });
}

/// cap * tanh(z / cap)
struct SoftCap {
  float cap;

  TPKIT_HOST_DEVICE Tangent operator()(float z) const {
    const float unit = 2 * sigmoid(2 * z / cap) - 1;
    return {cap * unit, 1 - unit * unit};
  }
};

struct LogSigmoid {
  TPKIT_HOST_DEVICE Tangent operator()(float z) const { return {-softplus(-z), sigmoid(-z)}; }
};

}  // namespace tpkit::detail
