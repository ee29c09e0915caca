#pragma once

#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

// Like all operations, these take tensors on `device` with any strides, compute in f32 and return
// a new contiguous tensor. None communicates.

namespace tpkit {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu };

/// One vector per token, chosen from a table: how modulation reaches the rows of a segment.
struct TaggedRows {
  Tensor table{};  ///< f32 [tags, width], with contiguous rows.
  Tensor tags{};   ///< i64 [tokens] or [batch, tokens], each below `tags`; see `segment_tags`.

  explicit operator bool() const { return static_cast<bool>(table); }
};

namespace detail {

/// `TaggedRows` inside a kernel.
struct TagLookup {
  Rows<const float> table;
  const Index* tags = nullptr;
  Index count = 0;

  /// `x` is [..., tokens, width].
  template <Device D>
  static TagLookup of(const D& device, const TaggedRows& rows, const Tensor& x) {
    if (!rows) return {};
    require_on(device, rows.table, "a modulation table");
    require_shape(rows.table, {rows.table.size(0), x.size(-1)}, "a modulation table");
    const Shape shape = rows.tags.dims() <= 1 ? Shape{x.size(-2)} : x.shape().spliced(-1, 1, {});
    require_shape(rows.tags, shape, "the modulation's tags");
    return {Rows<const float>(rows.table),
            parameter_data<Index>(device, rows.tags, shape, "the modulation's tags"),
            shape.count()};
  }

  TPKIT_HOST_DEVICE const float* operator[](Index row) const {
    return tags == nullptr ? nullptr : table[tags[row % count]];
  }
};

template <class To, class From>
struct Affine {
  Rows<const From> x;
  Rows<To> out;
  const float* scale;
  const float* bias;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const From* in = x[row];
    To* to = out[row];
    lanes.for_each(width, [&](Index i) {
      float value = in[i];
      if (scale) value *= scale[i];
      if (bias) value += bias[i];
      to[i] = To(value);
    });
  }
};

/// x * scale + bias in `dtype`. Both are f32 [width], and optional.
template <Device D>
Tensor affine(const D& device, const Tensor& x, const Tensor& scale, const Tensor& bias,
              DType dtype) {
  if (!scale && !bias && dtype == x.dtype()) return x;
  if (x.dtype() != DType::f32 && dtype != DType::f32 && dtype != x.dtype()) {
    return affine(device, affine(device, x, scale, bias, DType::f32), {}, {}, dtype);
  }
  const Tensor matrix = as_matrix(device, x);
  const Index width = matrix.size(1);
  const Tensor out = device.empty(matrix.shape(), dtype);
  const auto run = [&]<class To, class From>(To, From) {
    device.for_rows(matrix.size(0), width,
                    Affine<To, From>{Rows<const From>(matrix), Rows<To>(out),
                                     parameter_data(device, scale, {width}, "a scale"),
                                     parameter_data(device, bias, {width}, "a bias"), width});
  };
  dispatch(x.dtype() == DType::f32 ? dtype : x.dtype(), [&]<class T>(T narrow) {
    if (x.dtype() == dtype) return run(narrow, narrow);
    x.dtype() == DType::f32 ? run(narrow, 0.F) : run(0.F, narrow);
  });
  return out.reshape(x.shape());
}

template <class T>
struct Activate {
  Rows<const T> x;
  Rows<const T> up;
  Rows<T> out;
  Activation activation;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = x[row];
    const T* factor = up.data ? up[row] : nullptr;
    T* to = out[row];
    const auto apply = [&](auto function) {
      if (factor) {
        lanes.for_each(width, [&](Index i) { to[i] = T(function(in[i]) * factor[i]); });
      } else {
        lanes.for_each(width, [&](Index i) { to[i] = T(function(in[i])); });
      }
    };
    if (activation == Activation::gelu) {
      apply([](float z) { return z / 2 * (1 + erff(z * 0.70710678F)); });
    } else if (activation == Activation::relu) {
      apply([](float z) { return z < 0 ? 0 : z; });
    } else {  // Both are z times the sigmoid of an odd polynomial, since 1 + tanh(u) = 2
              // sigmoid(2u).
      const float linear = activation == Activation::silu ? 1 : 1.59576912F;
      const float cubic = activation == Activation::silu ? 0 : 0.07135482F;
      apply([=](float z) { return z * sigmoid(z * (linear + cubic * z * z)); });
    }
  }
};

template <class T>
struct AddResidual {
  Rows<const T> x;
  Rows<const T> update;
  TagLookup gates;
  Rows<T> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* a = x[row];
    const T* b = update[row];
    T* to = out[row];
    if (const float* gate = gates[row]) {
      lanes.for_each(width, [&](Index i) { to[i] = T(a[i] + gate[i] * b[i]); });
    } else {
      lanes.for_each(width, [&](Index i) { to[i] = T(a[i] + b[i]); });
    }
  }
};

}  // namespace detail

/// `x` in another of f32, bf16 and f16; `x` itself if it has that type.
template <Device D>
Tensor cast(const D& device, const Tensor& x, DType dtype) {
  return detail::affine(device, x, {}, {}, dtype);
}

/// activation(x), times `up` if that is given, which makes SwiGLU and its kin.
template <Device D>
Tensor activate(const D& device, const Tensor& x, Activation activation, const Tensor& up = {}) {
  if (up) detail::require_shape(up, x.shape(), "a gated activation's second input");
  const Tensor matrix = detail::as_matrix(device, x);
  const Tensor factors = up ? detail::as_matrix(device, up) : up;
  const Tensor out = device.empty(matrix.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(out.size(0), out.size(1),
                    detail::Activate<T>{Rows<const T>(matrix), Rows<const T>(factors), Rows<T>(out),
                                        activation, out.size(1)});
  });
  return out.reshape(x.shape());
}

/// x + update, or x + gate * update. Both are [..., tokens, width].
template <Device D>
Tensor add(const D& device, const Tensor& x, const Tensor& update, const TaggedRows& gate = {}) {
  detail::require_shape(update, x.shape(), "the second term of a sum");
  const Tensor a = detail::as_matrix(device, x);
  const Tensor b = detail::as_matrix(device, update);
  const Tensor out = device.empty(a.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(
        out.size(0), out.size(1),
        detail::AddResidual<T>{Rows<const T>(a), Rows<const T>(b),
                               detail::TagLookup::of(device, gate, x), Rows<T>(out), out.size(1)});
  });
  return out.reshape(x.shape());
}

}  // namespace tpkit
