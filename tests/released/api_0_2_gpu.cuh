#pragma once

// As api_0_2.cpp, for one GPU or the simulator. Never edit it.

#include "tpkit/cuda/attention/backend.hpp"
#include "tpkit/cuda/attention/forward.cuh"
#include "tpkit/cuda/attention/gradient.cuh"
#include "tpkit/cuda/attention/library.hpp"
#include "tpkit/cuda/matmul/packed.cuh"
#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/cuda/rows/pointwise.cuh"
#include "tpkit/cuda/rows/transfer.cuh"
#include "tpkit/cuda/runtime/error.hpp"
#include "tpkit/cuda/runtime/no_device.hpp"
#include "tpkit/cuda/runtime/stream.hpp"
#include "tpkit/ops/input_norm.hpp"

#include "api_0_1_gpu.cuh"

namespace released_0_2_gpu {

using namespace tpkit;
using released_0_1_gpu::expect_all;
using released_0_1_gpu::filled;

static_assert(WindowedDevice<cuda::Device> && WideningDevice<cuda::Device> &&
              NormFusingDevice<cuda::Device> && PrefetchingDevice<cuda::Device> &&
              ExactDevice<cuda::Device>);

inline void use_everything(const cuda::Device& given) {
  const auto unheard = [](const std::string& /*message*/) {};
  const auto declines = [](const cuda::FusedAttention& fused, cudaStream_t,
                           const cuda::Allocator&) {
    throw cuda::DeviceError("no kernel for a window of " +
                            std::to_string(fused.behind.value_or(0)));
  };
  const cuda::Device device(
      {.gpu = given.gpu(),
       .attention_library = {.name = "mine", .run = declines, .report = unheard},
       .report = unheard});

  Tensor x;
  device.prefetch([&] { x = filled(device, {2, 16}, 3); })();
  const Tensor out = device.empty({2, 2});
  device.exact().matmul(out, x, x, Tensor{});
  expect_all(device, out, 144);
}

}  // namespace released_0_2_gpu
