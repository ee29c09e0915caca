#pragma once

#include <numeric>

#include "tpkit/ops/attention.hpp"

#include "checks/harness.cuh"

#ifdef TPKIT_HAS_CUDNN
#include "cli/cuda_cudnn.hpp"
#endif

namespace tpkit::checks {

struct AttentionCase {
  DType dtype = DType::bf16;
  Index head_dim = 32;
  Index queries = 70;
  Index keys = 150;
  Index batch = 1;
  Index heads = 1;
  Index heads_per_kv = 1;
  Index first_in_group = 0;
  bool causal = false;
  Index query_offset = 0;
  Index key_offset = 0;
  bool key_mask = false;
  Index sequence_length = 0;  ///< Of packed sequences.
  Index gap = 0;              ///< Unused elements before each head.
  bool float_out = false;
  float scale = 0.3F;
  Index window = 0;
  std::vector<Index> sequence_starts{};

  Range used() const { return {gap, gap + head_dim}; }
};

struct AttentionResult {
  Values out;
  Values log_sum_exp;
};

/// Calls `visit(row, KV row)` for each query of each head and each key that it sees. Rows count
/// [batch, tokens, heads] in order, and the tensors are on the host.
template <class Visit>
void for_each_visible_pair(const AttentionProblem& problem, Visit visit) {
  const AttentionMask& mask = problem.mask;
  const Values present = to_values<double>(mask.key_mask);
  const Values ids = to_values<double>(mask.sequence_ids);
  const std::vector<Index> starts = to_values<Index>(mask.sequence_starts);
  const auto sequence = [&](Index position) { return std::ranges::upper_bound(starts, position); };
  const Index queries = problem.q.size(1);
  const Index heads = problem.q.size(2);
  const Index keys = problem.k.size(1);
  for (Index row = 0; row < problem.q.size(0) * queries * heads; ++row) {
    const Index batch = row / heads / queries;
    const Index position = mask.query_offset + row / heads % queries;
    const Index kv_head = (problem.first_in_group + row % heads) / problem.heads_per_kv;
    for (Index key = 0; key < keys; ++key) {
      const Index other = mask.key_offset + key;
      const auto id = [&](Index of) { return at(ids, batch * mask.sequence_ids.size(1) + of); };
      if ((mask.causal && other > position) ||
          (mask.window > 0 && position - other >= mask.window) ||
          (mask.sequence_ids && id(other) != id(position)) ||
          sequence(other) != sequence(position) ||
          (mask.key_mask && at(present, batch * mask.key_mask.size(1) + other) == 0)) {
        continue;
      }
      visit(row, (batch * keys + key) * problem.k.size(2) + kv_head);
    }
  }
}

/// The heads of a host tensor, one after another, in float64.
struct HeadValues {
  Values values;
  Index width;

  explicit HeadValues(const Tensor& heads)
      : values(to_values<double>(heads)), width(heads.size(3)) {}

  double dot(Index row, const HeadValues& other, Index other_row) const {
    const double* const mine = values.data() + row * width;
    return std::inner_product(mine, mine + width, other.values.data() + other_row * width, 0.0);
  }

