#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/ops/math.hpp"
#include "tpkit/ops/sums.hpp"

// What happens to each head of q and k before attention: an RMS norm, then a rotation.

namespace tpkit {

/// Which channels of a head make up pair i.
enum class Pairing : std::uint8_t {
  halves,      ///< i and i + pairs
  neighbours,  ///< 2 i and 2 i + 1
};

/// A rotary embedding's tables, on the device. It rotates pair i of every head by a token's angle
/// i. Channels after the last pair stay as they are.
struct Rotation {
  Tensor cos{};  ///< f32 [tokens, pairs] or [batch, tokens, pairs]. Absent: no rotation.
  Tensor sin{};  ///< Shaped and typed like `cos`.
  Pairing pairing = Pairing::halves;  ///< Which two channels each angle turns.
};

/// The usual RoPE frequencies for `count` pairs of channels: theta^(-j / count) for j below
/// `count`.
inline std::vector<float> rotary_frequencies(Index count, double theta) {
  std::vector<float> frequencies;
  for (Index j = 0; j < count; ++j) {
    const float exponent = static_cast<float>(j) / static_cast<float>(count);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

/// The rotation by host `angles`, f32 or f64 [..., tokens, pairs], whose cosines and sines are
/// computed in that type and multiplied by `magnitude`.
template <Device D>
Rotation rotation_by(const D& device, const Tensor& angles, float magnitude = 1,
                     Pairing pairing = Pairing::halves) {
  const bool is_wide = angles.dtype() == DType::f64;
  detail::require(angles.dims() >= 2 && (is_wide || angles.dtype() == DType::f32),
                  "a rotation's angles are ", angles.dtype(), ' ', angles.shape(),
                  ", expected f32 or f64 [..., tokens, pairs]");
  std::vector<float> cos;
  std::vector<float> sin;
  const auto tabulate = [&](const auto& values) {
    for (const auto angle : values) {
      cos.push_back(static_cast<float>(std::cos(angle) * magnitude));
      sin.push_back(static_cast<float>(std::sin(angle) * magnitude));
    }
  };
  is_wide ? tabulate(to_values<double>(angles)) : tabulate(to_values<float>(angles));
  return {upload(device, Tensor::borrow(cos.data(), angles.shape())),
          upload(device, Tensor::borrow(sin.data(), angles.shape())), pairing};
}

/// The rotation for host `positions` [..., tokens, axes]: each axis in turn takes one pair per
/// frequency. Pass the tokens' true positions, not their places in a shard. `magnitude` is as in
/// `rotation_by`.
template <Device D>
Rotation make_rotation(const D& device, const Tensor& positions, std::span<const float> frequencies,
                       float magnitude = 1) {
  detail::require(positions.dims() >= 2, "positions have shape ", positions.shape(),
                  ", expected [..., tokens, axes]");
  std::vector<float> angles;
  for (const float position : to_values<float>(positions)) {
    for (const float frequency : frequencies) angles.push_back(position * frequency);
  }
  const Shape shape = positions.shape().with(-1, positions.size(-1) * std::ssize(frequencies));
  return rotation_by(device, Tensor::borrow(angles.data(), shape), magnitude);
}

/// The RMS norm that `normalize_and_rotate` applies to each head of q or k. Its tensors are on the
/// device.
struct HeadNorm {
  Tensor gain{};          ///< f32 [head_dim], or [heads, head_dim]. Absent: no norm.
  float epsilon = 1e-5F;  ///< Added to the mean square, under the root.
  /// For a norm across heads: f32 [..., tokens], each token's mean square over all ranks' heads.
  /// Repeated as [..., tokens, heads], it gets each head's gradient by itself.
  Tensor mean_square{};
  float gain_offset = 0;  ///< Added to each element of `gain`.
};

namespace detail {

/// What the forward and the backward both read. A kernel's row is one head of one token.
template <class T>
struct HeadInputs {
  Rows<const T> x;  // One row per token.
  Index heads;
  Index head_dim;
  const float* gains;
  Index gain_stride;
  float gain_offset;
  const float* mean_square;
  Index heads_per_square;
  float epsilon;
  const float* cos;
  const float* sin;
  Index pairs;
  Index rotations;
  Pairing pairing;

  struct Head {
    const T* in;
    const float* gain;
    float factor;
    const float* cos;
    const float* sin;
  };

  TPKIT_HOST_DEVICE Head head(Index row, auto lanes) const {
    const Index token = row / heads;
    const T* in = x[token] + row % heads * head_dim;
    float factor = 1;
    if (mean_square) {
      factor = inverse_root(mean_square[row / heads_per_square] + epsilon);
    } else if (gains) {
      const auto square = [](Index i, const T* of) { return float{of[i]} * of[i]; };
      const float squares = sum_elements(lanes, head_dim, square, in);
      factor = inverse_root(squares / static_cast<float>(head_dim) + epsilon);
    }
    const Index angles = pairs == 0 ? 0 : token % rotations * pairs;
    return {in, gains ? gains + row % heads * gain_stride : nullptr, factor, cos + angles,
            sin + angles};
  }

  /// Rotates `in` by the head's angles times `direction`, which is 1 or -1, after the head's norm
  /// if `normed`.
  template <class Element, class From>
  TPKIT_HOST_DEVICE void turn(Element* to, const From* in, bool normed, const Head& by,
                              float direction, auto lanes) const {
    // With that choice inside them, the loops would not be vectorised.
    normed ? turn_as<true>(to, in, by, direction, lanes)
           : turn_as<false>(to, in, by, direction, lanes);
  }

  template <bool normed, class Element, class From>
  TPKIT_HOST_DEVICE void turn_as(Element* to, const From* in, const Head& by, float direction,
                                 auto lanes) const {
    using In = const From*;
    using Floats = const float*;
    const auto gains_from = [&](Index first) { return normed ? by.gain + first : nullptr; };
    const auto value = [&](Index i, In from, Floats gain) {
      return normed ? from[i] * by.factor * (gain_offset + gain[i]) : float{from[i]};
    };
    const auto turn_pair = [&](Element& first, Element& second, float a, float b, float c,
                               float s) {
      first = Element(a * c - b * (direction * s));
      second = Element(b * c + a * (direction * s));
    };
    if (pairing == Pairing::halves) {
      const auto both = [&](Index i, Element* front, Element* back, In a, In b, Floats a_gain,
                            Floats b_gain, Floats c, Floats s) {
        turn_pair(front[i], back[i], value(i, a, a_gain), value(i, b, b_gain), c[i], s[i]);
      };
      for_elements(lanes, pairs, both, to, to + pairs, in, in + pairs, gains_from(0),
                   gains_from(pairs), by.cos, by.sin);
    } else {
      using Pair = Element[2];
      using Given = const From[2];
      using Gains = const float[2];
      const auto both = [&](Index i, Pair* out, Given* from, Gains* gain, Floats c, Floats s) {
        const auto member = [&](Index j) {
          return normed ? value(j, from[i], gain[i]) : float{from[i][j]};
        };
        turn_pair(out[i][0], out[i][1], member(0), member(1), c[i], s[i]);
      };
      for_elements(lanes, pairs, both, reinterpret_cast<Pair*>(to), reinterpret_cast<Given*>(in),
                   reinterpret_cast<Gains*>(gains_from(0)), by.cos, by.sin);
    }
    const auto keep = [&](Index i, Element* rest, In from, Floats gain) {
      rest[i] = Element(value(i, from, gain));
    };
    for_elements(lanes, head_dim - 2 * pairs, keep, to + 2 * pairs, in + 2 * pairs,
                 gains_from(2 * pairs));
  }
};

template <class T>
struct NormalizeAndRotate {
  HeadInputs<T> inputs;
  Rows<T> out;  // One row per token.

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto head = inputs.head(row, lanes);
    T* to = out[row / inputs.heads] + row % inputs.heads * inputs.head_dim;
    inputs.turn(to, head.in, head.gain != nullptr, head, 1, lanes);
  }
};

template <class T>
struct RotateBackward {
  HeadInputs<T> inputs;
  const float* d_out;
  float* d_x;
  float* for_gain;         // With a gain: each element's term of its gradient.
  float* for_mean_square;  // With a mean square: each head's term of its gradient.

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto head = inputs.head(row, lanes);
    const Index width = inputs.head_dim;
    const float* d = d_out + row * width;
    float* g = d_x + row * width;
    inputs.turn(g, d, /*normed*/ false, head, -1, lanes);
    if (!head.gain) return;

    const float factor = head.factor;
    const float* turned = g;
    const auto along = [&](Index i, const float* from, const float* gain, const T* in) {
      return from[i] * (inputs.gain_offset + gain[i]) * in[i];
    };
    const float d_square = -0.5F * factor * factor * factor *
                           sum_elements(lanes, width, along, turned, head.gain, head.in);
    if (for_mean_square) lanes.for_each(1, [&](Index) { for_mean_square[row] = d_square; });
    const float through_square = for_mean_square ? 0 : 2 * d_square / static_cast<float>(width);
    const auto one = [&](Index i, float* to_gain, float* to_x, const float* from, const float* gain,
                         const T* in) {
      to_gain[i] = from[i] * in[i] * factor;
      to_x[i] = from[i] * (inputs.gain_offset + gain[i]) * factor + in[i] * through_square;
    };
    for_elements(lanes, width, one, for_gain + row * width, g, turned, head.gain, head.in);
  }
};

/// f32 [...]: the sum of squares of each row of x [..., width], over `divisor`.
template <Device D>
Tensor sum_squares(const D& device, const Tensor& x, Index divisor) {
  const Tensor matrix = as_matrix(device, x);
  const float scale = 1 / static_cast<float>(divisor);
  const auto backward = [=](const Tensor& d) {
    const Tensor d_x = device.empty(matrix.shape(), DType::f32);
    dispatch(matrix.dtype(), [&]<class T>(T) {
      device.for_rows(d_x.size(0), d_x.size(1),
                      ScaleEachRow<float, T>{Rows<const T>(matrix), d.data<float>(), 2 * scale,
                                             Rows<float>(d_x), d_x.size(1)});
    });
    return Tensors{d_x};
  };
  return record(sum_each_row(device, matrix, {.square = true, .scale = scale}), {matrix}, backward)
      .reshape(x.shape().spliced(-1, 1, {}));
}

/// x [..., heads, head_dim] as a matrix with a row for each token.
template <Device D>
Tensor heads_by_token(const D& device, const Tensor& x) {
  return as_matrix(device, (x.can_flatten(-2, -1) ? x : contiguous(device, x)).flatten(-2, -1));
}

/// The shape that the `mean_square` of `norm` must have for `x`.
inline Shape shape_of_squares(const Tensor& x, const HeadNorm& norm) {
  const int dropped = norm.mean_square.dims() == x.dims() - 1 ? 1 : 2;
  return x.shape().spliced(-dropped, dropped, {});
}

/// A function from a `T` to the `HeadInputs<T>` of `x`, whose `heads_by_token` are `matrix`.
template <Device D>
auto head_inputs(const D& device, const Tensor& x, const Tensor& matrix, const HeadNorm& norm,
                 const Rotation& rotation) {
  const Index heads = x.size(-2);
  const Index head_dim = x.size(-1);
  const Index pairs = rotation.cos ? rotation.cos.size(-1) : 0;
  require(2 * pairs <= head_dim, "cannot rotate ", pairs, " pairs of channels in heads of ",
          head_dim);
  const Shape angles =
      rotation.cos.dims() <= 2 ? Shape{x.size(-3), pairs} : x.shape().spliced(-2, 2, {pairs});
  if (rotation.cos) require_shape(rotation.sin, angles, "a rotation's sines");
  const bool per_head = norm.gain.dims() == 2;
  const Shape squares = shape_of_squares(x, norm);
  return [=, heads_per_square = squares.dims() == x.dims() - 1 ? 1 : heads]<class T>(T) {
    return HeadInputs<T>{
        Rows<const T>(matrix),
        heads,
        head_dim,
        parameter_data(device, norm.gain, per_head ? Shape{heads, head_dim} : Shape{head_dim},
                       "a q/k norm's gain"),
        per_head ? head_dim : 0,
        norm.gain_offset,
        parameter_data(device, norm.mean_square, squares, "a q/k norm's mean square"),
        heads_per_square,
        norm.epsilon,
        parameter_data(device, rotation.cos, angles, "a rotation's cosines"),
        parameter_data(device, rotation.sin, angles, "a rotation's sines"),
        pairs,
        angles.with(-1, 1).count(),
        rotation.pairing};
  };
}

}  // namespace detail

/// Normalises and then rotates x [..., tokens, heads, head_dim], rounding once. With neither a gain
/// nor a rotation, returns `x` itself. The rotation gets no gradient.
template <Device D>
Tensor normalize_and_rotate(const D& device, const Tensor& x, const HeadNorm& norm,
                            const Rotation& rotation) {
  detail::require(x.dims() >= 3, "expected [..., tokens, heads, head_dim], got shape ", x.shape());
  if (!norm.gain && !rotation.cos) return x;
  const Shape tokens = x.shape().spliced(-2, 2, {});
  const Index heads = x.size(-2);
  const Index head_dim = x.size(-1);
  const bool per_head = norm.gain.dims() == 2;
  const Shape squares = detail::shape_of_squares(x, norm);
  const Tensor matrix = detail::heads_by_token(device, x);
  const auto inputs = detail::head_inputs(device, x, matrix, norm, rotation);
  const Index rows = tokens.count() * heads;
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T type) {
    device.for_rows(rows, head_dim, detail::NormalizeAndRotate<T>{inputs(type), Rows<T>(out)});
  });

  const auto backward = [=](const Tensor& d) {
    const auto data = [](const Tensor& t) { return t ? t.data<float>() : nullptr; };
    const Tensor d_x = device.empty(d.shape(), DType::f32);
    const Tensor for_gain =
        detail::empty_if(!!norm.gain, device, per_head ? d.shape() : Shape{rows, head_dim});
    const Tensor for_square =
        detail::empty_if(norm.gain && norm.mean_square, device, {d.size(0), heads});
    dispatch(matrix.dtype(), [&]<class T>(T type) {
      device.for_rows(rows, head_dim,
                      detail::RotateBackward<T>{inputs(type), data(d), data(d_x), data(for_gain),
                                                data(for_square)});
    });
    const Tensor d_gain = detail::sum_of_rows(device, for_gain, detail::exact_total_of(norm.gain));
    const Tensor d_square =
        for_square && squares == tokens ? detail::sum_each_row(device, for_square) : for_square;
    return Tensors{d_x, d_gain ? d_gain.reshape(norm.gain.shape()) : d_gain,
                   d_square ? d_square.reshape(squares) : d_square};
  };
  return record(out, {matrix, norm.gain, norm.mean_square}, backward).reshape(x.shape());
}

}  // namespace tpkit
