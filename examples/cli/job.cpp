#include <algorithm>
#include <iostream>

#include "tpkit/io/facts.hpp"

#include "commands.hpp"
#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

constexpr std::uint64_t seed = 1;

Checkpoint built_in_model(const CheckpointOptions& reading) {
  const Config config = Config::parse(R"({"_class_name": "MiniMaxH3Transformer3DModel",
      "hidden_size": 160, "num_attention_heads": 56, "attention_head_dim": 16, "ffn_dim": 608,
      "num_layers": 2, "num_refiner_layers": 1, "text_dim": 64, "freq_dim": 32,
      "time_embed_hidden_dim": 64, "time_embed_dim": 48, "rope_freq_dim": 2})",
                                      "the built-in config");
  const ModelSummary model = describe_model(WeightSource::shapes(Checkpoint(TensorMap{}, config)));
  return Checkpoint(random_weights(model.statement.schema(), seed), config, reading);
}

void warn(std::ostream& warnings, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) warnings << "warning: " << escaped(line) << '\n';
}

void print_model(const Job& job) {
  const ModelOutline& sizes = job.model.sizes;
  std::cout << job.model.title << (job.options.model.empty() ? " (built in)" : "") << ": "
            << sizes.costs.size() - 2 << " blocks, width " << sizes.hidden << ", " << sizes.heads
            << " heads of " << sizes.head_dim
            << (sizes.causal ? text(" over ", sizes.kv_heads, " KV heads") : "")
            << feed_forward_text(sizes)
            << (sizes.vocabulary > 0 ? text(", vocabulary ", sizes.vocabulary) : "") << '\n';
  for (const std::string& note : job.model.notes) std::cout << note << '\n';
  std::cout.flush();
}

/// Reading the model has refused any that lie among its own.
void report_unread_tensors(const Job& job, std::ostream& warnings) {
  const std::vector<std::string> unread =
      unused_tensors(job.checkpoint, job.model.statement.schema(), job.model.statement.passed_over);
  if (unread.empty()) return;
  warnings << text("warning: the model does not use ", escaped(unread[0]),
                   unread.size() > 1 ? text(" and ", unread.size() - 1, " more tensors") : "",
                   '\n');
}

/// A copy, which stays as it is whatever happens to the file.
TensorMap read_input_file(const std::string& path) {
  TensorMap tensors = read_safetensors(path).tensors;
  for (auto& [name, tensor] : tensors) tensor = host_clone(tensor, tensor.dtype());
  return tensors;
}

const DecoderSpec& decoder_for(const Job& job, const char* work) {
  if (job.model.decoder) return *job.model.decoder;
  throw InvalidArgument(
      text(work, " is for Llama and other decoders, but this is ", job.model.title));
}

void check_inputs(Job& job, std::ostream& warnings, const std::function<CheckedInputs()>& check) {
  try {
    const CheckedInputs checked = check();
    job.tokens = checked.tokens;
    warn(warnings, checked.warnings);
  } catch (const InvalidArgument& error) {
    throw FileError(text(escaped(job.options.input), ": ", error.what()));
  }
}

void read_inputs(Job& job, std::ostream& warnings) {
  const RunOptions& options = job.options;
  if (options.input.empty()) {
    job.tokens = options.tokens.value_or(job.model.sizes.causal ? 37 : 257);
    job.inputs = job.model.seeded_inputs(job.tokens, seed);
    return;
  }
  job.inputs = read_input_file(options.input);
  check_inputs(job, warnings, [&] { return job.model.check_inputs(job.inputs); });
}

void read_request(Job& job, const ClipOptions& clip, std::ostream& warnings) {
  const ClipSummary& clips = clips_of(job.model, "tpkit sample");
  // First the flags alone, whose faults are not the file's.
  clips.check_size(clip.size, 0, 0);
  for (const auto& shift : {clip.video_shift, clip.audio_shift}) flow_sigmas(1, shift.value_or(1));
  job.inputs = read_input_file(job.options.input);
  check_inputs(job, warnings, [&] { return clips.check_request(job.inputs, clip); });
  if (job.options.output.empty() && !job.options.check && job.options.trace.empty())
    warnings << "warning: without --output the latents are not kept\n";
}

