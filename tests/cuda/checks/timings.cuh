#pragma once

#include <algorithm>
#include <chrono>
#include <iostream>
#include <utility>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cuda/runtime/no_device.hpp"
#include "tpkit/nccl/communicator.cuh"

#include "checks/attention.cuh"
#include "checks/h3_block.cuh"
#include "checks/timed_results.cuh"

// The figures that torch_timings.py sets beside PyTorch's. The simulator runs the same code on tiny
// sizes, which shows that it works and nothing about speed.

namespace tpkit::checks {

inline constexpr H3Sizes timed = simulated ? H3Sizes{8, 32, 8, 32, 32} : H3Sizes{32768};

/// The median of five batches of calls, after one to warm up. A batch takes about 20 ms, or is one
/// call. `work` is flop or bytes per call.
template <class Call>
void report(const cuda::Device& device, const std::string& name, std::string_view unit, double work,
            Call call) {
  const auto time = [&](int calls) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    device.synchronize();
    return Seconds(std::chrono::steady_clock::now() - start).count() / calls;
  };
  time(1);
  const int batch = simulated ? 1 : static_cast<int>(std::clamp(0.02 / time(1), 1.0, 100.0));
  Values seconds(5);
  for (double& took : seconds) took = time(batch);
  std::ranges::sort(seconds);
  std::cout << concat(R"({"case": ")", name, R"(", "tokens": )", timed.tokens, R"(, "ms": )",
                      seconds[2] * 1e3, R"(, "rate": )", work / seconds[2] / 1e12, R"(, "unit": ")",
                      unit, R"(", "simulated": )", simulated ? "true" : "false", "}\n")
            << std::flush;
}

/// [tokens, 3, heads, head_dim], of random values: a GPU multiplies zeros faster.
inline Tensor timed_qkv(const cuda::Device& device, DType dtype = DType::bf16) {
  const Shape shape{timed.tokens, 3, timed.heads, timed.head_dim};
  const Tensor source = random_tensor({shape.count() / timed.tokens + timed.tokens}, dtype, 1);
  return upload(device,
                Tensor(source.address(), dtype, shape, row_major_strides(shape).with(0, 1)));
}

/// Packs q, k and v for a Ulysses exchange over 6 ranks, whose shares of the heads are uneven.
inline void time_packing(const cuda::Device& device) {
  const Tensor qkv = timed_qkv(device);
  const Tensor copy = device.empty(qkv.shape(), qkv.dtype());
  const auto moved = static_cast<double>(2 * qkv.bytes());
  report(device, "copy", "TB/s", moved, [&] {
    cuda::detail::check(cudaMemcpyAsync(copy.address(), qkv.address(), detail::to_size(qkv.bytes()),
                                        cudaMemcpyDeviceToDevice, device.stream()),
                        "cudaMemcpyAsync");
  });
  std::vector<Transfer> packs;
  for (const Range heads : balanced_ranges(timed.heads, 6)) {
    for (Index part = 0; part < 3; ++part) {
      const Tensor from = qkv.select(1, part).slice(1, heads);
      packs.push_back({device.empty(from.shape(), from.dtype()), {from}});
    }
  }
  report(device, "pack", "TB/s", moved, [&] { device.transfer(packs, Reduction::sum); });
  const auto expect_same_end = [&](const Tensor& got, const Tensor& want) {
    expect_close(values_of(device, got.select(0, timed.tokens - 1)),
                 values_of(device, want.select(0, timed.tokens - 1)), 0, "the timed copy");
  };
  expect_same_end(copy, qkv);
  for (const Transfer& pack : packs) expect_same_end(pack.to, pack.from[0]);

  const Tensor back = device.empty(qkv.shape(), qkv.dtype());
  std::vector<Transfer> unpacks;
  for (const Range heads : balanced_ranges(timed.heads, 6)) {
    for (Index part = 0; part < 3; ++part)
      unpacks.push_back({back.select(1, part).slice(1, heads), {packs[unpacks.size()].to}});
  }
  report(device, "unpack", "TB/s", moved, [&] { device.transfer(unpacks, Reduction::sum); });
  expect_same_end(back, qkv);
}

/// Counts the five products that the backward needs, though the kernels compute seven.
inline void time_attention_gradient(const cuda::Device& device, const std::string& suffix) {
  const Tensor qkv = timed_qkv(device).with_batch();
  const Tensor gradients = zeros(device, qkv.shape());
  const Tensor q = qkv.select(2, 0);
  const Tensor delta = zeros(device, q.shape().spliced(3, 1, {}));
  const float scale = 1 / std::sqrt(static_cast<float>(timed.head_dim));
  for (const bool causal : {false, true}) {
    AttentionProblem forward{device.empty(q.shape(), q.dtype()),
                             device.empty(delta.shape()),
                             q,
                             qkv.select(2, 1),
                             qkv.select(2, 2),
                             {.causal = causal},
                             scale,
                             1,
                             0};
    device.attention(forward);
    const Tensor d_out = std::exchange(forward.out, {});
    const double flop = static_cast<double>(timed.tokens * q.count()) * (causal ? 5 : 10);
    report(device, (causal ? "causal attention backward" : "attention backward") + suffix,
           "TFLOP/s", flop, [&] {
             device.attention_gradient({forward, d_out, delta, gradients.select(2, 0),
                                        gradients.select(2, 1), gradients.select(2, 2)});
           });
    const AttentionGradientProblem once{forward,
                                        d_out,
                                        delta,
                                        zeros(device, q.shape()),
                                        zeros(device, q.shape()),
                                        zeros(device, q.shape())};
    device.attention_gradient(once);
    expect_gradient_sample(device, once);
  }
}

