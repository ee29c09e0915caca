#pragma once

#include "tpkit/ops/activation.hpp"

// Like all operations, these take tensors on `device` with any strides, compute in f32 and return
// a new contiguous tensor, which is on a tape if an input is. None communicates.

namespace tpkit {

/// One vector per token, looked up in a table by the token's tag. Modulation and gates use it.
struct TaggedRows {
  Tensor table{};  ///< f32 [tags, width], with contiguous rows.
  /// i64 [tokens] or [batch, tokens]: each token's row of `table`; see `segment_tags`.
  Tensor tags{};

  /// Whether there is a table.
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

/// The gradient of `rows.table`, from f32 `terms` [..., tokens, width]. Absent if `terms` is.
template <Device D>
Tensor sum_by_tag(const D& device, const Tensor& terms, const TaggedRows& rows) {
  if (!terms) return terms;
  const Index tags = rows.table.size(0);
  return sum_rows_into(device, terms, {rows.tags.data<Index>(), rows.tags.count(), {0, tags}}, tags,
                       exact_total_of(rows.table));
}

template <class To, class From>
struct Affine {
  Rows<const From> x;
  Rows<To> out;
  const float* scale;
  const float* bias;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto one = [&](Index i, To* to, const From* in, const float* times, const float* plus) {
      float value = in[i];
      if (scale) value *= times[i];
      if (bias) value += plus[i];
      to[i] = To(value);
    };
    for_elements(lanes, width, one, out[row], x[row], scale, bias);
  }
};

/// x * scale + bias in `dtype`. Both are f32 [width], and optional. `scale` gets no gradient.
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

  const auto backward = [device, scale, to_bias = needs_gradient(bias),
                         exact = exact_total_of(bias)](const Tensor& d) {
    return Tensors{affine(device, d, scale, {}, DType::f32),
                   to_bias ? sum_of_rows(device, d, exact) : Tensor{}};
  };
  return record(out, {matrix, bias}, backward).reshape(x.shape());
}

/// Multiplies each row by `scale`, and by its own factor unless `factors` is null.
template <class To, class From>
struct ScaleEachRow {
  Rows<const From> x;
  const float* factors;
  float scale;
  Rows<To> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float factor = factors ? factors[row] * scale : scale;
    const auto one = [&](Index i, To* to, const From* in) { to[i] = To(in[i] * factor); };
    for_elements(lanes, width, one, out[row], x[row]);
  }
};

/// The matrix `x` times `factor`, and each row times its element of any f32 `factors`. Records
/// nothing.
template <Device D>
Tensor scaled_rows(const D& device, const Tensor& x, const Tensor& factors, float factor = 1) {
  Tensor out = device.empty(x.shape(), x.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(x.size(0), x.size(1),
                    ScaleEachRow<T, T>{Rows<const T>(x), factors ? factors.data<float>() : nullptr,
                                       factor, Rows<T>(out), x.size(1)});
  });
  return out;
}

template <Device D>
Tensor times(const D& device, const Tensor& x, float factor) {
  if (factor == 1) return x;
  const Tensor matrix = as_matrix(device, x);
  const auto backward = [device, factor](const Tensor& d) {
    return Tensors{scaled_rows(device, d, {}, factor)};
  };
  return record(scaled_rows(device, matrix, {}, factor), {matrix}, backward).reshape(x.shape());
}

/// x [..., width] with each row times its own element of the f32 `factors`.
template <Device D>
Tensor scale_rows(const D& device, const Tensor& x, const Tensor& factors) {
  const Tensor matrix = as_matrix(device, x);
  const Tensor by = contiguous(device, factors).reshape({matrix.size(0)});
  const auto backward = [=](const Tensor& d) {
    return Tensors{scaled_rows(device, d, by), sum_each_row(device, matrix, {.factors = d})};
  };
  return record(scaled_rows(device, matrix, by), {matrix, by}, backward).reshape(x.shape());
}

/// `x` as a value of its own on the tape. The gradients of its uses are added up before they join
/// the other gradients of `x`, whether or not a collective would have done that.
template <Device D>
Tensor branch(const D& device, const Tensor& x) {
  if (!needs_gradient(x)) return x;
  return record(contiguous(device, x.detached()), {x}, [](const Tensor& d) { return Tensors{d}; });
}

template <class T>
struct AddResidual {
  Rows<const T> x;
  Rows<const T> update;
  TagLookup gates;
  Rows<T> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    if (const float* gate = gates[row]) {
      const auto gated = [](Index i, T* to, const T* a, const T* b, const float* by) {
        to[i] = T(a[i] + by[i] * b[i]);
      };
      for_elements(lanes, width, gated, out[row], x[row], update[row], gate);
    } else {
      const auto plain = [](Index i, T* to, const T* a, const T* b) { to[i] = T(a[i] + b[i]); };
      for_elements(lanes, width, plain, out[row], x[row], update[row]);
    }
  }
};

template <class T>
struct GateBackward {
  Rows<const float> d_out;
  Rows<const T> update;
  TagLookup gates;
  Rows<float> d_update;
  Rows<float> for_gate;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto one = [](Index i, float* to_update, float* to_gate, const float* d, const T* b,
                        const float* gate) {
      to_update[i] = d[i] * gate[i];
      to_gate[i] = d[i] * b[i];
    };
    for_elements(lanes, width, one, d_update[row], for_gate[row], d_out[row], update[row],
                 gates[row]);
  }
};

}  // namespace detail

/// `x` converted to `dtype`, each being f32, bf16 or f16. Returns `x` itself if it has that type.
template <Device D>
Tensor cast(const D& device, const Tensor& x, DType dtype) {
  return detail::affine(device, x, {}, {}, dtype);
}

/// A new tensor x + update, or x + gate * update with a vector of `gate` for each token. `x` and
/// `update` are [..., tokens, width], of one type.
template <Device D>
Tensor add(const D& device, const Tensor& x, const Tensor& update, const TaggedRows& gate = {}) {
  detail::require_shape(update, x.shape(), "the second term of a sum");
  const Tensor a = detail::as_matrix(device, x);
  const Tensor b = detail::as_matrix(device, update);
  const Tensor out = device.empty(a.shape(), x.dtype());
  const auto gates = detail::TagLookup::of(device, gate, x);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(out.size(0), out.size(1),
                    detail::AddResidual<T>{Rows<const T>(a), Rows<const T>(b), gates, Rows<T>(out),
                                           out.size(1)});
  });

  const auto backward = [device, gate, gates, gated = gate ? b : Tensor{}](const Tensor& d) {
    if (!gate) return Tensors{d, d, {}};
    const Tensor d_update = device.empty(d.shape(), DType::f32);
    const Tensor for_gate = device.empty(d.shape(), DType::f32);
    dispatch(gated.dtype(), [&]<class T>(T) {
      device.for_rows(
          d.size(0), d.size(1),
          detail::GateBackward<T>{Rows<const float>(d), Rows<const T>(gated), gates,
                                  Rows<float>(d_update), Rows<float>(for_gate), d.size(1)});
    });
    return Tensors{d, d_update, detail::sum_by_tag(device, for_gate, gate)};
  };
  return record(out, {a, b, gate.table}, backward).reshape(x.shape());
}

}  // namespace tpkit
