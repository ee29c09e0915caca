#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <thread>

// The C interface is all that is needed, and the C++ one needs a library of its own.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include "tpkit/comm/communicator.hpp"

namespace tpkit::mpi::detail {

using namespace tpkit::detail;

inline void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail<CommError>(call, " failed: ", text.data());
}

inline bool is_running() {
  int started = 0;
  int finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  return started != 0 && finished == 0;
}

inline void require_running() {
  require<CommError>(is_running(),
                     "MPI is not running: call MPI_Init first, or use tpkit::mpi::run");
}

/// Owns an MPI_Comm, whose errors are returned rather than fatal.
class Handle {
 public:
  explicit Handle(MPI_Comm owned) : comm_(owned) {
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (!is_running()) return;
    // A failure can leave messages unmatched. MPICH would then end the job here, hiding the cause.
    int unmatched = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &unmatched, MPI_STATUS_IGNORE);
    if (unmatched == 0) MPI_Comm_free(&comm_);
  }

  /// A private copy of `comm`, so that tpkit's messages never match its owner's.
  static MPI_Comm duplicate(MPI_Comm comm, Seconds timeout) {
    require_running();
    require(comm != MPI_COMM_NULL, "cannot adopt MPI_COMM_NULL");
    int rank = 0;
    check(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
    // Never freed if the wait is given up, since MPI may still write it.
    auto* copy = new MPI_Comm(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(comm, copy, &request), "MPI_Comm_idup");
    const Clock::time_point deadline = deadline_after(timeout);
    for (int done = 0;; std::this_thread::yield()) {
      check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
      if (done != 0) return *std::unique_ptr<MPI_Comm>(copy);
      if (Clock::now() >= deadline) fail_timeout(rank, timeout, {}, "adopting an MPI communicator");
    }
  }

  /// The ranks of `comm` on this rank's host. MPI_Comm_split_type has no deadline, so the ranks
  /// first synchronise in `duplicate`, which has one.
  static MPI_Comm on_host(MPI_Comm comm, Seconds timeout) {
    const Handle all(duplicate(comm, timeout));
    MPI_Comm shared = MPI_COMM_NULL;
    check(MPI_Comm_split_type(all.get(), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &shared),
          "MPI_Comm_split_type");
    return shared;
  }

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace tpkit::mpi::detail
