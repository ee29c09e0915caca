#include <limits>
#include <memory>
#include <span>

#include "flags.hpp"
#include "train_options.hpp"

namespace cli {
namespace {

using namespace tpkit;

constexpr Index most_steps = Index{1} << 30;
constexpr const char* settings_group = "Settings, which a resumed run keeps unless given";

void add_optimiser_settings(CLI::App& app, TrainSettings& settings) {
  add_number(app, "--lr", settings.adamw.learning_rate,
             "The learning rate; by default 2e-5, or 0.001 for an adapter");
  add_count<Index>(app, "--total-steps", settings.rates.total_steps, 1, Index{1} << 53,
                   "The step at which the run and its decay end; by default the last of --steps");
  add_count<Index>(app, "--warmup", settings.rates.warmup, 0, most_steps,
                   "Steps over which the learning rate rises from 0");
  add_choice<RateDecay>(app, "--lr-decay", settings.rates.decay,
                        {{"constant", RateDecay::constant},
                         {"linear", RateDecay::linear},
                         {"cosine", RateDecay::cosine}},
                        "How the learning rate falls after the warm-up; constant by default");
  add_number(app, "--final-lr-fraction", settings.rates.final_fraction,
             "The fraction of --lr at which the decay ends; 0 by default");
  add_number(app, "--beta1", settings.adamw.beta1, "AdamW's; 0.9 by default");
  add_number(app, "--beta2", settings.adamw.beta2, "AdamW's; 0.999 by default");
  add_number(app, "--epsilon", settings.adamw.epsilon, "AdamW's; 1e-8 by default");
  add_number(app, "--weight-decay", settings.adamw.weight_decay, "AdamW's; 0.01 by default");
  add_choice<bool>(app, "--weight-decay-on", settings.decay_vectors,
                   {{"all", true}, {"matrices", false}},
                   "all by default; matrices spares the norms and biases");
  add_number(app, "--clip", settings.clip,
             "The largest norm of the gradients; by default no limit");
  app.add_option("--freeze", settings.freeze,
                 "Leave alone the tensors that match one of these, such as '*.embed_tokens.*'")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
}

void add_adapter_settings(CLI::App& app, TrainSettings& settings) {
  add_count<Index>(
      app, "--lora-rank", settings.lora_rank, 1, 1 << 16,
      "Train a new adapter of this rank, and freeze the rest; 8 if only the next flags are given");
  add_number(app, "--lora-alpha", settings.lora_alpha,
             "The new adapter is scaled by this over its rank; by default its rank");
  add_number(
      app, "--lora-dropout", settings.lora_dropout,
      "The probability of dropping each input of the trained adapter; by default its own, or 0");
  app.add_option(
         "--lora-targets", settings.lora_targets,
         "The layers of the new adapter, such as q_proj,v_proj; by default all in the blocks")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
}

void add_settings(CLI::App& app, TrainSettings& settings) {
  add_count<Index>(app, "--batch", settings.batch, 1, most_steps,
                   "Rows for each step; by default all");
  add_count<Index>(app, "--shuffle", settings.shuffle, 0, std::numeric_limits<Index>::max(),
                   "Take the rows in a new order each epoch; by default they come in turn")
      ->type_name("SEED");
  add_optimiser_settings(app, settings);
  add_adapter_settings(app, settings);
  add_number(app, "--balance-loss", settings.balance_loss,
             "Add the experts' load-balancing loss with this weight, such as 0.001; by default as "
             "the config says");
  add_choice<Precision>(
      app, "--precision", settings.precision,
      {{"f32", Precision::f32}, {"bf16", Precision::bf16}, {"fp8", Precision::fp8}},
      "Of the products; f32 by default");
  add_count<Index>(
      app, "--microbatches", settings.microbatches, 1, 1 << 16,
      "The fewest parts that a replica takes its rows in; by default one for each stage");
  add_count<Index>(app, "--microbatch-tokens", settings.microbatch_tokens, 1, most_steps,
                   "Take more parts if they would average more tokens on a rank; 2048 by default, "
                   "or with --exact 512 in all");
  add_choice<ScheduleChoice>(
      app, "--schedule", settings.schedule,
      {{"1f1b", {ScheduleKind::one_f_one_b, 1}},
       {"gpipe", {ScheduleKind::gpipe, 1}},
       {"interleaved", {ScheduleKind::one_f_one_b, 2}}},
      "Of a pipeline; 1f1b by default. interleaved gives each rank two stages");
  app.add_flag("--recompute", settings.recompute,
               "Keep only each block's input, and run it again in the backward");
  app.add_flag("--exact", settings.exact,
               "Give the same losses and weights, to the bit, on any mesh");
  add_count<Index>(app, "--save-every", settings.save_every, 1, most_steps,
                   "Also save after so many steps");
  add_count<Index>(app, "--validate-every", settings.validate_every, 1, most_steps,
                   "Also validate after so many steps");
  app.add_flag("--keep-best", settings.keep_best,
               "Keep the weights with the lowest validation loss, in the subfolder best of --save");
}

/// Adds the settings' flags so that parsing checks their values, but stores them as text. Returns
/// their names, without the dashes.
std::vector<std::string> add_settings_as_text(CLI::App& app, SettingFlags& flags) {
  const auto parsed = std::make_shared<TrainSettings>();
  const std::size_t others = app.get_options().size();
  add_settings(app, *parsed);
  const std::vector<CLI::Option*> options = app.get_options({});
  std::vector<std::string> names;
  for (CLI::Option* option : std::span(options).subspan(others)) {
    // Capturing `parsed` keeps it alive for as long as the options that write to it.
    option->group(settings_group)->each([&flags, option, parsed](const std::string& value) {
      std::string& list = flags[option->get_name()];
      list += (list.empty() ? "" : ",") + value;
    });
    names.push_back(option->get_single_name());
  }
  return names;
}

}  // namespace

void add_train_flags(CLI::App& train, TrainOptions& own) {
  add_count<Index>(train, "--steps", own.steps, 1, most_steps,
                   "How many steps this call takes; by default all up to --total-steps");
  add_count<Index>(train, "--epochs", own.epochs, 1, most_steps,
                   "Sets --total-steps to the step that completes so many passes over the input");
  CLI::Option* validation =
      train
          .add_option("--validation", own.validation, "Like --input; its loss is shown at the end")
          ->type_name("FILE");
  train.add_option("--log", own.log, "Where to write a line of JSON for each step")
      ->type_name("FILE");
  CLI::Option* save = train
                          .add_option("--save", own.save,
                                      "Where to write a snapshot and the weights, also when "
                                      "stopped by a signal or by output that cannot be written")
                          ->type_name("DIR");
  CLI::Option* resume =
      train.add_option("--resume", own.resume, "Go on from the snapshot in this folder")
          ->type_name("DIR");
  const std::vector<std::string> settings = add_settings_as_text(train, own.settings);
  train.get_option("--epochs")->excludes(train.get_option("--total-steps"));
  train.get_option("--save-every")->needs(save);
  train.get_option("--validate-every")->needs(validation);
  train.get_option("--keep-best")->needs(save)->needs(validation);
  train
      .add_option("--forget", own.forget,
                  "Settings of the snapshot that go back to their defaults, such as clip,shuffle")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(settings).description(""))
      ->needs(resume)
      ->type_name("LIST");
}

TrainSettings parse_settings(const SettingFlags& flags) {
  TrainSettings settings;
  CLI::App app;
  add_settings(app, settings);
  std::vector<std::string> arguments;
  for (const auto& [flag, value] : flags) arguments.emplace_back(flag).append("=").append(value);
  try {
    app.parse(arguments);
  } catch (const CLI::ParseError& error) {
    // The command line has been checked already.
    throw InvalidArgument(std::string("a setting of the snapshot is wrong: ") + error.what());
  }
  return settings;
}

}  // namespace cli
