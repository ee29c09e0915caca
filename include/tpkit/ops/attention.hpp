#pragma once

#include <cmath>
#include <optional>

#include "tpkit/core/attention_items.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/partition/heads.hpp"

namespace tpkit {

/// What `attention` hides and how it scales.
struct AttentionOptions {
  AttentionMask mask{};          ///< Which keys each query sees. By default, all.
  std::optional<float> scale{};  ///< Multiplies the scores. If absent, 1 / sqrt(head_dim).
  /// Which of a layer's heads q holds. Needed only if they start or end inside a group that shares
  /// a KV head.
  std::optional<HeadShare> heads{};
  KeyPages pages{};     ///< If given, k and v are a pool of pages. There is then no gradient.
  float score_cap = 0;  ///< Unless 0, each scaled score s becomes score_cap * tanh(s / score_cap).
  /// Optional: f32 [all the layer's heads], on the device. Each is the score of one more key, whose
  /// value is zero. A `PartialAttention` leaves the sinks out, so that they are counted only once.
  Tensor sinks{};
  bool may_round_weights = false;  ///< As in `AttentionProblem`.

  /// A copy for a q that holds other heads.
  AttentionOptions with(HeadShare other) const {
    return {mask, scale, other, pages, score_cap, sinks, may_round_weights};
  }
  /// A copy with another mask.
  AttentionOptions with(const AttentionMask& other) const {
    return {other, scale, heads, pages, score_cap, sinks, may_round_weights};
  }
};

/// Attention over some of the keys, with the log-sum-exp needed to merge in the other keys.
struct PartialAttention {
  Tensor out;          ///< f32, shaped like q but as wide as v.
  Tensor log_sum_exp;  ///< f32, shaped like q without its last dimension; -infinity for no keys.
};

namespace detail {

template <Device D>
Tensor attention_input(const D& device, const Tensor& x, std::string_view name) {
  require_on(device, x, name);
  require(x.dims() == 3 || x.dims() == 4, name, " has shape ", x.shape(),
          ", expected [tokens, heads, head_dim] with or without a batch");
  const Tensor dense = x.stride(-1) == 1 ? x : contiguous(device, x);
  return x.dims() == 3 ? dense.with_batch() : dense;
}

template <Device D>
void require_mask(const D& device, const Tensor& table, DType dtype, Index batch, Index positions,
                  std::string_view name) {
  if (!table) return;
  require_on(device, table, name);
  require(table.dtype() == dtype && table.dims() == 2 && table.size(0) == batch &&
              table.size(1) >= positions,
          name, " is ", table.dtype(), ' ', table.shape(), ", expected ", dtype, ' ',
          Shape{batch, positions});
}

inline void require_offsets_and_window(const AttentionMask& mask) {
  require(mask.query_offset >= 0 && mask.key_offset >= 0,
          "attention offsets cannot be negative, got ", mask.query_offset, " and ",
          mask.key_offset);
  require_window(mask.window, mask.causal);
}

/// Checks the arguments, and fills in all but the results.
template <Device D>
AttentionProblem attention_problem(const D& device, const Tensor& q, const Tensor& k,
                                   const Tensor& v, const AttentionOptions& options) {
  AttentionProblem problem{{},
                           {},
                           attention_input(device, q, "q"),
                           attention_input(device, k, "k"),
                           attention_input(device, v, "v"),
                           options.mask,
                           1,
                           1,
                           0,
                           options.pages,
                           options.score_cap,
                           options.may_round_weights};
  const bool paged = static_cast<bool>(options.pages.lengths);
  const Shape& shape = problem.q.shape();
  const Index keys = problem.k.size(1);
  const Index kv_heads = problem.k.size(2);
  require(is_compute_type(q.dtype()) && k.dtype() == q.dtype() && v.dtype() == q.dtype(),
          "q, k and v must all be f32, bf16 or f16, got ", q.dtype(), ", ", k.dtype(), " and ",
          v.dtype());
  const Shape of_keys{paged ? problem.k.size(0) : shape[0], keys, kv_heads, shape[3]};
  require(problem.k.shape() == of_keys && v.shape().with(-1, shape[3]) == k.shape(),
          "cannot attend with q ", q.shape(), ", k ", k.shape(), " and v ", v.shape());
  require(!paged || !(needs_gradient(q) || needs_gradient(k) || needs_gradient(v)),
          "attention over pages has no gradient");
  require(options.score_cap >= 0, "the cap of the scores cannot be ", options.score_cap);
  AttentionMask& mask = problem.mask;
  require_offsets_and_window(mask);
  require_ragged_tables(problem);
  const Index rows = paged ? mask.sequence_starts.count() - 1 : shape[0];
  const Index key_stop = paged ? 0 : mask.key_offset + keys;
  require_mask(device, mask.key_mask, DType::u8, rows, key_stop, "the key mask");
  require_mask(device, mask.sequence_ids, DType::i32, rows,
               paged ? 0 : std::max(key_stop, mask.query_offset + shape[1]), "the sequence ids");
  for (Tensor* table : {&mask.key_mask, &mask.sequence_ids}) {
    if (*table && table->stride(1) != 1) *table = contiguous(device, *table);
  }
  // A window that hides nothing would only rule out the faster kernels for no window.
  if (!paged && Band(problem).keys_of(shape[1] - 1).start == 0) mask.window = 0;

  if (shape[2] > 0) {
    const HeadShare heads = options.heads ? *options.heads : all_heads(shape[2], kv_heads);
    require(heads.query.size() == shape[2] && heads.kv().size() == kv_heads, "the heads ",
            heads.query, " read the KV heads ", heads.kv(), ", but q has ", shape[2], " and k has ",
            kv_heads);
    problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(shape[3])));
    problem.heads_per_kv = heads.heads_per_kv;
    problem.first_in_group = heads.first_in_group();
  }
  return problem;
}

