#pragma once

#include <string>

#include "tpkit/comm/require_same.hpp"
#include "tpkit/decoder/generation.hpp"
#include "tpkit/io/folder_lock.hpp"
#include "tpkit/models/family.hpp"

#include "options.hpp"
#include "train_job.hpp"

namespace cli {

/// All that can be read and checked before ranks start to work.
struct Job {
  RunOptions options;
  tpkit::Checkpoint checkpoint;
  tpkit::ModelSummary model;
  tpkit::Plan plan{};
  tpkit::TensorMap inputs{};   ///< Of `run` or `sample`,
  tpkit::Index tokens = 0;     ///< with so many in a row.
  tpkit::Sampling sampling{};  ///< For --generate.
  tpkit::EndIds end{};         ///< For --stop.
  std::optional<TrainJob> train{};
  tpkit::Facts facts{};  ///< What processes must agree on. Threads share one job, and have none.
  std::shared_ptr<tpkit::FolderLock> lock{};  ///< On the folder of --save.
};

/// The launcher's `processes` if there is one, which --ranks must then agree with, or else --ranks.
std::optional<int> ranks_asked(const RunOptions& options, std::optional<int> processes);

/// What --mesh says, held to `ranks`, and to the axes tp, sp, ring, pp and those also `known`.
tpkit::MeshShape given_mesh(const std::string& axes, std::optional<int> ranks,
                            std::vector<std::string> known = {});

/// Such as ", MLP 48, 2 of 5 experts of 32": what a model's blocks feed forward through.
std::string feed_forward_text(const tpkit::ModelOutline& model);

/// Throws if a flag places experts, and the model has none.
void require_experts_for(const tpkit::ExpertOptions& flags, const tpkit::ModelSummary& model);

/// `processes` is how many ranks a launcher started, if one did. Only a `talkative` call prints, or
/// touches the outputs.
Job prepare(const RunOptions& options, std::optional<int> processes, bool talkative);

}  // namespace cli
