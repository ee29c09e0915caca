#pragma once

#include "tpkit/nccl/session.hpp"

#include "checks/attention_gradient.cuh"
#include "checks/matmul.cuh"
#include "simulator/control.hpp"

// What only the simulator can observe about a device, and the simulator's own strictness.

namespace tpkit::checks {

TPKIT_CHECK(device, only_downloads_wait_and_repeats_allocate_nothing) {
  const Tensor host = random_tensor({1, 40, 1, 32}, DType::bf16, 1);
  const auto pass = [&] {
    const Tensor x = upload(device, host);
    const Tensor mixed = device.empty(x.shape(), DType::bf16);
    device.attention({mixed, device.empty({1, 40, 1}), x, x, x, {}, 1, 1, 0});
    Tensor out = zeros(device, {40, 40}, DType::bf16);
    matmul(device, out, mixed.reshape({40, 32}), x.reshape({40, 32}), zeros(device, {40}));
    return out;
  };
  pass();
  const Index allocations = simulator::counters().device_allocations;
  const Tensor out = pass();
  expect(simulator::counters().host_waits == 0, "the host waited before the download");
  expect(simulator::counters().device_allocations == allocations, "a repeated pass allocated");
  device.download(out);
  expect(simulator::counters().host_waits > 0, "the download did not wait");
}

TPKIT_CHECK(device, works_on_the_callers_stream_and_leaves_its_gpu_current) {
  const auto stream = cuda::detail::Stream::create(3, /*urgent=*/false);
  const cuda::Device other({.gpu = 3, .stream = stream.get()});
  const Tensor x = zeros(other, {4});
  expect(std::isnan(x.data<float>()[0]), "simulated work ran before anyone waited for it");
  cuda::detail::check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
  expect(x.data<float>()[0] == 0, "the work was not on the caller's stream");
  int current = -1;
  expect(cudaGetDevice(&current) == cudaSuccess && current == 0, "GPU ", current,
         " was left current");
}

TPKIT_CHECK(device, many_uploads_reuse_their_staging_safely) {
  std::vector<Tensor> uploaded;
  uploaded.reserve(200);
  for (Index i = 0; i < 200; ++i) uploaded.push_back(upload(device, from_values<Index>({i})));
  for (Index i = 0; i < 200; ++i)
    expect_close(values_of(device, at(uploaded, i)), {static_cast<double>(i)}, 0, "an upload");
}

TPKIT_CHECK(device, prefetched_uploads_keep_their_order_with_the_work) {
  for (const auto order :
       {simulator::Order::own_stream_first, simulator::Order::other_streams_first}) {
    simulator::reset({.order = order});
    const cuda::Device gpu;
    const Tensor results = gpu.empty({6, 1}, DType::f32);
    for (Index i = 0; i < 6; ++i) {
      const Tensor value = from_values<float>({static_cast<float>(i)});
      Tensor weight;  // It takes the block that the last one was read from.
      std::function<void()> arrival = gpu.prefetch([&] { weight = upload(gpu, value); });
      if (i == 3) {
        // Nobody asks for this one, and its block is at once put to another use.
        arrival = {};
        weight = {};
        weight = zeros(gpu, {1});
      } else {
        arrival();
      }
      copy(gpu, results.select(0, i), weight);
    }
    expect_close(values_of(gpu, results), {0, 1, 2, 0, 4, 5}, 0, "the prefetched values");
  }
}

TPKIT_CHECK(device, says_why_it_cannot_work) {
  expect_throw<cuda::DeviceError>("no GPU 8: this process sees 8",
                                  [] { cuda::Device({.gpu = 8}); });
  simulator::reset({.compute_capability = 75});
  expect_throw<cuda::DeviceError>("compute capability 7.5", [] { cuda::Device(); });
  simulator::reset({.gpus = 0});
  expect_throw<cuda::DeviceError>("no CUDA GPU is available", [] { cuda::Device(); });
  simulator::reset({.memory_bytes = Index{1} << 20});
  expect_throw<std::bad_alloc>("2097152 bytes on GPU 0", [&] { device.empty({Index{1} << 19}); });
  device.empty({200000});
  device.empty({150000});  // Fits only once the pool has given back the last block.
}

TPKIT_CHECK(device, each_generation_multiplies_what_it_can) {
  for (const auto& [capability, fp8, fp4] :
       {std::tuple(80, false, false), {89, true, false}, {100, true, true}, {120, true, true}}) {
    simulator::reset({.compute_capability = capability});
    const cuda::Device gpu;
    const auto is_narrow = [&](const Known& x) {
      const Index before = simulator::counters().narrow_products;
      expect_product(gpu, x, x, DType::f32);
      return simulator::counters().narrow_products > before;
    };
    expect(is_narrow(known_fp8(gpu, 3, 20)) == fp8, "FP8 on ", capability);
    expect(is_narrow(known_fp8(gpu, 3, 20, 0, DType::e4m3, true)) == fp8, "transposed FP8 on ",
           capability);
    expect(is_narrow(known_nvfp4(gpu, 3, 20, {})) == fp4, "FP4 on ", capability);
    expect_attention(gpu, {.head_dim = 128, .queries = 2, .keys = 2});
    expect_gradient(gpu, {.head_dim = 128, .queries = 2, .keys = 2});
  }
}

TPKIT_CHECK(device, attention_has_no_bank_conflicts) {
  for (const Index head_dim : {32, 64, 128}) {
    expect_attention(device, {.head_dim = head_dim, .queries = 40, .keys = 9});
    expect_gradient(device, {.head_dim = head_dim, .queries = 9, .keys = 9});
  }
  expect(simulator::counters().bank_conflicts == 0, simulator::counters().bank_conflicts,
         " conflicts");
}

TPKIT_CHECK(device, one_launch_serves_eighty_peers) {
  const Tensor from = zeros(device, {5, 240, 8});
  const Tensor to = device.empty({240, 5, 8});
  std::vector<Transfer> packs;
  for (Index i = 0; i < 240; ++i) packs.push_back({to.select(0, i), {from.select(1, i)}});
  const Index before = simulator::counters().launches;
  device.transfer(packs, Reduction::sum);
  expect(simulator::counters().launches == before + 1, "240 transfers took several launches");
  expect_close(values_of(device, to), Values(detail::to_size(to.count())), 0, "the packed tensor");
}

struct Misbehaving {
  enum class How : std::uint8_t { diverges, skips_a_wait, overruns, misaligns, conflicts };
  static constexpr int threads = 32;
  How how;
  const float* data;

