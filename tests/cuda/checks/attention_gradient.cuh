#pragma once

#include <array>

#include "checks/attention.cuh"

#ifdef __CUDACC__
namespace tpkit::cuda::detail {

// These are slow to compile, and attention_kernels.cu has them already.
extern template void gradient_on_tensor_cores<Side::queries>(const AttentionGradientProblem&,
                                                             cudaStream_t);
extern template void gradient_on_tensor_cores<Side::keys>(const AttentionGradientProblem&,
                                                          cudaStream_t);
extern template void plain_gradient<Side::queries>(const AttentionGradientProblem&, cudaStream_t);
extern template void plain_gradient<Side::keys>(const AttentionGradientProblem&, cudaStream_t);

}  // namespace tpkit::cuda::detail
#endif

namespace tpkit::checks {

/// One case's backward: the problem on the device, and d_q, d_k and d_v in float64.
class GradientCase {
 public:
  /// The gradients start from random values, since the kernels add to them.
  GradientCase(const cuda::Device& device, const AttentionCase& given) : device_(device) {
    const auto place = [&](const Tensor& host) { return exact_copy(device, host); };
    const AttentionProblem host = problem_of(given, std::identity{});
    const AttentionResult forward = reference_attention(host);
    const Range used = given.used();
    const Shape statistics = host.q.shape().spliced(3, 1, {});
    const auto as_f32 = [&](const Values& values) {
      return place(host_clone(from_values(values, statistics), DType::f32));
    };

    // Stored with heads before tokens, so that its strides are not q's.
    const Tensor stored =
        random_tensor({given.batch, given.heads, given.queries, used.stop}, given.dtype, 4);
    const auto view = [&](const Tensor& whole) { return whole.transpose(1, 2).slice(3, used); };
    const HeadValues d_out(view(stored));
    Values delta(forward.log_sum_exp.size());
    for (Index i = 0; i < host.q.count(); ++i)
      at(delta, i / given.head_dim) += at(d_out.values, i) * at(forward.out, i);
    for (Index row = 0; row < statistics.count(); ++row) {
      if (std::isfinite(at(forward.log_sum_exp, row))) continue;
      at(delta, row) = NAN;  // A query that sees no key must pass nothing on.
      fill_with_nan(stored.select(0, row / given.heads / given.queries)
                        .select(0, row % given.heads)
                        .select(0, row / given.heads % given.queries));
    }

    std::array<Tensor, 3> gradients;
    for (unsigned i = 0; i < 3; ++i) {
      const Shape shape = (i == 0 ? host.q : host.k).shape().with(3, used.stop);
      const Tensor start = random_tensor(shape, DType::f32, 5 + i, 0.01);
      gradients[i] = place(start).slice(3, used);
      expected_[i] = to_values<double>(start.slice(3, used));
      takes_part_[i].resize(detail::to_size(shape.count() / used.stop));
    }
    problem = {problem_of(given, place),
               view(place(stored)),
               as_f32(delta),
               gradients[0],
               gradients[1],
               gradients[2]};
    problem.forward.log_sum_exp = as_f32(forward.log_sum_exp);

    const HeadValues q(host.q);
    const HeadValues k(host.k);
    const HeadValues v(host.v);
    for_each_visible_pair(host, [&](Index row, Index key) {
      const double weight =
          std::exp(q.dot(row, k, key) * host.scale - at(forward.log_sum_exp, row));
      const double slope = weight * (d_out.dot(row, v, key) - at(delta, row)) * host.scale;
      k.add(key, slope, expected_[0], row);
      q.add(row, slope, expected_[1], key);
      d_out.add(row, weight, expected_[2], key);
      at(takes_part_[0], row) = at(takes_part_[1], key) = at(takes_part_[2], key) = 1;
    });
  }

  std::array<Values, 3> results() const {
    return {values_of(device_, problem.d_q), values_of(device_, problem.d_k),
            values_of(device_, problem.d_v)};
  }

  void expect_results(double roundings = 1) const {
    const Tensor& q = problem.forward.q;
    const std::array<Values, 3> got = results();
    // A window of 1 gives q and k no gradient, so their errors are measured against that of v.
    const auto with_scale = [&](Values values) {
      if (problem.forward.mask.window == 1) values.push_back(std::ranges::max(expected_[2]));
      return values;
    };
    for (std::size_t i = 0; i < 3; ++i) {
      const std::string what = concat("d_", "qkv"[i], " of ", q.dtype(), " attention of ",
                                      q.shape(), " over ", problem.forward.k.size(1), " keys");
      // Tensor cores round the weights and their gradients to q's type.
      expect_close(with_scale(got[i]), with_scale(expected_[i]), roundings * rounding_of(q.dtype()),
                   what);
      for (std::size_t j = 0; j < got[i].size(); ++j) {
        if (takes_part_[i][j / detail::to_size(q.size(3))] != 0 || got[i][j] == expected_[i][j])
          continue;
        expect(false, what, ": element ", j, " takes no part, yet changed");
      }
    }
  }

  AttentionGradientProblem problem;

