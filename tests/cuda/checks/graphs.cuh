#pragma once

#include "tpkit/ops/elementwise.hpp"

#include "checks/harness.cuh"

namespace tpkit::checks {

TPKIT_CHECK(device, a_graph_repeats_its_work_until_it_is_dropped) {
  const Tensor x = upload(device, from_values<float>({1, 2}, {1, 2}));
  const std::function<bool()> replay = device.capture([&] {
    const Tensor weight = upload(device, from_values<float>({1, 1, 0, 1}, {2, 2}));
    const Tensor product = device.empty({1, 2});
    matmul(device, product, x, weight);
    copy(device, x, product);
  });
  expect_close(values_of(device, x), {1, 2}, 0, "the input after a capture");
  for (int i = 0; i < 3; ++i) {
    const Tensors others{zeros(device, {1, 2}), zeros(device, {2, 2})};
    expect(replay(), "a graph was not replayed");
    expect_close(values_of(device, others[0]), {0, 0}, 0, "memory outside the graph");
  }
  device.drop_graphs();
  expect(!replay(), "a graph was replayed after it was dropped");
  expect_close(values_of(device, x), {7, 2}, 0, "the input after three launches");

  expect_throw<Error>("being captured", [&] { device.capture([&] { device.synchronize(); }); });
  expect_close(values_of(device, add(device, x, x)), {14, 4}, 0, "a sum after a capture failed");
}

}  // namespace tpkit::checks
