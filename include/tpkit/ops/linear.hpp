#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/dropout.hpp"
#include "tpkit/ops/product.hpp"
#include "tpkit/ops/token_rounding.hpp"
#include "tpkit/quant/delayed_scaling.hpp"
#include "tpkit/quant/linear.hpp"

namespace tpkit {
namespace detail {

/// `x` as the weight's columns expect it.
template <Device D>
Tensor transformed_input(const D& device, const Tensor& x, const Linear& layer) {
  require(x.dims() >= 1 && x.size(-1) == layer.in_features(), "a linear with ", layer.in_features(),
          " inputs was given shape ", x.shape());
  Tensor rows = as_matrix(device, affine(device, x, layer.pre_quant_scale, {}, x.dtype()));
  if (layer.input_rotation == 0) return rows;
  return cast(device, hadamard(device, rows, layer.input_rotation), x.dtype());
}

/// `x` as the product takes it. `agree` turns this rank's largest magnitudes, or the scales that
/// follow from them, into those to use.
template <Device D, class Agree>
AnyMatrix product_input(const D& device, const Tensor& x, const Linear& layer, Agree agree) {
  const InputRounding rounding = input_rounding(layer);
  if (rounding == InputRounding::none || rounding == InputRounding::int8_blocks) return x;
  const GlobalScale& stored = layer.input_scale;
  if (layer.weight_scales) {
    const DType codes = std::get<Tensor>(layer.weight).dtype();
    return stored ? quantize_whole(device, x, codes, stored)
                  : quantize_like(device, x, codes, layer.weight_scales, [&](const Tensor& own) {
                      return rounding == InputRounding::by_split_token ? agree(own) : own;
                    });
  }
  const auto quantize = [&](const Tensor& rows, const Tensor& largest) -> AnyMatrix {
    const auto* weight = std::get_if<Nvfp4View>(&layer.weight);
    if (!weight) return quantize_fp8(device, rows, stored ? stored : fp8_scale(device, largest));
    const Dialect dialect = dialect_of(*weight);
    return quantize_nvfp4(
        device, rows, stored ? stored : nvfp4_global_scale(device, largest, dialect, rows.dtype()),
        dialect);
  };
  if (rounding != InputRounding::by_token)
    return quantize(x, stored ? Tensor{} : agree(amax(device, x)));
  return round_each_row(device, x, [&](const Tensor& rows, const Tensor& largest) {
    return dequantize(device, quantize(rows, largest));
  });
}

/// x weight^T + bias. With `fp8`, its three products are of FP8 operands.
template <Device D>
Tensor dense_product(const D& device, const Tensor& x, const Tensor& weight, const Tensor& bias,
                     DType dtype, const std::shared_ptr<const Fp8Scales>& fp8 = {}) {
  const bool training = recording_of(x) != nullptr;
  const Matrix input = fp8 ? Matrix(cast_delayed<E4M3>(device, x, fp8->input, training)) : x;
  Tensor out =
      product(device, input,
              fp8 ? Matrix(cast_delayed<E4M3>(device, weight, fp8->weight, training)) : weight,
              dtype, bias);
  if (!recording_of(std::array<Tensor, 3>{x, weight, bias})) return out;

  // The input is kept only for the weight's gradient.
  const auto backward = [device, fp8, kept = needs_gradient(weight) ? input : Matrix{},
                         saved = Saved(weight), narrow = x.dtype(), to_x = needs_gradient(x),
                         to_weight = needs_gradient(weight),
                         to_bias = needs_gradient(bias)](const Tensor& d) {
    const Matrix d_out =
        fp8 ? Matrix(cast_delayed<E5M2>(device, d, fp8->gradient, true)) : cast(device, d, narrow);
    Tensors gradients(3);
    if (to_x) {
      const Matrix again =
          fp8 ? Matrix(cast_delayed<E4M3>(device, saved.get(), fp8->weight, false)) : saved.get();
      gradients[0] = product(device, d_out, transposed(again), DType::f32);
    }
    if (to_weight) gradients[1] = product(device, transposed(d_out), transposed(kept), DType::f32);
    if (to_bias) gradients[2] = sum_of_rows(device, d);
    return gradients;
  };
  // Fetching the weight again is a collective.
  const bool fetches = weight.link().node && weight.link().node->reload;
  return record(out, {x, weight, bias}, backward, fetches ? IfUnused::run : IfUnused::skip);
}

/// x weight^T + bias for a quantised `layer`. Its weight gets no gradient, and that of `x` passes
/// through any rounding as if there were none.
template <Device D, class Agree>
Tensor quantized_product(const D& device, const Tensor& x, const Linear& layer, DType dtype,
                         Agree agree) {
  const WeightedOutput only{device.empty({x.size(0), layer.out_features()}, dtype),
                            weight_of(layer), layer.bias};
  multiply_each(device, product_input(device, x.detached(), layer, agree), {&only, 1},
                input_rounding(layer) == InputRounding::int8_blocks, x.dtype());

  const auto backward = [device, weight = only.weight, narrow = x.dtype(), to_x = needs_gradient(x),
                         to_bias = needs_gradient(layer.bias)](const Tensor& d) {
    Tensors gradients(2);
    if (to_x) {
      gradients[0] = product(device, cast(device, d, narrow),
                             dequantize(device, weight, narrow).transpose(0, 1), DType::f32);
    }
    if (to_bias) gradients[1] = sum_of_rows(device, d);
    return gradients;
  };
  return record(only.out, {x, layer.bias}, backward);
}

/// `out` plus what the uploaded `adapters` make of `x`. The `mask` is for one that has dropout.
template <Device D>
Tensor add_adapters(const D& device, Tensor out, const Tensor& x, std::span<const LowRank> adapters,
                    DropoutMask mask = {}) {
  for (const LowRank& adapter : adapters) {
    mask.rate = mask.rows ? adapter.dropout : 0;
    const Tensor rows = dropout(device, as_matrix(device, x), mask);
    const Tensor hidden = dense_product(device, rows, adapter.down, {}, DType::f32);
    const Tensor weighted = cast(device, times(device, hidden, adapter.scale), x.dtype());
    out = add(device, out, dense_product(device, weighted, adapter.up, {}, out.dtype()));
  }
  return out;
}

template <Device D, class Agree>
Tensor apply_linear(const D& device, const Tensor& x, const Linear& layer, DType dtype, Agree agree,
                    const std::shared_ptr<const Fp8Scales>& fp8 = {},
                    const DropoutMask& mask = {}) {
  const Tensor rows = transformed_input(device, x, layer);
  const Tensor* dense = dense_weight(layer);
  const Tensor out = dense ? dense_product(device, rows, *dense, layer.bias, dtype, fp8)
                           : quantized_product(device, rows, layer, dtype, agree);
  return add_adapters(device, out, x, layer.adapters, mask)
      .reshape(x.shape().with(-1, layer.out_features()));
}

/// Whether two layers on a device make the same of an input before they multiply it.
inline bool round_alike(const Linear& a, const Linear& b) {
  const InputRounding rounding = input_rounding(a);
  if (a.pre_quant_scale || b.pre_quant_scale || a.in_features() != b.in_features() ||
      a.input_rotation != b.input_rotation || rounding != input_rounding(b))
    return false;
  if (rounding == InputRounding::none || rounding == InputRounding::int8_blocks) return true;
  if (a.weight.index() != b.weight.index() || a.input_scale.rule != b.input_scale.rule ||
      a.input_scale.value.address() != b.input_scale.value.address())
    return false;
  if (const auto* nvfp4 = std::get_if<Nvfp4View>(&a.weight))
    return dialect_of(*nvfp4) == dialect_of(std::get<Nvfp4View>(b.weight));
  return !a.weight_scales ||
         (a.weight_scales.columns == b.weight_scales.columns &&
          rounding != InputRounding::by_split_token &&
          std::get<Tensor>(a.weight).dtype() == std::get<Tensor>(b.weight).dtype());
}

/// Whether `layers` all multiply the same form of `x`, and leave no gradient to record.
inline bool share_input(const Tensor& x, std::span<const Linear> layers) {
  return !layers.empty() && !recording_of(x) && std::ranges::all_of(layers, [&](const Linear& one) {
    return round_alike(one, layers[0]);
  });
}

/// `apply_linear` for each of some `layers` that `share_input`.
template <Device D, class Agree>
Tensors apply_together(const D& device, const Tensor& x, std::span<const Linear> layers,
                       Agree agree) {
  const Tensor rows = transformed_input(device, x, layers[0]);
  std::vector<WeightedOutput> outputs;
  for (const Linear& layer : layers) {
    outputs.push_back({device.empty({rows.size(0), layer.out_features()}, x.dtype()),
                       weight_of(layer), layer.bias});
  }
  multiply_each(device, product_input(device, rows, layers[0], agree), outputs,
                input_rounding(layers[0]) == InputRounding::int8_blocks, x.dtype());
  Tensors results;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    results.push_back(add_adapters(device, std::exchange(outputs[i].out, {}), x, layers[i].adapters)
                          .reshape(x.shape().with(-1, layers[i].out_features())));
  }
  return results;
}

template <Communicator Comm>
auto agree_over(const Comm& comm) {
  return [&comm](const Tensor& local) { return all_reduce(comm, local, Reduction::max); };
}

}  // namespace detail

/// Applies a `layer` of any format, uploaded to `device`, to x [..., in_features], and returns
/// [..., out_features]. The sum is in f32; the result has the type of `x` unless `dtype` asks for
/// f32. Does not communicate.
template <Device D>
Tensor linear(const D& device, const Tensor& x, const Linear& layer,
              std::optional<DType> dtype = {}) {
  return detail::apply_linear(device, x, layer, dtype.value_or(x.dtype()), std::identity{});
}

/// Applies `layer` to this rank's `x`, where the ranks of `comm` hold parts of one input. If the
/// layer quantises its input with no stored scale, the ranks agree on a scale, so that the result
/// does not depend on their number. The results are not summed over ranks. If the layer is from
/// `slice_inputs` and has `weight_scales`, the ranks must hold the same tokens. All ranks must call
/// it.
template <Communicator Comm>
Tensor linear(const Comm& comm, const Tensor& x, const Linear& layer,
              std::optional<DType> dtype = {}) {
  return detail::apply_linear(comm.device(), x, layer, dtype.value_or(x.dtype()),
                              detail::agree_over(comm));
}

}  // namespace tpkit
