#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <string_view>

#include <unistd.h>

#include "train_signals.hpp"

namespace cli {
namespace {

// A signal handler can reach nothing but globals.
std::atomic<int> caught = 0;
std::atomic<int> obeyed = 0;

void on_stop_signal(int signal) {
  caught = signal;
  // The signal may also have ended a reader of the output, such as tee. The save must still happen.
  std::signal(SIGPIPE, SIG_IGN);
  if (signal != SIGINT) return;
  std::signal(SIGINT, SIG_DFL);
  constexpr std::string_view note = "\nsaving after this step; Ctrl-C again stops at once\n";
  const int error = errno;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, note.data(), note.size());
  errno = error;
}

}  // namespace

void catch_stop_signals() {
  static std::once_flag once;  // Ranks may be threads of one process.
  std::call_once(once, [] {
    struct sigaction action{};
    action.sa_handler = on_stop_signal;
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
    sigaction(SIGUSR1, &action, nullptr);
    // A script's background jobs start with Ctrl-C ignored, and must go on ignoring it.
    struct sigaction before{};
    sigaction(SIGINT, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(SIGINT, &action, nullptr);
  });
}

int caught_signal() { return caught; }

void stopped_by(int signal) { obeyed = signal; }

int stop_status() { return obeyed == 0 ? 0 : 128 + obeyed; }

}  // namespace cli
