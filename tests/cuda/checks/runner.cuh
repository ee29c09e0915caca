#pragma once

#include <chrono>
#include <iostream>

#include "checks/harness.cuh"

namespace tpkit::checks {

inline bool passes(const std::string& name, Check check) {
  const auto start = std::chrono::steady_clock::now();
#ifndef __CUDACC__
  static const simulator::Settings as_started = simulator::settings();
  simulator::reset(as_started);
#endif
  try {
    const cuda::Device device;
    check(device);
    device.synchronize();
  } catch (const std::exception& error) {
    std::cout << "FAILED " << name << ": " << error.what() << '\n' << std::flush;
    return false;
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::cout << "passed " << name << " (" << took.count() << " s)\n" << std::flush;
  return true;
}

/// Runs the checks whose names start with one of the `prefixes`, or all if there are none.
inline bool all_pass(const std::vector<std::string>& prefixes) {
  int ran = 0;
  int passed = 0;
  for (const auto& entry : registry()) {
    const auto selects = [&](const std::string& prefix) { return entry.first.starts_with(prefix); };
    if (!prefixes.empty() && std::ranges::none_of(prefixes, selects)) continue;
    ++ran;
    passed += passes(entry.first, entry.second) ? 1 : 0;
  }
  std::cout << passed << " of " << ran << " checks passed "
            << (simulated ? "in simulation" : "on a GPU") << '\n';
  return ran > 0 && passed == ran;
}

}  // namespace tpkit::checks
