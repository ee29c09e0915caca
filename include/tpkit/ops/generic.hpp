#pragma once

#include <cmath>
#include <span>
#include <type_traits>

#include "tpkit/core/attention_items.hpp"
#include "tpkit/ops/math.hpp"
#include "tpkit/quant/matmul.hpp"

// A device's other kernels, made from its `for_rows`. They are simple and slow: a new device calls
// them at first, and then replaces those that take the time.

namespace tpkit {
namespace detail {

/// A tensor of any strides inside a kernel. Its rows lie along the last dimension.
template <class T>
struct StridedRows {
  T* data;
  int dims;
  Index sizes[max_dims] = {};
  Index strides[max_dims] = {};

  explicit StridedRows(const Tensor& x) : data(x ? x.data<T>() : nullptr), dims(x.dims()) {
    std::ranges::copy(x.shape(), sizes);
    std::ranges::copy(x.strides(), strides);
  }

  TPKIT_HOST_DEVICE T& operator()(Index row, Index column) const {
    Index offset = dims == 0 ? 0 : column * strides[dims - 1];
    for (int dim = dims - 2; dim >= 0; row /= sizes[dim--])
      offset += row % sizes[dim] * strides[dim];
    return data[offset];
  }
};

/// Sets `to` from `from`, or to zero if `from` is absent.
template <class To, class From>
struct Assign {
  StridedRows<To> to;
  StridedRows<const From> from;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(width, [&](Index i) { to(row, i) = from.data ? To(from(row, i)) : To(); });
  }
};

/// Reduces `from` into `total`. A maximum propagates NaN, and a sum of integers wraps round.
template <class Wide, class T>
struct Fold {
  StridedRows<Wide> total;
  StridedRows<const T> from;
  Index width;
  Reduction reduction;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    using Sum = std::conditional_t<std::is_integral_v<Wide>, std::uint64_t, Wide>;
    lanes.for_each(width, [&](Index i) {
      Wide& own = total(row, i);
      const auto next = Wide(from(row, i));  // NOLINT(bugprone-signed-char-misuse): i8 is a number.
      const Wide larger = own < next || std::isnan(static_cast<double>(next)) ? next : own;
      own = reduction == Reduction::max ? larger : Wide(Sum(own) + Sum(next));
    });
  }
};

template <template <class, class> class Kernel, class To, class From, Device D>
void for_each_element(const D& device, const Tensor& to, const Tensor& from, auto... settings) {
  if (to.empty()) return;
  const Index width = to.dims() == 0 ? 1 : to.size(-1);
  device.for_rows(
      to.count() / width, width,
      Kernel<To, From>{StridedRows<To>(to), StridedRows<const From>(from), width, settings...});
}

/// A copy of `x` as a contiguous f32 matrix, with its leading dimensions merged.
template <Device D>
Tensor as_floats(const D& device, const Tensor& x) {
  const Tensor floats = device.empty(x.shape(), DType::f32);
  dispatch(x.dtype(), [&]<class T>(T) { for_each_element<Assign, float, T>(device, floats, x); });
  return floats.flatten(0, -2);
}

/// Rounds the contiguous `floats` into `out`, which has as many elements.
template <Device D>
void store_floats(const D& device, const Tensor& out, const Tensor& floats) {
  dispatch(out.dtype(), [&]<class T>(T) {
    for_each_element<Assign, T, float>(device, out, floats.reshape(out.shape()));
  });
}

TPKIT_HOST_DEVICE float dot_product(const float* a, const float* b, Index count, auto lanes) {
  return lanes.sum(count, [&](Index i) { return a[i] * b[i]; });
}

/// Each row of the kernel is one element of the result.
struct DotProducts {
  Rows<const float> x;
  Rows<const float> weight;
  const float* bias;
  float* out;
  Index outputs;
  Index depth;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float sum = dot_product(x[row / outputs], weight[row % outputs], depth, lanes);
    lanes.for_each(1, [&](Index) { out[row] = bias ? sum + bias[row % outputs] : sum; });
  }
};

/// The scores of an attention problem. q, k and v are f32 matrices, with a row for each head of
/// each token.
struct Scores {
  Rows<const float> q, k, v;
  AttentionItems items;
  Index queries, heads, keys, kv_heads, head_dim, value_dim, heads_per_kv, first_in_group;
  float scale, cap;

