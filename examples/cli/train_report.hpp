#pragma once

#include <optional>

#include "tpkit/train/log.hpp"

#include "terminal.hpp"
#include "train_job.hpp"

namespace cli {

/// What rank 0 says about a run, on the terminal and in the log.
class TrainReport {
 public:
  /// Opens the log, and describes the run, which has taken `steps` steps so far.
  TrainReport(const TrainJob& job, int pipeline_ranks, tpkit::Index steps);

  /// Logs every step. Prints the first ten, the last, those with a validation, and one a second.
  /// Throws if the log cannot be written, or the validation loss is not finite.
  void step(const tpkit::LogEntry& entry, tpkit::Index counted_labels);

  void saved(tpkit::Index steps) const;
  void kept_best(tpkit::Index steps) const;
  void stopped(tpkit::Index steps, int signal) const;

 private:
  const TrainJob& job_;
  tpkit::Index first_step_;
  std::optional<tpkit::TrainingLog> log_;
  Stopwatch since_line_;
};

}  // namespace cli
