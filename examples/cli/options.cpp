#include <array>
#include <cstring>
#include <functional>
#include <map>

#include <CLI/CLI.hpp>

#include "tpkit/core/version.hpp"

#include "options.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// An option that takes one of some words.
template <class Value, class Target>
CLI::Option* add_choice(CLI::App& app, const std::string& flag, Target& target,
                        const std::vector<std::pair<std::string, Value>>& choices,
                        const std::string& help) {
  std::string words;
  for (const auto& [word, value] : choices) words += (words.empty() ? "" : "|") + word;
  const auto store = [=, &target](std::string word) {
    std::ranges::replace(word, '_', '-');
    const auto found = std::ranges::find(choices, word, &std::pair<std::string, Value>::first);
    if (found == choices.end())
      throw CLI::ValidationError(flag, "expected " + words + ", got " + word);
    target = found->second;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name(words);
}

template <class Number>
CLI::Option* add_count(CLI::App& app, const std::string& flag, std::optional<Number>& target,
                       Number least, Number most, const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size() || value < least || value > most) {
      throw CLI::ValidationError(flag, "expected a whole number from " + std::to_string(least) +
                                           " to " + std::to_string(most) + ", got " + text);
    }
    target = value;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("N");
}

CLI::Option* add_number(CLI::App& app, const std::string& flag, std::optional<double>& target,
                        const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size() || !(value >= 0 && value < 1e38)) {
      throw CLI::ValidationError(flag,
                                 "expected a finite number that is not negative, got " + text);
    }
    target = value;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("X");
}

