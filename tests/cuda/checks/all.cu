#include <iostream>

#include "checks/attention.cuh"
#include "checks/attention_gradient.cuh"
#include "checks/attention_library.cuh"
#include "checks/exact.cuh"
#include "checks/few_rows.cuh"
#include "checks/generic.cuh"
#include "checks/graphs.cuh"
#include "checks/instructions.cuh"
#include "checks/main.hpp"
#include "checks/manual.cuh"
#include "checks/matmul.cuh"
#include "checks/normed_input.cuh"
#include "checks/own_code.cuh"
#include "checks/pages.cuh"
#include "checks/pointwise.cuh"
#include "checks/ranks.cuh"
#include "checks/runner.cuh"
#include "checks/timings.cuh"
#include "checks/transfer.cuh"

#ifndef __CUDACC__
#include "checks/attention_layers.cuh"
#include "checks/sanitizer_bait.cuh"
#include "checks/simulated_device.cuh"
#include "checks/simulated_products.cuh"
#include "checks/simulated_ranks.cuh"
#endif

namespace {

void be_a_rank(const std::string& file) {
  using namespace tpkit;
  const auto place = nccl::Placement::from_environment();
  const cuda::Device device({.gpu = place.local_rank});
  checks::expect_working(nccl::Communicator(place, file, device));
  checks::expect_native_collectives(
      {place, file + ".native", device, {.native_collectives = true}});
  device.synchronize();
  std::cout << "passed NCCL on rank " << place.rank << " of " << place.ranks << '\n';
}

}  // namespace

int run_checks(const std::vector<std::string>& arguments) {
  const std::string first = arguments.empty() ? "" : arguments[0];
  const int gpus = tpkit::cuda::gpu_count();
  if (first == "--list") {
    for (const auto& [name, check] : tpkit::checks::registry()) std::cout << name << '\n';
  } else if (first == "--gpus") {
    std::cout << gpus << '\n';
  } else if (first == "--time") {
    tpkit::checks::time_kernels();
  } else if (first == "--nccl" && arguments.size() == 2) {
    be_a_rank(arguments[1]);
#ifndef __CUDACC__
  } else if (first == "--fault" && arguments.size() == 2) {
    tpkit::checks::commit_fault(arguments[1]);
#endif
  } else if (!tpkit::checks::all_pass(arguments)) {
    return 1;
  }
  return 0;
}
