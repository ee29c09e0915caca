#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>

#include "tpkit/mpi/handles.hpp"

namespace tpkit::mpi::detail {

/// A progress thread. MPI moves a large message only during MPI calls, so while a rank computes
/// with one in flight, this thread makes such calls for it.
class Pump : public std::enable_shared_from_this<Pump> {
 public:
  /// Shorter messages leave at once, and waking the thread would cost more than they take.
  static constexpr Index least_bytes = Index{1} << 16;

  /// Pumps for as long as the result lives, if MPI was started with MPI_THREAD_MULTIPLE.
  std::shared_ptr<void> keep_going() {
    int level = 0;
    MPI_Query_thread(&level);
    if (level != MPI_THREAD_MULTIPLE) return {};
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable())
      thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
    ++users_;
    if (asleep_) changed_.notify_one();
    // Taking the lock also waits for a call in progress, so MPI may be finalised afterwards.
    return {this, [self = shared_from_this()](void* /*pump*/) {
              const std::lock_guard held(self->mutex_);
              --self->users_;
            }};
  }

 private:
  void run(const std::stop_token& stop) {
    constexpr std::chrono::milliseconds pause(1);
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      asleep_ = true;
      changed_.wait(lock, stop, [this] { return users_ > 0; });
      asleep_ = false;
      // Most exchanges are waited for at once, and finish within this first pause.
      changed_.wait_for(lock, stop, pause, [] { return false; });
      constexpr int unused_tag = 32767;
      int found = 0;
      if (users_ > 0 && is_running())
        MPI_Iprobe(0, unused_tag, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  int users_ = 0;
  bool asleep_ = false;
  std::jthread thread_;
};

}  // namespace tpkit::mpi::detail
