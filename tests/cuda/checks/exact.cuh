#pragma once

#include "tpkit/ops/norm.hpp"

#include "checks/attention.cuh"
#include "checks/matmul.cuh"

// What `Capabilities::exact` promises, byte for byte.

namespace tpkit::checks {

inline void expect_same_bytes(const cuda::Device& device, const Tensor& got, const Tensor& expected,
                              const std::string& what) {
  const Tensor a = device.download(got);
  const Tensor b = device.download(expected);
  expect(a.shape() == b.shape() && std::equal(a.address(), a.address() + a.bytes(), b.address()),
         what, " changes the bits");
}

/// A copy of `x` whose rows are not aligned.
inline Tensor misaligned(const cuda::Device& device, const Tensor& x) {
  const Index width = x.size(-1);
  Tensor moved =
      exact_empty(device, x.shape().with(-1, width + 1), x.dtype()).slice(-1, {1, width + 1});
  copy(device, moved, x);
  return moved;
}

/// Some `rows` of a matrix whose scales, if it has any, are stored by row.
inline Matrix rows_of(Matrix matrix, Range rows) {
  for (Tensor* part : {&matrix.codes, &matrix.scales.values}) {
    if (*part) *part = part->slice(0, rows);
  }
  return matrix;
}

TPKIT_CHECK(exact, products_are_right) {
  const cuda::Device exact = device.exact();
  for (const DType dtype : compute_types) {
    for (const auto& [rows, outputs, depth] : {ProductShape{1, 13, 264},
                                               {67, 131, 72},
                                               {19, 9, 21},
                                               {0, 8, 16},
                                               {4, 8, 0},
                                               {1030, 3, 1}}) {
      if (rows > 1000 && dtype == DType::f16) continue;
      expect_product(exact, known_dense(device, rows, depth, dtype, 0, rows == 19),
                     known_dense(device, outputs, depth, dtype, depth % 2), dtype);
    }
  }
  Known lone = known_dense(device, 1, 9, DType::bf16, 0);  // Aligned, but for its stride.
  lone = {lone.matrix.codes.slice(1, {0, 8}), Values(lone.values.begin(), lone.values.end() - 1)};
  expect_product(exact, lone, lone, DType::f32);
  const Known x = known_dense(device, 3, 64, DType::bf16, 0);
  expect_product(exact, x, known_nvfp4(device, 9, 64, nvfp4_forms[1]), DType::f32);
  expect_product(exact, x, known_dense(device, 9, 64, DType::f32, 0), DType::f32);
  expect_product(exact, known_fp8(device, 3, 64), known_fp8(device, 9, 64), DType::f16);
}

TPKIT_CHECK(exact, a_product_is_the_same_among_any_rows_and_outputs) {
  constexpr Index rows = 66;
  constexpr Index outputs = 70;
  constexpr Index depth = 160;
  const cuda::Device exact = device.exact();
  const Tensor bias = upload(device, random_tensor({outputs}, DType::f32, 1));
  const auto product = [&](const Matrix& x, const Matrix& weight, Range of_x, Range of_weight) {
    const MatmulOutput only{exact_empty(device, {of_x.size(), of_weight.size()}, DType::f32),
                            rows_of(weight, of_weight), bias.slice(0, of_weight)};
    exact.matmul({rows_of(x, of_x), {&only, 1}});
    return only.out;
  };
  const auto dense = [&](Index count, DType dtype) {
    return known_dense(device, count, depth, dtype, 0);
  };
  const auto scaled = [&](Index count, DType codes, Index block) {
    return known_scaled(device, count, depth, codes, {1, block});
  };
  using enum DType;
  for (const auto& [x, weight] :
       {std::pair(dense(rows, f32), dense(outputs, f32)),
        {dense(rows, bf16), dense(outputs, bf16)},
        {dense(rows, f32), dense(outputs, f16)},
        {dense(rows, f16), known_fp8(device, outputs, depth)},
        {dense(rows, bf16), known_nvfp4(device, outputs, depth, {})},
        {dense(rows, f32), scaled(outputs, e4m3, 32)},
        {scaled(rows, i8, depth), scaled(outputs, i8, depth)},
        {known_fp8(device, rows, depth), known_fp8(device, outputs, depth)},
        {known_nvfp4(device, rows, depth, {}), known_nvfp4(device, outputs, depth, {})}}) {
    const std::string formats =
        concat(" of formats ", x.matrix.format.name, " and ", weight.matrix.format.name);
    const Tensor all = product(x.matrix, weight.matrix, {0, rows}, {0, outputs});
    const auto expect_part = [&](const Matrix& input, Range of_x, Range of_weight) {
      expect_same_bytes(device, product(input, weight.matrix, of_x, of_weight),
                        all.slice(0, of_x).slice(1, of_weight),
                        concat("taking rows ", of_x, formats));
    };
    expect_part(x.matrix, {65, 66}, {3, 40});
    expect_part(x.matrix, {7, 26}, {69, 70});
    if (x.matrix.is_dense()) {
      const Tensor& plain = x.matrix.codes;
      expect_part(misaligned(device, plain), {1, 4}, {0, 9});
      expect_part(contiguous(device, plain.transpose(0, 1)).transpose(0, 1), {2, 5}, {0, 9});
    }
  }
}

/// Each query of a causal prompt, against the other calls that a mesh or a cache would make for it.
inline void expect_one_order(const cuda::Device& device, DType dtype, Index head_dim,
                             Index window) {
  constexpr Index tokens = 100;
  const cuda::Device exact = device.exact();
  const auto heads = [&](Index count, unsigned seed) {
    return exact_copy(device, random_tensor({1, tokens, count, head_dim}, dtype, seed));
  };
  const Tensor q = heads(2, 1);
  const Tensor k = heads(1, 2);
  const Tensor v = heads(1, 3);
  const auto attend = [&](const Tensor& queries, const Tensor& keys, const Tensor& values,
                          AttentionMask mask) {
    mask.causal = true;
    mask.window = window;
    const Tensor out = misaligned(device, zeros(device, queries.shape()));
    exact.attention({out, device.empty(out.shape().spliced(3, 1, {})), queries, keys, values, mask,
                     0.2F, 2, 0});
    return out;
  };
  const Tensor all = attend(q, k, v, {});
  const std::string what =
      concat(" in ", dtype, " with heads of ", head_dim, " and a window of ", window);

  for (const Range part : {Range{99, 100}, {70, 71}, {45, 83}}) {
    const Range kept{window > 0 ? part.start - window : 0, part.stop};
    const Tensor one_head = q.slice(1, part).slice(2, {1, 2});
    expect_same_bytes(
        device,
        attend(misaligned(device, one_head), misaligned(device, k.slice(1, kept)), v.slice(1, kept),
               {.query_offset = part.start, .key_offset = kept.start}),
        all.slice(1, part).slice(2, {1, 2}), concat("a step of ", part, what));
  }

  // Two rows of a batch, with different padding on the left.
  constexpr Index padding[] = {37, 5};
  constexpr Index length = tokens + padding[0];
  std::vector<std::uint8_t> present(2 * length);
  const auto padded = [&](const Tensor& x) {
    Tensor both = zeros(device, x.shape().with(0, 2).with(1, length), dtype);
    for (Index row = 0; row < 2; ++row) {
      copy(device, both.slice(0, {row, row + 1}).slice(1, Range{0, tokens}.shifted(padding[row])),
           x);
      std::fill_n(present.begin() + row * length + padding[row], tokens, 1);
    }
    return both;
  };
  const Range last{length - 45, length};
  const Range kept{window > 0 ? last.start - window : 0, length};
  const Tensor queries = padded(q).slice(1, last);
  const Tensor out = attend(queries, padded(k).slice(1, kept), padded(v).slice(1, kept),
                            {.key_mask = upload(device, from_values(present, {2, length})),
                             .query_offset = last.start,
                             .key_offset = kept.start});
  for (Index row = 0; row < 2; ++row) {
    const Range real{last.start - padding[row], tokens};
    expect_same_bytes(device, out.select(0, row).slice(0, {0, real.size()}),
                      all.select(0, 0).slice(0, real), concat("padding of ", padding[row], what));
  }
}

TPKIT_CHECK(exact, a_query_is_the_same_in_any_call) {
  for (const Index window : {0, 41}) {
    expect_one_order(device, DType::f32, 12, window);
    expect_one_order(device, window > 0 ? DType::f16 : DType::bf16, 32, window);
  }
  expect_one_order(device, DType::bf16, 24, 41);
  expect_one_order(device, DType::bf16, 128, 41);
}

TPKIT_CHECK(exact, attention_is_right_and_asks_no_library) {
  int asked = 0;
  const cuda::Device gpu(
      {.gpu = device.gpu(), .attention_library = {"a library", [&](const auto&...) { ++asked; }}});
  expect_attention(gpu.exact(), {.queries = 9, .gap = 1});
  expect_attention(gpu.exact(), {.queries = 1, .keys = 200, .key_mask = true});
  expect_attention(gpu.exact(), {.dtype = DType::f32, .head_dim = 12, .queries = 1, .keys = 200});
  expect(asked == 0, "a library was asked ", asked, " times");
}

/// On the ordinary handle too, since collectives use that one.
TPKIT_CHECK(exact, a_row_sums_alike_wherever_it_lies) {
  for (const Index width : {37, 48, 1100, 1104}) {
    const Tensor x = exact_copy(device, random_tensor({9, width}, DType::f32, 1));
    const Tensor some = misaligned(device, x.slice(0, {2, 9}));
    const NormWeights norm{.kind = NormKind::layer};
    expect_same_bytes(device, normalize(device, some, norm),
                      normalize(device, x, norm).slice(0, {2, 9}),
                      concat("moving a norm's rows of ", width));
    expect_same_bytes(device, detail::sum_each_row(device, some),
                      detail::sum_each_row(device, x).slice(0, {2, 9}),
                      concat("moving a sum's rows of ", width));
  }
}

}  // namespace tpkit::checks
