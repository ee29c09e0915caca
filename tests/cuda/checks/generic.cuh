#pragma once

#include "tpkit/ops/generic.hpp"
#include "tpkit/testing/device_checks.hpp"

#include "checks/matmul.cuh"

// What is written over `for_rows` for any device must also hold on a GPU's lanes.

namespace tpkit::checks {

/// Two 4-bit integers in a byte, the first in its low half.
struct DecodeNibbles {
  static constexpr Index block_columns = 2;

  TPKIT_HOST_DEVICE void operator()(float* values, const std::uint8_t* block) const {
    values[0] = static_cast<float>(*block & 15);
    values[1] = static_cast<float>(*block >> 4);
  }
};

TPKIT_CHECK(matmul, a_format_of_ones_own) {
  const Format nibbles{
      .name = "nibbles", .block_columns = 2, .decode = decoder<DecodeNibbles, cuda::Device>};
  std::vector<std::uint8_t> codes;
  Values values;
  for (int i = 0; i < 9 * 20; ++i) {
    codes.push_back(static_cast<std::uint8_t>(i % 13 + 16 * (i % 7)));
    values.insert(values.end(), {static_cast<double>(i % 13), static_cast<double>(i % 7)});
  }
  const Known weight{Matrix(nibbles, 40, exact_copy(device, from_values(codes, {9, 20}))), values};
  for (const DType dtype : compute_types)
    expect_product(device, known_dense(device, 3, 40, dtype, 0), weight, dtype);
}

struct GenericGpu : cuda::Device {
  void matmul(const MatmulProblem& problem) const { generic::matmul(as_gpu(), problem); }
  void attention(const AttentionProblem& problem) const { generic::attention(as_gpu(), problem); }
  void attention_gradient(const AttentionGradientProblem& problem) const {
    generic::attention_gradient(as_gpu(), problem);
  }
  const cuda::Device& as_gpu() const { return *this; }
};

TPKIT_CHECK(matmul, generic_kernels_conform) {
  const GenericGpu gpu{device};
  detail::check_windows(gpu);
  detail::check_formats(gpu);
  detail::check_mixed_types(gpu);

  const Tensor x = upload(device, from_values<float>({1, 2, 3, 4}, {2, 2}));
  const Transfer sum{x, {x, contiguous(device, x.transpose(0, 1))}};
  generic::transfer(device, {&sum, 1}, Reduction::sum);
  expect_close(values_of(device, x), {2, 5, 5, 8}, 0, "a generic sum");
}

}  // namespace tpkit::checks