/// What the backward of attention needs for each query. Every tensor has a batch dimension.
struct QueryGradients {
  Tensor d_out;
  Tensor delta;
  Tensor log_sum_exp;

  /// `d` holds the gradients of `result`'s two members, and `dtype` is q's.
  template <Device D>
  static QueryGradients of(const D& device, const PartialAttention& result, const Tensors& d,
                           DType dtype) {
    const auto batched = [&](const Tensor& x) { return d[0].dims() == 3 ? x.with_batch() : x; };
    const Tensor along = sum_each_row(device, result.out, {.factors = d[0]});
    return {batched(cast(device, d[0], dtype)),
            batched(scaled_difference(device, along.shape(), along, d[1], 1)),
            batched(result.log_sum_exp)};
  }

  /// Adds the gradients of `problem`, whose queries are the range `rows` of this object's, to
  /// `d_qkv`.
  template <Device D>
  void add_to(const Tensors& d_qkv, const D& device, AttentionProblem problem, Range rows) const {
    if (problem.q.empty() || problem.k.empty()) return;
    const auto batched = [](const Tensor& x) { return x.dims() == 3 ? x.with_batch() : x; };
    problem.log_sum_exp = contiguous(device, log_sum_exp.slice(1, rows));
    device.attention_gradient(AttentionGradientProblem{
        problem, d_out.slice(1, rows), contiguous(device, delta.slice(1, rows)), batched(d_qkv[0]),
        batched(d_qkv[1]), batched(d_qkv[2])});
  }
};

template <Device D>
PartialAttention attend(const D& device, const Tensor& q, const Tensor& k, const Tensor& v,
                        const AttentionOptions& options, DType dtype) {
  const AttentionProblem inputs = attention_problem(device, q, k, v, options);
  const Shape& shape = inputs.q.shape();
  AttentionProblem problem = inputs;
  problem.out = device.empty(output_shape(inputs), dtype);
  problem.log_sum_exp = device.empty(shape.spliced(-1, 1, {}), DType::f32);
  if (shape[2] > 0) device.attention(problem);

  const PartialAttention result{problem.out, problem.log_sum_exp};
  const auto backward = [=](const Tensors& d) {
    Tensors d_qkv{zeros(device, inputs.q.shape()), zeros(device, inputs.k.shape()),
                  zeros(device, inputs.v.shape())};
    QueryGradients::of(device, result, d, inputs.q.dtype())
        .add_to(d_qkv, device, inputs, {0, inputs.q.size(1)});
    return d_qkv;
  };
  const Tensors both =
      record({result.out, result.log_sum_exp}, {inputs.q, inputs.k, inputs.v}, backward);
  return {both[0].reshape(q.shape().with(-1, v.size(-1))),
          both[1].reshape(q.shape().spliced(-1, 1, {}))};
}

/// The type to ask a kernel for, if `finish_attention` is to give `dtype`.
inline DType unfinished_type(const AttentionOptions& options, DType dtype) {
  return options.sinks ? DType::f32 : dtype;
}

/// The output in `dtype`, from a `result` over all the keys. A sink takes its share of the softmax.
template <Device D>
Tensor finish_attention(const D& device, const PartialAttention& result,
                        const AttentionOptions& options, DType dtype) {
  if (!options.sinks) return cast(device, result.out, dtype);
  const Range heads = options.heads ? options.heads->query : Range{0, result.out.size(-2)};
  const Tensor lead_of_sink = affine(device, times(device, result.log_sum_exp, -1), {},
                                     options.sinks.slice(0, heads), DType::f32);
  const Tensor left = activate(device, times(device, lead_of_sink, -1), Activation::sigmoid);
  return cast(device, scale_rows(device, result.out, left), dtype);
}