  Scores(const AttentionProblem& problem, const Tensors& qkv)
      : q(qkv[0]),
        k(qkv[1]),
        v(qkv[2]),
        items(problem),
        queries(problem.q.size(1)),
        heads(problem.q.size(2)),
        keys(problem.k.size(1)),
        kv_heads(problem.k.size(2)),
        head_dim(problem.q.size(3)),
        value_dim(problem.v.size(3)),
        heads_per_kv(problem.heads_per_kv),
        first_in_group(problem.first_in_group),
        scale(problem.scale),
        cap(problem.score_cap) {}

  /// Whether the masks let a pair inside the band through.
  TPKIT_HOST_DEVICE static bool shows(const AttentionItem& item, Index query, Index key) {
    return !item.masked(key) && item.id_of_query(query) == item.id_of_key(key);
  }

  TPKIT_HOST_DEVICE float of(Index q_row, Index k_row, auto lanes) const {
    return capped(dot_product(q[q_row], k[k_row], head_dim, lanes) * scale, cap);
  }

  /// Calls `visit(k_row)` for each key that a row of q sees, in order.
  TPKIT_HOST_DEVICE void for_each_key(Index q_row, auto visit) const {
    const auto [number, query] =
        items.locate(q_row / heads / queries, q_row / heads % queries, Side::queries);
    const AttentionItem item = items[number];
    const Index kv_head = (first_in_group + q_row % heads) / heads_per_kv;
    const Range seen = item.band.keys_of(query);
    for (Index key = seen.start; key < seen.stop; ++key) {
      const KeyPlace place = item.place_of(key);
      if (shows(item, query, key)) visit((place.batch * keys + place.token) * kv_heads + kv_head);
    }
  }

  /// Calls `visit(q_row)` for each query and head that sees a row of k, in order.
  TPKIT_HOST_DEVICE void for_each_query(Index k_row, auto visit) const {
    const auto [number, key] =
        items.locate(k_row / kv_heads / keys, k_row / kv_heads % keys, Side::keys);
    const AttentionItem item = items[number];
    const Index first = k_row % kv_heads * heads_per_kv - first_in_group;
    const Range seeing = item.band.queries_of(key);
    for (Index query = seeing.start; query < seeing.stop; ++query) {
      if (!shows(item, query, key)) continue;
      for (Index head = first < 0 ? 0 : first; head < first + heads_per_kv && head < heads; ++head)
        visit((item.batch * queries + item.first_query + query) * heads + head);
    }
  }
};

/// An online softmax over one query's keys. `out` starts as zeros.
struct AttendByQuery {
  Scores scores;
  Rows<float> out;
  float* log_sum_exp;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    float* sum = out[row];
    float top = negative_infinity();
    float total = 0;
    scores.for_each_key(row, [&](Index key) {
      const float score = scores.of(row, key, lanes);
      const float rescale = score > top ? expf(top - score) : 1;
      top = score > top ? score : top;
      const float weight = expf(score - top);
      total = total * rescale + weight;
      lanes.for_each(scores.value_dim,
                     [&](Index i) { sum[i] = sum[i] * rescale + weight * scores.v[key][i]; });
    });
    lanes.for_each(scores.value_dim, [&](Index i) { sum[i] /= total == 0 ? 1 : total; });
    lanes.for_each(1, [&](Index) { log_sum_exp[row] = top + logf(total); });
  }
};

/// The kernel's rows are q's rows, which get `d_q`, and then k's, which get `d_k` and `d_v`.
struct AttendBackward {
  Scores scores;
  Index q_rows;
  Rows<const float> d_out;
  const float* log_sum_exp;
  const float* delta;
  Rows<float> d_q, d_k, d_v;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto add = [&](float* to, float factor, const float* from, Index width) {
      lanes.for_each(width, [&](Index i) { to[i] += factor * from[i]; });
    };
    const auto pair = [&](Index query, Index key) {
      const float score = scores.of(query, key, lanes);
      const float p = expf(score - log_sum_exp[query]);
      const float d_p = dot_product(d_out[query], scores.v[key], scores.value_dim, lanes);
      const float s = p * (d_p - delta[query]) * scores.scale * slope_of_cap(score, scores.cap);
      if (row < q_rows) return add(d_q[query], s, scores.k[key], scores.head_dim);
      add(d_k[key], s, scores.q[query], scores.head_dim);
      add(d_v[key], p, d_out[query], scores.value_dim);
    };
    if (row < q_rows) return scores.for_each_key(row, [&](Index key) { pair(row, key); });
    scores.for_each_query(row - q_rows, [&](Index query) { pair(query, row - q_rows); });
  }
};

