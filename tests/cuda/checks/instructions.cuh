#pragma once

#include "checks/harness.cuh"
#include "simulator/twins.hpp"

// Each wrapper of ptx.cuh against its host twin. In the simulator both sides are the twin, which
// tests only the plumbing; on a GPU it is what makes the simulator's verdicts worth having.

namespace tpkit::checks {

namespace ptx = cuda::detail::ptx;
namespace twin = simulator::twin;
using detail::bit_cast;
using simulator::Registers;
using simulator::Warp;

/// Rounds each value to T, and widens each code.
template <class T>
struct ConvertBothWays {
  const float* values;
  float* rounded;
  float* widened;
  Index count;

  TPKIT_HOST_DEVICE void operator()(Index /*row*/, auto lanes) const {
    lanes.for_each(count, [&](Index i) { convert(i); });
  }

  TPKIT_HOST_DEVICE void convert(Index i) const {
    rounded[i] = T(values[i]).bits;
    widened[i] = T::from_bits(static_cast<decltype(T::bits)>(i));
  }
};

TPKIT_CHECK(instructions, conversions_are_the_hosts) {
  std::vector<float> values;  // Ties for each type, and their neighbours.
  for (std::uint32_t i = 0; i < 1U << 16; ++i)
    values.push_back(
        bit_cast<float>((i << 16) + (i % 5 == 0 ? 0 : 0x1000U << i % 4) + (i % 7 == 0 ? 1U : 0U)));
  const Index count = std::ssize(values);
  const Tensor given = upload(device, from_values(values));
  const auto compare = [&]<class T>(T) {
    const Tensor got = device.empty({2, count});
    device.for_rows(1, count,
                    ConvertBothWays<T>{given.data<float>(), got.data<float>(),
                                       got.data<float>() + count, count});
    std::vector<float> want(2 * values.size());
    const ConvertBothWays<T> on_host{values.data(), want.data(), want.data() + count, count};
    for (Index i = 0; i < count; ++i) on_host.convert(i);
    const Values found = values_of(device, got);
    for (std::size_t i = 0; i < want.size(); ++i) {
      expect(found[i] == want[i] || (std::isnan(found[i]) && std::isnan(want[i])), dtype_of<T>,
             ": conversion ", i, " gave ", found[i], ", expected ", want[i]);
    }
  };
  compare(BFloat16{});
  compare(Float16{});
  compare(E4M3{});
}

/// Registers hold operands and results where the twins keep them.
template <class Instruction>
struct OneWarp {
  static constexpr int threads = 32;
  Registers* lanes;

  __device__ void operator()() const { Instruction{}(lanes[threadIdx.x].r); }
};

template <class T>
struct Mma {
  __device__ void operator()(std::uint32_t* r) const {
    float c[4];
    for (int i = 0; i < 4; ++i) c[i] = bit_cast<float>(r[i]);
    ptx::mma<T>(c, {r[4], r[5], r[6], r[7]}, r[8], r[9]);
    for (int i = 0; i < 4; ++i) r[i] = bit_cast<std::uint32_t>(c[i]);
  }
};

template <bool transposed>
struct LoadMatrices {
  __device__ void operator()(std::uint32_t* r) const {
    const std::size_t row = threadIdx.x * 7 % 32;  // Scattered, so that each lane's address counts.
    for (std::size_t i = 0; i < 4; ++i) ptx::shared_memory<std::uint32_t>()[4 * row + i] = r[4 + i];
    ptx::sync_block();
    std::uint32_t loaded[4];
    ptx::load_matrices<transposed>(loaded,
                                   ptx::shared_address() + 16 * static_cast<std::uint32_t>(row));
    for (int i = 0; i < 4; ++i) r[i] = loaded[i];
  }
};

struct ShuffleXor {
  __device__ void operator()(std::uint32_t* r) const {
    r[0] = bit_cast<std::uint32_t>(ptx::shuffle_xor(bit_cast<float>(r[1]), static_cast<int>(r[2])));
  }
};

struct AnyLane {
  __device__ void operator()(std::uint32_t* r) const { r[0] = ptx::any_lane(r[1] != 0) ? 1 : 0; }
};

struct Scalars {
  __device__ void operator()(std::uint32_t* r) const {
    r[0] = ptx::pack<BFloat16>(bit_cast<float>(r[4]), bit_cast<float>(r[5]));
    r[1] = ptx::pack<Float16>(bit_cast<float>(r[4]), bit_cast<float>(r[5]));
    r[2] = bit_cast<std::uint32_t>(ptx::exp2(bit_cast<float>(r[6])));
  }
};

/// Lane l copies the l-th 16 bytes, or zeros for every third, then reads its neighbour's.
struct CopyAsync {
  static constexpr int threads = 32;
  const uint4* from;
  uint4* to;

