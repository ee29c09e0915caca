#pragma once

#include <algorithm>
#include <cmath>
#include <exception>
#include <optional>
#include <string>

#include "tpkit/decoder/fine_tuning.hpp"
#include "tpkit/io/profile_file.hpp"

#include "job.hpp"
#include "shares.hpp"
#include "train_report.hpp"
#include "train_signals.hpp"

namespace cli {

template <tpkit::Communicator Comm>
void require_each_pattern_to_freeze(const tpkit::Trainer<Comm>& trainer, const TrainJob& train) {
  for (const std::string& pattern : train.settings.freeze) {
    if (std::ranges::any_of(trainer.frozen_names(), tpkit::names_matching({pattern}))) continue;
    throw tpkit::InvalidArgument(text("--freeze: no tensor matches ", escaped(pattern),
                                      "; a pattern must match a whole name, such as ",
                                      escaped(trainer.names().at(0))));
  }
}

/// `tpkit train` on one rank, for any communicator and device. `model` is made from the job's
/// checkpoint, with the `dtype` and stages that `train` asks for.
template <tpkit::Communicator Comm>
void run_training(const tpkit::Mesh<Comm>& mesh, const tpkit::AnyModel<Comm>& model, const Job& job,
                  const TrainJob& train) {
  tpkit::Trainer trainer(mesh, model.parameters(), job.checkpoint, train.trainer);
  require_each_pattern_to_freeze(trainer, train);
  if (train.snapshot) trainer.resume(*train.snapshot);
  tpkit::FineTuning loop(model.decoder(), trainer, job.checkpoint, train.input.examples,
                         train.loop_options(mesh.pp().size()));
  const bool saves = !train.options.save.empty();
  if (saves) catch_stop_signals();
  print_shares(mesh, model, train.input.examples.tokens(), train.dtype);
  std::optional<TrainReport> report;
  if (mesh.world().rank() == 0) report.emplace(train, mesh.pp().size(), trainer.steps());

  tpkit::TensorMap outputs;
  std::exception_ptr failure;
  constexpr int failed = 1000;  // In place of a signal's number.
  tpkit::FineTuningHooks hooks;
  hooks.on_gradients = [&] {
    if (loop.losses().size() > 1 || job.options.output.empty()) return;
    for (const auto& [name, gradient] : trainer.gradients()) outputs["grad." + name] = gradient;
  };
  hooks.on_step = [&](const tpkit::LogEntry& entry, const tpkit::Examples& batch) {
    try {
      if (report) report->step(entry, batch.counted_labels());
    } catch (const tpkit::Error&) {
      // A report that fails does the weights no harm, so they are saved first.
      if (!saves) throw;
      failure = std::current_exception();
    }
  };
  hooks.notes = [&] {
    return train.notes_after(loop.losses().empty() ? train.last_loss : loop.losses().back());
  };
  if (report) hooks.on_saved = [&] { report->saved(trainer.steps()); };
  if (report) hooks.on_best = [&] { report->kept_best(trainer.steps()); };
  if (saves) hooks.stop_reason = [&] { return failure ? failed : caught_signal(); };

  if (!job.options.trace.empty()) tpkit::start_profile(mesh.world());
  const int signal = loop.run(hooks);
  if (!job.options.trace.empty()) tpkit::write_profile(mesh.world(), job.options.trace);
  outputs["losses"] = tpkit::from_values(loop.losses());
  if (report && !job.options.output.empty()) tpkit::write_safetensors(job.options.output, outputs);
  if (report && !loop.at_end()) report->stopped(trainer.steps(), signal);
  if (failure) std::rethrow_exception(failure);
  if (!loop.at_end() && signal != failed) stopped_by(signal);
}

}  // namespace cli
