#pragma once

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#include <unistd.h>
#endif

#include "tpkit/core/base.hpp"
#include "tpkit/cpu/settings.hpp"

namespace tpkit::cpu {
namespace detail {

using namespace tpkit::detail;

/// The cores that the calling thread may run on. `hardware_concurrency` ignores pinning.
inline std::vector<int> allowed_cores() {
  std::vector<int> cores;
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) {
    for (std::size_t core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &set)) cores.push_back(static_cast<int>(core));
    }
    return cores;
  }
#endif
  cores.resize(std::max(std::thread::hardware_concurrency(), 1U));
  std::iota(cores.begin(), cores.end(), 0);
  return cores;
}

/// The size of a core's L2 cache, or a small one if the system does not report it.
inline Index l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return Index{512} << 10;
}

/// How many cores' worth of time a container allows; zero if there is no limit.
inline int container_cores() {
  Index quota = 0;
  Index period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return quota > 0 && period > 0 ? static_cast<int>(ceil_div(quota, period)) : 0;
}

}  // namespace detail

/// The threads that one rank should use, when `ranks_on_cores` ranks share the calling thread's
/// cores and `ranks_on_host` run on its machine. OMP_NUM_THREADS, if set, is an upper limit.
inline int threads_per_rank(int ranks_on_cores = 1, int ranks_on_host = 1) {
  int threads = static_cast<int>(detail::allowed_cores().size()) / std::max(ranks_on_cores, 1);
  if (const int limit = detail::container_cores(); limit > 0) {
    threads = std::min(threads, limit / std::max({ranks_on_host, ranks_on_cores, 1}));
  }
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    const long limit = std::strtol(setting, nullptr, 10);
    if (limit > 0) threads = static_cast<int>(std::min<long>(threads, limit));
  }
  return std::max(threads, 1);
}

}  // namespace tpkit::cpu