  /// Adds `factor` times this tensor's `row` to the row `to_row` of `sums`.
  void add(Index row, double factor, Values& sums, Index to_row) const {
    const double* const from = values.data() + row * width;
    double* const to = sums.data() + to_row * width;
    for (Index i = 0; i < width; ++i) to[i] += factor * from[i];
  }
};

/// The definition, in float64, from host tensors.
inline AttentionResult reference_attention(const AttentionProblem& problem) {
  const HeadValues q(problem.q);
  const HeadValues k(problem.k);
  const HeadValues v(problem.v);
  Values out(q.values.size());
  Values totals(out.size() / detail::to_size(q.width));
  for_each_visible_pair(problem, [&](Index row, Index key) {
    const double weight = std::exp(q.dot(row, k, key) * problem.scale);
    at(totals, row) += weight;
    v.add(key, weight, out, row);
  });
  for (Index i = 0; i < problem.q.count(); ++i) {
    if (at(totals, i / q.width) > 0) at(out, i) /= at(totals, i / q.width);
  }
  for (double& total : totals) total = std::log(total);
  return {out, totals};
}

inline AttentionMask mask_of(const AttentionCase& given) {
  AttentionMask mask{.causal = given.causal,
                     .query_offset = given.query_offset,
                     .key_offset = given.key_offset,
                     .window = given.window};
  if (!given.sequence_starts.empty()) mask.sequence_starts = from_values(given.sequence_starts);
  if (!given.key_mask && given.sequence_length == 0) return mask;
  const Index positions =
      std::max(given.query_offset + given.queries, given.key_offset + given.keys);
  std::vector<std::uint8_t> present;
  std::vector<std::int32_t> ids;
  for (Index i = 0; i < given.batch * positions; ++i) {
    // Scattered holes, and a leading stretch that hides whole tiles.
    present.push_back(i % 7 != 3 && i % positions >= (i < positions ? positions / 2 : 0) ? 1 : 0);
    ids.push_back(static_cast<std::int32_t>(i / std::max<Index>(given.sequence_length, 1)));
  }
  if (given.key_mask) mask.key_mask = from_values(present, {given.batch, positions});
  if (given.sequence_length > 0) mask.sequence_ids = from_values(ids, {given.batch, positions});
  return mask;
}

inline void fill_with_nan(const Tensor& host) {
  host_copy(host, from_values(Values(detail::to_size(host.count()), NAN), host.shape()));
}

/// The inputs of a case, each passed through `place`. Masked keys hold NaN.
template <class Place>
AttentionProblem problem_of(const AttentionCase& given, Place place) {
  const Index kv_heads = detail::ceil_div(given.first_in_group + given.heads, given.heads_per_kv);
  const Range used = given.used();
  const Tensor q =
      random_tensor({given.batch, given.queries, given.heads, used.stop}, given.dtype, 1);
  const Tensor k = random_tensor({given.batch, given.keys, kv_heads, used.stop}, given.dtype, 2);
  const Tensor v = random_tensor({given.batch, kv_heads, given.keys, used.stop}, given.dtype, 3);
  AttentionMask mask = mask_of(given);
  for (Index i = 0; given.key_mask && i < given.batch * given.keys; ++i) {
    const Index batch = i / given.keys;
    const Index key = i % given.keys;
    if (Rows<std::uint8_t>(mask.key_mask)[batch][given.key_offset + key] != 0) continue;
    fill_with_nan(k.select(0, batch).select(0, key));
    fill_with_nan(v.select(0, batch).select(1, key));
  }
  mask.sequence_starts = place(mask.sequence_starts);
  mask.key_mask = place(mask.key_mask);
  mask.sequence_ids = place(mask.sequence_ids);
  return {{},
          {},
          place(q).slice(3, used),
          place(k).slice(3, used),
          place(v).transpose(1, 2).slice(3, used),
          mask,
          given.scale,
          given.heads_per_kv,
          given.first_in_group};
}

inline void expect_attention(const cuda::Device& device, const AttentionCase& given) {
  const AttentionResult expected = reference_attention(problem_of(given, std::identity{}));
  AttentionProblem problem =
      problem_of(given, [&](const Tensor& host) { return exact_copy(device, host); });
  const Shape stored = problem.q.shape().with(3, given.used().stop);
  problem.out = exact_empty(device, stored, given.float_out ? DType::f32 : given.dtype)
                    .slice(3, given.used());
  problem.log_sum_exp = exact_empty(device, stored.spliced(3, 1, {}), DType::f32);
  device.attention(problem);
  const std::string what =
      concat(given.dtype, " attention of ", problem.q.shape(), " over ", given.keys, " keys");
  // Tensor cores round the weights to q's type, and then the result is rounded.
  expect_close(values_of(device, problem.out), expected.out, 2 * rounding_of(given.dtype), what);
  expect_close(values_of(device, problem.log_sum_exp), expected.log_sum_exp, 1e-5,
               "log-sum-exp of " + what);
}

/// Every kind of mask and layout, on the kernel that `base` selects.
inline void expect_all_masks(const cuda::Device& device, const AttentionCase& base,
                             void (*expect_case)(const cuda::Device&,
                                                 const AttentionCase&) = expect_attention) {
  const auto with = [&](auto change) {
    AttentionCase changed = base;
    change(changed);
    expect_case(device, changed);
  };
  with([](auto& c) { c.causal = true, c.query_offset = c.keys - c.queries; });
  with(
      [](auto& c) { c.causal = true, c.query_offset = 5, c.key_offset = 45; });  // Some see no key.
  with([](auto& c) { c.key_mask = true, c.batch = 2, c.key_offset = 3, c.float_out = true; });
  with([](auto& c) { c.sequence_length = 50, c.batch = 2, c.query_offset = 60; });
  with([](auto& c) { c.sequence_length = 90, c.key_mask = c.causal = true, c.query_offset = 100; });
  with([](auto& c) { c.heads = 3, c.heads_per_kv = 3, c.first_in_group = 2, c.gap = 8; });
  with([](auto& c) { c.keys = 0; });
  with([](auto& c) {
    c.causal = true, c.query_offset = 60, c.key_offset = 3, c.heads = c.heads_per_kv = 2;
    c.sequence_starts = {0, 2, 61, 62, 62, 95, 60 + std::max<Index>(c.keys + c.queries, 100)};
  });
}

/// Windows narrower and wider than a tile, alone and with other masks, on the kernel that `base`
/// selects.
inline void expect_windows(const cuda::Device& device, AttentionCase base,
                           void (*expect_case)(const cuda::Device&, const AttentionCase&)) {
  base.causal = true;
  base.query_offset = base.keys - base.queries;
  const auto with = [&](auto change) {
    AttentionCase changed = base;
    change(changed);
    expect_case(device, changed);
  };
  with([](auto& c) { c.window = 1; });
  with([](auto& c) { c.window = 33, c.heads = 2, c.heads_per_kv = 2; });
  with([](auto& c) { c.window = c.keys - 20; });
  with([](auto& c) { c.window = 50, c.key_mask = true, c.sequence_length = 90, c.key_offset = 7; });
  with([](auto& c) { c.window = 9, c.query_offset += 40; });  // The late queries see no key.
  with([](auto& c) { c.window = 9, c.query_offset += Index{1} << 40; });  // None does.
}

TPKIT_CHECK(attention, tensor_core_types_and_heads) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const Index head_dim : {32, 64, 128}) {
      expect_attention(
          device,
          {.dtype = dtype, .head_dim = head_dim, .queries = 131, .keys = 133, .scale = 0.15F});
    }
  }
}

