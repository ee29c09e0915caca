#pragma once

#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "tpkit/ops/activation.hpp"

#include "support/support.hpp"

// The maths once more, in plain float64 loops that share nothing with the library's kernels.

namespace tests::float64 {

using detail::at;

/// x [..., K] times weight [N, K] transposed, plus an optional bias.
inline Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
  const std::vector<double> a = to_values<double>(x);
  const std::vector<double> w = to_values<double>(weight);
  const std::vector<double> b = to_values<double>(bias);
  const Index outputs = weight.size(0);
  const Index depth = weight.size(1);
  return tabulate(
      x.shape().with(-1, outputs),
      [&](Index i) {
        double sum = bias ? at(b, i % outputs) : 0;
        for (Index k = 0; k < depth; ++k)
          sum += at(a, i / outputs * depth + k) * at(w, i % outputs * depth + k);
        return sum;
      },
      DType::f64);
}

/// `function` of each element of `a` and its partner in `b`, which is repeated if it is shorter.
inline Tensor zip(const Tensor& a, const Tensor& b,
                  const std::function<double(double, double)>& function) {
  const std::vector<double> x = to_values<double>(a);
  const std::vector<double> y = to_values<double>(b);
  return tabulate(
      a.shape(), [&](Index i) { return function(at(x, i), at(y, i % std::ssize(y))); }, DType::f64);
}

inline Tensor times(const Tensor& a, const Tensor& b) { return zip(a, b, std::multiplies{}); }
inline Tensor plus(const Tensor& a, const Tensor& b) { return zip(a, b, std::plus{}); }

inline Tensor swiglu(const Tensor& gate, const Tensor& up) {
  return zip(gate, up, [](double g, double u) { return g / (1 + std::exp(-g)) * u; });
}

inline std::vector<std::pair<Activation, double (*)(double)>> activations() {
  return {{Activation::silu, [](double z) { return z / (1 + std::exp(-z)); }},
          {Activation::gelu, [](double z) { return z / 2 * (1 + std::erf(z / std::sqrt(2))); }},
          {Activation::gelu_tanh,
           [](double z) {
             return z / 2 *
                    (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z)));
           }},
          {Activation::relu, [](double z) { return std::max(z, 0.0); }}};
}

/// Normalises each run of `width` elements, with no gain.
inline Tensor normalize(const Tensor& x, Index width, double epsilon, bool centred = false) {
  const std::vector<double> a = to_values<double>(x);
  return tabulate(
      x.shape(),
      [&](Index i) {
        double mean = 0;
        double square = 0;
        for (Index j = 0; centred && j < width; ++j)
          mean += at(a, i / width * width + j) / static_cast<double>(width);
        for (Index j = 0; j < width; ++j)
          square += std::pow(at(a, i / width * width + j) - mean, 2) / static_cast<double>(width);
        return (at(a, i) - mean) / std::sqrt(square + epsilon);
      },
      DType::f64);
}

/// Turns x [batch, tokens, heads, head_dim] by token * frequency.
inline Tensor rotate(const Tensor& x, const std::vector<float>& frequencies) {
  const std::vector<double> a = to_values<double>(x);
  const Index pairs = std::ssize(frequencies);
  return tabulate(
      x.shape(),
      [&](Index i) {
        const Index channel = i % x.size(3);
        if (channel >= 2 * pairs) return at(a, i);
        const double angle = static_cast<double>(i / (x.size(2) * x.size(3)) % x.size(1)) *
                             at(frequencies, channel % pairs);
        return at(a, i) * std::cos(angle) +
               (channel < pairs ? -at(a, i + pairs) : at(a, i - pairs)) * std::sin(angle);
      },
      DType::f64);
}

using Visible = std::function<bool(Index batch, Index query, Index key)>;

/// q, k and v are [batch, tokens, heads, head_dim]; k and v may have fewer heads.
inline Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        const Visible& visible = {}, double cap = 0, const Tensor& sinks = {}) {
  const std::vector<double> qs = to_values<double>(q);
  const std::vector<double> ks = to_values<double>(k);
  const std::vector<double> vs = to_values<double>(v);
  const Index heads = q.size(2);
  const Index dim = q.size(3);
  const Index width = v.size(3);
  std::vector<double> out(detail::to_size(q.count() / dim * width));
  for (Index row = 0; row < q.count() / dim; ++row) {
    const Index batch = row / heads / q.size(1);
    double total = sinks ? std::exp(at(to_values<double>(sinks), row % heads)) : 0;
    for (Index key = 0; key < k.size(1); ++key) {
      if (visible && !visible(batch, row / heads % q.size(1), key)) continue;
      const Index head = (batch * k.size(1) + key) * k.size(2) + row % heads / (heads / k.size(2));
      double score = 0;
      for (Index d = 0; d < dim; ++d)
        score += at(qs, row * dim + d) * at(ks, head * dim + d) / std::sqrt(dim);
      const double weight = std::exp(cap == 0 ? score : cap * std::tanh(score / cap));
      for (Index d = 0; d < width; ++d)
        at(out, row * width + d) += weight * at(vs, head * width + d);
      total += weight;
    }
    for (Index d = 0; total > 0 && d < width; ++d) at(out, row * width + d) /= total;
  }
  return from_values(out, q.shape().with(3, width));
}

/// A small float's value from its fields, by the definition.
inline double decode(int code, int exponent_bits, int mantissa_bits) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp((exponent > 0 ? 1 << mantissa_bits : 0) + mantissa,
                                 std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
}

}  // namespace tests::float64