CLI::Option* add_bytes(CLI::App& app, const std::string& flag, std::optional<double>& target,
                       const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    const std::map<std::string, double> units{{"B", 1},        {"KB", 1e3},     {"MB", 1e6},
                                              {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10},
                                              {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
    double value = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
    const auto unit = units.find(end + std::strspn(end, " "));
    if (unit == units.end() || !(value > 0 && value * unit->second < 0x1p62)) {
      throw CLI::ValidationError(flag, "expected a size such as 24GiB or 500MB, got " + text);
    }
    target = value * unit->second;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("SIZE");
}

std::vector<std::pair<std::string, Dialect>> dialects() {
  std::vector<std::pair<std::string, Dialect>> choices;
  for (const std::string_view name : dialect_names)
    choices.emplace_back(name, static_cast<Dialect>(choices.size()));
  choices.emplace_back("comfyui", Dialect::comfy);
  return choices;
}

void add_reading(CLI::App& app, CheckpointOptions& options) {
  add_choice(app, "--from-dialect", options.dialect, dialects(),
             "Who wrote the NVFP4 layers, if the files do not say");
}

void add_device(CLI::App& run, RunOptions& options) {
  add_choice<DeviceKind>(run, "--device", options.device,
                         {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
                         "Where to run; with cuda each rank takes a GPU");
  const std::array for_gpus{
      add_choice<Transport>(run, "--transport", options.gpu.transport,
                            {{"nccl", Transport::nccl},
                             {"nccl-native", Transport::nccl_native},
                             {"staged", Transport::staged}},
                            "Between GPUs: NCCL (the default), with its own collectives for even "
                            "shares, or through MPI or threads, which lets ranks share a GPU"),
      run.add_option("--rendezvous", options.gpu.rendezvous,
                     "Start NCCL without MPI, from RANK, WORLD_SIZE, LOCAL_RANK and this new file")
          ->type_name("FILE"),
      run.add_flag("--cudnn", options.gpu.cudnn, "Use cuDNN's attention where it applies")};
  run.callback([&options, for_gpus] {
    for (const CLI::Option* option : for_gpus) {
      if (*option && options.device != DeviceKind::cuda) {
        throw CLI::ValidationError(option->get_name(), "needs --device cuda");
      }
    }
  });
}

void add_dtype(CLI::App& app, std::optional<DType>& dtype) {
  add_choice<DType>(app, "--dtype", dtype,
                    {{"f32", DType::f32}, {"bf16", DType::bf16}, {"f16", DType::f16}},
                    "The activations' type; by default f32 on the CPU and bf16 on GPUs");
}

CLI::Option* add_shares(CLI::App& app, std::vector<double>& shares) {
  return app
      .add_option("--shares", shares, "Each rank's weight, such as 2,1,1, for unequal devices")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
}

void add_ranks(CLI::App& app, RunOptions& options, const std::string& axes) {
  app.add_option("--trace", options.trace, "Where to write what each rank did when, for Perfetto")
      ->type_name("FILE");
  app.add_option("--mesh", options.mesh, "Sizes of the axes " + axes)->type_name("AXES");
  add_count(app, "--ranks", options.ranks, 1, max_threads,
            "Ranks, as threads; under mpirun they are its processes");
  add_shares(app, options.shares);
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App& run =
      *app.add_subcommand("run", "Run a MiniMax-H3 or Llama checkpoint, split over ranks");
  run.add_option("MODEL", options.model,
                 "A folder or .safetensors file; without it, a small built-in H3");
  CLI::Option* input =
      run.add_option("--input", options.input, "The inputs; without it, seeded ones")
          ->type_name("FILE");
  run.add_option("--output", options.output, "Where to write the outputs, as safetensors")
      ->type_name("FILE");
  add_ranks(run, options, "tp, sp, ring and pp, such as tp=2,sp=3");
  add_dtype(run, options.dtype);
  add_device(run, options);
  add_count<Index>(run, "--tokens", options.tokens, 1, Config::max_size,
                   "How many tokens the seeded inputs have")
      ->excludes(input);
  add_count<Index>(run, "--generate", options.generate, 0, Config::max_size,
                   "Llama: also generate so many tokens, greedily");
  run.add_flag("--fp8-wire", options.traffic.fp8_wire,
               "Send activations as FP8 in sp's exchanges and tp's gathers; it changes the answer");
  run.add_flag("--check", options.check, "Also run on one rank, and fail if the answers differ");
  add_choice<QkvOrder>(run, "--qkv-order", options.qkv_order,
                       {{"comfy", QkvOrder::stacked},
                        {"original", QkvOrder::interleaved},
                        {"stacked", QkvOrder::stacked},
                        {"interleaved", QkvOrder::interleaved}},
                       "H3: the rows of qkv_proj, stacked as ComfyUI has them (the default) or "
                       "interleaved by head as in the original release");
  add_reading(run, options.reading);
  add_choice<ActivationPrecision>(
      run, "--activations", options.reading.activations,
      {{"as-stored", ActivationPrecision::as_stored},
       {"full", ActivationPrecision::full},
       {"quantized", ActivationPrecision::quantized}},
      "Whether quantised layers also quantise their input; by default as the checkpoint says");
  return &run;
}

CLI::App* add_train(CLI::App& app, RunOptions& options) {
  CLI::App& train = *app.add_subcommand("train", "Train a Llama with AdamW, split over ranks");
  TrainOptions& own = options.train.emplace();
  constexpr Index many = Index{1} << 30;
  train.add_option("MODEL", options.model, "A folder or .safetensors file")->required();
  train
      .add_option("--input", options.input,
                  "input_ids, labels and, if there is padding, attention_mask")
      ->type_name("FILE")
      ->required();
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
  add_ranks(train, options, "dp, fsdp, tp, sp, ring and pp, such as dp=2,tp=2");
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
  train
      .add_option("--output", options.output,
                  "Where to write the losses and the first step's gradients")
      ->type_name("FILE");
  add_device(train, options);
  return &train;
}

CLI::App* add_convert(CLI::App& app, ConvertCommand& command) {
  CLI::App& convert =
      *app.add_subcommand("convert", "Quantise or dequantise a checkpoint of any model");
  ConvertOptions& options = command.converting;
  convert.add_option("IN", command.input, "A folder or .safetensors file")->required();
  convert.add_option("OUT", command.output, "The .safetensors file to write")->required();
  add_choice<WeightFormat>(convert, "--to", options.to,
                           {{"nvfp4", WeightFormat::nvfp4},
                            {"fp8", WeightFormat::fp8},
                            {"bf16", WeightFormat::bf16},
                            {"f32", WeightFormat::f32}},
                           "The weights' new format")
      ->required();
  add_choice(convert, "--dialect", options.dialect, dialects(),
             "Whose conventions to write; comfy by default");
  convert
      .add_option("--keep", options.keep,
                  "Also leave unquantised the layers whose name contains one of these")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
  add_reading(convert, command.reading);
  return &convert;
}

CLI::App* add_plan(CLI::App& app, PlanCommand& command) {
  CLI::App& plan = *app.add_subcommand(
      "plan", "Show what each rank would hold and send, and rank the meshes, without running");
  plan.add_option(
          "MODEL", command.model,
          "A folder, .safetensors file or config.json, or h3 for the released 33B MiniMax-H3")
      ->required();
  add_count(plan, "--ranks", command.ranks, 1, 1 << 14, "How many ranks there are");
  CLI::Option* mesh =
      plan.add_option("--mesh", command.mesh,
                      "Sizes of the axes tp, sp, ring and pp; without it, all meshes are ranked")
          ->type_name("AXES");
  add_shares(plan, command.shares)->needs(mesh);
  add_count<Index>(plan, "--tokens", command.tokens, 1, Config::max_size,
                   "The sequence's length; 4096 by default");
  add_choice<DeviceKind>(plan, "--device", command.device,
                         {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
                         "Where it would run; cpu by default");
  add_dtype(plan, command.dtype);
  add_bytes(plan, "--memory", command.memory, "What each rank has, such as 24GiB");
  add_number(plan, "--tflops", command.teraflops,
             "Each rank's compute rate in TFLOP/s; by default 1, or 400 with cuda");
  add_number(plan, "--link", command.link,
             "What each rank can send, in GB/s; by default 10, or 100 with cuda");
  add_number(plan, "--latency", command.latency, "Microseconds for each exchange; 10 by default");
  plan.add_flag("--json", command.json, "Print JSON, with every rank and every mesh");
  return &plan;
}

/// An empty argument is a shell variable that was not set, and must not pass for one left out.
void refuse_empty(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    if (*argv[i] == '\0')
      throw InvalidArgument(text("the argument after ", escaped(argv[i - 1]), " is empty"));
  }
}

}  // namespace

Arguments parse_arguments(int argc, char** argv) {
  refuse_empty(argc, argv);
  CLI::App app("Splits transformers over any number of ranks.", "tpkit");
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", text("tpkit ", TPKIT_VERSION_MAJOR, '.', TPKIT_VERSION_MINOR,
                                         '.', TPKIT_VERSION_PATCH));
  RunOptions run;
  RunOptions train;
  ConvertCommand convert;
  PlanCommand plan;
  const CLI::App* run_app = add_run(app, run);
  const CLI::App* train_app = add_train(app, train);
  const CLI::App* convert_app = add_convert(app, convert);
  const CLI::App* plan_app = add_plan(app, plan);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    return {.help = text(version.what(), '\n')};
  } catch (const CLI::Success&) {
    return {.help = app.help()};
  } catch (const CLI::ParseError& error) {
    throw InvalidArgument(std::string(error.what()) + " (see --help)");
  }
  if (run_app->parsed()) return {.run = run};
  if (train_app->parsed()) return {.run = train};
  if (convert_app->parsed()) return {.convert = convert};
  if (plan_app->parsed()) return {.plan = plan};
  throw InvalidArgument("name a command: run, train, plan or convert (see --help)");
}

}  // namespace cli