TPKIT_CHECK(attention, tensor_core_lengths) {
  for (const Index queries : {0, 2, 128, 129}) {
    for (const Index keys : {1, 63, 64, 65})
      expect_attention(device, {.queries = queries, .keys = keys});
  }
  expect_attention(device, {.queries = 260, .keys = 260, .causal = true});
}

TPKIT_CHECK(attention, tensor_core_masks) {
  expect_all_masks(device, {.dtype = DType::f16});
  expect_all_masks(device, {.head_dim = 128, .queries = 41, .scale = 0.1F});
}

TPKIT_CHECK(attention, plain) {
  expect_all_masks(device, {.dtype = DType::f32, .head_dim = 12, .queries = 45});
  expect_attention(device, {.dtype = DType::f32, .head_dim = 128, .queries = 9});
  expect_attention(device, {.head_dim = 80, .queries = 9});
  expect_attention(device, {.dtype = DType::f16, .head_dim = 7, .queries = 9});
  expect_attention(device, {.queries = 9, .gap = 1});
  expect_attention(device, {.queries = 9, .scale = -0.3F});
  expect_attention(device, {.head_dim = 2048, .queries = 2, .keys = 3, .scale = 0.02F});
}

TPKIT_CHECK(attention, decoding_splits_the_keys) {
  expect_all_masks(device, {.head_dim = 64, .queries = 1, .keys = 700});
  expect_attention(device,
                   {.dtype = DType::f32, .head_dim = 20, .queries = 1, .keys = 3000, .heads = 2});
  expect_attention(device, {.queries = 1, .keys = 5});
}

