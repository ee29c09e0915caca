#pragma once

// As api_0_1.cpp, for one GPU or the simulator. Never edit it.

#include <stdexcept>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/cuda/device.cuh"
#include "tpkit/cuda/pointwise.cuh"
#include "tpkit/cuda/staged_communicator.cuh"
#include "tpkit/nccl/run.cuh"

namespace released_0_1_gpu {

using namespace tpkit;

inline Tensor filled(const cuda::Device& device, const Shape& shape, float value) {
  return upload(device, from_values(std::vector(std::size_t(shape.count()), value), shape));
}

inline void expect_all(const cuda::Device& device, const Tensor& x, float wanted) {
  for (const float value : to_values<float>(device.download(x))) {
    if (!(std::abs(value - wanted) <= 1e-4F))
      throw std::logic_error(std::to_string(value) + " is not " + std::to_string(wanted));
  }
}

struct Doubling {
  Rows<float> x;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(16, [&](Index i) { x[row][i] *= 2; });
  }
};

inline void use_pointwise_kernels(const cuda::Device& device) {
  const Tensor x = filled(device, {2, 16}, 30);
  const Tensor out = device.empty({2, 16});
  auto* from = x.data<float>();
  auto* to = out.data<float>();
  cuda::normalize(to, from, 2, 16, cuda::NormOptions{.epsilon = 0, .kind = NormKind::rms},
                  device.stream());
  expect_all(device, out, 1);
  cuda::normalize_and_rotate(to, from, 2, 2, 8, cuda::HeadOptions{.pairs = 0}, device.stream());
  expect_all(device, out, 30);
  cuda::swiglu(to, from, from, 2, 16, 16, device.stream());
  cuda::gated_residual(to, to, from, cuda::TaggedVectors{}, 2, 16, device.stream());
  cuda::for_rows(2, 16, Doubling{Rows<float>(out)}, device.stream());
  expect_all(device, out, 1860);
  const Transfer both{out, {x, x}};
  cuda::transfer({&both, 1}, Reduction::sum, device.stream());
  expect_all(device, out, 60);

  const GlobalScale scale{filled(device, {}, 1)};
  const Fp8View fp8{device.empty({2, 16}, DType::e4m3), scale};
  cuda::quantize_fp8(fp8.codes.data<E4M3>(), from, scale.value.data<float>(), 2, 16,
                     device.stream());
  cuda::dequantize(out, fp8, device.stream());
  expect_all(device, out, 30);
  const Nvfp4View fp4{device.empty({2, 8}, DType::u8), device.empty({2, 1}, DType::e4m3), scale,
                      16};
  cuda::quantize_nvfp4(fp4.codes.data<std::uint8_t>(), fp4.scales.data<E4M3>(), from,
                       scale.value.data<float>(), 2, 16, Dialect::modelopt, device.stream());
  const Tensor scales = device.empty({2, 1}, DType::e4m3);
  cuda::arrange_scales(scales, ScaleLayout::row_major, fp4, device.stream());
  expect_all(device, scales, 5);
}

inline void use_attention_kernels(const cuda::Device& device) {
  const Tensor x = filled(device, {1, 2, 1, 4}, 1);
  const AttentionProblem problem{
      device.empty(x.shape()), device.empty({1, 2, 1}), x, x, x, AttentionMask{}, 0.5F, 1, 0};
  const Tensor workspace = device.empty({cuda::attention_workspace_size(problem)});
  cuda::attention(problem, device.stream(), workspace.data<float>());
  expect_all(device, problem.out, 1);
  const AttentionGradientProblem gradient{problem,
                                          x,
                                          filled(device, {1, 2, 1}, 4),
                                          zeros(device, x.shape()),
                                          zeros(device, x.shape()),
                                          zeros(device, x.shape())};
  cuda::attention_gradient(gradient, device.stream());
  expect_all(device, gradient.d_v, 1);
}

/// Only compiled: these need a launcher, or a communicator of the caller's.
inline int start_in_other_ways(const cuda::Device& device, ncclComm_t handle) {
  const nccl::Placement place = nccl::Placement::from_environment();
  barrier(nccl::Communicator(place, "a file", cuda::Device({.gpu = place.local_rank})));
  barrier(nccl::Communicator::adopt(handle, device));
  return nccl::run(cuda::gpu_count(), [](const nccl::Communicator& world) { barrier(world); });
}

inline void use_everything(const cuda::Device& given) {
  const auto declines = [](const AttentionProblem&, cudaStream_t, const cuda::Allocator&) {
    return false;
  };
  const cuda::Device device(cuda::Options{.gpu = given.gpu(),
                                          .stream = given.stream(),
                                          .narrow_products = given.compute_capability() >= 89,
                                          .decode_tile_bytes = 1 << 20,
                                          .attention = cuda::AttentionBackend(declines)});
  use_pointwise_kernels(device);
  use_attention_kernels(device);
  device.synchronize();
  if (device.memory_stats().peak_in_use == 0) throw cuda::DeviceError("no memory was used");

  const auto body = [](const auto& world) {
    expect_all(world.device(), all_reduce(world, filled(world.device(), {3}, 2)), 2);
  };
  const nccl::Options options{
      .timeout = Seconds(100), .check_agreement = true, .native_collectives = false};
  nccl::run_threads(1, body, options);
  run_threads(std::vector<cuda::NoDevice>(1), [&](const ThreadCommunicator<cuda::NoDevice>& host) {
    body(nccl::Communicator(host, device, options));
    body(cuda::StagedCommunicator(host, device, cuda::Staging::pinned));
  });
}

}  // namespace released_0_1_gpu
