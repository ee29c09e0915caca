#pragma once

#include "tpkit/ops/elementwise.hpp"

namespace tpkit {

enum class NormKind : std::uint8_t { rms, layer };

struct NormParameters {
  Tensor weight{};  ///< [width], optional.
  Tensor bias{};    ///< [width], optional.
  float epsilon = 1e-5F;
  NormKind kind = NormKind::rms;
};

/// x * (1 + scale) + shift, with vectors chosen per token. Either may be absent.
struct Modulation {
  TaggedRows shift{};
  TaggedRows scale{};
};

namespace detail {

template <class T>
struct Normalize {
  Rows<const T> x;
  Rows<T> out;
  const float* weight;
  const float* bias;
  TagLookup shifts;
  TagLookup scales;
  float epsilon;
  NormKind kind;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = x[row];
    const auto count = static_cast<float>(width);
    const float mean = kind == NormKind::rms
                           ? 0
                           : lanes.sum(width, [&](Index i) -> float { return in[i]; }) / count;
    const float squares =
        lanes.sum(width, [&](Index i) { return (in[i] - mean) * (in[i] - mean); });
    const float factor = inverse_root(squares / count + epsilon);
    const float* shift = shifts[row];
    const float* scale = scales[row];
    T* to = out[row];
    lanes.for_each(width, [&](Index i) {
      float value = (in[i] - mean) * factor;
      if (weight) value *= weight[i];
      if (bias) value += bias[i];
      if (scale) value *= 1 + scale[i];
      if (shift) value += shift[i];
      to[i] = T(value);
    });
  }
};

}  // namespace detail

/// Normalises the last dimension of `x`, then modulates it, rounding once. The parameters are f32
/// on `device`.
template <Device D>
Tensor normalize(const D& device, const Tensor& x, const NormParameters& norm,
                 const Modulation& modulation = {}) {
  const Tensor matrix = detail::as_matrix(device, x);
  const Index width = matrix.size(1);
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        out.size(0), width,
        detail::Normalize<T>{
            Rows<const T>(matrix), Rows<T>(out),
            detail::parameter_data(device, norm.weight, {width}, "a norm's weight"),
            detail::parameter_data(device, norm.bias, {width}, "a norm's bias"),
            detail::TagLookup::of(device, modulation.shift, x),
            detail::TagLookup::of(device, modulation.scale, x), norm.epsilon, norm.kind, width});
  });
  return out.reshape(x.shape());
}

}  // namespace tpkit