struct MergeAttention {
  Rows<const float> a;
  Rows<const float> b;
  const float* a_log;
  const float* b_log;
  Rows<float> out;
  float* out_log;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float top = a_log[row] > b_log[row] ? a_log[row] : b_log[row];
    const bool no_keys = top == negative_infinity();
    const float a_weight = no_keys ? 0 : expf(a_log[row] - top);
    const float b_weight = no_keys ? 0 : expf(b_log[row] - top);
    const float total = no_keys ? 1 : a_weight + b_weight;
    lanes.for_each(width, [&](Index i) {
      out[row][i] = (a[row][i] * a_weight + b[row][i] * b_weight) / total;
    });
    lanes.for_each(1, [&](Index) { out_log[row] = top + logf(total); });
  }
};

/// The gradients of one of the two parts.
struct MergeBackward {
  Rows<const float> part;
  const float* part_log;
  Rows<const float> out;
  const float* out_log;
  Rows<const float> d_out;
  const float* d_log;
  Rows<float> d_part;
  float* d_part_log;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float weight =
        part_log[row] == negative_infinity() ? 0 : expf(part_log[row] - out_log[row]);
    const float pull =
        lanes.sum(width, [&](Index i) { return d_out[row][i] * (part[row][i] - out[row][i]); });
    lanes.for_each(width, [&](Index i) { d_part[row][i] = weight * d_out[row][i]; });
    lanes.for_each(1, [&](Index) { d_part_log[row] = weight * (pull + d_log[row]); });
  }
};

}  // namespace detail

/// softmax(q k^T scale) v, in memory linear in the tokens. q is [queries, heads, head_dim] and k
/// and v are [keys, KV heads, head_dim], all with or without a leading batch; v's heads may have
/// another width. The result is new, and like q but as wide as v. A query that sees no key gives
/// zeros. Does not communicate.
template <Device D>
Tensor attention(const D& device, const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options = {}) {
  const DType dtype = detail::unfinished_type(options, q.dtype());
  return detail::finish_attention(device, detail::attend(device, q, k, v, options, dtype), options,
                                  q.dtype());
}

/// `attention` over some of the keys, with the result in f32 and each query's log-sum-exp, so that
/// `merge_attention` can add the other keys. Does not communicate.
template <Device D>
PartialAttention partial_attention(const D& device, const Tensor& q, const Tensor& k,
                                   const Tensor& v, const AttentionOptions& options = {}) {
  return detail::attend(device, q, k, v, options, DType::f32);
}

/// Joins two results for the same queries over different keys into the result over all those keys.
template <Device D>
PartialAttention merge_attention(const D& device, const PartialAttention& a,
                                 const PartialAttention& b) {
  const Shape rows = a.out.shape().spliced(-1, 1, {});
  detail::require_shape(b.out, a.out.shape(), "the second attention result");
  const Tensor a_out = detail::as_matrix(device, a.out);
  const Tensor b_out = detail::as_matrix(device, b.out);
  const Tensor a_log = contiguous(device, a.log_sum_exp);
  const Tensor b_log = contiguous(device, b.log_sum_exp);
  const Tensor out = device.empty(a_out.shape(), DType::f32);
  const Tensor out_log = device.empty(rows, DType::f32);
  device.for_rows(
      out.size(0), out.size(1),
      detail::MergeAttention{Rows<const float>(a_out), Rows<const float>(b_out),
                             detail::parameter_data(device, a_log, rows, "a log-sum-exp"),
                             detail::parameter_data(device, b_log, rows, "a log-sum-exp"),
                             Rows<float>(out), out_log.data<float>(), out.size(1)});

  const Tensors parts{a_out, a_log, b_out, b_log};
  const Tensors both = record({out, out_log}, parts, [=](const Tensors& d) {
    Tensors gradients;
    for (const Tensor& part : parts) gradients.push_back(device.empty(part.shape(), DType::f32));
    for (const std::size_t i : {0U, 2U}) {
      device.for_rows(out.size(0), out.size(1),
                      detail::MergeBackward{Rows<const float>(parts[i]), parts[i + 1].data<float>(),
                                            Rows<const float>(out), out_log.data<float>(),
                                            Rows<const float>(d[0]), d[1].data<float>(),
                                            Rows<float>(gradients[i]),
                                            gradients[i + 1].data<float>(), out.size(1)});
    }
    return gradients;
  });
  return {both[0].reshape(a.out.shape()), both[1]};
}

}  // namespace tpkit
