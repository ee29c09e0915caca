#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tpkit/pipeline/schedule.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace cli {

enum class Precision : std::uint8_t { f32, bf16, fp8 };

struct ScheduleChoice {
  tpkit::ScheduleKind kind = tpkit::ScheduleKind::one_f_one_b;
  int stages_per_rank = 1;
};

struct TrainOptions {
  std::optional<tpkit::Index> steps;
  std::optional<tpkit::Index> batch;
  std::optional<tpkit::Index> microbatches;
  std::optional<tpkit::Index> save_every;
  std::optional<Precision> precision;
  std::optional<double> learning_rate;
  std::optional<double> clip;
  ScheduleChoice schedule;
  bool recompute = false;
  std::string save;
  std::string resume;
};

/// Adds the flags that only `tpkit train` has. Parsing stores their values in `own`.
void add_train_flags(CLI::App& train, TrainOptions& own);

}  // namespace cli
