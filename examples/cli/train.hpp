#pragma once

#include <algorithm>
#include <cmath>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/profile_file.hpp"
#include "tpkit/train/trainer.hpp"

#include "job.hpp"
#include "shares.hpp"
#include "train_report.hpp"
#include "train_signals.hpp"

namespace cli {

/// `tpkit train` on one rank, for any communicator and device.
template <tpkit::Communicator Comm>
class Training {
 public:
  /// `model` is made from the job's checkpoint, with the `dtype` and stages that `train` asks for.
  Training(const tpkit::Mesh<Comm>& mesh, const tpkit::AnyModel<Comm>& model, const Job& job,
           const TrainJob& train)
      : mesh_(mesh),
        model_(model),
        job_(job),
        train_(train),
        trainer_(mesh, model.parameters(), job.checkpoint, train.trainer),
        order_(train.input.examples.rows(), train.settings.shuffle, train.start) {
    require_each_pattern_to_freeze();
    if (train.snapshot) trainer_.resume(*train.snapshot);
  }

  void run() {
    if (saves()) {
      trainer_.claim(train_.options.save, job_.checkpoint);
      catch_stop_signals();
    }
    print_shares(mesh_, model_, train_.input.examples.tokens(), train_.dtype);
    if (mesh_.world().rank() == 0) report_.emplace(train_, mesh_.pp().size(), trainer_.steps());
    if (!job_.options.trace.empty()) tpkit::start_profile(mesh_.world());

    while (!at_end() && !should_stop()) step();
    save();

    if (!job_.options.trace.empty()) tpkit::write_profile(mesh_.world(), job_.options.trace);
    outputs_["losses"] = tpkit::from_values(losses_);
    if (report_ && !job_.options.output.empty())
      tpkit::write_safetensors(job_.options.output, outputs_);
    if (report_ && !at_end()) report_->stopped(trainer_.steps(), signal_);
    if (failure_) std::rethrow_exception(failure_);
    if (at_end() || signal_ == failed) return;
    stopped_by(signal_);
  }

 private:
  using Index = tpkit::Index;

  /// In place of a signal's number: a rank has a `failure_`.
  static constexpr int failed = 1000;

  void require_each_pattern_to_freeze() const {
    for (const std::string& pattern : train_.settings.freeze) {
      if (std::ranges::any_of(trainer_.frozen_names(), tpkit::names_matching({pattern}))) continue;
      throw tpkit::InvalidArgument(text("--freeze: no tensor matches ", escaped(pattern),
                                        "; a pattern must match a whole name, such as ",
                                        escaped(trainer_.names().at(0))));
    }
  }

  bool saves() const { return !train_.options.save.empty(); }
  bool at_end() const { return trainer_.steps() == train_.last_step; }
  bool is_due(std::optional<Index> every) const { return every && trainer_.steps() % *every == 0; }

  /// Whether a signal or a failure has reached any rank. Ranks hear of it at different times, or
  /// not at all, so they ask each other.
  bool should_stop() {
    if (saves() && signal_ == 0) {
      const tpkit::Tensor own = tpkit::upload(
          mesh_.device(),
          tpkit::from_values(std::vector{static_cast<float>(failure_ ? failed : caught_signal())}));
      signal_ = tpkit::to_values<int>(
          mesh_.device().download(tpkit::all_reduce(mesh_.world(), own, tpkit::Reduction::max)))[0];
    }
    return signal_ != 0;
  }

  /// The mean loss. With `forward_only` it has no load-balancing loss, and no gradient is computed.
  float pass(const tpkit::Examples& batch, tpkit::ScheduleKind schedule) const {
    const TrainSettings& settings = train_.settings;
    tpkit::BackwardOptions options{settings.microbatches_on(mesh_.pp().size()), schedule,
                                   settings.recompute};
    if (schedule != tpkit::ScheduleKind::forward_only && settings.balance_loss)
      options.balance_loss = static_cast<float>(*settings.balance_loss);
    return model_.decoder().backward(batch.inputs(), batch.labels, options);
  }

  [[noreturn]] static void diverged(const std::string& sign) {
    throw tpkit::NotFiniteError(sign + ", so nothing more is saved; try a lower --lr, or --clip");
  }

  tpkit::StepResult update() {
    try {
      return trainer_.step();
    } catch (const tpkit::NotFiniteError& error) {
      diverged(error.what());
    }
  }

  void step() {
    const Stopwatch watch;
    const tpkit::Examples batch = train_.input.examples.select(order_.next(train_.batch));
    const float loss = losses_.emplace_back(pass(batch, train_.settings.schedule.kind));
    if (!std::isfinite(loss))
      diverged(text("the loss before step ", trainer_.steps() + 1, " is ", loss));
    if (losses_.size() == 1 && !job_.options.output.empty()) {
      for (const auto& [name, gradient] : trainer_.gradients()) outputs_["grad." + name] = gradient;
    }
    const tpkit::StepResult result = update();
    tpkit::LogEntry entry{trainer_.steps(), loss, result.learning_rate, result.gradient_norm,
                          static_cast<double>(batch.input_ids.count()) / watch.seconds()};
    // After a signal there may be time only to save.
    if (train_.validation && (at_end() || is_due(train_.settings.validate_every)) &&
        !should_stop()) {
      entry.validation_loss = tpkit::mean_loss(
          train_.validation->examples, train_.batch, [&](const tpkit::Examples& some) {
            return pass(some, tpkit::ScheduleKind::forward_only);
          });
    }
    report(entry, batch.counted_labels());
    if (is_due(train_.settings.save_every)) save();
  }

  /// What goes wrong here does the weights no harm, so a run that saves does that before it fails.
  void report(const tpkit::LogEntry& entry, Index counted_labels) try {
    if (report_) report_->step(entry, counted_labels);
    if (const double loss = entry.validation_loss.value_or(0); report_ && !std::isfinite(loss))
      throw tpkit::NotFiniteError(
          text("the validation loss after step ", entry.step, " is ", loss));
  } catch (const tpkit::Error&) {
    if (!saves()) throw;
    failure_ = std::current_exception();
  }

  void save() {
    if (!saves() || saved_step_ == trainer_.steps()) return;
    const std::optional<double> loss = losses_.empty() ? train_.last_loss : losses_.back();
    // The snapshot goes first, since the rest can be made again from it.
    trainer_.save(train_.options.save, train_.notes_after(loss), order_.position());
    trainer_.export_weights(train_.options.save, job_.checkpoint);
    saved_step_ = trainer_.steps();
    if (report_) report_->saved(trainer_.steps());
  }

  const tpkit::Mesh<Comm>& mesh_;
  const tpkit::AnyModel<Comm>& model_;
  const Job& job_;
  const TrainJob& train_;
  tpkit::Trainer<Comm> trainer_;
  tpkit::RowOrder order_;
  std::optional<TrainReport> report_;  // On rank 0.
  std::vector<float> losses_;
  tpkit::TensorMap outputs_;
  std::optional<Index> saved_step_;
  std::exception_ptr failure_;
  int signal_ = 0;  // The one that all ranks have agreed to stop for.
};

}  // namespace cli
