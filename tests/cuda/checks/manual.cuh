#pragma once

#include <iostream>

#include "tpkit/nccl/run.cuh"
#include "tpkit/tpkit.hpp"

// The code that docs/gpu.md shows, so that it is compiled.

namespace manual {

inline void two_gpus() {
  tpkit::nccl::run_threads(2, [](const tpkit::nccl::Communicator& world) {
    const tpkit::Tensor mine = upload(world.device(), tpkit::from_values<float>({1, 2}));
    std::cout << tpkit::to_values<float>(world.device().download(all_reduce(world, mine)))[1]
              << '\n';
  });
}

}  // namespace manual
