#pragma once

#include "checks/attention_gradient.cuh"

// Libraries of fused attention: stand-ins that are right, wrong and unwilling, and cuDNN.

namespace tpkit::checks {

using Fused = cuda::FusedAttention;

/// `FusedAttention` by its definition, in float64 on the host. Like a real library, it hides a
/// biased key only by adding the bias, and finds delta from `out`.
inline void fused_on_the_host(const cuda::Device& device, const Fused& fused) {
  const auto read = [&](const Tensor& x) { return HeadValues(device.download(x)); };
  const auto write = [&](const Tensor& to, const Values& values) {
    copy(device, to, device.upload(from_values(values, to.shape()), to.dtype()));
  };
  const Index queries = fused.q.size(1);
  const Index heads = fused.q.size(2);
  const Index keys = fused.k.size(1);
  const Index kv_heads = fused.k.size(2);
  expect(heads % kv_heads == 0, heads, " heads for ", kv_heads);
  expect(fused.ahead.value_or(0) >= 0 && fused.behind.value_or(0) >= 0, "a negative bound");
  const HeadValues q = read(fused.q);
  const HeadValues k = read(fused.k);
  const HeadValues v = read(fused.v);
  const Values bias = fused.bias ? values_of(device, fused.bias) : Values{};
  const bool backward = static_cast<bool>(fused.d_out);
  const HeadValues d_out = backward ? read(fused.d_out) : q;
  const HeadValues out = backward ? read(fused.out) : q;
  Values totals = values_of(device, fused.log_sum_exp);
  Values for_queries(q.values.size());
  Values d_k(k.values.size());
  Values d_v(k.values.size());

  for (Index row = 0; row < std::ssize(totals); ++row) {
    const Index item = row / heads / queries;
    const Index query = row / heads % queries;
    const Range seen{std::max<Index>(0, query - fused.behind.value_or(query)),
                     std::min(keys, query + fused.ahead.value_or(keys) + 1)};
    expect(!seen.empty(), "query ", query, " has no key");
    const auto row_of = [&](Index key) {
      return (item * keys + key) * kv_heads + row % heads / (heads / kv_heads);
    };
    const Index bias_row = fused.bias && fused.bias.size(1) > 1 ? row / heads : item;
    Values scores;
    for (Index key = seen.start; key < seen.stop; ++key) {
      scores.push_back(q.dot(row, k, row_of(key)) * fused.scale +
                       (fused.bias ? at(bias, bias_row * keys + key) : 0));
    }
    if (!backward) {
      const double top = std::ranges::max(scores);
      double sum = 0;
      for (const double score : scores) sum += std::exp(score - top);
      at(totals, row) = top + std::log(sum);
    }
    const double delta = d_out.dot(row, out, row);
    for (Index key = seen.start; key < seen.stop; ++key) {
      const double weight = std::exp(at(scores, key - seen.start) - at(totals, row));
      if (!backward) {
        v.add(row_of(key), weight, for_queries, row);
        continue;
      }
      const double slope = weight * (d_out.dot(row, v, row_of(key)) - delta) * fused.scale;
      k.add(row_of(key), slope, for_queries, row);
      q.add(row, slope, d_k, row_of(key));
      d_out.add(row, weight, d_v, row_of(key));
    }
  }
  write(backward ? fused.d_q : fused.out, for_queries);
  if (!backward) return write(fused.log_sum_exp, totals);
  write(fused.d_k, d_k);
  write(fused.d_v, d_v);
}

/// A device with a library, whose calls and reports are kept.
struct WithLibrary {
  std::vector<Fused> calls;
  std::vector<std::string> reports;
  cuda::AttentionLibrary library;
  cuda::Device gpu;

  WithLibrary(const cuda::Device& device, const cuda::AttentionLibrary& inner)
      : library{inner.name,
                [this, inner](const Fused& fused, auto&&... rest) {
                  calls.push_back(fused);
                  inner.run(fused, rest...);
                },
                [this](const std::string& message) { reports.push_back(message); }},
        gpu({.gpu = device.gpu(), .stream = device.stream(), .attention_library = library}) {}

  WithLibrary(const WithLibrary&) = delete;
  WithLibrary& operator=(const WithLibrary&) = delete;

