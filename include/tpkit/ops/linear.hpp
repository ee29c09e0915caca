#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/quant/delayed_scaling.hpp"
#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/linear.hpp"

namespace tpkit {
namespace detail {

inline bool takes_x_as_it_is(const Linear& layer) {
  return layer.full_precision_matrix_mult || std::holds_alternative<Tensor>(layer.weight);
}

/// `x` as the product takes it: unchanged, or quantised to the weight's format. `agree` turns this
/// rank's largest magnitude into the one to use.
template <Device D, class Agree>
Matrix product_input(const D& device, const Tensor& x, const Linear& layer, Agree agree) {
  if (takes_x_as_it_is(layer)) return x;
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

inline Matrix transposed(const Matrix& matrix) {
  const auto* fp8 = std::get_if<Fp8View>(&matrix);
  if (fp8) return Fp8View{fp8->codes.transpose(0, 1), fp8->scale};
  return std::get<Tensor>(matrix).transpose(0, 1);
}

template <Device D>
Tensor product(const D& device, const Matrix& x, const Matrix& weight, DType dtype,
               const Tensor& bias = {}) {
  Tensor out = device.empty({shape_of(x)[0], shape_of(weight)[0]}, dtype);
  device.matmul(out, x, weight, bias);
  return out;
}

template <Device D>
Tensor int8_product(const D& device, const Tensor& x, const Nvfp4View& weight, DType dtype,
                    const Tensor& bias) {
  if constexpr (Int8Device<D>) {
    Tensor out = device.empty({x.size(0), weight.rows()}, dtype);
    device.matmul_int8(out, x, weight, bias);
    return out;
  } else {
    return product(device, round_to_int8(device, x), weight, dtype, bias);
  }
}

/// With `fp8`, a dense layer's three products are of FP8 operands.
template <Device D, class Agree>
Tensor apply_linear(const D& device, const Tensor& x, const Linear& layer, DType dtype, Agree agree,
                    const std::shared_ptr<const Fp8Scales>& fp8 = {}) {
  require(x.dims() >= 1 && x.size(-1) == layer.in_features(), "a linear with ", layer.in_features(),
          " inputs was given shape ", x.shape());
  const Shape shape = x.shape().with(-1, layer.out_features());
  const Tensor rows = as_matrix(device, affine(device, x, layer.pre_quant_scale, {}, x.dtype()));
  const auto* dense = std::get_if<Tensor>(&layer.weight);
  const bool training = recording_of(rows) != nullptr;
  require(dense || !(training || needs_gradient(layer.bias)), "the quantised linear ", layer.name,
          " has no gradient; convert the checkpoint to bf16 or f32 to train it");
  if (rounds_to_int8(layer))
    return int8_product(device, rows, std::get<Nvfp4View>(layer.weight), dtype, layer.bias)
        .reshape(shape);

  const Matrix input = fp8 ? cast_delayed<E4M3>(device, rows, fp8->input, training)
                           : product_input(device, rows, layer, agree);
  const Tensor out = product(
      device, input, fp8 ? cast_delayed<E4M3>(device, *dense, fp8->weight, training) : layer.weight,
      dtype, layer.bias);
  if (!dense) return out.reshape(shape);

  const auto backward = [device, input, fp8, weight = Saved(*dense), narrow = x.dtype(),
                         to_x = needs_gradient(rows), to_weight = needs_gradient(*dense),
                         to_bias = needs_gradient(layer.bias)](const Tensor& d) {
    const Matrix d_out = fp8 ? Matrix(cast_delayed<E5M2>(device, d, fp8->gradient, true))
                             : affine(device, d, {}, {}, narrow);
    Tensors gradients(3);
    if (to_x) {
      const Matrix again =
          fp8 ? Matrix(cast_delayed<E4M3>(device, weight.get(), fp8->weight, false)) : weight.get();
      gradients[0] = product(device, d_out, transposed(again), DType::f32);
    }
    if (to_weight) gradients[1] = product(device, transposed(d_out), transposed(input), DType::f32);
    if (to_bias) gradients[2] = sum_of_rows(device, d);
    return gradients;
  };
  // Fetching the weight again is a collective.
  const bool fetches = dense->link().node && dense->link().node->reload;
  return record(out, {rows, *dense, layer.bias}, backward, fetches ? IfUnused::run : IfUnused::skip)
      .reshape(shape);
}

/// Whether `layers` all multiply `x` as it is, or all in 8 bits, and leave no gradient to record.
template <Device D>
bool share_input(const Tensor& x, std::span<const Linear> layers) {
  return !recording_of(x) && std::ranges::all_of(layers, [&](const Linear& layer) {
    return !layer.pre_quant_scale && rounds_to_int8(layer) == rounds_to_int8(layers[0]) &&
           (rounds_to_int8(layer) ? Int8Device<D> : takes_x_as_it_is(layer)) && x.dims() >= 1 &&
           x.size(-1) == layer.in_features();
  });
}

/// `apply_linear` for each of some `layers` that `share_input`.
template <FusingDevice D>
Tensors apply_together(const D& device, const Tensor& x, std::span<const Linear> layers) {
  const Tensor rows = as_matrix(device, x);
  std::vector<WeightedOutput> outputs;
  Tensors results;
  for (const Linear& layer : layers) {
    outputs.push_back(
        {device.empty({rows.size(0), layer.out_features()}, x.dtype()), layer.weight, layer.bias});
    results.push_back(outputs.back().out.reshape(x.shape().with(-1, layer.out_features())));
  }
  device.matmul_each(rows, outputs, !layers.empty() && rounds_to_int8(layers[0]));
  return results;
}

template <Communicator Comm>
auto agree_over(const Comm& comm) {
  return [&comm](const Tensor& local) { return all_reduce(comm, local, Reduction::max); };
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
  return detail::apply_linear(comm.device(), x, layer, dtype.value_or(x.dtype()),
                              detail::agree_over(comm));
}

}  // namespace tpkit
