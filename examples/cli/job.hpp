#pragma once

#include <string>
#include <variant>

#include "tpkit/comm/require_same.hpp"
#include "tpkit/io/folder_lock.hpp"
#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"

#include "options.hpp"
#include "train_job.hpp"

namespace cli {

struct H3Job {
  tpkit::H3Config config;
  tpkit::H3Inputs inputs;
};

struct LlamaJob {
  tpkit::LlamaConfig config;
  tpkit::LlamaInputs inputs;
};

/// All that can be read and checked before ranks start to work.
struct Job {
  RunOptions options;
  tpkit::Checkpoint checkpoint;
  std::optional<TrainJob> train;
  std::variant<H3Job, LlamaJob> model;
  tpkit::Plan plan;
  tpkit::Facts facts;  ///< What processes must agree on. Threads share one job, and have none.
  std::shared_ptr<tpkit::FolderLock> lock;  ///< On the folder of --save.
};

/// Or else it is a Llama. Throws if it is neither.
bool is_h3(const tpkit::Checkpoint& checkpoint);

/// What --mesh says, held to the axes that the command knows and to `ranks`.
tpkit::MeshShape given_mesh(const std::string& axes, std::optional<int> ranks, bool training);

/// `processes` is how many ranks a launcher started, if one did. Only a `talkative` call prints, or
/// touches the outputs.
Job prepare(const RunOptions& options, std::optional<int> processes, bool talkative);

}  // namespace cli
