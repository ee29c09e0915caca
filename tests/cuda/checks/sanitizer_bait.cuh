#pragma once

#include <limits>

#include "checks/harness.cuh"

// Faults in a kernel that only a sanitizer can see. They show that the sanitizers are watching.

namespace tpkit::checks {

struct SanitizerBait {
  enum class Fault : std::uint8_t { race, overrun, overflow };
  static constexpr int threads = 64;
  Fault fault;
  int* data;  ///< One for each thread.

  void operator()() const {
    const int thread = cuda::detail::thread_in_block();
    if (fault == Fault::race) *cuda::detail::ptx::shared_memory<int>() = thread;
    if (fault == Fault::overrun) data[thread + 1] = 0;
    if (fault == Fault::overflow) data[thread] = std::numeric_limits<int>::max() - 1 + thread;
  }
};

inline void commit_fault(const std::string& name) {
  using enum SanitizerBait::Fault;
  const auto fault = std::map<std::string, SanitizerBait::Fault>{
      {"race", race},
      {"overrun", overrun},
      {"overflow",
       overflow}}.at(name);
  const cuda::Device device;
  const Tensor data = exact_empty(device, {SanitizerBait::threads}, DType::i32);
  cuda::detail::launch(SanitizerBait{fault, data.data<int>()}, 1, sizeof(int), device.stream());
  device.synchronize();
}

}  // namespace tpkit::checks
