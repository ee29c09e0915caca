#pragma once

#include <optional>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/quant/linear.hpp"
#include "tpkit/quant/quantize.hpp"

namespace tpkit {
namespace detail {

/// `x` as the product takes it: unchanged, or quantised to the weight's format. `agree` turns this
/// rank's largest magnitude into the one to use.
template <Device D, class Agree>
Matrix product_input(const D& device, const Tensor& x, const Linear& layer, Agree agree) {
  if (layer.full_precision_matrix_mult || std::holds_alternative<Tensor>(layer.weight)) return x;
  const GlobalScale& stored = layer.input_scale;
  const Tensor largest = stored ? Tensor{} : agree(amax(device, x));
  if (const auto* weight = std::get_if<Nvfp4View>(&layer.weight)) {
    const Dialect dialect = dialect_of(*weight);
    return quantize_nvfp4(device, x,
                          stored ? stored : nvfp4_global_scale(device, largest, dialect, x.dtype()),
                          dialect);
  }
  return quantize_fp8(device, x, stored ? stored : fp8_scale(device, largest));
}

template <Device D, class Agree>
Tensor apply_linear(const D& device, const Tensor& x, const Linear& layer, DType dtype,
                    Agree agree) {
  require(x.dims() >= 1 && x.size(-1) == layer.in_features(), "a linear with ", layer.in_features(),
          " inputs was given shape ", x.shape());
  const Tensor rows = as_matrix(device, affine(device, x, layer.pre_quant_scale, {}, x.dtype()));
  const Tensor out = device.empty({rows.size(0), layer.out_features()}, dtype);
  device.matmul(out, product_input(device, rows, layer, agree), layer.weight, layer.bias);
  return out.reshape(x.shape().with(-1, layer.out_features()));
}

}  // namespace detail

/// [..., in_features] -> [..., out_features], for a `layer` of any format uploaded to `device`. The
/// sum is in f32; the result has the type of `x` unless `dtype` asks for f32.
template <Device D>
Tensor linear(const D& device, const Tensor& x, const Linear& layer,
              std::optional<DType> dtype = {}) {
  return detail::apply_linear(device, x, layer, dtype.value_or(x.dtype()), std::identity{});
}

/// The same where the ranks of `comm` hold parts of one input. If the layer quantises it with no
/// stored scale, they agree on one, so that it does not depend on their number; all must call it.
template <Communicator Comm>
Tensor linear(const Comm& comm, const Tensor& x, const Linear& layer,
              std::optional<DType> dtype = {}) {
  return detail::apply_linear(
      comm.device(), x, layer, dtype.value_or(x.dtype()),
      [&](const Tensor& local) { return all_reduce(comm, local, Reduction::max); });
}

}  // namespace tpkit
