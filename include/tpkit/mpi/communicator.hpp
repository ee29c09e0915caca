#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "tpkit/comm/launcher.hpp"
#include "tpkit/cpu/device.hpp"
#include "tpkit/mpi/ending.hpp"
#include "tpkit/mpi/transport.hpp"

namespace tpkit::mpi {

/// Ranks that are MPI processes and compute on the CPU. Get one from `run` or `adopt`.
using Communicator = Transport<cpu::Device>;

/// Whether mpirun, mpiexec or srun started this process.
inline bool launched() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// A CPU device with as many threads as this rank's fair part of the cores that it may use, given
/// the other ranks of `comm` on its host. All ranks of `comm` must call it.
inline cpu::Device cpu_device(MPI_Comm comm, Seconds timeout = detail::default_timeout()) {
  const detail::Handle host(detail::Handle::on_host(comm, timeout));
  const std::vector<int> mine = cpu::detail::allowed_cores();
  int cores = mine.back() + 1;
  detail::check(MPI_Allreduce(MPI_IN_PLACE, &cores, 1, MPI_INT, MPI_MAX, host.get()),
                "MPI_Allreduce");
  std::vector<int> users(detail::to_size(cores));
  for (const int core : mine) detail::at(users, core) = 1;
  detail::check(MPI_Allreduce(MPI_IN_PLACE, users.data(), cores, MPI_INT, MPI_SUM, host.get()),
                "MPI_Allreduce");
  int sharers = 1;
  for (const int core : mine) sharers = std::max(sharers, detail::at(users, core));
  return cpu::Device({.threads = cpu::threads_per_rank(sharers, host.size()),
                      .cores = cpu::detail::cores_of_rank(host.rank() % sharers, sharers)});
}

/// A communicator on the CPU for the ranks of `comm`, in a program that starts and ends MPI itself.
/// `comm` stays the caller's, and tpkit's messages never meet the caller's own. All ranks of `comm`
/// must call it.
inline Communicator adopt(MPI_Comm comm, const Options& options = {}) {
  return {comm, cpu_device(comm, options.timeout), options};
}

namespace detail {

inline Communicator start(int& argc, char**& argv, const Options& options) {
  const Watchdog watchdog = watch_over("MPI's start-up", launcher_rank(), options.timeout);
  int granted = 0;
  check(MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted), "MPI_Init_thread");
  Communicator world = adopt(MPI_COMM_WORLD, options);
  if (world.size() == 1) require_single_process();
  world.alarm().owns_process = true;
  return world;
}

/// Runs `body`, and returns this rank's own failure, if any. A peer's failure does not count.
inline std::optional<std::string> own_failure(
    const Communicator& world, const std::function<void(const Communicator&)>& body) {
  Alarm& alarm = world.alarm();
  try {
    const ExitTrap trap(alarm);
    body(world);
    alarm.leave();
    return {};
  } catch (const PeerError& error) {
    const std::optional<Failure>& first = alarm.listen();
    if (!first) return error.what();
    return first->rank == world.rank() ? std::optional(first->reason) : std::nullopt;
  } catch (...) {
    return cause_of(std::current_exception());
  }
}

}  // namespace detail

/// Starts MPI, runs `body(world)` on the CPU and ends MPI; returns the exit status for `main`. If
/// any rank throws, or returns while another waits for it, all stop, the cause is printed once and
/// the status is 1. If a rank fails to stop, or MPI blocks past the deadline, `run` ends the
/// process.
inline int run(int& argc, char**& argv, const std::function<void(const Communicator&)>& body,
               const std::optional<Options>& options = {}) try {
  const Communicator world = detail::start(argc, argv, options ? *options : Options{});
  return detail::conclude(world.alarm(), detail::own_failure(world, body), world.options().timeout);
} catch (...) {  // In starting up, before there is a way to tell the others.
  std::this_thread::sleep_for(detail::turn(detail::launcher_rank()));
  detail::print_error(detail::cause_of(std::current_exception()));
  return 1;
}

}  // namespace tpkit::mpi