void prepare_generating(Job& job, std::ostream& warnings) {
  const GenerateFlags& flags = job.options.generate;
  for (const auto& [flag, share] : {std::pair{"--top-p", flags.top_p}, {"--min-p", flags.min_p}}) {
    if (share > 1)
      throw InvalidArgument(text(flag, ": expected at most 1, got ", share.value_or(0)));
  }
  job.sampling = flags.sampling(job.checkpoint);
  if (flags.seed && job.sampling.temperature == 0)
    warnings << "warning: --seed does nothing, since the choice is greedy; pass --sample\n";
  if (!flags.stop) return;
  job.end = EndIds::read(job.checkpoint);
  if (job.end.ids.empty())
    warnings << "warning: --stop does nothing, since the model's files name no eos_token_id\n";
}

TrainJob read_training(Job& job, const TrainOptions& flags, std::ostream& warnings) {
  const DecoderSpec& spec = decoder_for(job, "tpkit train");
  if (!spec.training_refusal.empty()) throw InvalidArgument(spec.training_refusal);
  const auto check = [&](const Examples& all) { all.inputs().checked_shape(spec, all.labels); };
  TrainJob train = prepare_training(flags, job.options.input, job.checkpoint, check, warnings);
  train.trainer.overwrite = job.options.overwrite;
  if (train.settings.balance_loss > 0 && job.model.sizes.experts.blocks.empty()) {
    throw InvalidArgument(text("--balance-loss is for a mixture of experts, but this ",
                               job.model.title, " has none"));
  }
  if (train.trainer.fp8) train.trainer.fp8->layers = job.model.statement.bulk_layers();
  job.checkpoint = checkpoint_to_train(job.checkpoint, job.model.statement, train.settings);
  return train;
}

Plan make_plan(const RunOptions& options, std::optional<int> processes, const ModelSummary& model) {
  const std::optional<int> ranks = ranks_asked(options, processes);
  if (!options.mesh) {
    const int count = ranks.value_or(std::max(static_cast<int>(options.shares.size()), 1));
    return {MeshShape::automatic(count, model.sizes.heads), options.shares};
  }
  std::vector<std::string> replica_axes;
  if (model.decoder) replica_axes.emplace_back("dp");
  if (options.train) replica_axes.emplace_back("fsdp");
  const MeshShape mesh = given_mesh(*options.mesh, ranks, replica_axes);
  if (!processes && mesh.ranks() > max_threads) {
    throw InvalidArgument(text("the mesh ", mesh, " needs ", mesh.ranks(), " ranks, but at most ",
                               max_threads, " run as threads"));
  }
  return {mesh, options.shares};
}

/// All that decides the answer, but for the plan, which the mesh compares itself.
Facts facts_to_agree_on(const Job& job) {
  const RunOptions& options = job.options;
  Facts facts = facts_of(job.checkpoint);
  if (!options.input.empty()) {
    for (const auto& [name, value] : facts_of(read_safetensors(options.input).tensors))
      facts["the input's " + name] = value;
  }
  if (!options.trace.empty()) facts["--trace"] = "it";
  if (!options.experts.over.empty()) facts["--experts-over"] = comma_list(options.experts.over);
  if (const auto& placement = options.experts.placement)
    facts["--expert-ranks"] = comma_list(placement->ranks);
  if (options.dtype) facts["--dtype"] = text(*options.dtype);
  if (options.tokens) facts["--tokens"] = text(*options.tokens);
  if (options.generate.count) {
    const Sampling& sampling = job.sampling;
    facts["--generate"] = text(*options.generate.count);
    facts["the temperature, top-k, top-p, seed, min-p and repetition penalty"] = text(
        std::setprecision(15), sampling.temperature, ", ", sampling.top_k, ", ", sampling.top_p,
        ", ", sampling.seed, ", ", sampling.min_p, ", ", sampling.repetition_penalty);
    facts["the end ids"] = comma_list(job.end.ids);
  }
  if (const auto& clip = options.clip) {
    facts["--width, --height and --frames"] =
        text(clip->size.width, ", ", clip->size.height, ", ", clip->size.frames);
    facts["--steps"] = text(clip->steps);
    facts["--seed"] = text(clip->seed);
    if (clip->video_shift) facts["--video-shift"] = text(std::setprecision(9), *clip->video_shift);
    if (clip->audio_shift) facts["--audio-shift"] = text(std::setprecision(9), *clip->audio_shift);
  }
  if (job.train) {
    facts.insert(job.train->facts.begin(), job.train->facts.end());
    if (!options.output.empty()) facts["--output"] = "it";
  }
  return facts;
}

}  // namespace

