#pragma once

#include "checks/matmul.cuh"
#include "simulator/control.hpp"

// Which way a product goes, as only the simulator can tell.

namespace tpkit::checks {

TPKIT_CHECK(matmul, few_rows_take_one_launch_and_many_take_narrow_tensor_cores) {
  const auto counted = [&](const Known& x, const Known& weight) {
    const MatmulOutput only{device.empty({x.matrix.shape()[0], 24}, DType::bf16), weight.matrix,
                            upload(device, host_zeros({24}))};
    simulator::reset(simulator::settings());
    device.matmul({x.matrix, {&only, 1}});
    device.synchronize();
    return simulator::counters();
  };
  const Known few = known_dense(device, 8, 64, DType::bf16, 0);
  expect(counted(few, known_nvfp4(device, 24, 64, nvfp4_forms[1])).launches == 1,
         "NVFP4 took more");
  expect(counted(few, known_fp8(device, 24, 64)).launches == 1, "FP8 took more");
  for (const DType codes : {DType::i8, DType::e4m3}) {
    const Known weight = known_scaled(device, 24, 64, codes, {1, 64});
    expect(counted(few, weight).launches == 1, codes, " with row scales took more");
    expect(counted(known_scaled(device, 9, 64, codes, {1, 64}), weight).narrow_products == 1, codes,
           " with row scales was decoded");
  }
}

TPKIT_CHECK(matmul, goes_on_when_cublaslt_has_no_algorithm) {
  for (const int least_bits : {16, 64}) {
    simulator::Settings settings = simulator::settings();
    settings.least_product_bits = least_bits;
    simulator::reset(settings);
    std::vector<std::string> notes;
    const cuda::Device gpu({.gpu = device.gpu(),
                            .decode_tile_bytes = 1,
                            .report = [&](const std::string& note) { notes.push_back(note); }});
    expect_product(gpu, known_fp8(gpu, 9, 32), known_fp8(gpu, 136, 32), DType::bf16);
    expect_product(gpu, known_nvfp4(gpu, 9, 32, {}), known_nvfp4(gpu, 8, 32, {}), DType::f32);
    expect_product(gpu, known_scaled(gpu, 9, 32, DType::i8, {1, 32}),
                   known_scaled(gpu, 8, 32, DType::i8, {1, 32}), DType::f32);
    expect_product(gpu, known_dense(gpu, 3, 5, DType::f16, 1, true),
                   known_dense(gpu, 7, 5, DType::f16, 0), DType::f16);
    expect(simulator::counters().narrow_products == 0, "a product ran without an algorithm");
    // FP8 and int8, and perhaps NVFP4; then bf16, f32 and f16. Each ran twice.
    const Index narrow = gpu.compute_capability() >= 100 ? 3 : 2;
    expect(std::ssize(notes) == narrow + (least_bits == 64 ? 3 : 0) &&
               notes[0].ends_with("no algorithm for e4m3 [9, 32] times e4m3 [136, 32]"),
           "the notes were: ", detail::join(notes, "; "));
  }
}

}  // namespace tpkit::checks
