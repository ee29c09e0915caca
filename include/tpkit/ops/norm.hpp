#pragma once

#include <string>

#include "tpkit/ops/elementwise.hpp"

namespace tpkit {

enum class NormKind : std::uint8_t { rms, layer };

struct NormWeights {
  Tensor weight{};  ///< [width], optional.
  Tensor bias{};    ///< [width], optional.
  float epsilon = 1e-5F;
  NormKind kind = NormKind::rms;
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.
  float gain_offset = 0;  ///< With a weight, the gain is `gain_offset` + weight.
};

/// x * (1 + scale) + shift, with vectors chosen per token. Either may be absent.
struct Modulation {
  TaggedRows shift{};
  TaggedRows scale{};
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

  TPKIT_HOST_DEVICE float mean_of(auto lanes, auto term) const {
    return lanes.sum(width, term) / static_cast<float>(width);
  }

  TPKIT_HOST_DEVICE Standardizer standardizer(const T* in, auto lanes) const {
    const auto count = static_cast<float>(width);
    const auto element = [](Index i, const T* row) -> float { return row[i]; };
    const float mean = kind == NormKind::rms ? 0 : sum_elements(lanes, width, element, in) / count;
    const auto square = [mean](Index i, const T* row) { return (row[i] - mean) * (row[i] - mean); };
    return {mean, inverse_root(sum_elements(lanes, width, square, in) / count + epsilon)};
  }

  TPKIT_HOST_DEVICE float gained(float value, Index i) const {
    return weight ? value * (gain_offset + weight[i]) : value;
  }

  TPKIT_HOST_DEVICE float weighted(float value, Index i) const {
    return bias ? gained(value, i) + bias[i] : gained(value, i);
  }
};

template <class T>
struct Normalize {
  NormInputs<T> norm;
  Rows<T> out;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = norm.x[row];
    const auto standard = norm.standardizer(in, lanes);
    const float* shift = norm.shifts[row];
    const float* scale = norm.scales[row];
    const auto write = [&](auto scaled) {
      const auto one = [&](Index i, T* to, const T* x, const float* gains, const float* biases,
                           const float* scales, const float* shifts) {
        float value = standard(x[i]);
        if (norm.weight) value *= norm.gain_offset + gains[i];
        if (norm.bias) value += biases[i];
        value = scaled(value, scales, i);
        to[i] = T(shift ? value + shifts[i] : value);
      };
      for_elements(lanes, norm.width, one, out[row], in, norm.weight, norm.bias, scale, shift);
    };
    // g++ takes three tests out of a loop, and with one left in it does not vectorise.
    if (scale)
      return write([](float value, const float* by, Index i) { return value * (1 + by[i]); });
    write([](float value, const float* /*by*/, Index /*i*/) { return value; });
  }
};

template <class T>
struct NormalizeBackward {
  NormInputs<T> norm;
  Rows<const float> d_out;
  Rows<float> d_x;
  Rows<float> for_weight;  // Like the next two: optional, and each row's term of that gradient.
  Rows<float> for_bias;
  Rows<float> for_scale;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = norm.x[row];
    const auto standard = norm.standardizer(in, lanes);
    const float* d = d_out[row];
    const float* scale = norm.scales[row];
    const auto write = [&](Rows<float> rows, auto term) {
      if (float* to = rows.data ? rows[row] : nullptr) {
        lanes.for_each(norm.width, [&](Index i) { to[i] = term(i); });
      }
    };
    const auto before_scale = [&](Index i) { return scale ? d[i] * (1 + scale[i]) : d[i]; };
    write(for_scale, [&](Index i) { return d[i] * norm.weighted(standard(in[i]), i); });
    write(for_bias, before_scale);
    write(for_weight, [&](Index i) { return before_scale(i) * standard(in[i]); });
    write(d_x, [&](Index i) { return norm.gained(before_scale(i), i); });

    const float* g = d_x[row];
    const float mean =
        norm.kind == NormKind::rms ? 0 : norm.mean_of(lanes, [&](Index i) { return g[i]; });
    const float along = norm.mean_of(lanes, [&](Index i) { return g[i] * standard(in[i]); });
    write(d_x, [&](Index i) { return (g[i] - mean - standard(in[i]) * along) * standard.factor; });
  }
};

}  // namespace detail

/// Normalises the last dimension of `x`, then modulates it, rounding once. The parameters are f32
/// on `device`.
template <Device D>
Tensor normalize(const D& device, const Tensor& x, const NormWeights& norm,
                 const Modulation& modulation = {}) {
  const Tensor matrix = detail::as_matrix(device, x);
  const Index width = matrix.size(1);
  const auto inputs = [=, shifts = detail::TagLookup::of(device, modulation.shift, x),
                       scales = detail::TagLookup::of(device, modulation.scale, x)]<class T>(T) {
    return detail::NormInputs<T>{
        Rows<const T>(matrix),
        detail::parameter_data(device, norm.weight, {width}, "a norm's weight"),
        norm.gain_offset,
        detail::parameter_data(device, norm.bias, {width}, "a norm's bias"),
        shifts,
        scales,
        norm.epsilon,
        norm.kind,
        width};
  };
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T type) {
    device.for_rows(out.size(0), width, detail::Normalize<T>{inputs(type), Rows<T>(out)});
  });

  const auto backward = [device, inputs, modulation, dtype = x.dtype(),
                         to_weight = needs_gradient(norm.weight),
                         to_bias = needs_gradient(norm.bias),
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
    return Tensors{parts[0], detail::sum_of_rows(device, parts[1]),
                   detail::sum_of_rows(device, parts[2]),
                   detail::sum_by_tag(device, parts[3], modulation.scale),
                   detail::sum_by_tag(device, to_shift ? d : Tensor{}, modulation.shift)};
  };
  return record(out,
                {matrix, norm.weight, norm.bias, modulation.scale.table, modulation.shift.table},
                backward)
      .reshape(x.shape());
}

}  // namespace tpkit
