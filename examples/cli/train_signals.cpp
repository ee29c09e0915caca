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
  // A signal that also ends a reader of the output, such as tee, stays the cause.
  if (signal != SIGPIPE || caught == 0) caught = signal;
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
    for (const int signal : {SIGTERM, SIGUSR1, SIGPIPE, SIGINT, SIGHUP}) {
      // nohup, and a script's background jobs, start with the last two ignored, and mean it.
      struct sigaction before{};
      sigaction(signal, nullptr, &before);
      if (before.sa_handler != SIG_IGN || (signal != SIGINT && signal != SIGHUP))
        sigaction(signal, &action, nullptr);
    }
  });
}

int caught_signal() { return caught; }

void stopped_by(int signal) { obeyed = signal; }

int stop_status() { return obeyed == 0 ? 0 : 128 + obeyed; }

}  // namespace cli
