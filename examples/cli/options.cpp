#include <array>

#include "tpkit/core/version.hpp"

#include "convert_flags.hpp"
#include "options.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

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
      run.add_flag_function(
          "--cudnn,!--no-cudnn", [&options](std::int64_t count) { options.gpu.cudnn = count > 0; },
          "Require a build with cuDNN's attention, the default where there is one; or turn it "
          "off"),
      run.add_flag("--no-graphs", options.gpu.no_graphs,
                   "Launch each kernel of a decoding step by itself, instead of replaying a graph"),
      run.add_flag("--no-cuda-aware", options.gpu.no_cuda_aware,
                   "With --transport staged, go through host memory even if MPI reads a GPU's")};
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

/// Returns --expert-ranks.
CLI::Option* add_experts(CLI::App& app, ExpertOptions& experts) {
  app.add_option("--experts-over", experts.over,
                 "The axes that a model's experts are spread over, such as sp,tp; tp by default")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("AXES");
  return app
      .add_option_function<std::vector<int>>(
          "--expert-ranks",
          [&experts](const std::vector<int>& ranks) { experts.placement = {ranks}; },
          "Each expert's rank along those axes, such as 0,1,1,0; by default they follow --shares")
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
  add_overwrite(app, options.overwrite);
}

void add_generating(CLI::App& run, GenerateFlags& flags) {
  CLI::Option* generate = add_count<Index>(
      run, "--generate", flags.count, 0, Config::max_size,
      "Decoders: generate so many tokens, greedily unless a flag below says otherwise");
  const std::array settings{
      add_number(run, "--temperature", flags.temperature,
                 "Sample, with the logits divided by this; 0 is greedy"),
      run.add_flag("--sample", flags.sample,
                   "Sample, as the model's generation_config.json says; any filter below does too"),
      add_count<Index>(run, "--top-k", flags.top_k, 0, Config::max_size,
                       "Sample from so many most likely tokens; 0 for all"),
      add_number(run, "--top-p", flags.top_p,
                 "Sample from the most likely tokens that have this much probability"),
      add_number(run, "--min-p", flags.min_p,
                 "Sample from the tokens that are at least this share as likely as the likeliest"),
      add_number(run, "--repetition-penalty", flags.repetition_penalty,
                 "Against ids that a row holds already; 1 is none, and the default is the model's"),
      run.add_flag("--no-generation-config", flags.no_generation_config,
                   "Take only the end ids from the model's generation_config.json"),
      add_count<std::uint64_t>(run, "--seed", flags.seed, 0, UINT64_MAX,
                               "Of the draws, which are the same on every mesh; 0 by default"),
      run.add_flag("--stop", flags.stop, "End each row at one of the model's end ids"),
      run.add_flag("--no-logits", flags.no_logits,
                   "Leave the prompt's logits out of --output, which saves making them")};
  for (CLI::Option* setting : settings) setting->needs(generate);
}

/// Returns --width, --height and --frames, and then --steps.
std::array<CLI::Option*, 4> add_clip(CLI::App& app, ClipOptions& clip) {
  const auto add = [&](const char* flag, Index& target, Index most, const char* help) {
    return add_count<Index>(app, flag, target, 1, most, help);
  };
  return {add("--width", clip.size.width, Config::max_size, "Of the clip, in pixels"),
          add("--height", clip.size.height, Config::max_size, "Of the clip, in pixels"),
          add("--frames", clip.size.frames, Config::max_size,
              "Rounded up to a count that the model makes"),
          add("--steps", clip.steps, 10000, "Calls of the model; 20 by default")};
}

/// What `run` and `sample` share.
void add_running(CLI::App& app, RunOptions& options) {
  add_ranks(app, options, "tp, sp, ring, pp and, for a decoder, dp, such as tp=2,sp=3");
  add_dtype(app, options.dtype);
  add_device(app, options);
  app.add_flag(
      "--offload", options.offload,
      "Keep two blocks on the device, and fetch the others from the files as they are needed");
  app.add_flag("--fp8-wire", options.traffic.fp8_wire,
               "Send activations as FP8 in sp's exchanges and tp's gathers; it changes the answer");
  app.add_flag("--exact", options.traffic.exact,
               "Give the same bits on any mesh, with any batch, and with or without a cache")
      ->excludes("--fp8-wire");
  app.add_flag("--check", options.check, "Also run on one rank, and fail if the answers differ");
  add_reading(app, options.reading);
  add_activations(app, options.reading);
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App& run = *app.add_subcommand("run", "Run a model, split over ranks");
  run.add_option("MODEL", options.model,
                 "A folder or .safetensors file; without it, a small built-in H3");
  CLI::Option* input =
      run.add_option("--input", options.input, "The inputs; without it, seeded ones")
          ->type_name("FILE");
  run.add_option("--output", options.output, "Where to write the outputs, as safetensors")
      ->type_name("FILE");
  add_running(run, options);
  add_experts(run, options.experts);
  add_count<Index>(run, "--tokens", options.tokens, 1, Config::max_size,
                   "How many tokens the seeded inputs have")
      ->excludes(input);
  add_generating(run, options.generate);
  return &run;
}

