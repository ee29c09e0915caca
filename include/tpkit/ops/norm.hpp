#pragma once

#include <string>

#include "tpkit/ops/elementwise.hpp"

namespace tpkit {

/// How a norm brings a row to unit size.
enum class NormKind : std::uint8_t {
  rms,    ///< Divides a row by its root mean square.
  layer,  ///< Subtracts the row's mean first.
};

/// A norm over the last dimension: its kind and its tensors. A layer is built from whole host
/// tensors, and `normalize` takes f32 ones on the device.
struct NormWeights {
  Tensor weight{};                ///< The gain, [width]. Optional.
  Tensor bias{};                  ///< Added after the gain, [width]. Optional.
  float epsilon = 1e-5F;          ///< Added to the mean square, under the root.
  NormKind kind = NormKind::rms;  ///< Whether the mean is subtracted first.
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.
  float gain_offset = 0;  ///< With a weight, the gain is `gain_offset` + weight.
};

/// x * (1 + scale) + shift, with vectors chosen per token. Either may be absent.
struct Modulation {
  TaggedRows shift{};  ///< Added last.
  TaggedRows scale{};  ///< One plus this multiplies the normalised row.
};

namespace detail {

/// What the forward and the backward both read.
template <class T>
struct NormInputs {
  Rows<const T> x;
  const float* weight;
  float gain_offset;
  const float* bias;
  TagLookup shifts;
  TagLookup scales;
  float epsilon;
  NormKind kind;
  Index width;

  struct Standardizer {
    float mean;
    float factor;

    TPKIT_HOST_DEVICE float operator()(float value) const { return (value - mean) * factor; }
  };

  TPKIT_HOST_DEVICE Standardizer standardizer(const T* in, auto lanes) const {
    const auto count = static_cast<float>(width);
    const auto element = [](Index i, const T* row) -> float { return row[i]; };
    const float mean = kind == NormKind::rms ? 0 : sum_elements(lanes, width, element, in) / count;
    const auto square = [mean](Index i, const T* row) { return (row[i] - mean) * (row[i] - mean); };
    return {mean, inverse_root(sum_elements(lanes, width, square, in) / count + epsilon)};
  }

  // `gains` and `biases` stand for `weight` and `bias` in a loop of `for_elements`.

  TPKIT_HOST_DEVICE float gained(float value, Index i, const float* gains) const {
    return weight ? value * (gain_offset + gains[i]) : value;
  }

  TPKIT_HOST_DEVICE float weighted(float value, Index i, const float* gains,
                                   const float* biases) const {
    value = gained(value, i, gains);
    return bias ? value + biases[i] : value;
  }

  /// Writes a row, normalised and modulated, to `out`.
  TPKIT_HOST_DEVICE void write(T* out, Index row, auto lanes) const {
    const T* in = x[row];
    const auto standard = standardizer(in, lanes);
    const float* shift = shifts[row];
    const float* scale = scales[row];
    const auto loop = [&](auto scaled) {
      const auto one = [&](Index i, T* to, const T* from, const float* gains, const float* biases,
                           const float* times, const float* plus) {
        const float value = scaled(weighted(standard(from[i]), i, gains, biases), times, i);
        to[i] = T(shift ? value + plus[i] : value);
      };
      for_elements(lanes, width, one, out, in, weight, bias, scale, shift);
    };
    // g++ unswitches at most three conditions per loop, and a fourth would stop vectorisation.
    if (scale)
      return loop([](float value, const float* by, Index i) { return value * (1 + by[i]); });
    loop([](float value, const float* /*by*/, Index /*i*/) { return value; });
  }
};

template <class T>
struct Normalize {
  NormInputs<T> norm;
  Rows<T> out;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    norm.write(out[row], row, lanes);
  }
};

/// `norm` reads the rows that `sum` writes.
template <class T>
struct AddAndNormalize {
  AddResidual<T> sum;
  Normalize<T> norm;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    sum(row, lanes);
    norm(row, lanes);
  }
};

template <class T>
struct NormalizeBackward {
  NormInputs<T> norm;
  Rows<const float> d_out;
  Rows<float> d_x;
  Rows<float> for_weight;  // Like the next two: optional; each row's term of that gradient.
  Rows<float> for_bias;
  Rows<float> for_scale;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    using Floats = const float*;
    const T* in = norm.x[row];
    const auto standard = norm.standardizer(in, lanes);
    const float* scale = norm.scales[row];
    const auto write = [&](Rows<float> rows, auto term, const auto*... arrays) {
      const auto one = [&](Index i, float* to, const auto*... from) { to[i] = term(i, from...); };
      if (rows.data) for_elements(lanes, norm.width, one, rows[row], arrays...);
    };
    const auto to_scale = [&](Index i, Floats d, const T* x, Floats gains, Floats biases) {
      return d[i] * norm.weighted(standard(x[i]), i, gains, biases);
    };
    const auto to_bias = [&](Index i, Floats d, Floats by) {
      return scale ? d[i] * (1 + by[i]) : d[i];
    };
    const auto to_weight = [&](Index i, Floats d, Floats by, const T* x) {
      return to_bias(i, d, by) * standard(x[i]);
    };
    const auto to_standard = [&](Index i, Floats d, Floats by, Floats gains) {
      return norm.gained(to_bias(i, d, by), i, gains);
    };
    write(for_scale, to_scale, d_out[row], in, norm.weight, norm.bias);
    write(for_bias, to_bias, d_out[row], scale);
    write(for_weight, to_weight, d_out[row], scale, in);
    write(d_x, to_standard, d_out[row], scale, norm.weight);

