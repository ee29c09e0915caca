#pragma once

#include "checks/attention.cuh"

// A fast wrong answer is no timing. These compare samples of the timed results with float64, from
// the end of each tensor, where an offset would overflow first.

namespace tpkit::checks {

/// The last head of [1, tokens, heads, ...], on the host.
inline Tensor last_head(const cuda::Device& device, const Tensor& heads) {
  return device.download(heads.slice(2, {heads.size(2) - 1, heads.size(2)}));
}

inline Values row_of(const Tensor& head, Index token) {
  return to_values<double>(head.select(1, token));
}

/// `qkv` is [1, tokens, 3, heads, head_dim], and `out` is its attention at the default scale.
inline void expect_attention_sample(const cuda::Device& device, const Tensor& out,
                                    const Tensor& qkv, bool causal) {
  const Tensor got = last_head(device, out);
  const Tensor q = last_head(device, qkv.select(2, 0));
  const Tensor k = last_head(device, qkv.select(2, 1));
  const Tensor v = last_head(device, qkv.select(2, 2));
  const float scale = 1 / std::sqrt(static_cast<float>(q.size(3)));
  for (const Index token : {q.size(1) / 3, q.size(1) - 1}) {
    const AttentionMask mask{.causal = causal, .query_offset = token};
    const AttentionProblem one{{}, {}, q.slice(1, {token, token + 1}), k, v, mask, scale, 1, 0};
    expect_close(row_of(got, token), reference_attention(one).out, 2e-2, "the timed attention");
  }
}

/// One token's gradients, which started as zeros. `problem.delta` must be zero.
inline void expect_gradient_sample(const cuda::Device& device,
                                   const AttentionGradientProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  const HeadValues q(last_head(device, forward.q));
  const HeadValues k(last_head(device, forward.k));
  const HeadValues v(last_head(device, forward.v));
  const HeadValues d_out(last_head(device, problem.d_out));
  const Values log_sum_exp = to_values<double>(last_head(device, forward.log_sum_exp));
  const auto weight = [&](Index query, Index key) {
    if (forward.mask.causal && key > query) return 0.0;
    return std::exp(q.dot(query, k, key) * forward.scale - at(log_sum_exp, query));
  };
  const auto slope = [&](Index query, Index key) {
    return weight(query, key) * d_out.dot(query, v, key) * forward.scale;
  };
  const Index token = forward.q.size(1) * 2 / 3;
  Values d_q(detail::to_size(q.width));
  Values d_k = d_q;
  Values d_v = d_q;
  for (Index other = 0; other < forward.q.size(1); ++other) {
    k.add(other, slope(token, other), d_q, 0);
    q.add(other, slope(other, token), d_k, 0);
    d_out.add(other, weight(other, token), d_v, 0);
  }
  expect_close(row_of(last_head(device, problem.d_q), token), d_q, 2e-2, "the timed d_q");
  expect_close(row_of(last_head(device, problem.d_k), token), d_k, 2e-2, "the timed d_k");
  expect_close(row_of(last_head(device, problem.d_v), token), d_v, 2e-2, "the timed d_v");
}

/// The last rows and columns of out = x weight^T.
inline void expect_product_sample(const cuda::Device& device, const Tensor& out, const Tensor& x,
                                  const Tensor& weight) {
  constexpr Index side = 8;
  const auto last = [](const Tensor& matrix, int dim) {
    return matrix.slice(dim, {matrix.size(dim) - side, matrix.size(dim)});
  };
  const Values left = values_of(device, last(x, 0));
  const Values right = values_of(device, last(weight, 0));
  const Index depth = x.size(1);
  Values expected;
  for (Index i = 0; i < side * side; ++i) {
    const double* const row = left.data() + i / side * depth;
    expected.push_back(std::inner_product(row, row + depth, right.data() + i % side * depth, 0.0));
  }
  // FP8 tensor cores add with fewer bits than float32 has.
  expect_close(values_of(device, last(last(out, 0), 1)), expected, 1e-2, "the timed product");
}

}  // namespace tpkit::checks