std::optional<int> ranks_asked(const RunOptions& options, std::optional<int> processes) {
  if (processes && options.ranks && options.ranks != processes) {
    throw InvalidArgument(text("--ranks asks for ", *options.ranks,
                               " threads, but the launcher started ", *processes,
                               " processes; leave it out"));
  }
  return processes ? processes : options.ranks;
}

MeshShape given_mesh(const std::string& axes, std::optional<int> ranks,
                     std::vector<std::string> known) {
  MeshShape mesh = MeshShape::parse(axes);
  known.insert(known.end(), {"tp", "sp", "ring"});
  for (const Axis& axis : mesh.axes()) {
    if (axis.name == "pp" || std::ranges::count(known, axis.name) > 0) continue;
    throw InvalidArgument(text("the mesh has an axis ", escaped(axis.name), "; the axes are ",
                               comma_list(known), " and pp",
                               axis.name == "fsdp" ? ", and that one is only for train"
                               : axis.name == "dp"
                                   ? ", and that one is only for train, or to run a decoder"
                                   : ""));
  }
  if (ranks && ranks != mesh.ranks())
    throw InvalidArgument(
        text("the mesh ", mesh, " needs ", mesh.ranks(), " ranks, but there are ", *ranks));
  return mesh;
}

std::string feed_forward_text(const ModelOutline& model) {
  const ExpertsOutline& experts = model.experts;
  if (experts.blocks.empty()) return text(", MLP ", model.features);
  return text(model.features > 0 ? text(", MLP ", model.features) : "", ", ", experts.chosen,
              " of ", experts.count, " experts of ", experts.features);
}

void require_experts_for(const ExpertOptions& flags, const ModelSummary& model) {
  if (!model.sizes.experts.blocks.empty() || (flags.over.empty() && !flags.placement)) return;
  throw InvalidArgument(text(flags.placement ? "--expert-ranks" : "--experts-over",
                             " is for a mixture of experts, but this ", model.title, " has none"));
}

Job prepare(const RunOptions& options, std::optional<int> processes, bool talkative) {
  const Checkpoint checkpoint = options.model.empty() ? built_in_model(options.reading)
                                                      : Checkpoint(options.model, options.reading);
  Job job{options, checkpoint, describe_model(WeightSource(checkpoint))};
  // Held back until all is known to be well, so that an error stands alone.
  std::ostringstream warnings;
  warn(warnings, job.model.warnings);
  report_unread_tensors(job, warnings);
  job.plan = make_plan(options, processes, job.model);
  require_experts_for(options.experts, job.model);
  place_experts(job.plan, job.model.sizes.experts.count, options.experts);  // Checks the flags.
  if (options.train) {
    job.train = read_training(job, *options.train, warnings);
  } else if (options.clip) {
    read_request(job, *options.clip, warnings);
  } else {
    if (options.generate.count) decoder_for(job, "--generate");
    read_inputs(job, warnings);
    if (options.generate.count) prepare_generating(job, warnings);
  }
  if (processes) job.facts = facts_to_agree_on(job);
  if (talkative) {
    job.lock = prepare_outputs(job, warnings);
    std::cerr << warnings.str();
    print_model(job);
  }
  return job;
}

}  // namespace cli
