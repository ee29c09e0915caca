#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

// The C interface is all that is needed, and the C++ one needs a library of its own.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include "tpkit/core/base.hpp"
#include "tpkit/core/error.hpp"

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
    if (is_running()) MPI_Comm_free(&comm_);
  }

  /// A private copy of `comm`, so that tpkit's messages never meet its owner's.
  static MPI_Comm duplicate(MPI_Comm comm) {
    require<CommError>(is_running(),
                       "MPI is not running: call MPI_Init first, or use tpkit::mpi::run");
    require(comm != MPI_COMM_NULL, "cannot adopt MPI_COMM_NULL");
    MPI_Comm copy = MPI_COMM_NULL;
    check(MPI_Comm_dup(comm, &copy), "MPI_Comm_dup");
    return copy;
  }

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
};

/// Carries the news of a failure to every rank, on a communicator of its own.
class Alarm {
 public:
  struct Failure {
    int rank;
    std::string reason;
  };

  explicit Alarm(MPI_Comm world) : handle_(Handle::duplicate(world)) {}

  const Handle& handle() const { return handle_; }

  /// Tells the other ranks, unless a failure is already known.
  void raise(const std::string& reason) {
    if (failure_) return;
    failure_ = Failure{handle_.rank(), reason};
    // Never freed: nobody waits for these sends, and MPI may read their text at any time.
    const auto* text = new std::string(reason.substr(0, 1000));
    for (int peer = 0; peer < handle_.size(); ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != handle_.rank() &&
          MPI_Isend(text->data(), static_cast<int>(text->size()), MPI_CHAR, peer, 0, handle_.get(),
                    &request) == MPI_SUCCESS) {
        MPI_Request_free(&request);
      }
    }
  }

  /// The failure of the lowest rank heard from so far.
  const std::optional<Failure>& listen() {
    int arrived = 0;
    MPI_Status status;
    while (MPI_Iprobe(MPI_ANY_SOURCE, 0, handle_.get(), &arrived, &status) == MPI_SUCCESS &&
           arrived != 0) {
      int length = 0;
      MPI_Get_count(&status, MPI_CHAR, &length);
      std::string reason(to_size(length), ' ');
      MPI_Recv(reason.data(), length, MPI_CHAR, status.MPI_SOURCE, 0, handle_.get(),
               MPI_STATUS_IGNORE);
      if (!failure_ || status.MPI_SOURCE < failure_->rank)
        failure_ = Failure{status.MPI_SOURCE, reason};
    }
    return failure_;
  }

  void throw_if_raised() const {
    if (failure_) fail<PeerError>("rank ", failure_->rank, " failed: ", failure_->reason);
  }

 private:
  Handle handle_;
  std::optional<Failure> failure_;
};

}  // namespace tpkit::mpi::detail
