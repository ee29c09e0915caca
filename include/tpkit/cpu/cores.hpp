#pragma once

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <set>
#include <string>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sched.h>
#include <unistd.h>
#endif

#include "tpkit/core/base.hpp"
#include "tpkit/cpu/settings.hpp"

namespace tpkit::cpu {
namespace detail {

using namespace tpkit::detail;

/// The cores among which OpenMP pins its threads, as OMP_PROC_BIND and OMP_PLACES ask. Empty if it
/// pins none.
inline std::vector<int> cores_of_places() {
  std::set<int> cores;
#ifdef _OPENMP
  for (int place = 0; omp_get_proc_bind() != omp_proc_bind_false && place < omp_get_num_places();
       ++place) {
    std::vector<int> ids(to_size(omp_get_place_num_procs(place)));
    omp_get_place_proc_ids(place, ids.data());
    cores.insert(ids.begin(), ids.end());
  }
#endif
  return {cores.begin(), cores.end()};
}

/// The cores that the process was given. `hardware_concurrency` ignores pinning.
inline std::vector<int> allowed_cores() {
  // With places, OpenMP has pinned the first thread to one of them before `main`.
  std::vector<int> cores = cores_of_places();
  if (!cores.empty()) return cores;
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

/// The cores for one of several `ranks` that share OpenMP's places. OpenMP would pin the threads of
/// them all to the first places. Empty if it pins none, or there is only one rank.
inline std::vector<int> cores_of_rank(int rank, int ranks) {
  const std::vector<int> all = ranks > 1 ? cores_of_places() : std::vector<int>();
  const Index first = rank * std::ssize(all) / ranks;
  const Index count = std::min<Index>(std::max<Index>(std::ssize(all) / ranks, 1), std::ssize(all));
  return {all.begin() + first, all.begin() + first + count};
}

/// Moves the calling thread, which is number `thread` of its rank, onto one of `cores`, if there
/// are any.
inline void pin([[maybe_unused]] const std::vector<int>& cores, [[maybe_unused]] int thread) {
#ifdef __linux__
  if (cores.empty()) return;
  const int core = at(cores, thread % std::ssize(cores));
  if (sched_getcpu() == core) return;
  cpu_set_t set{};
  CPU_SET(to_size(core), &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

/// The size of a core's L2 cache, or a small one if the system does not report it.
inline Index l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return Index{512} << 10;
}

/// How many cores' worth of time the process's cgroups allow, in either version of them; zero if
/// there is no limit. `root` is where the system's files are.
inline int container_cores(const std::string& root = "") {
  Index least = 0;
  const auto read = [&](const std::string& folder) {
    Index quota = 0;
    Index period = 0;
    if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
      std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
      std::ifstream(folder + "/cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0 && (least == 0 || ceil_div(quota, period) < least))
      least = ceil_div(quota, period);
  };
  std::ifstream groups(root + "/proc/self/cgroup");
  // A line is ID:CONTROLLERS:PATH. Each group above the process's own limits it too, and a
  // container sees its own group as the top one.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && (',' + controllers + ',').find(",cpu,") == std::string::npos)
      continue;
    const std::string top = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (; path.starts_with('/'); path.resize(path.rfind('/'))) read(top + path);
    read(top);
  }
  return static_cast<int>(std::min<Index>(least, 1 << 20));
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
