#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string>
#include <thread>

#include "tpkit/comm/watchdog.hpp"
#include "tpkit/mpi/alarm.hpp"

// How `run` ends a job: on all ranks, soon, and with the first cause printed once.

namespace tpkit::mpi::detail {

/// This process's rank as its launcher tells it, which is known before MPI has started.
inline int launcher_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::atoi(rank);
  }
  return 0;
}

/// A delay by rank, so that one error is printed even when ranks cannot coordinate. The launcher
/// ends the job a second or two after the first rank exits, and so before the next one prints.
inline Seconds turn(int place) { return Seconds(3) * std::min(place, 2); }

inline Watchdog watch_over(std::string_view operation, int rank, Seconds timeout) {
  return {timeout + turn(rank), timeout_error(rank, timeout, {}, operation).what()};
}

/// Waits for `request`, but not for long once a rank has failed.
inline bool completes(MPI_Request& request, Alarm& alarm) {
  std::optional<Clock::time_point> deadline;
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::microseconds(500))) {
    if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
    if (done != 0) return true;
    if (!deadline && alarm.listen()) deadline = deadline_after(grace_after_failure);
    if (deadline && Clock::now() > *deadline) return false;
  }
}

/// Prints the first cause and ends the job by force. For when some rank is busy or stuck, and only
/// MPI can stop it.
[[noreturn]] inline void abort_job(Alarm& alarm, const std::optional<std::string>& cause) {
  const int rank = alarm.handle().rank();
  const Failure first = alarm.listen().value_or(Failure{rank, "MPI failed"});
  if (first.rank != rank) std::this_thread::sleep_for(turn(rank + 1));
  print_error(
      on_rank(first.rank, first.rank == rank ? cause.value_or(first.reason) : first.reason));
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);  // MPICH's can return before its launcher has acted.
}

/// The final collective of a job; `cause` is this rank's own failure, if any. Ranks often fail
/// together, on the same bad input, so only the lowest of them prints. Returns the exit status.
inline int conclude(Alarm& alarm, const std::optional<std::string>& cause, Seconds timeout) {
  const Handle& world = alarm.handle();
  const Watchdog watchdog =
      watch_over("MPI's shutdown", world.rank(), timeout + grace_after_failure + turn(2));
  if (cause) alarm.raise(*cause);
  std::array<int, 2> verdict{cause ? world.rank() : world.size(), cause ? 1 : 0};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, verdict.data(), 2, MPI_INT, MPI_MIN, world.get(), &request);
  if (!completes(request, alarm)) abort_job(alarm, cause);
  const auto [lowest, all_failed] = verdict;
  if (lowest == world.size()) return MPI_Finalize() == MPI_SUCCESS ? 0 : 1;
  if (cause && lowest == world.rank())
    print_error(all_failed != 0 ? *cause : on_rank(lowest, *cause));
  // The launcher kills the job as soon as one rank exits. MPI_Finalize could wait for ever for
  // messages that the failure left unmatched.
  MPI_Barrier(world.get());
  return 1;
}

/// While it lives, a call to `exit` counts as a failure. MPICH's launcher would otherwise kill the
/// other ranks and, after `exit(0)`, report success.
class ExitTrap {
 public:
  explicit ExitTrap(Alarm& alarm) {
    armed() = &alarm;
    std::atexit([] {
      if (Alarm* trapped = armed().exchange(nullptr))
        std::_Exit(conclude(*trapped, "it called exit in the middle of the job", Seconds(0)));
    });
  }
  ExitTrap(const ExitTrap&) = delete;
  ExitTrap& operator=(const ExitTrap&) = delete;
  ~ExitTrap() { armed() = nullptr; }

 private:
  /// A static, because an exit handler takes no arguments.
  static std::atomic<Alarm*>& armed() {
    static std::atomic<Alarm*> alarm = nullptr;
    return alarm;
  }
};

}  // namespace tpkit::mpi::detail
