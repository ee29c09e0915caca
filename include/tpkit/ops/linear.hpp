#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/dropout.hpp"
#include "tpkit/ops/exact_products.hpp"
#include "tpkit/ops/token_rounding.hpp"
#include "tpkit/quant/delayed_scaling.hpp"
#include "tpkit/quant/linear.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

namespace tpkit {
namespace detail {

template <class T>
struct ReorderColumns {
  Rows<const T> x;
  Rows<T> out;
  const Index* order;
  Index width;
  bool undoes;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(
        width, [&](Index i) { out[row][undoes ? order[i] : i] = x[row][undoes ? i : order[i]]; });
  }
};

/// The matrix whose column i is column `order[i]` of `x`, or the inverse if it `undoes` that.
template <Device D>
Tensor reorder_columns(const D& device, const Tensor& x, const Tensor& order, bool undoes = false) {
  const Tensor rows = as_matrix(device, x);
  const auto* places = parameter_data<Index>(device, order, {rows.size(1)}, "the inputs' order");
  const Tensor out = device.empty(rows.shape(), rows.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        rows.size(0), rows.size(1),
        ReorderColumns<T>{Rows<const T>(rows), Rows<T>(out), places, rows.size(1), undoes});
  });
  return record(out, {rows}, [device, order, undoes](const Tensor& d) {
    return Tensors{reorder_columns(device, d, order, !undoes)};
  });
}

/// `x` as a matrix, after the layer's reordering, `pre_quant_scale` and Hadamard rotation, if any.
template <Device D>
Tensor transformed_input(const D& device, const Tensor& x, const Linear& layer) {
  require(x.dims() >= 1 && x.size(-1) == layer.in_features(), "a linear with ", layer.in_features(),
          " inputs was given shape ", x.shape());
  Tensor rows = layer.input.order ? reorder_columns(device, x, layer.input.order) : x;
  rows = as_matrix(device, affine(device, rows, layer.input.pre_quant_scale, {}, x.dtype()));
  if (layer.input.rotation == 0) return rows;
  return cast(device, hadamard(device, rows, layer.input.rotation), x.dtype());
}

/// `x`, quantised as the layer's matmul needs. `agree` turns this rank's largest magnitudes, or the
/// scales that follow from them, into those that all ranks use.
template <Device D, class Agree>
Matrix product_input(const D& device, const Tensor& x, const Linear& layer, Agree agree) {
  const Matrix& weight = layer.weight;
  if (layer.input.rounding == InputRounding::weight_type)
    return cast(device, x, weight.codes.dtype());
  if (!layer.input.quantizes()) return x;
  const bool stored = layer.input.rounding == InputRounding::stored_scale;
  if (weight.has_scale_grid()) {
    if (stored) return quantize_whole(device, x, weight.format.codes, layer.input.scale);
    return quantize_like(device, x, weight.format.codes, weight.scales, [&](const Tensor& own) {
      return splits_token_scales(layer) ? agree(own) : own;
    });
  }
  const auto quantize = [&](const Tensor& rows, const Tensor& largest) -> Matrix {
    const GlobalScale& scale = layer.input.scale;
    if (weight.format != formats::nvfp4)
      return quantize_fp8(device, rows, stored ? scale : fp8_scale(device, largest));
    const Dialect dialect = dialect_of(weight);
    return quantize_nvfp4(
        device, rows, stored ? scale : nvfp4_global_scale(device, largest, dialect, rows.dtype()),
        dialect);
  };
  if (layer.input.rounding != InputRounding::per_token)
    return quantize(x, stored ? Tensor{} : agree(amax(device, x)));
  return round_each_row(device, x, [&](const Tensor& rows, const Tensor& largest) {
    return dequantize(device, quantize(rows, largest));
  });
}

/// Rounds `x` as `layer` does, and multiplies it by the weight of each of the `outputs`.
template <Device D, class Agree>
void round_and_multiply(const D& device, const Tensor& x, const Linear& layer,
                        std::span<const MatmulOutput> outputs, Agree agree) {
  device.matmul(MatmulProblem{product_input(device, x, layer, agree), outputs, x.dtype(),
                              layer.input.rounding == InputRounding::int8_blocks});
}

/// x weight^T + bias, as a new tensor of `dtype`.
template <Device D>
Tensor product(const D& device, const Matrix& x, const Matrix& weight, DType dtype,
               const Tensor& bias = {}) {
  Tensor out = device.empty({x.shape()[0], weight.shape()[0]}, dtype);
  tpkit::matmul(device, out, x, weight, bias);
  return out;
}