/// The gradient of a square weight, d_out^T x. Both operands are transposed, which FP8 pays for.
inline void time_weight_gradient(const cuda::Device& device) {
  const Tensor qkv = timed_qkv(device).flatten(2, 3);
  const Tensor d_out = qkv.select(1, 0).transpose(0, 1);
  const Tensor x = qkv.select(1, 1).transpose(0, 1);
  const Tensor out = device.empty({x.size(0), x.size(0)});
  const auto flop = static_cast<double>(2 * timed.tokens * out.count());
  report(device, "weight gradient", "TFLOP/s", flop, [&] { matmul(device, out, d_out, x); });
  expect_product_sample(device, out, d_out, x);

  const auto in_fp8 = [&](DType dtype) {
    return Matrix::fp8(timed_qkv(device, dtype).flatten(2, 3).select(1, 0).transpose(0, 1),
                       {upload(device, GlobalScale::of(1).value)});
  };
  const Matrix d_out_codes = in_fp8(DType::e5m2);
  const Matrix x_codes = in_fp8(DType::e4m3);
  report(device, "FP8 weight gradient", "TFLOP/s", flop,
         [&] { matmul(device, out, d_out_codes, x_codes); });
  expect_product_sample(device, out, d_out_codes.codes, x_codes.codes);
}

inline void time_norm(const cuda::Device& device) {
  const Tensor x = contiguous(device, timed_qkv(device).flatten(2, 3).select(1, 0));
  Tensor out;
  report(device, "norm", "TB/s", static_cast<double>(2 * x.bytes()),
         [&] { out = normalize(device, x, {.epsilon = 0}); });
  Values expected = values_of(device, x.select(0, timed.tokens - 1));
  const double squares =
      std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
  for (double& value : expected) value /= std::sqrt(squares / static_cast<double>(x.size(1)));
  expect_close(values_of(device, out.select(0, timed.tokens - 1)), expected,
               rounding_of(DType::bf16), "the timed norm");
}

/// As in decoding. Even in NVFP4, the weight is larger than a GPU's cache.
inline void time_one_row(const cuda::Device& device) {
  const Tensor weight = timed_qkv(device).flatten(1, 3);
  const Tensor x = weight.slice(0, {0, 1});
  const Tensor out = device.empty({1, weight.size(0)});
  const Nvfp4View packed = quantize_nvfp4(
      device, weight, {upload(device, GlobalScale::of(0.01F).value)}, Dialect::modelopt);
  const auto time = [&](const std::string& name, const Matrix& matrix, Index bytes,
                        const Tensor& dense) {
    report(device, name, "TB/s", static_cast<double>(bytes),
           [&] { matmul(device, out, x, matrix); });
    const Values row = values_of(device, x);
    const Values first = values_of(device, dense.select(0, 0));
    expect_close(values_of(device, out.slice(1, {0, 1})),
                 {std::inner_product(row.begin(), row.end(), first.begin(), 0.0)}, 1e-4, name);
  };
  time("one row in bf16", weight, weight.bytes(), weight);
  time("one row in NVFP4", packed, packed.codes.bytes() + packed.scales.bytes(),
       dequantize(device, packed));
}

inline void time_attention_and_block(const cuda::Device& device, const std::string& suffix) {
  const Tensor qkv = timed_qkv(device);
  for (const bool causal : {false, true}) {
    const double flop = static_cast<double>(timed.tokens * qkv.count()) / 3 * (causal ? 2 : 4);
    Tensor out;
    report(device, (causal ? "causal attention" : "attention") + suffix, "TFLOP/s", flop, [&] {
      out = attention(device, qkv.select(1, 0), qkv.select(1, 1), qkv.select(1, 2),
                      {.mask = {.causal = causal}});
    });
    expect_attention_sample(device, out.with_batch(), qkv.with_batch(), causal);
  }
  run_threads(std::vector<cuda::NoDevice>(1), [&](const auto& alone) {
    const Mesh mesh(nccl::Communicator(alone, device), Plan());
    const H3Block block(mesh, timed);
    report(device, "h3 block" + suffix, "TFLOP/s", timed.flop(), [&] { block.forward(); });
    // In f32 it takes other kernels, and long enough to be done only once.
    const Range end{timed.tokens - 4, timed.tokens};
    static const Values expected =
        values_of(device, H3Block(mesh, timed, DType::f32).forward().slice(1, end));
    expect_close(values_of(device, block.forward().slice(1, end)), expected, 5e-2,
                 "the timed block");
    const H3Block narrow(mesh, timed, DType::bf16, /*fp8*/ true);
    report(device, "h3 block in FP8" + suffix, "TFLOP/s", timed.flop(), [&] { narrow.forward(); });
    // Weights and inputs each keep 4 bits.
    expect_close(values_of(device, narrow.forward().slice(1, end)), expected, 0.2,
                 "the block in FP8");
  });
}

inline void time_kernels() {
  time_packing(cuda::Device());
  time_norm(cuda::Device());
  time_one_row(cuda::Device());
  time_attention_and_block(cuda::Device(), "");
  time_attention_gradient(cuda::Device(), "");
  time_weight_gradient(cuda::Device());
#ifdef TPKIT_HAS_CUDNN
  const cuda::Device with_cudnn({.attention_library = cli::cudnn_library()});
  time_attention_and_block(with_cudnn, " (cuDNN)");
  time_attention_gradient(with_cudnn, " (cuDNN)");
#endif
}

}  // namespace tpkit::checks