template <Device D>
Tensors qkv_as_floats(const D& device, const AttentionProblem& problem) {
  return {as_floats(device, problem.q), as_floats(device, problem.k), as_floats(device, problem.v)};
}

}  // namespace detail

/// Kernels for any device, made from its `empty` and `for_rows`. Each does what the member of
/// `Device` with that name must do. They keep the promises of `Capabilities::exact` if the device's
/// `lanes.sum` does.
namespace generic {

/// Carries out each `Transfer` in turn.
template <Device D>
void transfer(const D& device, std::span<const Transfer> transfers, Reduction reduction) {
  using namespace detail;
  for (const Transfer& one : transfers) {
    const Tensor& to = one.to;
    for (const Tensor& source : one.from)
      require_shape(source, to.shape(), "the source of a transfer");
    dispatch_any(to.dtype(), [&]<class T>(T) {
      const Tensor first = one.from.empty() ? Tensor{} : one.from[0];
      if (one.from.size() <= 1) return for_each_element<Assign, T, T>(device, to, first);
      using Wide = std::conditional_t<sizeof(T) == 8, T,
                                      std::conditional_t<std::is_integral_v<T>, Index, float>>;
      const Tensor total = device.empty(to.shape(), dtype_of<Wide>);
      for_each_element<Assign, Wide, T>(device, total, first);
      for (const Tensor& source : std::span(one.from).subspan(1))
        for_each_element<Fold, Wide, T>(device, total, source, reduction);
      for_each_element<Assign, T, Wide>(device, to, total);
    });
  }
}

/// Solves a `MatmulProblem` in any formats, by one dot product in f32 for each element.
template <Device D>
void matmul(const D& device, const MatmulProblem& problem) {
  using namespace detail;
  const auto multiply = [&](const Tensor& out, const Tensor& x, const Tensor& weight,
                            const Tensor& bias) {
    const Tensor left = as_floats(device, x);
    const Tensor right = as_floats(device, weight);
    const Tensor sums = device.empty(out.shape(), DType::f32);
    device.for_rows(out.count(), x.size(1),
                    DotProducts{Rows<const float>(left), Rows<const float>(right),
                                parameter_data(device, bias, {out.size(1)}, "a product's bias"),
                                sums.data<float>(), out.size(1), x.size(1)});
    store_floats(device, out, sums);
  };
  matmul_by_decoding(device, problem, DType::f32, multiply);
}

/// Solves an `AttentionProblem`, one key at a time for each query and head.
template <Device D>
void attention(const D& device, const AttentionProblem& problem) {
  using namespace detail;
  const Tensors qkv = qkv_as_floats(device, problem);
  const Tensor sums = zeros(device, {qkv[0].size(0), problem.v.size(3)});
  device.for_rows(
      sums.size(0), sums.size(1),
      AttendByQuery{{problem, qkv}, Rows<float>(sums), problem.log_sum_exp.data<float>()});
  store_floats(device, problem.out, sums);
}

/// Solves an `AttentionGradientProblem`. Each row of a gradient is summed by one row of a kernel,
/// so the order is the same on every run.
template <Device D>
void attention_gradient(const D& device, const AttentionGradientProblem& problem) {
  using namespace detail;
  const Tensors qkv = qkv_as_floats(device, problem.forward);
  const Tensor d_out = as_floats(device, problem.d_out);
  const Tensor delta = as_floats(device, problem.delta);
  const Tensor d_q = as_floats(device, problem.d_q);
  const Tensor d_k = as_floats(device, problem.d_k);
  const Tensor d_v = as_floats(device, problem.d_v);
  device.for_rows(d_q.size(0) + d_k.size(0), d_q.size(1),
                  AttendBackward{{problem.forward, qkv},
                                 d_q.size(0),
                                 Rows<const float>(d_out),
                                 problem.forward.log_sum_exp.data<float>(),
                                 delta.data<float>(),
                                 Rows<float>(d_q),
                                 Rows<float>(d_k),
                                 Rows<float>(d_v)});
  store_floats(device, problem.d_q, d_q);
  store_floats(device, problem.d_k, d_k);
  store_floats(device, problem.d_v, d_v);
}

}  // namespace generic
}  // namespace tpkit