  __device__ void operator()() const {
    ptx::copy_async(ptx::shared_address() + 16 * threadIdx.x, from + threadIdx.x,
                    threadIdx.x % 3 != 0);
    ptx::wait_for_copies();
    ptx::sync_warp();
    to[threadIdx.x ^ 1U] = ptx::shared_memory<uint4>()[threadIdx.x ^ 1U];
  }
};

template <class Fill>
Warp make_warp(Fill fill) {
  Warp warp{};
  std::mt19937 random(1);
  for (std::size_t lane = 0; lane < warp.size(); ++lane) {
    for (std::uint32_t& value : warp[lane].r) value = static_cast<std::uint32_t>(random());
    fill(warp[lane].r, lane, random);
  }
  return warp;
}

template <class Instruction>
Warp run_on_gpu(const cuda::Device& device, const Warp& operands) {
  const Tensor lanes = exact_copy(
      device, Tensor::borrow(reinterpret_cast<const std::uint8_t*>(&operands), {sizeof(Warp)}));
  cuda::detail::launch(OneWarp<Instruction>{reinterpret_cast<Registers*>(lanes.address())}, 1, 512,
                       device.stream());
  return detail::load<Warp>(device.download(lanes).address());
}

template <class Instruction>
void expect_twin(const cuda::Device& device, void (*host)(Warp&), Warp warp) {
  const Warp got = run_on_gpu<Instruction>(device, warp);
  host(warp);
  for (std::size_t lane = 0; lane < warp.size(); ++lane) {
    for (std::size_t i = 0; i < 4; ++i) {
      expect(got[lane].r[i] == warp[lane].r[i], "register ", i, " of lane ", lane, " holds ",
             got[lane].r[i], ", expected ", warp[lane].r[i]);
    }
  }
}

/// Small positive whole numbers, whose sums are exact in any order.
template <class T>
void expect_mma_twin(const cuda::Device& device) {
  expect_twin<Mma<T>>(device, twin::mma<T>,
                      make_warp([](std::uint32_t* r, std::size_t, auto& random) {
                        const auto number = [&] { return static_cast<float>(1 + random() % 100); };
                        for (int i = 0; i < 4; ++i) r[i] = bit_cast<std::uint32_t>(number());
                        for (int i = 4; i < 10; ++i) r[i] = twin::pack<T>(number(), number());
                      }));
}

TPKIT_CHECK(instructions, mma_bf16) { expect_mma_twin<BFloat16>(device); }
TPKIT_CHECK(instructions, mma_f16) { expect_mma_twin<Float16>(device); }

TPKIT_CHECK(instructions, load_matrices) {
  const Warp bits = make_warp([](auto&&...) {});
  expect_twin<LoadMatrices<false>>(device, twin::load_matrices<false>, bits);
  expect_twin<LoadMatrices<true>>(device, twin::load_matrices<true>, bits);
}

TPKIT_CHECK(instructions, shuffle_xor) {
  for (const std::uint32_t mask : {1U, 2U, 4U, 8U, 16U}) {
    expect_twin<ShuffleXor>(device, twin::shuffle_xor,
                            make_warp([&](std::uint32_t* r, std::size_t lane, auto&) {
                              r[1] = bit_cast<std::uint32_t>(static_cast<float>(lane));
                              r[2] = mask;
                            }));
  }
}

TPKIT_CHECK(instructions, any_lane) {
  for (const std::size_t only : {0U, 31U, 32U}) {
    expect_twin<AnyLane>(
        device, twin::any_lane,
        make_warp([&](std::uint32_t* r, std::size_t lane, auto&) { r[1] = lane == only ? 1 : 0; }));
  }
}

TPKIT_CHECK(instructions, pack_and_exp2) {
  const Warp operands = make_warp([](std::uint32_t* r, std::size_t lane, auto& random) {
    const auto step = static_cast<float>(lane);
    r[4] =
        bit_cast<std::uint32_t>(1 + step * (lane < 16 ? 0x1p-8F : 0x1p-11F));  // Odd ones are ties.
    r[5] = bit_cast<std::uint32_t>(std::normal_distribution<float>(0, 1e5F)(random));
    r[6] = bit_cast<std::uint32_t>(lane == 31 ? -INFINITY : -4.3F * step);
  });
  const Warp got = run_on_gpu<Scalars>(device, operands);
  for (std::size_t lane = 0; lane < got.size(); ++lane) {
    const auto value = [&](int i) { return bit_cast<float>(got[lane].r[i]); };
    expect(got[lane].r[0] == twin::pack<BFloat16>(value(4), value(5)), "bf16 pair of lane ", lane);
    expect(got[lane].r[1] == twin::pack<Float16>(value(4), value(5)), "f16 pair of lane ", lane);
    expect_close({value(2)}, {twin::exp2(value(6))}, 0x1p-21, concat("exp2(", value(6), ')'));
  }
}

TPKIT_CHECK(instructions, copy_async) {
  const Tensor host = random_tensor({32, 4}, DType::f32, 1);
  const Tensor from = exact_copy(device, host);
  const Tensor to = exact_empty(device, host.shape(), DType::f32);
  cuda::detail::launch(
      CopyAsync{reinterpret_cast<uint4*>(from.address()), reinterpret_cast<uint4*>(to.address())},
      1, 512, device.stream());
  Values expected = to_values<double>(host);
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] *= i / 4 % 3 == 0 ? 0 : 1;
  expect_close(values_of(device, to), expected, 0, "the copied bytes");
}

}  // namespace tpkit::checks
