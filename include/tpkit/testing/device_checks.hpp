#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/quant/matmul.hpp"
#include "tpkit/testing/compare.hpp"
#include "tpkit/testing/conformance_error.hpp"

// The rules of the device contract that a new kernel most easily misses.

namespace tpkit::detail {

/// With equal scores and a window of two, the fourth query averages the last two values.
template <Device D>
void check_windows(const D& device) {
  const auto heads = [&](const std::vector<float>& numbers) {
    return upload(device, from_values(numbers, {1, std::ssize(numbers), 1, 1}));
  };
  const auto blank = [&](Index tokens) { return zeros(device, {1, tokens, 1, 1}); };
  const auto expect = [&](const Tensor& got, const Tensor& want, std::string_view rule) {
    require<ConformanceError>(
        compare(device.download(got), device.download(want), {.absolute = 1e-3}).passed(),
        "the device breaks this rule:  ", rule);
  };
  const AttentionMask mask{.causal = true, .query_offset = 3, .window = 2};
  const Tensor values = heads({1, 2, 4, 8});
  AttentionProblem problem{blank(1), blank(1).select(3, 0), blank(1), blank(4), values, mask, 1, 1,
                           0};
  device.attention(problem);
  expect(std::exchange(problem.out, {}), heads({6}), "attention honours a window");

  const Tensor d_v = blank(4);
  device.attention_gradient(
      {problem, heads({2}), heads({12}).select(3, 0), blank(1), blank(4), d_v});
  expect(d_v, heads({0, 0, 1, 1}), "attention_gradient honours a window");
}

/// With equal scores, a query averages the values of its own sequence.
template <Device D>
void check_ragged_batches(const D& device) {
  const auto table = [&](const std::vector<Index>& entries) {
    return upload(device, from_values(entries));
  };
  std::vector<float> numbers(2 * page_tokens);
  std::iota(numbers.begin(), numbers.end(), 0.F);
  const Tensor pages = upload(device, from_values(numbers, {2, page_tokens, 1, 1}));
  const auto expect = [&](const Tensor& values, const KeyPages& places,
                          const std::vector<float>& want, std::string_view rule) {
    const Tensor out = zeros(device, {1, 3, 1, 1});
    device.attention({out, zeros(device, {1, 3, 1}), zeros(device, out.shape()), values, values,
                      AttentionMask{.sequence_starts = table({0, 2, 3})}, 1, 1, 0, places});
    require<ConformanceError>(
        compare(device.download(out), from_values(want, out.shape()), {.absolute = 1e-3}).passed(),
        "the device breaks this rule:  ", rule);
  };
  expect(pages.slice(0, {0, 1}).slice(1, {0, 3}), {}, {0.5, 0.5, 2},
         "attention honours sequence starts");
  expect(pages, {table({3, 2}), table({0, 1, 2}), table({1, 0}), 3}, {65, 65, 0.5},
         "attention reads keys from their pages");
}

/// The scores are 0 and 1000, and the cap brings the second down to log(3).
template <Device D>
void check_capped_scores_and_wide_values(const D& device) {
  const auto heads = [&](const std::vector<float>& values, Index tokens) {
    return upload(device, from_values(values, {1, tokens, 1, std::ssize(values) / tokens}));
  };
  const Tensor out = zeros(device, {1, 1, 1, 2});
  device.attention({out,
                    zeros(device, {1, 1, 1}),
                    heads({1}, 1),
                    heads({0, 1000}, 2),
                    heads({4, 8, 0, 4}, 2),
                    {},
                    1,
                    1,
                    0,
                    {},
                    std::log(3.F)});
  require<ConformanceError>(
      compare(device.download(out), from_values<float>({1, 5}, out.shape()), {.absolute = 1e-3})
          .passed(),
      "the device's attention ignores the cap of the scores, or the width of the values");
}

template <Device D>
void check_formats(const D& device) {
  const auto row = [&](float a, float b) {
    return upload(device, from_values<float>({a, b}, {1, 2}));
  };
  const Tensor out = zeros(device, {1, 2});
  const auto expect = [&](const Matrix& x, const Matrix& weight, bool int8, float want,
                          std::string_view what) {
    const std::array<MatmulOutput, 2> outputs{
        MatmulOutput{out.slice(1, {0, 1}), weight, {}},
        MatmulOutput{out.slice(1, {1, 2}), weight, upload(device, from_values<float>({100}))}};
    device.matmul(MatmulProblem{x, outputs, DType::f32, int8});
    const std::vector<float> got = to_values<float>(device.download(out));
    require<ConformanceError>(
        std::abs(got[0] - want) < 1e-3 && std::abs(got[1] - 100 - want) < 1e-3, "for ", what,
        " the device's matmul gave ", join(got), " for ", want, " and ", want + 100);
  };
  expect(row(1, 10), row(1, 2), false, 21, "floats");

  // Its scales are the last two of three.
  const Matrix scaled =
      Matrix::block_scaled(upload(device, from_values<std::int8_t>({3, -1}, {1, 2})),
                           {upload(device, from_values<float>({9, 2, 5}, {1, 3})), 1, 2, 3});
  expect(row(1, 10), scaled, false, -44, "a weight with block scales");
  expect(scaled, scaled, false, 61, "two matrices with block scales");

  // Beside 127, the input 2.4 rounds to 2. The weights are 1 and -3.
  const Nvfp4View packed{
      upload(device, from_values<std::uint8_t>({0xd2, 0, 0, 0, 0, 0, 0, 0}, {1, 8})),
      upload(device, from_values(std::vector{E4M3(1.F)}, {1, 1})),
      {upload(device, GlobalScale::of(1).value)},
      2};
  expect(row(127, 2.4F), packed, true, 121, "inputs in 8 bits");
}

template <Device D>
void check_mixed_types(const D& device) {
  const Tensor row = from_values<float>({1 + 0x1p-12F, 10}, {1, 2});  // Not exact in 16 bits.
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor out = zeros(device, {1, 1});
    matmul(device, out, upload(device, row),
           upload(device, from_values<float>({4096, 2}, {1, 2}), dtype));
    const float got = to_values<float>(device.download(out))[0];
    require<ConformanceError>(got == 4117, "the device's matmul of f32 times ", dtype, " gave ",
                              got, " for 4117");
  }
}

