#pragma once

#include <chrono>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder.hpp"
#include "tpkit/decoder/examples.hpp"
#include "tpkit/train/log.hpp"
#include "tpkit/train/trainer.hpp"

namespace tpkit {

/// How a `FineTuning` goes through its examples. All ranks must pass equal options.
struct FineTuningOptions {
  Index last_step = 0;           ///< The run ends when the trainer's step count reaches this.
  std::optional<Index> batch{};  ///< The number of examples per step; by default all.
  std::optional<std::uint64_t>
      shuffle{};               ///< The shuffle seed; by default the examples stay in order.
  DataPosition start{};        ///< Where to resume in the examples; see `SnapshotHeader::position`.
  BackwardOptions backward{};  ///< How each batch goes through the model.
  std::optional<Examples> validation{};   ///< Its loss is measured after the last step.
  std::optional<Index> validate_every{};  ///< Also validates at this interval, in steps.
  /// The folder that gets a snapshot and the weights at the end. If it is empty, nothing is kept.
  Path save{};
  std::optional<Index> save_every{};  ///< Also saves at this interval, in steps.
  /// Whether each validation with the lowest loss so far exports the weights to the subfolder
  /// `best` of `save`. A run that resumes from `save` goes on from the loss recorded there.
  bool keep_best = false;
};

/// What a `FineTuning` calls on its rank while it runs. Each is optional.
struct FineTuningHooks {
  /// Called between a step's backward and its update, while `Trainer::gradients` can be read.
  std::function<void()> on_gradients{};
  std::function<void(const LogEntry&, const Examples& batch)> on_step{};  ///< After each step.
  std::function<Metadata()> notes{};  ///< Gives the notes of a snapshot that is being saved.
  std::function<void()> on_saved{};   ///< After each save.
  std::function<void()> on_best{};    ///< After each export for `keep_best`.
  /// Returns 0 to continue, or a code below 2^24, such as a signal's number, to save and stop. A
  /// nonzero code on one rank stops all ranks. If one rank sets this hook, all must.
  std::function<int()> stop_reason{};
};

/// The loop of `tpkit train`: steps, validation and saves, for a decoder and its trainer.
template <Communicator Comm>
class FineTuning {
 public:
  /// The `model` and the `trainer` were made from `checkpoint`, and must outlive this. Resume the
  /// trainer first. Throws a FileError now if saving would be refused later. All ranks must call
  /// it.
  FineTuning(const Decoder<Comm>& model, Trainer<Comm>& trainer, Checkpoint checkpoint,
             Examples examples, FineTuningOptions options)
      : model_(model),
        trainer_(trainer),
        checkpoint_(std::move(checkpoint)),
        examples_(std::move(examples)),
        options_(std::move(options)),
        order_(examples_.rows(), options_.shuffle, options_.start) {
    for (const auto count : {options_.batch, options_.validate_every, options_.save_every}) {
      detail::require(count.value_or(1) >= 1,
                      "batch, validate_every and save_every must be at least 1, got ",
                      count.value_or(1));
    }
    if (!options_.save.empty()) trainer_.claim(options_.save, checkpoint_);
    if (!options_.keep_best) return;
    detail::require(options_.validation && !options_.save.empty(),
                    "keeping the best weights needs a validation set, and a folder to save to");
    trainer_.claim(best_folder(options_.save), checkpoint_);
    if (options_.validation) validation_checksum_ = checksum(options_.validation->tensors());
    if (trainer_.has_resumed(options_.save))
      best_loss_ =
          detail::BestRecord::loss_in(options_.save, validation_checksum_).value_or(INFINITY);
  }

  /// Trains until the last step, or until a rank has a reason to stop, and then saves. Returns that
  /// reason, or 0. A loss or a gradient that is not finite is a NotFiniteError, and spoils no
  /// earlier save. All ranks must call it.
  int run(const FineTuningHooks& hooks = {}) {
    stop_reason_ = 0;
    while (!at_end() && !should_stop(hooks)) {
      step(hooks);
      if (is_due(options_.save_every)) save(hooks);
    }
    save(hooks);
    return stop_reason_;
  }

