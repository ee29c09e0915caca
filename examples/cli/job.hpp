#pragma once

#include <string>
#include <variant>

#include "tpkit/comm/require_same.hpp"
#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"

#include "options.hpp"

namespace cli {

struct H3Job {
  tpkit::H3Config config;
  tpkit::H3Inputs inputs;
};

struct LlamaJob {
  tpkit::LlamaConfig config;
  tpkit::LlamaInputs inputs;
  tpkit::Tensor labels{};  ///< To train.
};

/// All that can be read and checked before ranks start to work.
struct Job {
  RunOptions options;
  tpkit::Checkpoint checkpoint;
  std::variant<H3Job, LlamaJob> model;
  tpkit::Plan plan;
  tpkit::Facts facts;  ///< What processes must agree on. Threads share one job, and have none.
};

/// Whether two paths name one file, which need not exist yet.
inline bool same_place(const tpkit::Path& a, const tpkit::Path& b) {
  return !a.empty() && !b.empty() && weakly_canonical(absolute(a)) == weakly_canonical(absolute(b));
}

/// `processes` is how many ranks a launcher started, if one did. Only a `talkative` call prints.
Job prepare(const RunOptions& options, std::optional<int> processes, bool talkative);

}  // namespace cli