template <Device D>
void check_prefetching(const D& device) {
  const Tensor given = from_values<float>({1, 2, 3});
  Tensor fetched;
  const std::function<void()> uploads = [&] { fetched = upload(device, given); };
  device.prefetch(uploads)();
  require<ConformanceError>(fetched && compare(device.download(fetched), given).passed(),
                            "an upload that the device prefetched did not arrive");
}

template <Device D>
void check_exact(const D& usual) {
  const D device = usual.exact();
  Random random(1);
  const auto expect = [&](const Tensor& alone, const Tensor& among, std::string_view what) {
    require<ConformanceError>(compare(device.download(alone), device.download(among)).passed(),
                              "the device claims to be exact, but ", what,
                              " depends on the others");
  };
  const Tensor x = upload(device, random.normal({37, 300}));
  const auto product = [&](Range rows, Range outputs) {
    Tensor out = device.empty({rows.size(), outputs.size()}, DType::f32);
    matmul(device, out, x.slice(0, rows), x.slice(0, outputs));
    return out;
  };
  expect(product({5, 6}, {3, 20}), product({0, 37}, {0, 37}).slice(0, {5, 6}).slice(1, {3, 20}),
         "a row of a product");

  const Tensor tokens = upload(device, random.normal({1, 150, 1, 8}));
  const auto last_of = [&](Range queries) {
    const Tensor q = tokens.slice(1, queries);
    const Tensor out = device.empty(q.shape(), DType::f32);
    const AttentionMask mask{.causal = true, .query_offset = queries.start};
    device.attention(
        {out, device.empty({1, q.size(1), 1}, DType::f32), q, tokens, tokens, mask, 0.5F, 1, 0});
    return out.select(1, q.size(1) - 1);
  };
  expect(last_of({149, 150}), last_of({0, 150}), "a query's attention");
}

template <Device D>
void check_device(const D& device) {
  check_windows(device);
  check_ragged_batches(device);
  check_capped_scores_and_wide_values(device);
  check_formats(device);
  check_mixed_types(device);
  check_prefetching(device);
  if constexpr (capabilities_of<D>.exact) check_exact(device);
}

}  // namespace tpkit::detail
