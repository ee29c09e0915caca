#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "tpkit/cpu/device.hpp"
#include "tpkit/mpi/transport.hpp"

namespace tpkit::mpi {

using Communicator = Transport<cpu::Device>;

/// Whether mpirun, mpiexec or srun started this process.
inline bool launched() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// A CPU device whose threads fit the cores that this rank does not share with others of `comm`.
/// All of its ranks must call it.
inline cpu::Device cpu_device(MPI_Comm comm) {
  MPI_Comm shared = MPI_COMM_NULL;
  detail::check(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared),
                "MPI_Comm_split_type");
  const detail::Handle host(shared);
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
  return cpu::Device({.threads = cpu::threads_per_rank(sharers, host.size())});
}

/// Adopts the ranks of `comm` on the CPU. See `Transport`.
inline Communicator adopt(MPI_Comm comm, const Options& options = {}) {
  const detail::Handle copy(detail::Handle::duplicate(comm));
  return {comm, cpu_device(copy.get()), options};
}

namespace detail {

/// Waits for `request`, but not for long once a rank has failed.
inline bool completes(MPI_Request& request, Alarm& alarm) {
  constexpr Seconds grace(2);
  std::optional<Clock::time_point> deadline;
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::microseconds(500))) {
    if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
    if (done != 0) return true;
    if (!deadline && alarm.listen()) deadline = deadline_after(grace);
    if (deadline && Clock::now() > *deadline) return false;
  }
}

/// Where all ranks meet at the end; `cause` is this rank's own failure, if any. Ranks often fail
/// together, on the same bad input, so only the lowest of them prints. Returns whether all is well.
inline bool conclude(Alarm& alarm, const std::optional<std::string>& cause) {
  const Handle& world = alarm.handle();
  const auto print = [&](const std::string& message) {
    std::cout.flush();
    std::cerr << concat("error: ", world.rank() == 0 ? "" : concat("rank ", world.rank(), ": "),
                        message, '\n');
  };
  int lowest = cause ? world.rank() : world.size();
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &lowest, 1, MPI_INT, MPI_MIN, world.get(), &request);
  if (!completes(request, alarm)) {  // Some rank is busy or stuck, and only MPI can stop it.
    if (const auto& first = alarm.listen(); first && first->rank == world.rank()) {
      print(cause.value_or(first->reason));
    } else {
      std::this_thread::sleep_for(std::chrono::seconds(1));  // Lets that rank speak first.
    }
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (lowest == world.size()) return true;
  if (cause && lowest == world.rank()) print(*cause);
  MPI_Barrier(world.get());  // The launcher kills the job as soon as one rank exits.
  return false;
}

}  // namespace detail

/// Starts MPI, runs `body(world)` on the CPU and ends MPI; returns the exit status for `main`. If
/// any rank throws, all stop, the cause is printed once and the status is 1.
inline int run(int& argc, char**& argv, const std::function<void(const Communicator&)>& body,
               const std::optional<Options>& options = {}) try {
  int granted = 0;
  detail::check(MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &granted), "MPI_Init_thread");
  const Communicator world = adopt(MPI_COMM_WORLD, options ? *options : Options{});
  std::optional<std::string> cause;
  try {
    body(world);
  } catch (const PeerError& error) {
    const auto& first = world.alarm().listen();
    if (!first || first->rank == world.rank()) cause = error.what();
  } catch (const std::exception& error) {
    cause = error.what();
  } catch (...) {
    cause = "an exception that is not a std::exception";
  }
  if (const auto& first = world.alarm().listen(); !cause && first && first->rank == world.rank())
    cause = first->reason;
  if (cause) world.abort(*cause);
  // After a failure messages may be unmatched, and MPI_Finalize would wait for them.
  if (!detail::conclude(world.alarm(), cause)) return 1;
  MPI_Finalize();
  return 0;
} catch (
    const std::exception& error) {  // In starting up, before there is a way to tell the others.
  std::cerr << detail::concat("error: ", error.what(), '\n');
  return 1;
}

}  // namespace tpkit::mpi
