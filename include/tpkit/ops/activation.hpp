#pragma once

#include "tpkit/ops/math.hpp"
#include "tpkit/ops/sums.hpp"

namespace tpkit {

/// The function that an MLP applies to each element; see `activate`.
enum class Activation : std::uint8_t {
  silu,       ///< x sigmoid(x), also called swish.
  gelu,       ///< The exact GELU, with the error function.
  gelu_tanh,  ///< GELU's approximation by tanh: transformers' gelu_pytorch_tanh and gelu_new.
  relu,       ///< max(x, 0).
  sigmoid,    ///< 1 / (1 + e^-x), as in an output gate.
};

/// gpt-oss's variant of SwiGLU. With g = min(gate, `limit`) and u = `up` clamped to +-`limit`, it
/// is g sigmoid(`alpha` g) (u + 1).
struct SwigluClamp {
  float limit = 0;  ///< With 0, SwiGLU is the usual one.
  float alpha = 1;  ///< How sharply the sigmoid switches.

  friend bool operator==(SwigluClamp, SwigluClamp) = default;
};

namespace detail {

/// An activation's value and derivative at a point.
struct Tangent {
  float value;
  float slope;
};

/// Calls `use(function)` with a function from a float to its `Tangent`, so that loops over it have
/// no branch.
TPKIT_HOST_DEVICE void with_activation(Activation activation, auto use) {
  if (activation == Activation::gelu) {
    use([](float z) {
      const float share = normal_distribution(z);
      return Tangent{z * share, share + z * 0.39894228F * exponential(-z * z / 2)};
    });
  } else if (activation == Activation::relu) {
    use([](float z) { return Tangent{z < 0 ? 0 : z, z > 0 ? 1.F : 0.F}; });
  } else if (activation == Activation::sigmoid) {
    use([](float z) {
      const float share = sigmoid(z);
      return Tangent{share, share * (1 - share)};
    });
  } else {
    // Both are z times the sigmoid of an odd polynomial, since 1 + tanh(u) = 2 sigmoid(2u).
    const float linear = activation == Activation::silu ? 1 : 1.59576912F;
    const float cubic = activation == Activation::silu ? 0 : 0.07135482F;
    use([=](float z) {
      const float share = sigmoid(z * (linear + cubic * z * z));
      const float bend = z * share * (1 - share);
      return Tangent{z * share, share + bend * linear + bend * z * z * 3 * cubic};
    });
  }
}

/// The two factors of a clamped SwiGLU.
struct ClampedFactors {
  Tangent gate;
  Tangent up;

  TPKIT_HOST_DEVICE ClampedFactors(SwigluClamp clamp, float z, float u) {
    // Comparing and choosing bits leaves no branch, so that loops over this vectorise.
    const auto limited = [limit = bit_cast<std::uint32_t>(clamp.limit)](float value,
                                                                        bool both_ways) {
      const auto bits = bit_cast<std::uint32_t>(value);
      const std::uint32_t size = both_ways ? bits & ~float_sign_bit : bits;
      const bool beyond = (size > limit) & (size <= float_infinity_bits);
      return Tangent{bit_cast<float>(choose(beyond, (bits & float_sign_bit) | limit, bits)),
                     bit_cast<float>(choose(beyond, 0U, bit_cast<std::uint32_t>(1.F)))};
    };
    const Tangent g = limited(z, false);
    const float share = sigmoid(clamp.alpha * g.value);
    gate = {g.value * share, g.slope * share * (1 + clamp.alpha * g.value * (1 - share))};
    up = limited(u, true);
    up.value += 1;
  }
};

template <class T>
struct Activate {
  Rows<const T> x;
  Rows<const T> up;
  Rows<T> out;
  Activation activation;
  Index width;
  SwigluClamp clamp{};

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    if (clamp.limit > 0) {
      return lanes.for_each(width, [&](Index i) {
        const ClampedFactors at(clamp, x[row][i], up[row][i]);
        out[row][i] = T(at.gate.value * at.up.value);
      });
    }
    with_activation(activation, [&](auto function) {
      if (up.data) {
        const auto gated = [&](Index i, T* to, const T* in, const T* factor) {
          to[i] = T(function(in[i]).value * factor[i]);
        };
        for_elements(lanes, width, gated, out[row], x[row], up[row]);
      } else {
        const auto plain = [&](Index i, T* to, const T* in) { to[i] = T(function(in[i]).value); };
        for_elements(lanes, width, plain, out[row], x[row]);
      }
    });
  }
};

template <class T>
struct ActivateBackward {
  Rows<const T> x;
  Rows<const T> up;
  Rows<const float> d_out;
  Rows<float> d_x;
  Rows<float> d_up;
  Activation activation;
  Index width;
  SwigluClamp clamp{};

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    if (clamp.limit > 0) {
      return lanes.for_each(width, [&](Index i) {
        const ClampedFactors at(clamp, x[row][i], up[row][i]);
        d_x[row][i] = d_out[row][i] * at.gate.slope * at.up.value;
        d_up[row][i] = d_out[row][i] * at.gate.value * at.up.slope;
      });
    }
    with_activation(activation, [&](auto function) {
      if (up.data) {
        const auto gated = [&](Index i, float* to, float* to_up, const float* d, const T* in,
                               const T* factor) {
          const Tangent tangent = function(in[i]);
          to[i] = d[i] * tangent.slope * factor[i];
          to_up[i] = d[i] * tangent.value;
        };
        for_elements(lanes, width, gated, d_x[row], d_up[row], d_out[row], x[row], up[row]);
      } else {
        const auto plain = [&](Index i, float* to, const float* d, const T* in) {
          to[i] = d[i] * function(in[i]).slope;
        };
        for_elements(lanes, width, plain, d_x[row], d_out[row], x[row]);
      }
    });
  }
};

}  // namespace detail

/// activation(x), times `up` if that is given, which makes SwiGLU and its kin. `up` and the new
/// result are shaped and typed like `x`. A `clamp` needs `up` and `Activation::silu`.
template <Device D>
Tensor activate(const D& device, const Tensor& x, Activation activation, const Tensor& up = {},
                SwigluClamp clamp = {}) {
  detail::require(clamp.limit == 0 || (clamp.limit > 0 && up && activation == Activation::silu),
                  "only SwiGLU can be clamped, and by a positive limit");
  if (up) detail::require_shape(up, x.shape(), "a gated activation's second input");
  const Tensor matrix = detail::as_matrix(device, x);
  const Tensor factors = up ? detail::as_matrix(device, up) : up;
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(out.size(0), out.size(1),
                    detail::Activate<T>{Rows<const T>(matrix), Rows<const T>(factors), Rows<T>(out),
                                        activation, out.size(1), clamp});
  });

  const auto backward = [=](const Tensor& d_out) {
    Tensors d{device.empty(d_out.shape(), DType::f32),
              detail::empty_if(static_cast<bool>(factors), device, d_out.shape())};
    dispatch(matrix.dtype(), [&]<class T>(T) {
      device.for_rows(d_out.size(0), d_out.size(1),
                      detail::ActivateBackward<T>{
                          Rows<const T>(matrix), Rows<const T>(factors), Rows<const float>(d_out),
                          Rows<float>(d[0]), Rows<float>(d[1]), activation, d_out.size(1), clamp});
    });
    return d;
  };
  return record(out, {matrix, factors}, backward).reshape(x.shape());
}

}  // namespace tpkit
