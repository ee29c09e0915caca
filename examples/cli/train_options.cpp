#include "flags.hpp"
#include "train_options.hpp"

namespace cli {

using namespace tpkit;

void add_train_flags(CLI::App& train, TrainOptions& own) {
  constexpr Index many = Index{1} << 30;
  add_count<Index>(train, "--steps", own.steps, 1, many, "How many steps this call takes")
      ->required();
  add_count<Index>(train, "--batch", own.batch, 1, many,
                   "Rows for each step, taken in turn; by default all");
  add_number(train, "--lr", own.learning_rate,
             "The learning rate; by default the snapshot's, or 0.001");
  add_number(train, "--clip", own.clip,
             "The largest norm of the gradients; by default the snapshot's, or no limit");
  add_choice<Precision>(
      train, "--precision", own.precision,
      {{"f32", Precision::f32}, {"bf16", Precision::bf16}, {"fp8", Precision::fp8}},
      "Of the products; by default the snapshot's, or f32");
  add_count<Index>(train, "--microbatches", own.microbatches, 1, 1 << 16,
                   "Parts that a replica takes its rows in; by default one for each stage");
  add_choice<ScheduleChoice>(
      train, "--schedule", own.schedule,
      {{"1f1b", {ScheduleKind::one_f_one_b, 1}},
       {"gpipe", {ScheduleKind::gpipe, 1}},
       {"interleaved", {ScheduleKind::one_f_one_b, 2}}},
      "Of a pipeline; 1f1b by default. interleaved gives each rank two stages");
  train.add_flag("--recompute", own.recompute,
                 "Keep only each block's input, and run it again in the backward");
  CLI::Option* save =
      train.add_option("--save", own.save, "Where to write a snapshot and the weights")
          ->type_name("DIR");
  add_count<Index>(train, "--save-every", own.save_every, 1, many, "Also save after so many steps")
      ->needs(save);
  train.add_option("--resume", own.resume, "Go on from the snapshot in this folder")
      ->type_name("DIR");
}

}  // namespace cli
