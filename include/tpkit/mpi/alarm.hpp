#pragma once

#include <map>
#include <optional>
#include <string>
#include <thread>

#include "tpkit/comm/departure.hpp"
#include "tpkit/mpi/handles.hpp"

namespace tpkit::mpi::detail {

/// Notifies ranks that one has failed or returned, on a separate MPI communicator. One alarm serves
/// all communicators split from the same `world`, and ranks here are those of `world`.
class Alarm {
 public:
  Alarm(MPI_Comm world, Seconds timeout) : handle_(Handle::duplicate(world, timeout)) {}

  const Handle& handle() const { return handle_; }

  /// Set by `run`: calls that block inside MPI may then end the process at their deadline.
  bool owns_process = false;

  void count(int peer, bool incoming) {
    ++(incoming ? posted_[peer].receives : posted_[peer].sends);
  }

  /// Tells the other ranks, unless a failure is already known.
  void raise(const std::string& reason) {
    if (failure_) return;
    failure_ = Failure{handle_.rank(), reason};
    // Never freed: nobody waits for these sends, and MPI may read their text at any time.
    const auto* text = new std::string(reason.substr(0, 1000));
    for (int peer = 0; peer < handle_.size(); ++peer)
      tell(peer, failed, text->data(), text->size());
  }

  /// Tells the other ranks that this one will post nothing more, and waits until all have said so.
  /// That has no deadline, since a rank may have long work of its own left to do.
  void leave() {
    throw_if_raised();
    for (int peer = 0; peer < handle_.size(); ++peer)
      tell(peer, returned, &posted_[peer], sizeof(Posted));
    while (true) {
      listen();
      throw_if_raised();
      if (std::ssize(returned_) + 1 == handle_.size()) return;
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  }

  /// Receives pending notices. Returns the failure of the lowest rank heard from so far.
  const std::optional<Failure>& listen() {
    int arrived = 0;
    MPI_Status status;
    while (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, handle_.get(), &arrived, &status) ==
               MPI_SUCCESS &&
           arrived != 0) {
      const int peer = status.MPI_SOURCE;
      int length = 0;
      MPI_Get_count(&status, MPI_BYTE, &length);
      std::string news(to_size(length), ' ');
      MPI_Recv(news.data(), length, MPI_BYTE, peer, status.MPI_TAG, handle_.get(),
               MPI_STATUS_IGNORE);
      if (status.MPI_TAG == returned) {
        returned_[peer] = load<Posted>(news.data());
      } else if (!failure_ || peer < failure_->rank) {
        failure_ = Failure{peer, news};
      }
    }
    return failure_;
  }

  /// Throws if the notices received so far say that a rank has failed or has returned too soon.
  void throw_if_raised() const {
    if (failure_) throw failure_->error();
    for (const auto& [peer, theirs] : returned_)
      require_matched(handle_.rank(), posted_, peer, theirs);
  }

 private:
  static constexpr int failed = 0;
  static constexpr int returned = 1;

  void tell(int peer, int tag, const void* news, std::size_t bytes) const {
    MPI_Request request = MPI_REQUEST_NULL;
    if (peer != handle_.rank() && MPI_Isend(news, static_cast<int>(bytes), MPI_BYTE, peer, tag,
                                            handle_.get(), &request) == MPI_SUCCESS) {
      MPI_Request_free(&request);
    }
  }

  Handle handle_;
  Tally posted_;
  std::map<int, Posted> returned_;  // What each peer that has returned had posted with this rank.
  std::optional<Failure> failure_;
};

}  // namespace tpkit::mpi::detail