  void expect_reports(const std::vector<std::string>& words) const {
    bool found = reports.size() == words.size();
    for (std::size_t i = 0; found && i < words.size(); ++i)
      found = reports[i].find(words[i]) != std::string::npos;
    expect(found, "expected the reports [", detail::join(words, "; "), "], got [",
           detail::join(reports, "; "), ']');
  }
};

/// The stand-in, with `fault` applied to each call first.
inline cuda::AttentionLibrary stand_in(const cuda::Device& device,
                                       const std::function<void(Fused&)>& fault = {}) {
  return {"the stand-in", [device, fault](Fused fused, cudaStream_t, const cuda::Allocator&) {
            if (fault) fault(fused);
            fused_on_the_host(device, fused);
          }};
}

/// A library rounds its gradients to q's type, on top of the rounding of the weights.
inline void expect_both_ways(const cuda::Device& device, const AttentionCase& given) {
  expect_attention(device, given);
  const GradientCase backward(device, given);
  device.attention_gradient(backward.problem);
  backward.expect_results(2);
}

/// The library must serve every mask itself, in both directions.
inline void expect_serves(const cuda::Device& device, const cuda::AttentionLibrary& library,
                          const AttentionCase& base) {
  const WithLibrary with(device, library);
  expect_both_ways(with.gpu, base);
  expect(with.calls.size() == 4, "two trials and two runs took ", with.calls.size(), " calls");
  expect_all_masks(with.gpu, base, expect_both_ways);
  expect_windows(with.gpu, base, expect_both_ways);
  with.expect_reports({});
}

TPKIT_CHECK(library, a_right_one_serves_every_mask) {
  expect_serves(device, stand_in(device), {.queries = 50, .keys = 110});
}

TPKIT_CHECK(library, a_class_is_tried_once) {
  const WithLibrary with(device, stand_in(device));
  const AttentionCase given{.dtype = DType::f16, .queries = 9, .keys = 20, .key_mask = true};
  expect_both_ways(with.gpu, given);
  expect_attention(with.gpu, {.dtype = DType::f16, .queries = 5, .keys = 33, .key_mask = true});
  expect(with.calls.size() == 5, "two trials and three runs took ", with.calls.size(), " calls");
  expect_attention(with.gpu, {.queries = 1});
  expect(with.calls.size() == 5, "the library was given decoding");
  with.expect_reports({});
}

TPKIT_CHECK(library, a_wrong_one_is_reported_once_and_not_used) {
  const auto catches = [&](const AttentionCase& given, const std::string& words, auto fault) {
    const WithLibrary with(device, stand_in(device, fault));
    for (int i = 0; i < 2; ++i) expect_attention(with.gpu, given);
    expect(with.calls.size() == 1, "it was called ", with.calls.size(), " times");
    with.expect_reports({"replace the stand-in in attention: on a small case (bf16, " + words});
  };
  catches({.queries = 9, .causal = true, .query_offset = 5}, "heads of 32, 139 keys, causal)",
          [](Fused& fused) { ++*fused.ahead; });
  catches({.queries = 9, .causal = true, .query_offset = 5, .window = 4},
          "heads of 32, 139 keys, causal, a window)", [](Fused& fused) { ++*fused.behind; });
  catches({.queries = 9, .keys = 64, .key_mask = true}, "heads of 32, 192 keys, a key mask)",
          [](Fused& fused) { fused.bias = {}; });
  catches({.queries = 9}, "heads of 32, 139 keys) the log-sum-exp differs",
          [&](Fused& fused) { fused.log_sum_exp = zeros(device, fused.log_sum_exp.shape()); });
}

TPKIT_CHECK(library, a_wrong_backward_leaves_the_forward_in_use) {
  const WithLibrary with(device, stand_in(device, [](Fused& fused) {
                           if (fused.d_out) std::swap(fused.d_k, fused.d_v);
                         }));
  expect_attention(with.gpu, {.queries = 9});
  for (int i = 0; i < 2; ++i) expect_gradient(with.gpu, {.queries = 9});
  expect(with.calls.size() == 3, "two trials and a run took ", with.calls.size(), " calls");
  with.expect_reports({"attention's backward: on a small case"});
}

TPKIT_CHECK(library, one_that_declines_is_reported_once) {
  const WithLibrary never(device, stand_in(device, [](Fused&) { throw Error("no driver"); }));
  expect_attention(never.gpu, {.queries = 9});
  expect_attention(never.gpu, {.queries = 9, .heads = 4, .heads_per_kv = 3});
  expect_attention(never.gpu, {.dtype = DType::f32, .queries = 9});
  expect_attention(never.gpu, {.dtype = DType::f32, .queries = 5});
  expect_attention(never.gpu, {.queries = 9, .gap = 1});
  expect_attention(never.gpu, {.head_dim = 12, .queries = 9});
  expect_attention(never.gpu, {.queries = 9, .scale = -0.3F});
  never.expect_reports({"no driver", "f32", "aligned", "heads of 12", "scale"});
}

TPKIT_CHECK(library, a_part_that_fails_after_its_trial_is_done_once) {
  const WithLibrary with(device, stand_in(device, [](Fused& fused) {
                           if (fused.q.size(1) == 9 && fused.q.size(2) == 3) throw std::bad_alloc();
                         }));
  expect_both_ways(with.gpu, {.queries = 9, .keys = 20, .heads = 5, .heads_per_kv = 3});
  with.expect_reports({"attention: it declined: out of memory", "backward: it declined"});
}

TPKIT_CHECK(library, is_spared_small_ragged_shapes_if_it_is_slow_to_plan) {
  WithLibrary with(device, stand_in(device));
  with.library.least_ragged_flop = 4.0 * 32 * 20 * 30;
  const cuda::Device gpu(
      {.gpu = device.gpu(), .stream = device.stream(), .attention_library = with.library});
  expect_attention(gpu, {.queries = 19, .keys = 30});
  expect(with.calls.empty(), "a small call reached the library");
  expect_attention(gpu, {.queries = 20, .keys = 30});
  expect(!with.calls.empty(), "a large call did not reach the library");
  with.expect_reports({"not worth a plan"});
}

TPKIT_CHECK(library, a_large_backward_goes_in_parts) {
  const WithLibrary with(device, stand_in(device));
  const GradientCase backward(device,
                              {.queries = 24, .keys = 24, .batch = 2, .heads = 2, .causal = true});
  cuda::detail::CheckedLibrary(with.library, /*most_pairs=*/300).run(device, backward.problem);
  backward.expect_results(2);
  const auto is_part = [](const Fused& fused) { return fused.q.shape() == Shape{1, 12, 1, 32}; };
  expect(std::ranges::count_if(with.calls, is_part) == 8, "expected 8 parts");
  with.expect_reports({});
}

TPKIT_CHECK(library, passes_on_a_gradient_of_the_log_sum_exp_alone) {
  const WithLibrary with(device, stand_in(device));
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const auto gradients_on = [&](const cuda::Device& gpu) {
      GradientCase backward(device, {.dtype = dtype, .queries = 9, .keys = 20});
      backward.problem.d_out = zeros(device, backward.problem.d_out.shape(), dtype);
      gpu.attention_gradient(backward.problem);
      return backward.results();
    };
    const auto got = gradients_on(with.gpu);
    const auto expected = gradients_on(device);
    for (std::size_t i = 0; i < 2; ++i)
      expect_close(got[i], expected[i], 2 * rounding_of(dtype), concat("d_", "qk"[i]));
  }
  with.expect_reports({});
}

#ifdef TPKIT_HAS_CUDNN
TPKIT_CHECK(cudnn, is_right_or_replaced) {
  const WithLibrary with(device, cli::cudnn_library());
  expect_all_masks(with.gpu, {.head_dim = 128, .scale = 0.1F}, expect_both_ways);
  expect_windows(with.gpu, {.dtype = DType::f16, .head_dim = 64}, expect_both_ways);
  for (const std::string& report : with.reports) std::cout << "note: " << report << '\n';
}

TPKIT_CHECK(cudnn, serves_the_common_cases_both_ways) {
  const WithLibrary with(device, cli::cudnn_library());
  AttentionCase given{.head_dim = 128, .queries = 256, .keys = 256, .heads = 2, .scale = 0.1F};
  expect_both_ways(with.gpu, given);
  given.causal = given.float_out = true;
  given.heads_per_kv = 2;
  expect_both_ways(with.gpu, given);
  given.window = 100;
  expect_both_ways(with.gpu, given);
  given.key_mask = true;
  expect_attention(with.gpu, given);
  expect_attention(with.gpu, {.head_dim = 128, .queries = 300, .keys = 517, .scale = 0.1F});
  with.expect_reports({});
}
#endif

}  // namespace tpkit::checks