    const float* so_far = d_x[row];
    const auto mean_of = [&](auto term) {
      return sum_elements(lanes, norm.width, term, so_far, in) / static_cast<float>(norm.width);
    };
    const float mean =
        norm.kind == NormKind::rms ? 0 : mean_of([](Index i, Floats g, const T*) { return g[i]; });
    const float along =
        mean_of([&](Index i, Floats g, const T* x) { return g[i] * standard(x[i]); });
    const auto to_x = [&](Index i, Floats g, const T* x) {
      return (g[i] - mean - standard(x[i]) * along) * standard.factor;
    };
    write(d_x, to_x, so_far, in);
  }
};

/// A function from a `T` to the `NormInputs<T>` of `x`, whose rows are `matrix`.
template <Device D>
auto norm_inputs(const D& device, const Tensor& x, const Tensor& matrix, const NormWeights& norm,
                 const Modulation& modulation) {
  return [=, width = matrix.size(1), shifts = TagLookup::of(device, modulation.shift, x),
          scales = TagLookup::of(device, modulation.scale, x)]<class T>(T) {
    return NormInputs<T>{Rows<const T>(matrix),
                         parameter_data(device, norm.weight, {width}, "a norm's weight"),
                         norm.gain_offset,
                         parameter_data(device, norm.bias, {width}, "a norm's bias"),
                         shifts,
                         scales,
                         norm.epsilon,
                         norm.kind,
                         width};
  };
}

/// Adds `update` to `x`, and returns the norm of that sum, in one kernel. Neither is on a tape.
template <Device D>
Tensor add_and_normalize(const D& device, Tensor& x, const Tensor& update,
                         const NormWeights& norm) {
  require_shape(update, x.shape(), "the second term of a sum");
  const Tensor a = as_matrix(device, x);
  const Tensor b = as_matrix(device, update);
  const Tensor sum = device.empty(a.shape(), x.dtype());
  const Tensor out = device.empty(a.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T type) {
    device.for_rows(
        a.size(0), a.size(1),
        AddAndNormalize<T>{{Rows<const T>(a), Rows<const T>(b), {}, Rows<T>(sum), a.size(1)},
                           {norm_inputs(device, x, sum, norm, {})(type), Rows<T>(out)}});
  });
  x = sum.reshape(x.shape());
  return out.reshape(x.shape());
}

}  // namespace detail

/// Normalises the last dimension of `x`, then modulates it, rounding once. The parameters are f32
/// on `device`.
template <Device D>
Tensor normalize(const D& device, const Tensor& x, const NormWeights& norm,
                 const Modulation& modulation = {}) {
  const Tensor matrix = detail::as_matrix(device, x);
  const Index width = matrix.size(1);
  const auto inputs = detail::norm_inputs(device, x, matrix, norm, modulation);
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T type) {
    device.for_rows(out.size(0), width, detail::Normalize<T>{inputs(type), Rows<T>(out)});
  });

  const auto backward = [device, inputs, modulation, dtype = x.dtype(),
                         to_weight = needs_gradient(norm.weight),
                         to_bias = needs_gradient(norm.bias),
                         exact_weight = detail::exact_total_of(norm.weight),
                         exact_bias = detail::exact_total_of(norm.bias),
                         to_scale = needs_gradient(modulation.scale.table),
                         to_shift = needs_gradient(modulation.shift.table)](const Tensor& d) {
    const auto room = [&](bool wanted) { return detail::empty_if(wanted, device, d.shape()); };
    const Tensors parts{room(true), room(to_weight), room(to_bias), room(to_scale)};
    dispatch(dtype, [&]<class T>(T type) {
      device.for_rows(d.size(0), d.size(1),
                      detail::NormalizeBackward<T>{inputs(type), Rows<const float>(d),
                                                   Rows<float>(parts[0]), Rows<float>(parts[1]),
                                                   Rows<float>(parts[2]), Rows<float>(parts[3])});
    });
    return Tensors{parts[0], detail::sum_of_rows(device, parts[1], exact_weight),
                   detail::sum_of_rows(device, parts[2], exact_bias),
                   detail::sum_by_tag(device, parts[3], modulation.scale),
                   detail::sum_by_tag(device, to_shift ? d : Tensor{}, modulation.shift)};
  };
  return record(out,
                {matrix, norm.weight, norm.bias, modulation.scale.table, modulation.shift.table},
                backward)
      .reshape(x.shape());
}

}  // namespace tpkit
