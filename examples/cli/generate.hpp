#pragma once

#include <algorithm>
#include <iostream>
#include <vector>

#include "job.hpp"
#include "terminal.hpp"

namespace cli {

/// The work of --generate on one rank. All ranks must make one, and run it.
template <tpkit::Communicator Comm>
class Generation {
 public:
  Generation(const tpkit::Decoder<Comm>& model, const Job& job, bool wants_logits)
      : model_(model),
        job_(job),
        prompt_(tpkit::inputs_from<tpkit::DecoderInputs>(job.inputs)),
        options_{job.options.generate.count.value_or(0), job.sampling, job.end},
        wants_logits_(wants_logits) {}

  /// Whether logits are wanted, but no token is to be generated.
  bool needs_separate_forward() const { return wants_logits_ && options_.count == 0; }

  /// The outputs, on the host.
  tpkit::TensorMap run(const tpkit::Progress& progress) {
    tpkit::TensorMap outputs;
    tpkit::GenerateOptions options = options_;
    if (wants_logits_ && !needs_separate_forward()) {
      options.on_prompt_logits = [&](const tpkit::Tensor& logits) {
        outputs["logits"] = model_.mesh().device().download(logits);
      };
    }
    const Stopwatch watch;
    options.progress = [&](Index done, Index total) {
      (done == 1 ? first_seconds_ : last_seconds_) = watch.seconds();
      progress(done, total);
    };
    outputs[name()] = ids_ = tpkit::generate(model_, prompt_, options);
    return outputs;
  }

  /// The speeds, and each row's ids up to its end.
  void print() const {
    const auto speed = [](const char* label, Index tokens, double seconds) {
      std::cout << text(label, ": ", tokens, " tokens, ", std::fixed, std::setprecision(1),
                        static_cast<double>(tokens) / seconds, " tokens/s\n");
    };
    if (ids_.size(1) > 0) speed("prompt", prompt_.real_tokens(), first_seconds_);
    // The first id of each row comes of reading the prompt.
    if (ids_.size(1) > 1)
      speed("decoding", ids_.count() - ids_.size(0), last_seconds_ - first_seconds_);
    for (Index row = 0; row < ids_.size(0); ++row) {
      std::cout << name() << ':';
      for (const Index id : tpkit::to_values<Index>(ids_.select(0, row))) {
        std::cout << ' ' << id;
        if (job_.end.contains(id)) break;
      }
      std::cout << '\n';
    }
  }

 private:
  using Index = tpkit::Index;

  const char* name() const { return options_.sampling.temperature > 0 ? "generated" : "greedy"; }

  const tpkit::Decoder<Comm>& model_;
  const Job& job_;
  tpkit::DecoderInputs prompt_;
  tpkit::GenerateOptions options_;
  bool wants_logits_;
  tpkit::Tensor ids_;
  double first_seconds_ = 0;
  double last_seconds_ = 0;
};

}  // namespace cli