  /// Whether the last step has been taken.
  bool at_end() const { return trainer_.steps() >= options_.last_step; }
  /// The loss before each step that `run` has taken.
  const std::vector<float>& losses() const { return losses_; }

 private:
  bool is_due(std::optional<Index> every) const { return every && trainer_.steps() % *every == 0; }
  Index batch_size() const { return options_.batch.value_or(examples_.rows()); }

  /// A signal reaches ranks at different times, or only some ranks, so the reason is all-reduced.
  bool should_stop(const FineTuningHooks& hooks) {
    if (hooks.stop_reason && stop_reason_ == 0) {
      const Mesh<Comm>& mesh = model_.mesh();
      const Tensor own = from_values(std::vector{static_cast<float>(hooks.stop_reason())});
      const Tensor most = all_reduce(mesh.world(), upload(mesh.device(), own), Reduction::max);
      stop_reason_ = to_values<int>(mesh.device().download(most))[0];
    }
    return stop_reason_ != 0;
  }

  void step(const FineTuningHooks& hooks) {
    const auto start = std::chrono::steady_clock::now();
    const Examples batch = examples_.select(order_.next(batch_size()));
    const float loss = model_.backward(batch.inputs(), batch.labels, options_.backward);
    losses_.push_back(loss);
    if (!std::isfinite(loss))
      diverged(detail::concat("the loss before step ", trainer_.steps() + 1, " is ", loss));
    if (hooks.on_gradients) hooks.on_gradients();
    const StepResult result = update();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    LogEntry entry{trainer_.steps(), loss, result.learning_rate, result.gradient_norm,
                   static_cast<double>(batch.inputs().real_tokens()) / time.count()};
    // After a signal there may be time only to save.
    if (options_.validation && (at_end() || is_due(options_.validate_every)) && !should_stop(hooks))
      entry.validation_loss = validate(*options_.validation);
    if (hooks.on_step) hooks.on_step(entry, batch);
    if (const double seen = entry.validation_loss.value_or(INFINITY);
        options_.keep_best && seen < best_loss_)
      keep_as_best(seen, hooks);
  }

  void keep_as_best(double loss, const FineTuningHooks& hooks) {
    trainer_.export_weights(best_folder(options_.save), checkpoint_);
    detail::on_first_rank(model_.mesh().world(), [&] {
      detail::BestRecord{trainer_.steps(), loss, validation_checksum_}.write(options_.save);
    });
    best_loss_ = loss;
    if (hooks.on_best) hooks.on_best();
  }

  StepResult update() {
    try {
      return trainer_.step();
    } catch (const NotFiniteError& error) {
      diverged(error.what());
    }
  }

  [[noreturn]] static void diverged(const std::string& sign) {
    throw NotFiniteError(sign + ", so nothing more is saved; try a lower --lr, or --clip");
  }

  double validate(const Examples& examples) const {
    const BackwardOptions forward{.microbatches = options_.backward.microbatches,
                                  .schedule = ScheduleKind::forward_only,
                                  .microbatch_tokens = options_.backward.microbatch_tokens};
    return mean_loss(examples, batch_size(), [&](const Examples& some) {
      return model_.backward(some.inputs(), some.labels, forward);
    });
  }

  void save(const FineTuningHooks& hooks) {
    if (options_.save.empty() || saved_step_ == trainer_.steps()) return;
    // The snapshot is written first, since the exported weights can be recreated from it.
    trainer_.save(options_.save, hooks.notes ? hooks.notes() : Metadata{}, order_.position());
    trainer_.export_weights(options_.save, checkpoint_);
    saved_step_ = trainer_.steps();
    if (hooks.on_saved) hooks.on_saved();
  }

  const Decoder<Comm>& model_;
  Trainer<Comm>& trainer_;
  Checkpoint checkpoint_;
  Examples examples_;
  FineTuningOptions options_;
  RowOrder order_;
  std::vector<float> losses_;
  std::optional<Index> saved_step_;
  std::uint64_t validation_checksum_ = 0;
  double best_loss_ = INFINITY;
  int stop_reason_ = 0;  // The one that all ranks have agreed on.
};

}  // namespace tpkit