CLI::App* add_sample(CLI::App& app, RunOptions& options) {
  CLI::App& sample = *app.add_subcommand("sample", "Make the latents of a clip, split over ranks");
  sample.add_option("MODEL", options.model, "A folder or .safetensors file")->required();
  sample
      .add_option("--input", options.input,
                  "The request: prompt_embeds, and optionally keyframes and starting noise")
      ->type_name("FILE")
      ->required();
  sample.add_option("--output", options.output, "Where to write the latents, as safetensors")
      ->type_name("FILE");
  ClipOptions& clip = options.clip.emplace();
  const auto [width, height, frames, steps] = add_clip(sample, clip);
  for (CLI::Option* size : {width, height, frames}) size->required();
  add_count<std::uint64_t>(sample, "--seed", clip.seed, 0, UINT64_MAX,
                           "Of the noise that the request leaves out, on any mesh; 0 by default");
  add_number(sample, "--video-shift", clip.video_shift, "Of the video's noise levels; H3's is 12");
  add_number(sample, "--audio-shift", clip.audio_shift, "Of the audio's noise levels; H3's is 3");
  add_running(sample, options);
  return &sample;
}

CLI::App* add_train(CLI::App& app, RunOptions& options) {
  CLI::App& train = *app.add_subcommand("train", "Train a decoder with AdamW, split over ranks");
  train.add_option("MODEL", options.model, "A folder or .safetensors file")->required();
  train
      .add_option("--input", options.input,
                  "input_ids, and optionally labels, attention_mask, position_ids, sequence_ids")
      ->type_name("FILE")
      ->required();
  add_train_flags(train, options.train.emplace());
  add_ranks(train, options, "dp, fsdp, tp, sp, ring and pp, such as dp=2,tp=2");
  add_experts(train, options.experts);
  train
      .add_option("--output", options.output,
                  "Where to write the losses and the first step's gradients")
      ->type_name("FILE");
  add_device(train, options);
  add_reading(train, options.reading);
  add_activations(train, options.reading);
  return &train;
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
  add_experts(plan, command.experts)->needs(mesh);
  CLI::Option* tokens = add_count<Index>(plan, "--tokens", command.tokens, 1, Config::max_size,
                                         "The sequence's length; 4096 by default");
  add_choice<DeviceKind>(plan, "--device", command.device,
                         {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
                         "Where it would run; cpu by default");
  add_dtype(plan, command.dtype);
  add_choice<DType>(
      plan, "--weights", command.weights,
      {{"bf16", DType::bf16}, {"fp8", DType::e4m3}, {"int8", DType::i8}, {"nvfp4", DType::u8}},
      "Plan as if the blocks' linears were stored so");
  add_number(plan, "--fetch", command.fetch,
             "The weights that each rank can fetch, in GB/s; 10 by default")
      ->needs(plan.add_flag("--offload", command.offload, "Plan for two blocks on the device"));
  const auto [width, height, frames, steps] = add_clip(plan, command.clip);
  width->needs(height, frames)->excludes(tokens);
  for (CLI::Option* option : {height, frames, steps,
                              add_count<Index>(plan, "--prompt-tokens", command.prompt_tokens, 0,
                                               Config::max_size, "Of the clip; 512 by default"),
                              add_count<Index>(plan, "--keyframes", command.keyframes, 0,
                                               Config::max_size, "Of the clip; none by default")})
    option->needs(width);
  add_bytes(plan, "--memory", command.memory, "What each rank has, such as 24GiB");
  add_number(plan, "--tflops", command.teraflops,
             "Each rank's compute rate in TFLOP/s; by default 1, or 400 with cuda");
  add_number(plan, "--link", command.link,
             "What each rank can send, in GB/s; by default 10, or 100 with cuda");
  add_number(plan, "--network", command.network,
             "What each rank can send to other hosts, in GB/s; by default 1, or 25 with cuda")
      ->needs(add_count<int>(plan, "--ranks-per-host", command.ranks_per_host, 1,
                             tpkit::MeshShape::max_ranks, "Then --link holds only inside a host"));
  add_number(plan, "--latency", command.latency, "Microseconds for each exchange; 10 by default");
  plan.add_flag("--exact", command.exact, "Plan for the same bits on any mesh");
  plan.add_flag("--json", command.json, "Print JSON, with every rank and every mesh");
  return &plan;
}

CLI::App* add_doctor(CLI::App& app, RunOptions& options) {
  CLI::App& doctor = *app.add_subcommand(
      "doctor", "Describe the build and the hardware, and check the kernels and collectives there");
  options.doctor = true;
  add_count(doctor, "--ranks", options.ranks, 1, max_threads,
            "Ranks, as threads; by default 3, or one for each GPU; under mpirun its processes");
  add_device(doctor, options);
  return &doctor;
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
  RunOptions sample;
  RunOptions train;
  RunOptions doctor;
  ConvertCommand convert;
  PlanCommand plan;
  const CLI::App* run_app = add_run(app, run);
  const CLI::App* sample_app = add_sample(app, sample);
  const CLI::App* train_app = add_train(app, train);
  const CLI::App* convert_app = add_convert(app, convert);
  const CLI::App* plan_app = add_plan(app, plan);
  const CLI::App* doctor_app = add_doctor(app, doctor);
  try {
    refuse_missing_values(app, argc, argv);
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    return {.help = text(version.what(), '\n')};
  } catch (const CLI::Success&) {
    return {.help = app.help()};
  } catch (const CLI::ParseError& error) {
    throw InvalidArgument(std::string(error.what()) + " (see --help)");
  }
  if (run_app->parsed()) return {.run = run};
  if (sample_app->parsed()) return {.run = sample};
  if (train_app->parsed()) return {.run = train};
  if (doctor_app->parsed()) return {.run = doctor};
  if (convert_app->parsed()) return {.convert = convert};
  if (plan_app->parsed()) return {.plan = plan};
  throw InvalidArgument("name a command: run, sample, train, plan, convert or doctor (see --help)");
}

}  // namespace cli
