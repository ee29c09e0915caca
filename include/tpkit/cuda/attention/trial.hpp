#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/cuda/attention/library.hpp"
#include "tpkit/cuda/attention/parts.hpp"
#include "tpkit/testing/compare.hpp"

// The small cases on which a library of fused kernels is compared with tpkit's.

namespace tpkit::cuda::detail {

/// A part's features that may select a library's kernel, as the sizes of a small case with the
/// same features.
struct ShapeClass {
  bool backward;
  DType dtype;
  Index batch;
  Index kv_heads;
  Index group;
  Index head_dim;
  Index keys;
  Index lead;  ///< The first query's position. At `keys`, no key is too late to be seen.
  bool window;
  bool key_mask;
  bool sequence_ids;

  static ShapeClass of(const AttentionWork& part) {
    const AttentionProblem& problem = part.forward;
    const FusedAttention fused = fused_form(problem);
    // Kernels treat a last tile of 128 keys differently if it is whole, half full or ragged.
    const Index tail = problem.k.size(1) % 128;
    const Index keys = tail == 0 ? 256 : tail == 64 ? 192 : 139;
    return {static_cast<bool>(part.d_out),
            problem.q.dtype(),
            std::min<Index>(problem.q.size(0), 2),
            std::min<Index>(problem.k.size(2), 2),
            std::min<Index>(problem.heads_per_kv, 2),
            problem.q.size(3),
            keys,
            !fused.ahead        ? keys
            : *fused.ahead == 0 ? 0
                                : keys - 70,
            fused.behind.has_value(),
            static_cast<bool>(problem.mask.key_mask),
            static_cast<bool>(problem.mask.sequence_ids)};
  }

  std::string name() const {
    return concat(dtype, ", heads of ", head_dim, ", ", keys, " keys", group > 1 ? ", grouped" : "",
                  lead < keys ? ", causal" : "", window ? ", a window" : "",
                  key_mask ? ", a key mask" : "", sequence_ids ? ", sequence ids" : "");
  }

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison's zero for a pointer.
  friend auto operator<=>(const ShapeClass&, const ShapeClass&) = default;
};

/// The case's inputs on `device`, with room for the forward's results in f32.
template <class D>
AttentionWork trial_case(const D& device, const ShapeClass& kind) {
  const Index queries = kind.lead == 0 ? kind.keys : 70;
  const Shape shape{kind.batch, queries, kind.kv_heads * kind.group, kind.head_dim};
  Random random(1);
  const Tensor q = random.normal(shape);
  const Tensor k = random.normal({kind.batch, kind.keys, kind.kv_heads, kind.head_dim});
  const Tensor v = random.normal(k.shape());
  const Tensor d_out = random.normal(shape);
  const float scale = 1 / std::sqrt(static_cast<float>(kind.head_dim));

  // One query scores about -120 on every key. Some of cuDNN's backward kernels then overflow on the
  // padding of the last tile. Its d_out is zero, so that its large q hides no other error.
  for (Index i = 0; i < k.count(); i += kind.head_dim) k.data<float>()[i] = 2;
  const Index cold = (queries - 1) * q.stride(1);
  q.data<float>()[cold] = -60 / scale;
  std::fill_n(d_out.data<float>() + cold, kind.head_dim, 0.0F);

  const Shape table{kind.batch, kind.keys + queries};
  std::vector<std::uint8_t> present;
  std::vector<std::int32_t> ids;
  for (Index i = 0; i < table.count(); ++i) {
    present.push_back(i >= 20 && i % 7 != 3 ? 1 : 0);
    ids.push_back(static_cast<std::int32_t>(i / 50 % 2));
  }
  AttentionMask mask{
      .causal = true, .query_offset = kind.lead, .window = kind.window ? kind.lead + 30 : 0};
  if (kind.key_mask) mask.key_mask = upload(device, from_values(present, table));
  if (kind.sequence_ids) mask.sequence_ids = upload(device, from_values(ids, table));

  AttentionWork work{};
  work.forward = {device.empty(shape),
                  device.empty(shape.spliced(3, 1, {})),
                  device.upload(q, kind.dtype),
                  device.upload(k, kind.dtype),
                  device.upload(v, kind.dtype),
                  mask,
                  scale,
                  kind.group,
                  0};
  if (kind.backward) work.d_out = device.upload(d_out, kind.dtype);
  return work;
}

/// Whether `got` is within rounding of `expected`. Errors count against the largest value, or
/// against 1 in a log-sum-exp, where both have -infinity for a query that sees no key.
inline Comparison compare_results(const Tensor& got, const Tensor& expected) {
  constexpr double rounding = 1.0 / 64;
  if (got.dims() == 4) return compare(got, expected, {.of_largest = rounding});
  const auto finite = [](const Tensor& logarithms) {
    std::vector<float> values = to_values<float>(logarithms);
    std::ranges::replace(values, -INFINITY, -1e30F);
    return from_values(values, logarithms.shape());
  };
  return compare(finite(got), finite(expected), {.absolute = rounding});
}

/// Why `theirs` must not run parts of this `kind`, or empty if it may. `ours` and `theirs` run an
/// `AttentionWork`, and `theirs` returns why it did not. Waits for the device.
template <class D>
std::string trial(const D& device, const ShapeClass& kind, const auto& ours, const auto& theirs) {
  const auto values = [&](const Tensor& x) { return to_values<float>(device.download(x)); };
  AttentionWork work = trial_case(device, kind);
  AttentionProblem& problem = work.forward;
  if (kind.backward) {
    ours(AttentionWork{problem, {}, {}, {}, {}, {}});
    const std::vector<float> out = values(std::exchange(problem.out, {}));
    const std::vector<float> d_out = values(work.d_out);
    std::vector<float> delta(to_size(problem.log_sum_exp.count()));
    for (std::size_t i = 0; i < out.size(); ++i)
      delta[i / to_size(kind.head_dim)] += out[i] * d_out[i];
    work.delta = upload(device, from_values(delta, problem.log_sum_exp.shape()));
  }

  const auto fresh_results = [&]() -> TensorMap {
    if (!kind.backward) {
      return {
          {"the output", problem.out = zeros(device, problem.q.shape())},
          {"the log-sum-exp", problem.log_sum_exp = zeros(device, problem.log_sum_exp.shape())}};
    }
    return {{"d_q", work.d_q = zeros(device, problem.q.shape())},
            {"d_k", work.d_k = zeros(device, problem.k.shape())},
            {"d_v", work.d_v = zeros(device, problem.k.shape())}};
  };
  const TensorMap got = fresh_results();
  if (std::string refusal = theirs(work); !refusal.empty()) return refusal;
  const TensorMap expected = fresh_results();
  ours(work);
  for (const auto& [name, result] : got) {
    const Comparison found =
        compare_results(device.download(result), device.download(expected.at(name)));
    if (!found)
      return concat("on a small case (", kind.name(), ") ", name, " differs from tpkit's: ", found);
  }
  return {};
}

}  // namespace tpkit::cuda::detail
