#pragma once

#include "tpkit/comm/collectives.hpp"
#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/nccl/run.cuh"

#include "checks/harness.cuh"

// Entry points that only a user's own code calls.

namespace tpkit::checks {

struct Doubling {
  Rows<float> x;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(2, [&](Index i) { x[row][i] *= 2; });
  }
};

TPKIT_CHECK(device, launches_a_functor_of_the_callers) {
  const Tensor x = upload(device, from_values<float>({1, 2, 3, 4}, {2, 2}));
  cuda::for_rows(2, 2, Doubling{Rows<float>(x)}, device.stream());
  expect_close(values_of(device, x), {2, 4, 6, 8}, 0, "the doubled rows");
}

TPKIT_CHECK(nccl, run_returns_the_exit_status) {
  const int status = nccl::run(1, [](const nccl::Communicator& world) { barrier(world); });
  expect(status == 0, "the status is ", status);
}

}  // namespace tpkit::checks
