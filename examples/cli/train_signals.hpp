#pragma once

// Schedulers send SIGTERM or SIGUSR1 before they pre-empt a job, and people press Ctrl-C, close the
// terminal (SIGHUP) or quit the program that reads the output (SIGPIPE). A run that saves takes
// each as a request to finish its step, save and exit.

namespace cli {

/// From now on those signals no longer end the process, except for a second Ctrl-C.
void catch_stop_signals();

/// The last of those signals to reach this process, or 0.
int caught_signal();

/// Records that the run ended early because `signal` reached one of its ranks.
void stopped_by(int signal);

/// 128 plus that signal, as a shell reports it, or 0 if the run was not stopped.
int stop_status();

}  // namespace cli
