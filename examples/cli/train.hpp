#pragma once

#include <cmath>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/profile_file.hpp"
#include "tpkit/train/trainer.hpp"

#include "job.hpp"
#include "shares.hpp"

namespace cli {

/// What a run takes from its flags or, where they are silent, from the snapshot that it resumes.
struct TrainSettings {
  TrainSettings(const TrainOptions& flags, const std::optional<tpkit::Snapshot>& snapshot) {
    const tpkit::SnapshotHeader saved = snapshot ? snapshot->header() : tpkit::SnapshotHeader{};
    const auto note = saved.notes.find(dtype_key);
    const bool was_narrow = note != saved.notes.end() && note->second == "bf16";
    const Precision precision = flags.precision.value_or(saved.fp8    ? Precision::fp8
                                                         : was_narrow ? Precision::bf16
                                                                      : Precision::f32);
    dtype = precision == Precision::f32 ? tpkit::DType::f32 : tpkit::DType::bf16;
    trainer.adamw = saved.adamw;
    trainer.adamw.learning_rate = flags.learning_rate.value_or(saved.adamw.learning_rate);
    trainer.max_gradient_norm = flags.clip ? flags.clip : saved.max_gradient_norm;
    if (precision == Precision::fp8)
      trainer.fp8 = {.recipe = saved.fp8.value_or(tpkit::Fp8Recipe{})};
  }

  static constexpr const char* dtype_key = "dtype";

  tpkit::DType dtype;
  tpkit::TrainerOptions trainer;
};

/// `tpkit train` on one rank, for any communicator and device.
template <tpkit::Communicator Comm>
class Training {
 public:
  Training(const Comm& world, const Job& job)
      : job_(job),
        flags_(job.options.train.value_or(TrainOptions{})),
        llama_(std::get<LlamaJob>(job.model)),
        settings_(flags_, job.snapshot),
        mesh_(world, job.plan),
        model_(mesh_, job.checkpoint, llama_.config,
               {.dtype = settings_.dtype, .stages_per_rank = flags_.schedule.stages_per_rank}),
        trainer_(mesh_, model_.parameters(), job.checkpoint, settings_.trainer) {
    if (job.snapshot) trainer_.resume(*job.snapshot);
  }

  void run() {
    const int stages = mesh_.pp().size() * flags_.schedule.stages_per_rank;
    const tpkit::BackwardOptions options{flags_.microbatches.value_or(stages), flags_.schedule.kind,
                                         flags_.recompute};
    describe(options, stages);
    if (!job_.options.trace.empty()) tpkit::start_profile(mesh_.world());
    tpkit::TensorMap outputs;
    std::vector<float> losses;
    for (Index left = flags_.steps.value_or(0); left > 0; --left) {
      const tpkit::Range rows = next_rows();
      losses.push_back(
          model_.backward(llama_.inputs.slice(rows), llama_.labels.slice(0, rows), options));
      if (!std::isfinite(losses.back())) {
        throw tpkit::Error(text("the loss before step ", trainer_.steps() + 1, " is ",
                                losses.back(),
                                ", so nothing more is saved; try a lower --lr, or --clip"));
      }
      if (losses.size() == 1 && !job_.options.output.empty()) {
        for (const auto& [name, gradient] : trainer_.gradients())
          outputs["grad." + name] = gradient;
      }
      trainer_.step();
      report(losses.back(), rows, losses.size() <= 10 || left == 1);
      const bool due = flags_.save_every && trainer_.steps() % *flags_.save_every == 0;
      if (!flags_.save.empty() && (due || left == 1)) save();
    }
    if (!job_.options.trace.empty()) tpkit::write_profile(mesh_.world(), job_.options.trace);
    outputs["losses"] = tpkit::from_values(losses);
    if (first() && !job_.options.output.empty())
      tpkit::write_safetensors(job_.options.output, outputs);
  }

 private:
  using Index = tpkit::Index;

  bool first() const { return mesh_.world().rank() == 0; }

  void describe(const tpkit::BackwardOptions& options, int stages) const {
    print_shares(mesh_, model_, llama_.labels.size(1), settings_.dtype);
    if (!first()) return;
    if (const int ranks = mesh_.pp().size(); ranks > 1) {
      const tpkit::Timeline timeline(
          tpkit::make_schedule(options.schedule, ranks, stages, options.microbatches));
      constexpr Index widest = 36;
      timeline.duration() <= widest
          ? std::cout << timeline
          : std::cout << text("pipeline idle ", 100 * timeline.idle_fraction(), "%\n");
    }
    const tpkit::TrainerOptions& trainer = settings_.trainer;
    std::cout << text("AdamW from step ", trainer_.steps(), ", learning rate ",
                      trainer.adamw.learning_rate);
    if (trainer.max_gradient_norm) std::cout << text(", clipped to ", *trainer.max_gradient_norm);
    if (trainer.fp8) std::cout << "\nFP8 in the blocks' linears: " << trainer.fp8->recipe;
    std::cout << '\n' << std::flush;
  }

  /// It depends only on the step's number, so a resumed run goes on where the last one stopped.
  tpkit::Range next_rows() const {
    const Index total = llama_.labels.size(0);
    const Index batch = flags_.batch.value_or(total);
    const Index start = trainer_.steps() % ((total + batch - 1) / batch) * batch;
    return {start, std::min(start + batch, total)};
  }

  void report(float loss, tpkit::Range rows, bool always) {
    tokens_ += rows.size() * llama_.labels.size(1);
    if (!first() || (!always && watch_.seconds() < 1)) return;
    const double rate =
        static_cast<double>(std::exchange(tokens_, 0)) / std::exchange(watch_, {}).seconds();
    std::cout << text("step ", trainer_.steps(), "  loss ", std::fixed, std::setprecision(4), loss,
                      "  ", std::llround(rate), " tokens/s\n")
              << std::flush;
  }

  void save() {
    trainer_.save(flags_.save, {{TrainSettings::dtype_key, text(settings_.dtype)}});
    trainer_.export_weights(flags_.save, job_.checkpoint);
    if (first())
      std::cout << text("saved step ", trainer_.steps(), " in ", escaped(flags_.save), '\n')
                << std::flush;
  }

  const Job& job_;
  TrainOptions flags_;
  const LlamaJob& llama_;
  TrainSettings settings_;
  tpkit::Mesh<Comm> mesh_;
  tpkit::Llama<Comm> model_;
  tpkit::Trainer<Comm> trainer_;
  Stopwatch watch_;
  Index tokens_ = 0;
};

}  // namespace cli