 private:
  cuda::Device device_;
  std::array<Values, 3> expected_;
  std::array<std::vector<int>, 3> takes_part_;  ///< For each row: whether it is in a visible pair.
};

inline void expect_gradient(const cuda::Device& device, const AttentionCase& given) {
  const GradientCase backward(device, given);
  device.attention_gradient(backward.problem);
  backward.expect_results();
}

TPKIT_CHECK(gradient, tensor_core_types_and_heads) {
  for (const Index head_dim : {32, 64, 128}) {
    expect_gradient(device, {.head_dim = head_dim, .queries = 131, .keys = 35, .scale = 0.15F});
    expect_gradient(
        device,
        {.dtype = DType::f16, .head_dim = head_dim, .queries = 35, .keys = 131, .scale = -0.15F});
  }
}

TPKIT_CHECK(gradient, tensor_core_lengths) {
  for (const Index one : {0, 1, 32, 33}) {
    expect_gradient(device, {.queries = one, .keys = 129});
    expect_gradient(device, {.queries = 128, .keys = one + 1, .causal = true, .key_offset = 100});
  }
  expect_gradient(device, {.queries = 150, .keys = 150, .causal = true});
}

TPKIT_CHECK(gradient, tensor_core_masks) {
  expect_all_masks(device, {.dtype = DType::f16, .keys = 110}, expect_gradient);
  expect_all_masks(device, {.head_dim = 64, .queries = 45, .keys = 70, .scale = 0.2F},
                   expect_gradient);
  expect_gradient(device, {.head_dim = 128,
                           .queries = 41,
                           .keys = 70,
                           .heads = 2,
                           .heads_per_kv = 2,
                           .causal = true,
                           .query_offset = 29,
                           .key_mask = true,
                           .scale = 0.1F});
}

TPKIT_CHECK(gradient, plain) {
  expect_all_masks(device, {.dtype = DType::f32, .head_dim = 12, .queries = 45, .keys = 70},
                   expect_gradient);
  expect_gradient(device, {.dtype = DType::f32, .head_dim = 128, .queries = 9, .keys = 33});
  expect_gradient(device, {.head_dim = 80, .queries = 33, .keys = 9});
  expect_gradient(device, {.dtype = DType::f16, .head_dim = 7, .queries = 9});
  expect_gradient(device, {.queries = 9, .keys = 9, .gap = 1});
  expect_gradient(device, {.head_dim = 2048, .queries = 2, .keys = 3, .scale = 0.02F});
}

TPKIT_CHECK(gradient, windows) {
  expect_windows(device, {.queries = 140, .keys = 170}, expect_gradient);
  expect_windows(device,
                 {.dtype = DType::f16, .head_dim = 128, .queries = 41, .keys = 110, .scale = 0.1F},
                 expect_gradient);
  expect_windows(device, {.dtype = DType::f32, .head_dim = 12, .queries = 45, .keys = 110},
                 expect_gradient);
}

/// The weight of a hidden score, were it computed, would overflow.
TPKIT_CHECK(gradient, survives_huge_scores) {
  for (const Index head_dim : {32, 40})
    expect_gradient(device, {.head_dim = head_dim, .keys = 70, .causal = true, .scale = 8});
}

/// As a ring does: each call has some of the keys, and the log-sum-exp of them all.
TPKIT_CHECK(gradient, keys_in_parts_add_up) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const GradientCase whole(
        device, {.dtype = dtype, .queries = 50, .keys = 50, .causal = true, .sequence_length = 30});
    for (const Range keys : {Range{37, 50}, Range{0, 37}}) {
      AttentionGradientProblem part = whole.problem;
      for (Tensor* each : {&part.forward.k, &part.forward.v, &part.d_k, &part.d_v})
        *each = each->slice(1, keys);
      part.forward.mask.key_offset = keys.start;
      device.attention_gradient(part);
    }
    whole.expect_results();
  }
}

/// The simulator changes the order of blocks and warps from one launch to the next.
TPKIT_CHECK(gradient, same_bits_on_every_run) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto run = [&] {
      const GradientCase backward(
          device, {.dtype = dtype, .queries = 20, .keys = 20, .heads = 3, .heads_per_kv = 3});
      device.attention_gradient(backward.problem);
      return backward.results();
    };
    const std::array<Values, 3> first = run();
    expect(run() == first && run() == first, "the gradients of ", dtype, " changed between runs");
  }
}

TPKIT_CHECK(gradient, refuses_what_would_leave_its_tensors) {
  const GradientCase valid(device, {.queries = 4, .keys = 5});
  const auto refuses = [&](std::string_view words, auto change) {
    AttentionGradientProblem problem = valid.problem;
    change(problem);
    expect_throw<InvalidArgument>(words, [&] { device.attention_gradient(problem); });
  };
  refuses("d_k has shape", [](auto& p) { p.d_k = p.d_q; });
  refuses("d_q must be f32", [](auto& p) { p.d_q = p.d_out; });
  refuses("d_out must be bf16", [](auto& p) { p.d_out = p.d_q; });
  refuses("delta", [](auto& p) { p.delta = {}; });
  refuses("more than 1 KV heads", [](auto& p) { p.forward.first_in_group = 1; });
}

}  // namespace tpkit::checks
