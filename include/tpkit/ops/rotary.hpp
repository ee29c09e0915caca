#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

// What happens to each head of q and k before attention: an RMS norm, then a rotation.

namespace tpkit {

/// Turns channels i and i + pairs of every head by a token's angle i; later channels stay.
struct Rotation {
  Tensor cos{};  ///< f32 [tokens, pairs] or [batch, tokens, pairs]. Absent: no rotation.
  Tensor sin{};
};

/// theta^(-j / count) for j below `count`.
inline std::vector<float> rotary_frequencies(Index count, double theta) {
  std::vector<float> frequencies;
  for (Index j = 0; j < count; ++j) {
    const float exponent = static_cast<float>(j) / static_cast<float>(count);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

/// The rotation for host `positions` [..., tokens, axes]: each axis in turn takes one pair per
/// frequency. Pass the tokens' true positions, not their places in a shard.
template <Device D>
Rotation make_rotation(const D& device, const Tensor& positions,
                       std::span<const float> frequencies) {
  detail::require(positions.dims() >= 2, "positions have shape ", positions.shape(),
                  ", expected [..., tokens, axes]");
  std::vector<float> cos;
  std::vector<float> sin;
  for (const float position : to_values<float>(positions)) {
    for (const float frequency : frequencies) {
      cos.push_back(std::cos(position * frequency));
      sin.push_back(std::sin(position * frequency));
    }
  }
  const Shape shape = positions.shape().with(-1, positions.size(-1) * std::ssize(frequencies));
  return {upload(device, Tensor::borrow(cos.data(), shape)),
          upload(device, Tensor::borrow(sin.data(), shape))};
}

struct HeadNorm {
  Tensor gain{};  ///< f32 [head_dim], or [heads, head_dim]. Absent: no norm.
  float epsilon = 1e-5F;
  /// For a norm across heads: f32 [..., tokens], each token's mean square over all ranks' heads.
  Tensor mean_square{};
};

namespace detail {

template <class T>
struct NormalizeAndRotate {
  Rows<const T> x;  // One row per token.
  Rows<T> out;
  Index heads;
  Index head_dim;
  const float* gains;
  Index gain_stride;
  const float* mean_square;
  float epsilon;
  const float* cos;
  const float* sin;
  Index pairs;
  Index rotations;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index token = row / heads;
    const T* in = x[token] + row % heads * head_dim;
    T* to = out[token] + row % heads * head_dim;
    const float* gain = gains ? gains + row % heads * gain_stride : nullptr;
    float factor = 1;
    if (mean_square) {
      factor = inverse_root(mean_square[token] + epsilon);
    } else if (gain) {
      const float squares = lanes.sum(head_dim, [&](Index i) { return float{in[i]} * in[i]; });
      factor = inverse_root(squares / static_cast<float>(head_dim) + epsilon);
    }
    const auto normed = [&](Index i) { return gain ? in[i] * factor * gain[i] : float{in[i]}; };
    const Index angles = pairs == 0 ? 0 : token % rotations * pairs;
    lanes.for_each(pairs, [&](Index i) {
      const float a = normed(i);
      const float b = normed(i + pairs);
      to[i] = T(a * cos[angles + i] - b * sin[angles + i]);
      to[i + pairs] = T(b * cos[angles + i] + a * sin[angles + i]);
    });
    lanes.for_each(head_dim - 2 * pairs,
                   [&](Index i) { to[2 * pairs + i] = T(normed(2 * pairs + i)); });
  }
};

template <class T>
struct SumSquares {
  Rows<const T> x;
  float* out;
  float divisor;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = x[row];
    const float squares = lanes.sum(width, [&](Index i) { return float{in[i]} * in[i]; });
    lanes.for_each(1, [&](Index) { out[row] = squares / divisor; });
  }
};

/// f32 [...]: the sum of squares of each row of x [..., width], over `divisor`.
template <Device D>
Tensor sum_squares(const D& device, const Tensor& x, Index divisor) {
  const Tensor matrix = as_matrix(device, x);
  Tensor out = device.empty(x.shape().spliced(-1, 1, {}), DType::f32);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(matrix.size(0), matrix.size(1),
                    SumSquares<T>{Rows<const T>(matrix), out.data<float>(),
                                  static_cast<float>(divisor), matrix.size(1)});
  });
  return out;
}

}  // namespace detail

/// Normalises and rotates x [..., tokens, heads, head_dim], rounding once. With neither, returns
/// `x`.
template <Device D>
Tensor normalize_and_rotate(const D& device, const Tensor& x, const HeadNorm& norm,
                            const Rotation& rotation) {
  using detail::parameter_data;
  detail::require(x.dims() >= 3, "expected [..., tokens, heads, head_dim], got shape ", x.shape());
  if (!norm.gain && !rotation.cos) return x;
  const Shape tokens = x.shape().spliced(-2, 2, {});
  const Index heads = x.size(-2);
  const Index head_dim = x.size(-1);
  const Index pairs = rotation.cos ? rotation.cos.size(-1) : 0;
  detail::require(2 * pairs <= head_dim, "cannot rotate ", pairs, " pairs of channels in heads of ",
                  head_dim);
  const Shape angles =
      rotation.cos.dims() <= 2 ? Shape{x.size(-3), pairs} : x.shape().spliced(-2, 2, {pairs});
  if (rotation.cos) detail::require_shape(rotation.sin, angles, "a rotation's sines");
  const bool per_head = norm.gain.dims() == 2;

  const Tensor matrix = detail::as_matrix(
      device, (x.can_flatten(-2, -1) ? x : contiguous(device, x)).flatten(-2, -1));
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        tokens.count() * heads, head_dim,
        detail::NormalizeAndRotate<T>{
            Rows<const T>(matrix), Rows<T>(out), heads, head_dim,
            parameter_data(device, norm.gain, per_head ? Shape{heads, head_dim} : Shape{head_dim},
                           "a q/k norm's gain"),
            per_head ? head_dim : 0,
            parameter_data(device, norm.mean_square, tokens, "a q/k norm's mean square"),
            norm.epsilon, parameter_data(device, rotation.cos, angles, "a rotation's cosines"),
            parameter_data(device, rotation.sin, angles, "a rotation's sines"), pairs,
            angles.with(-1, 1).count()});
  });
  return out.reshape(x.shape());
}

}  // namespace tpkit