/// The gradient of a linear's input.
template <Device D>
Tensor input_gradient(const D& device, const Matrix& d_out, const Matrix& weight,
                      const ExactBackward& exact) {
  return exact.products ? exact.products->to_input(d_out, weight, exact.first)
                        : product(device, d_out, transposed(weight), DType::f32);
}

/// x weight^T + bias. With `fp8`, the forward matmul and both backward ones have FP8 operands.
/// `rounds_x` is for `InputRounding::weight_type`, through which the gradient passes straight.
template <Device D>
Tensor dense_product(const D& device, const Tensor& x, const Tensor& weight, const Tensor& bias,
                     DType dtype, const std::shared_ptr<const Fp8Scales>& fp8 = {},
                     const ExactBackward& exact = {}, bool rounds_x = false) {
  const bool training = recording_of(x) != nullptr;
  const Matrix input = fp8        ? cast_delayed<E4M3>(device, x, fp8->input, training)
                       : rounds_x ? cast(device, x.detached(), weight.dtype())
                                  : x;
  Tensor out = product(device, input,
                       fp8 ? cast_delayed<E4M3>(device, weight, fp8->weight, training) : weight,
                       dtype, bias);
  if (!recording_of(std::array<Tensor, 3>{x, weight, bias})) return out;

  // The input is kept only for the weight's gradient.
  const auto backward = [device, fp8, exact, bias_total = exact_total_of(bias),
                         kept = needs_gradient(weight) ? input : Matrix{}, saved = Saved(weight),
                         narrow = x.dtype(), to_x = needs_gradient(x),
                         to_weight = needs_gradient(weight),
                         to_bias = needs_gradient(bias)](const Tensor& d) {
    const Matrix d_out =
        fp8 ? cast_delayed<E5M2>(device, d, fp8->gradient, true) : cast(device, d, narrow);
    Tensors gradients(3);
    if (to_x) {
      const Matrix again =
          fp8 ? cast_delayed<E4M3>(device, saved.get(), fp8->weight, false) : saved.get();
      gradients[0] = input_gradient(device, d_out, again, exact);
    }
    if (to_weight) {
      gradients[1] = exact.products
                         ? exact.products->to_weight(d_out, kept)
                         : product(device, transposed(d_out), transposed(kept), DType::f32);
    }
    if (to_bias) gradients[2] = sum_of_rows(device, d, bias_total);
    return gradients;
  };
  // Fetching the weight again is a collective.
  const bool communicates = exact.products || (weight.link().node && weight.link().node->reload);
  return record(out, {x, weight, bias}, backward, communicates ? IfUnused::run : IfUnused::skip);
}

/// x weight^T + bias for a quantised `layer`. Its weight gets no gradient, and the gradient of `x`
/// passes straight through any rounding.
template <Device D, class Agree>
Tensor quantized_product(const D& device, const Tensor& x, const Linear& layer, DType dtype,
                         Agree agree, const ExactBackward& exact) {
  const MatmulOutput only{device.empty({x.size(0), layer.out_features()}, dtype), layer.weight,
                          layer.bias};
  round_and_multiply(device, x.detached(), layer, {&only, 1}, agree);

  const auto backward = [device, exact, bias_total = exact_total_of(layer.bias),
                         weight = only.weight, narrow = x.dtype(), to_x = needs_gradient(x),
                         to_bias = needs_gradient(layer.bias)](const Tensor& d) {
    Tensors gradients(2);
    if (to_x) {
      gradients[0] = input_gradient(device, cast(device, d, narrow),
                                    dequantize(device, weight, narrow), exact);
    }
    if (to_bias) gradients[1] = sum_of_rows(device, d, bias_total);
    return gradients;
  };
  return record(only.out, {x, layer.bias}, backward,
                exact.products ? IfUnused::run : IfUnused::skip);
}

/// `out` plus the outputs of the uploaded `adapters` for `x`. `mask` is for an adapter's dropout.
template <Device D>
Tensor add_adapters(const D& device, Tensor out, const Tensor& x, std::span<const LowRank> adapters,
                    DropoutMask mask = {}, const ExactBackward& exact = {}) {
  for (const LowRank& adapter : adapters) {
    mask.rate = mask.rows ? adapter.dropout : 0;
    const Tensor rows = dropout(device, as_matrix(device, x), mask);
    // Every rank holds all of `down`.
    const Tensor hidden =
        dense_product(device, rows, adapter.down, {}, DType::f32, {}, {exact.products});
    const Tensor weighted = cast(device, times(device, hidden, adapter.scale), x.dtype());
    out = add(device, out, dense_product(device, weighted, adapter.up, {}, out.dtype(), {}, exact));
  }
  return out;
}

