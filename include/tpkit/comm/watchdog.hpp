#pragma once

#include <condition_variable>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <string>
#include <thread>

#include "tpkit/comm/communicator.hpp"

// How the `run` wrappers end a failed job. Nothing else in the library prints or ends a process.

namespace tpkit::detail {

/// How long the other ranks get to stop by themselves once one has failed.
inline constexpr Seconds grace_after_failure(2);

inline void print_error(const std::string& message) {
  std::cout.flush();
  std::cerr << concat("error: ", message, '\n');
}

/// `cause`, prefixed with the rank that failed unless it names that rank already.
inline std::string on_rank(int rank, const std::string& cause) {
  const bool named = cause.find(concat("rank ", rank, ' ')) != std::string::npos;
  return named ? cause : concat("rank ", rank, ": ", cause);
}

/// Prints `text` and ends the process with status 1, unless destroyed within `patience`. It acts
/// as the timeout for a wait that cannot be cancelled.
class Watchdog {
 public:
  /// It is a template so that a source file without a watchdog does not compile it.
  Watchdog(Seconds patience, const auto& text)
      : thread_([deadline = deadline_after(patience), message = std::string(text)](
                    const std::stop_token& stop) { watch(stop, deadline, message); }) {}

 private:
  static void watch(const std::stop_token& stop, auto deadline, const std::string& message) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    const auto stopped = [&] { return stop.stop_requested(); };
    if (std::condition_variable_any().wait_until(lock, stop, deadline, stopped)) return;
    print_error(message);
    std::_Exit(1);
  }

  std::jthread thread_;
};

}  // namespace tpkit::detail