/// Groups that fill no tile of heads or more than one, and heads that fill no run of channels.
TPKIT_CHECK(attention, decoding_takes_a_group_of_heads_at_once) {
  expect_attention(device, {.head_dim = 128,
                            .queries = 1,
                            .keys = 300,
                            .batch = 2,
                            .heads = 8,
                            .heads_per_kv = 4,
                            .scale = 0.1F});
  expect_attention(device, {.dtype = DType::f16,
                            .head_dim = 8,
                            .queries = 1,
                            .keys = 130,
                            .heads = 30,
                            .heads_per_kv = 21,
                            .first_in_group = 18,
                            .scale = -0.3F});
  expect_attention(
      device,
      {.head_dim = 200, .queries = 1, .keys = 129, .heads = 2, .heads_per_kv = 2, .scale = 0.05F});
  expect_attention(device, {.queries = 1, .keys = 4500});
  expect_attention(device, {.queries = 1, .keys = 300, .gap = 1});
}

TPKIT_CHECK(attention, windows) {
  expect_windows(device, {.queries = 140, .keys = 210}, expect_attention);
  expect_windows(device, {.dtype = DType::f16, .head_dim = 128, .queries = 41, .scale = 0.1F},
                 expect_attention);
  expect_windows(device, {.dtype = DType::f32, .head_dim = 12, .queries = 45}, expect_attention);
  expect_windows(device, {.head_dim = 64, .queries = 1, .keys = 700}, expect_attention);
}

TPKIT_CHECK(attention, keys_before_every_window_are_not_read) {
  const AttentionCase given{.causal = true, .query_offset = 80, .window = 10};
  AttentionProblem host = problem_of(given, std::identity{});
  const Values expected = reference_attention(host).out;
  fill_with_nan(host.v.slice(1, {0, 71}));
  const Tensor out = attention(device, upload(device, host.q), upload(device, host.k),
                               upload(device, host.v), {host.mask, host.scale});
  expect_close(values_of(device, out), expected, 2 * rounding_of(given.dtype), "a window");
}

TPKIT_CHECK(attention, survives_huge_scores) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_attention(device, {.dtype = dtype, .queries = 20, .scale = 8});
  }
}

#ifdef TPKIT_HAS_CUDNN
TPKIT_CHECK(cudnn, serves_plain_and_causal_problems) {
  int declined = 0;
  cuda::AttentionLibrary cudnn = cli::cudnn_library();
  cudnn.least_ragged_flop = 0;
  cudnn.report = [&](const std::string&) { ++declined; };
  const cuda::Device gpu({.gpu = device.gpu(), .attention_library = cudnn});
  expect_attention(gpu, {.head_dim = 128, .queries = 300, .keys = 517, .heads = 2, .scale = 0.1F});
  expect_attention(gpu, {.dtype = DType::f16,
                         .head_dim = 64,
                         .keys = 70,
                         .batch = 2,
                         .heads = 4,
                         .heads_per_kv = 2,
                         .causal = true,
                         .gap = 8});
  expect_attention(gpu, {.head_dim = 64, .causal = true, .query_offset = 80});
  expect(declined == 0, "cuDNN gave ", declined, " reasons to decline");
  expect_all_masks(gpu, {.head_dim = 64});
}
#endif

TPKIT_CHECK(attention, refuses_what_would_leave_its_tensors) {
  const Tensor x = device.empty({1, 4, 2, 32}, DType::bf16);
  const AttentionProblem valid{x, device.empty({1, 4, 2}), x, x, x, {}, 1, 1, 0};
  const auto refuses = [&](std::string_view words, auto change) {
    AttentionProblem problem = valid;
    change(problem);
    expect_throw<InvalidArgument>(words, [&] { cuda::attention(problem, device.stream()); });
  };
  refuses("more than 2 KV heads", [](auto& p) { p.first_in_group = 1; });
  refuses("host memory", [&](auto& p) { p.k = host_tensor(x.shape(), x.dtype()); });
  refuses("positions [0, 4)", [&](auto& p) { p.mask.key_mask = device.empty({1, 3}, DType::u8); });
  refuses("needs causal", [](auto& p) { p.mask.window = 2; });
  refuses("v has shape", [&](auto& p) { p.v = x.slice(1, {0, 3}); });
}

}  // namespace tpkit::checks