template <Device D, class Agree>
Tensor apply_linear(const D& device, const Tensor& x, const Linear& layer, DType dtype, Agree agree,
                    const std::shared_ptr<const Fp8Scales>& fp8 = {}, const DropoutMask& mask = {},
                    const ExactBackward& exact = {}) {
  require_possible_rounding(layer);
  const auto transform = [&](const Tensor& input) {
    return transformed_input(device, input, layer);
  };
  const Tensor rows =
      exact.products && (layer.input.rotation > 0 || layer.input.order) && needs_gradient(x)
          ? exact.products->through(x, transform)
          : transform(x);
  const Tensor out = layer.weight.is_dense()
                         ? dense_product(device, rows, layer.weight.codes, layer.bias, dtype, fp8,
                                         exact, layer.input.rounding == InputRounding::weight_type)
                         : quantized_product(device, rows, layer, dtype, agree, exact);
  return add_adapters(device, out, x, layer.adapters, mask, exact)
      .reshape(x.shape().with(-1, layer.out_features()));
}

/// Whether two layers on a device transform and round an input in the same way.
inline bool round_alike(const Linear& a, const Linear& b) {
  if (a.input.order || b.input.order || a.input.pre_quant_scale || b.input.pre_quant_scale ||
      a.in_features() != b.in_features() || a.input.rotation != b.input.rotation ||
      a.input.rounding != b.input.rounding)
    return false;
  if (a.input.rounding == InputRounding::weight_type)
    return a.weight.codes.dtype() == b.weight.codes.dtype();
  if (a.input.rounding == InputRounding::int8_blocks)
    return int8_block(a.weight.format) == int8_block(b.weight.format);
  if (!a.input.quantizes()) return true;
  return a.weight.format == b.weight.format && dialect_of(a.weight) == dialect_of(b.weight) &&
         a.weight.scales.columns == b.weight.scales.columns &&
         a.input.scale.rule == b.input.scale.rule &&
         a.input.scale.value.address() == b.input.scale.value.address() &&
         !splits_token_scales(a) && !splits_token_scales(b);
}

/// Whether `layers` all transform and quantise `x` alike, and `x` is on no tape.
inline bool share_input(const Tensor& x, std::span<const Linear> layers) {
  return !layers.empty() && !recording_of(x) && std::ranges::all_of(layers, [&](const Linear& one) {
    return round_alike(one, layers[0]);
  });
}

/// The most tokens for which launching a kernel takes about as long as running it.
inline constexpr Index few_tokens = 256;

/// `apply_linear` for each of some `layers` that `share_input`. If the weights are adjacent, so are
/// the results of few tokens, which lets a device make them in one product.
template <Device D, class Agree>
Tensors apply_together(const D& device, const Tensor& x, std::span<const Linear> layers,
                       Agree agree) {
  const Tensor rows = transformed_input(device, x, layers[0]);
  Index features = 0;
  bool adjacent = D::memory == Memory::device && rows.size(0) <= few_tokens;
  for (const Linear& layer : layers) {
    features += layer.out_features();
    adjacent = adjacent && layer.weight.is_dense() && layer.weight.codes.owner() &&
               layer.weight.codes.owner() == layers[0].weight.codes.owner();
  }
  const Tensor all = adjacent ? device.empty({rows.size(0), features}, x.dtype()) : Tensor{};
  std::vector<MatmulOutput> outputs;
  Range columns{};
  for (const Linear& layer : layers) {
    columns = Range{0, layer.out_features()}.shifted(columns.stop);
    outputs.push_back(
        {all ? all.slice(1, columns) : device.empty({rows.size(0), columns.size()}, x.dtype()),
         layer.weight, layer.bias});
  }
  round_and_multiply(device, rows, layers[0], outputs, agree);
  Tensors results;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    results.push_back(add_adapters(device, std::exchange(outputs[i].out, {}), x, layers[i].adapters)
                          .unflatten(0, x.shape().spliced(-1, 1, {})));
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
/// `slice_inputs` and scales each token, the ranks must hold the same tokens. All ranks must call
/// it.
template <Communicator Comm>
Tensor linear(const Comm& comm, const Tensor& x, const Linear& layer,
              std::optional<DType> dtype = {}) {
  return detail::apply_linear(comm.device(), x, layer, dtype.value_or(x.dtype()),
                              detail::agree_over(comm));
}

}  // namespace tpkit
