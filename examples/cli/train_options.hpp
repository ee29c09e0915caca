#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/pipeline/schedule.hpp"
#include "tpkit/train/adamw.hpp"
#include "tpkit/train/rate_schedule.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace cli {

enum class Precision : std::uint8_t { f32, bf16, fp8 };

struct ScheduleChoice {
  tpkit::ScheduleKind kind = tpkit::ScheduleKind::one_f_one_b;
  int stages_per_rank = 1;
};

/// What a snapshot keeps of the command line, so that a resumed run need not repeat it.
struct TrainSettings {
  tpkit::AdamW adamw;
  bool decay_vectors = true;
  std::optional<double> clip;
  std::optional<double> balance_loss;
  tpkit::RateSchedule rates;
  Precision precision = Precision::f32;
  std::vector<std::string> freeze;
  std::optional<tpkit::Index> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<double> lora_dropout;
  std::vector<std::string> lora_targets;
  std::optional<tpkit::Index> batch;
  std::optional<tpkit::Index> shuffle;
  std::optional<tpkit::Index> microbatches;
  std::optional<tpkit::Index> microbatch_tokens;
  ScheduleChoice schedule;
  bool recompute = false;
  bool exact = false;
  std::optional<tpkit::Index> save_every;
  std::optional<tpkit::Index> validate_every;
  bool keep_best = false;

  int stages(int pipeline_ranks) const { return pipeline_ranks * schedule.stages_per_rank; }
  tpkit::Index microbatches_on(int pipeline_ranks) const {
    return microbatches.value_or(stages(pipeline_ranks));
  }
};

/// Settings as they are typed, by flag: {"--batch", "8"}. In this form those of a snapshot and of
/// the command line are merged, stored and compared between ranks.
using SettingFlags = std::map<std::string, std::string, std::less<>>;

struct TrainOptions {
  std::optional<tpkit::Index> steps;
  std::optional<tpkit::Index> epochs;
  std::string validation;
  std::string log;
  std::string save;
  std::string resume;
  SettingFlags settings;
  std::vector<std::string> forget;  ///< Flags, without their dashes.
};

/// Adds the flags that only `tpkit train` has. Parsing stores their values in `own`.
void add_train_flags(CLI::App& train, TrainOptions& own);

/// The defaults, changed by `flags`. Throws tpkit::InvalidArgument.
TrainSettings parse_settings(const SettingFlags& flags);

}  // namespace cli
