#include <cmath>
#include <csignal>
#include <iostream>
#include <map>

#include "tpkit/pipeline/timeline.hpp"

#include "train_report.hpp"

namespace cli {
namespace {

using namespace tpkit;

void describe_pipeline(const TrainSettings& settings, int ranks) {
  const Timeline timeline(make_schedule(settings.schedule.kind, ranks, settings.stages(ranks),
                                        settings.microbatches_on(ranks)));
  constexpr Index widest = 36;
  timeline.duration() <= widest
      ? std::cout << timeline
      : std::cout << text("pipeline idle ", 100 * timeline.idle_fraction(), "%\n");
}

void describe_optimiser(const TrainerOptions& trainer, Index steps) {
  const RateSchedule& rates = trainer.rates;
  std::cout << text("AdamW from step ", steps, ", learning rate ", trainer.adamw.learning_rate);
  if (rates.warmup > 0) std::cout << text(", warm-up to step ", rates.warmup);
  if (rates.decay != RateDecay::constant) {
    std::cout << text(", ", rate_decay_names[static_cast<std::size_t>(rates.decay)],
                      " decay to step ", rates.total_steps);
  }
  if (trainer.max_gradient_norm) std::cout << text(", clipped to ", *trainer.max_gradient_norm);
  if (trainer.fp8) std::cout << "\nFP8 in the blocks' linears: " << trainer.fp8->recipe;
  std::cout << '\n';
}

}  // namespace

TrainReport::TrainReport(const TrainJob& job, int pipeline_ranks, Index steps)
    : job_(job), first_step_(steps + 1) {
  if (!job.options.log.empty())
    log_.emplace(job.options.log, steps, job.last_loss, job.trainer.overwrite);
  if (job.options.save.empty())
    std::cout << "nothing that this run learns will be kept; pass --save DIR to keep it\n";
  if (job.settings.exact) {
    std::cout << text(
        "exact: replicas and pipeline stages share microbatches of about ",
        job.settings.microbatch_tokens.value_or(BackwardOptions::exact_microbatch_tokens),
        " tokens; if some are idle, lower --microbatch-tokens\n");
  } else if (pipeline_ranks > 1) {
    describe_pipeline(job.settings, pipeline_ranks);
  }
  describe_optimiser(job.trainer, steps);
  if (!job.settings.freeze.empty())
    std::cout << text("frozen: ", escaped(comma_list(job.settings.freeze)), '\n');
  const Index rows = job.input.examples.rows();
  std::cout << text(std::min(job.batch, rows), " of ", rows, " rows in a step",
                    job.settings.shuffle ? text(", shuffled by seed ", *job.settings.shuffle) : "",
                    ", from row ", job.start.row, " of epoch ", job.start.epoch + 1, '\n');
  if (steps == job.last_step) std::cout << "the run is complete; --steps N takes it further\n";
  std::cout.flush();
}

void TrainReport::step(const LogEntry& entry, Index counted_labels) {
  if (log_) log_->write(entry);
  if (counted_labels == 0) {
    std::cerr << text("warning: no label counts in step ", entry.step,
                      ", so its loss and gradients are 0\n");
  }
  const auto fixed = [](double loss) { return text(std::fixed, std::setprecision(4), loss); };
  if (entry.step < first_step_ + 10 || entry.step == job_.last_step || entry.validation_loss ||
      since_line_.seconds() >= 1) {
    since_line_ = {};
    std::cout << text("step ", entry.step, "  loss ", fixed(entry.loss), "  ",
                      std::llround(entry.tokens_per_second), " tokens/s",
                      entry.validation_loss ? "  validation loss " + fixed(*entry.validation_loss)
                                            : "",
                      '\n')
              << std::flush;
  }
  if (const double loss = entry.validation_loss.value_or(0); !std::isfinite(loss))
    throw NotFiniteError(text("the validation loss after step ", entry.step, " is ", loss));
}

void TrainReport::saved(Index steps) const {
  std::cout << text("saved step ", steps, " in ", escaped(job_.options.save), '\n') << std::flush;
}

void TrainReport::kept_best(Index steps) const {
  std::cout << text("kept step ", steps, " in ", escaped(best_folder(job_.options.save)), '\n')
            << std::flush;
}

void TrainReport::stopped(Index steps, int signal) const {
  const std::map<int, const char*> names{{SIGINT, "Ctrl-C"},
                                         {SIGTERM, "SIGTERM"},
                                         {SIGUSR1, "SIGUSR1"},
                                         {SIGHUP, "SIGHUP"},
                                         {SIGPIPE, "SIGPIPE"}};
  const char* name = names.contains(signal) ? names.at(signal) : "an error";
  std::cout << text("stopped by ", name, " after step ", steps, " of ", job_.last_step,
                    "; go on with --resume ", escaped(job_.options.save), '\n')
            << std::flush;
}

}  // namespace cli
