#include <algorithm>

#include <nlohmann/json.hpp>

#include "terminal.hpp"
#include "train_job.hpp"

// A snapshot's header holds the trainer's settings, whichever program wrote it. The command's other
// settings are notes named after their flags.

namespace cli {
namespace {

using namespace tpkit;

constexpr const char* dtype_note = "dtype";
constexpr const char* input_note = "input";
constexpr const char* loss_note = "loss";

std::string exactly(double value) { return nlohmann::json(value).dump(); }

std::string note_of(const SnapshotHeader& header, const std::string& name) {
  return header.notes.contains(name) ? header.notes.at(name) : "";
}

/// The settings that a header has its own place for. Those that are not set are empty.
SettingFlags trainer_flags(const SnapshotHeader& header) {
  const RateSchedule& rates = header.rates;
  const bool narrow = note_of(header, dtype_note) == "bf16";
  return {{"--lr", exactly(header.adamw.learning_rate)},
          {"--beta1", exactly(header.adamw.beta1)},
          {"--beta2", exactly(header.adamw.beta2)},
          {"--epsilon", exactly(header.adamw.epsilon)},
          {"--weight-decay", exactly(header.adamw.weight_decay)},
          {"--weight-decay-on", header.decay_vectors ? "all" : "matrices"},
          {"--clip", header.max_gradient_norm ? exactly(*header.max_gradient_norm) : ""},
          {"--warmup", text(rates.warmup)},
          {"--lr-decay", text(rate_decay_names[static_cast<std::size_t>(rates.decay)])},
          {"--total-steps", rates.total_steps > 0 ? text(rates.total_steps) : ""},
          {"--final-lr-fraction", exactly(rates.final_fraction)},
          {"--precision", header.fp8 ? "fp8" : (narrow ? "bf16" : "f32")}};
}

/// The flags that were given, and where they are silent the snapshot's.
SettingFlags merged_flags(const TrainOptions& options, const SnapshotHeader& saved) {
  if (options.resume.empty()) return options.settings;
  SettingFlags kept = trainer_flags(saved);
  // Such a run began before the config could ask for that loss.
  if (!saved.config) kept["--balance-loss"] = "0";
  for (const auto& [name, value] : saved.notes) {
    if (name.starts_with("--")) kept[name] = value;
  }
  SettingFlags flags = options.settings;
  for (const auto& [flag, value] : kept) {
    if (!value.empty() && std::ranges::count(options.forget, flag.substr(2)) == 0)
      flags.try_emplace(flag, value);
  }
  return flags;
}

Index steps_for(const TrainJob& job, Index rows) { return (rows + job.batch - 1) / job.batch; }

/// The step that completes the job's epochs, when `done` steps have brought it to its `start`.
Index end_of_epochs(const TrainJob& job, Index done, Index epochs) {
  if (epochs <= job.start.epoch) return done;
  const Index rows = job.input.examples.rows();
  return done + steps_for(job, rows - job.start.row) +
         (epochs - job.start.epoch - 1) * steps_for(job, rows);
}

/// Decides where this call and the whole run end.
void settle_length(TrainJob& job, Index done, std::ostream& warnings) {
  RateSchedule& rates = job.settings.rates;
  if (job.options.epochs) rates.total_steps = end_of_epochs(job, done, *job.options.epochs);
  if (!job.options.steps && rates.total_steps == 0)
    throw InvalidArgument("--steps is required, or else --total-steps or --epochs (see --help)");
  job.last_step = job.options.steps ? done + *job.options.steps : std::max(done, rates.total_steps);
  if (job.last_step <= rates.total_steps) return;

  // A decay that is under way keeps its end, so that resuming never bends its curve.
  const bool was_decaying =
      job.snapshot && job.snapshot->header().rates.decay != RateDecay::constant;
  const bool fixed = job.options.epochs || job.options.settings.contains("--total-steps") ||
                     (was_decaying && rates.total_steps > 0);
  if (!fixed) {
    rates.total_steps = job.last_step;
  } else if (rates.decay != RateDecay::constant && job.last_step > done) {
    warnings << text("warning: the decay ends at step ", rates.total_steps,
                     ", and later steps have the learning rate ",
                     rates.final_fraction * job.settings.adamw.learning_rate,
                     "; --total-steps moves its end\n");
  }
}

TrainerOptions trainer_options(const TrainSettings& settings, const SnapshotHeader& saved) {
  TrainerOptions options{.adamw = settings.adamw,
                         .max_gradient_norm = settings.clip,
                         .rates = settings.rates,
                         .decay_vectors = settings.decay_vectors,
                         .frozen = names_matching(settings.freeze)};
  if (settings.precision == Precision::fp8)
    options.fp8 = {.recipe = saved.fp8.value_or(Fp8Recipe{})};
  options.check();
  return options;
}

DataPosition start_in_data(const TrainJob& job, const SnapshotHeader& saved,
                           std::ostream& warnings) {
  if (!saved.position) {  // As if all steps so far had had this batch size.
    const Index per_epoch = steps_for(job, job.input.examples.rows());
    return {saved.steps / per_epoch, saved.steps % per_epoch * job.batch};
  }
  const std::string trained_on = note_of(saved, input_note);
  if (!trained_on.empty() && trained_on != job.input.checksum) {
    warnings << text("warning: the input is another one than the snapshot's (", job.input.checksum,
                     ", not ", escaped(trained_on), "), so it is taken from its start\n");
    return {};
  }
  const std::string seed = job.settings.shuffle ? text(*job.settings.shuffle) : "";
  if (saved.position->row > 0 && seed != note_of(saved, "--shuffle")) {
    warnings << "warning: --shuffle changes within an epoch, which will therefore repeat some "
                "rows and miss others\n";
  }
  return *saved.position;
}

Metadata notes_to_save(const TrainJob& job, SettingFlags flags) {
  for (const auto& [flag, value] : trainer_flags({})) flags.erase(flag);
  flags[dtype_note] = text(job.dtype);
  flags[input_note] = job.input.checksum;
  return flags;
}

Facts facts_of_training(const TrainJob& job) {
  Facts facts = job.options.settings;
  if (job.snapshot) facts.merge(facts_of(*job.snapshot));
  if (job.options.steps) facts["--steps"] = text(*job.options.steps);
  if (job.options.epochs) facts["--epochs"] = text(*job.options.epochs);
  if (job.validation) facts["--validation"] = job.validation->checksum;
  if (!job.options.save.empty()) facts["--save"] = "it";
  if (!job.options.forget.empty()) facts["--forget"] = comma_list(job.options.forget);
  return facts;
}

bool starts_adapter(const TrainSettings& settings, const Checkpoint& checkpoint) {
  return settings.lora_rank || settings.lora_alpha || !settings.lora_targets.empty() ||
         (settings.lora_dropout && checkpoint.adapters().empty());
}

}  // namespace

Metadata TrainJob::notes_after(std::optional<double> loss) const {
  Metadata all = notes;
  if (loss) all[loss_note] = exactly(*loss);
  return all;
}

FineTuningOptions TrainJob::loop_options(int pipeline_ranks) const {
  FineTuningOptions loop{.last_step = last_step,
                         .batch = batch,
                         .shuffle = settings.shuffle,
                         .start = start,
                         .backward = {settings.microbatches_on(pipeline_ranks),
                                      settings.schedule.kind, settings.recompute},
                         .validate_every = settings.validate_every,
                         .save = options.save,
                         .save_every = settings.save_every,
                         .keep_best = settings.keep_best && validation && !options.save.empty()};
  loop.backward.microbatch_tokens = settings.microbatch_tokens;
  if (settings.balance_loss)
    loop.backward.balance_loss = static_cast<float>(*settings.balance_loss);
  if (validation) loop.validation = validation->examples;
  return loop;
}

TrainJob prepare_training(const TrainOptions& options, const std::string& input,
                          const Checkpoint& checkpoint, const CheckExamples& check,
                          std::ostream& warnings) {
  TrainJob job{.options = options, .input = read_data_file(input, check, warnings)};
  if (!options.validation.empty())
    job.validation = read_data_file(options.validation, check, warnings);
  if (!options.resume.empty()) job.snapshot.emplace(options.resume);
  const SnapshotHeader saved = job.snapshot ? job.snapshot->header() : SnapshotHeader{};

  const SettingFlags flags = merged_flags(options, saved);
  job.settings = parse_settings(flags);
  // AdamW's usual rate suits an adapter, which starts from nothing, but ruins pretrained weights.
  if (!flags.contains("--lr") && checkpoint.adapters().empty() &&
      !starts_adapter(job.settings, checkpoint))
    job.settings.adamw.learning_rate = 2e-5;
  job.first_step = saved.steps;
  if (const auto loss = nlohmann::json::parse(note_of(saved, loss_note), nullptr, false);
      loss.is_number())
    job.last_loss = loss.get<double>();
  job.batch = job.settings.batch.value_or(job.input.examples.rows());
  job.start = start_in_data(job, saved, warnings);
  settle_length(job, saved.steps, warnings);
  job.dtype = job.settings.precision == Precision::f32 ? DType::f32 : DType::bf16;
  job.trainer = trainer_options(job.settings, saved);
  if ((job.settings.validate_every || job.settings.keep_best) && !job.validation)
    warnings << "warning: the snapshot's run was validated, but this call has no --validation\n";

  job.notes = notes_to_save(job, flags);
  job.facts = facts_of_training(job);
  return job;
}

Checkpoint checkpoint_to_train(const Checkpoint& checkpoint, const Statement& statement,
                               const TrainSettings& settings) {
  if (starts_adapter(settings, checkpoint)) {
    return checkpoint.with(
        new_adapter(statement, {.rank = settings.lora_rank.value_or(NewAdapterOptions{}.rank),
                                .alpha = settings.lora_alpha,
                                .targets = settings.lora_targets,
                                .dropout = static_cast<float>(settings.lora_dropout.value_or(0))}));
  }
  if (settings.lora_dropout)
    return checkpoint.with_dropout(static_cast<float>(*settings.lora_dropout));
  for (const StatedWeight& weight : statement.weights) {
    const bool quantized =
        weight.stored && size_of(*weight.stored) == 1 &&
        statement.linears.contains(weight.name.substr(0, weight.name.rfind('.')));
    if (quantized && checkpoint.adapters().empty()) {
      throw InvalidArgument(text(escaped(weight.name),
                                 " is quantised and has no gradient; train an adapter with "
                                 "--lora-rank, or convert the checkpoint to bf16 or f32"));
    }
  }
  return checkpoint;
}

}  // namespace cli