  void operator()() const {
    namespace ptx = cuda::detail::ptx;
    std::uint32_t fragment[4];
    if (how == How::diverges && threadIdx.x < 16) ptx::shuffle_xor(0, 1);
    if (how == How::skips_a_wait)
      ptx::copy_async(ptx::shared_address() + 16 * threadIdx.x, data, true);
    if (how == How::overruns) ptx::load_matrices<false>(fragment, ptx::shared_address() + 4096);
    if (how == How::misaligns) ptx::copy_async(ptx::shared_address(), data + 1, true);
    if (how == How::conflicts)
      ptx::load_matrices<false>(fragment, ptx::shared_address() + 128 * threadIdx.x);
  }
};

TPKIT_CHECK(simulator, catches_misbehaving_kernels) {
  using enum Misbehaving::How;
  const Tensor data = device.empty({8});
  const auto run = [&](Misbehaving::How how) {
    simulator::reset({});
    cuda::detail::launch(Misbehaving{how, data.data<float>()}, 1, 4096, device.stream());
    device.synchronize();
  };
  expect_throw<cuda::DeviceError>("different instructions", [&] { run(diverges); });
  expect_throw<cuda::DeviceError>("cp.async in flight", [&] { run(skips_a_wait); });
  expect_throw<cuda::DeviceError>("outside shared memory", [&] { run(overruns); });
  expect_throw<cuda::DeviceError>("misaligned", [&] { run(misaligns); });
  run(conflicts);
  expect(simulator::counters().bank_conflicts == Index{4} * 7,
         "eight rows in one bank are seven conflicts");
}

TPKIT_CHECK(simulator, enforces_cublaslts_rules) {
  using cuda::detail::BlasMatrix;
  cuda::detail::Blas blas(*device.queue());
  const BlasMatrix out(device.empty({16, 16}));
  const Tensor codes = device.empty({16, 32}, DType::e4m3);
  const auto refuses = [&](const BlasMatrix& x) {
    expect_throw<cuda::DeviceError>("failed", [&] {
      detail::require<cuda::DeviceError>(blas.multiply(out, x, x, nullptr), "the search failed");
    });
  };
  refuses(BlasMatrix(codes.slice(1, {0, 24})));
  refuses(BlasMatrix(codes.slice(1, {8, 24})));
  refuses(BlasMatrix(codes.reinterpret(DType::e5m2)));
  refuses(BlasMatrix(codes.reinterpret(DType::u8), codes));  // FP4, which Hopper lacks.
  refuses(BlasMatrix(device.empty({32, 16}, DType::e4m3).transpose(0, 1)));
  refuses(BlasMatrix(host_tensor({16, 32})));
}

TPKIT_CHECK(simulator, reports_an_unmatched_send) {
  const ncclUniqueId id = nccl::detail::new_id();
  std::jthread peer([&] {
    ncclComm_t comm = nullptr;
    cudaSetDevice(1);
    ncclCommInitRankConfig(&comm, 2, id, 1, nullptr);
    const cuda::Device own({.gpu = 1});
    const Tensor into = own.empty({4});
    ncclRecv(into.address(), 16, ncclUint8, 0, comm, own.stream());
    own.synchronize();
    ncclCommDestroy(comm);
  });
  ncclComm_t comm = nullptr;
  nccl::detail::check(ncclCommInitRankConfig(&comm, 2, id, 0, nullptr), "starting NCCL");
  const Tensor data = device.empty({4});
  const auto send_one = [&] {
    nccl::detail::check(ncclSend(data.address(), 16, ncclUint8, 1, comm, device.stream()),
                        "ncclSend");
  };
  send_one();  // The first would hold up the host until it was matched.
  peer.join();
  send_one();
  ncclCommDestroy(comm);
  expect_throw<cuda::DeviceError>("never matched", [&] { device.synchronize(); });
  simulator::reset({});
}

}  // namespace tpkit::checks
