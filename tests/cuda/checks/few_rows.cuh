#pragma once

#include <numeric>
#include <random>

#include "tpkit/io/packed_weights.hpp"

#include "checks/matmul.cuh"

// The products of a decoding step: several weights in a launch, every format, and groups of rows.

namespace tpkit::checks {

/// One row of random blocks with modest values, rotated by a block for each further row. The host
/// decodes it, as other tests hold it to the `gguf` package.
inline Known known_packed(const cuda::Device& device, const Format& format, Index rows,
                          Index columns) {
  std::mt19937 random(static_cast<unsigned>(rows));
  const Index size = format.block_bytes;
  const Index blocks = format.blocks(columns);
  std::vector<std::uint8_t> drawn(detail::to_size((blocks + rows) * size));
  for (std::uint8_t* block = drawn.data(); block < drawn.data() + drawn.size();) {
    std::generate_n(block, size, [&] { return static_cast<std::uint8_t>(random()); });
    const auto values = to_values<float>(detail::host_values(
        Matrix(format, format.block_columns, Tensor::borrow(block, {1, size}))));
    const auto below = [&](float limit) {
      return std::ranges::all_of(values, [&](float x) { return std::abs(x) < limit; });
    };
    if (below(64) && !below(0.01F)) block += size;
  }
  const Matrix host(
      format, columns,
      host_clone(Tensor(drawn.data(), DType::u8, {rows, blocks * size}, {size, 1}), DType::u8));
  return {detail::upload_matrix(device, host, DType::f32),
          to_values<double>(detail::host_values(host))};
}

TPKIT_CHECK(matmul, few_rows_times_inline_scales) {
  using namespace formats;
  Index turn = 0;
  for (const Format& format : {q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl,
                               iq4_xs, mxfp4, int4(16), int4(64)}) {
    const DType dtype = compute_types[turn % 3];
    const Index depth = format == int4(64) ? 100 : format == q4_0 ? 1056 : 2 * format.block_columns;
    expect_product(device, known_dense(device, 1 + turn++ % 8, depth, dtype, 0),
                   known_packed(device, format, 18, depth), dtype);
  }
}

/// Rows of `x` times the transpose of `weight`, in float64.
inline Values product_of(const Known& x, Range rows, const Known& weight) {
  const Index depth = x.matrix.columns;
  Values sums;
  for (Index row = rows.start; row < rows.stop; ++row) {
    for (auto other = weight.values.begin(); other != weight.values.end(); other += depth)
      sums.push_back(std::inner_product(other, other + depth, x.values.begin() + row * depth, 0.0));
  }
  return sums;
}

TPKIT_CHECK(matmul, few_rows_times_several_weights) {
  const Known x = known_dense(device, 2, 256, DType::bf16, 0);
  std::vector<Known> weights;
  std::vector<MatmulOutput> outputs;
  for (const Index rows : {17, 0, 16, 3, 33, 1}) {
    weights.push_back(
        known_packed(device, rows % 2 == 0 ? formats::q6_k : formats::q5_0, rows, 256));
    outputs.push_back({exact_empty(device, {2, rows}, DType::f32), weights.back().matrix});
  }
  device.matmul({x.matrix, outputs});
  for (std::size_t i = 0; i < weights.size(); ++i)
    expect_close(values_of(device, outputs[i].out), product_of(x, {0, 2}, weights[i]), 1e-5,
                 "one of six products");
}

TPKIT_CHECK(matmul, groups_of_rows_whose_sizes_only_the_gpu_knows) {
  const std::vector<Index> counts{3, 0, 0, 17, 8, 1};
  const auto expect_groups = [&](Index depth, const std::function<Known(Index)>& weight_of) {
    const Known x = known_dense(device, 40, depth, DType::bf16, 0);
    std::vector<Linear> layers;
    Values expected;
    Range rows{};
    for (const Index count : counts) {
      const Known weight = weight_of(std::ssize(layers));
      layers.push_back({weight.matrix});
      expect(device.multiplies_groups(DType::bf16, layers.back(), layers[0]),
             weight.matrix.format.name, " was declined");
      rows = Range{0, count}.shifted(rows.stop);
      std::ranges::copy(product_of(x, rows, weight), std::back_inserter(expected));
    }
    std::vector<const Linear*> held;
    for (const Linear& layer : layers) held.push_back(held.size() == 1 ? nullptr : &layer);
    const Tensor out =
        device.multiply_groups(x.matrix.codes, upload(device, from_values(counts)), held, 19);
    expect_close(values_of(device, out.slice(0, {0, rows.stop})), expected,
                 rounding_of(DType::bf16), "the groups");
  };
  expect_groups(21, [&](Index group) {
    return known_dense(device, 19, 21, DType::bf16, group, group % 2 == 1);
  });
  expect_groups(32,
                [&](Index group) { return known_dense(device, 19, 32, DType::bf16, 16 * group); });
  expect_groups(32, [&](Index group) { return known_fp8(device, 19, 32, 16 * group); });
  expect_groups(64, [&](Index) { return known_packed(device, formats::mxfp4, 19, 64); });
}

}  // namespace tpkit::checks
