#include <functional>
#include <iostream>

#include "tpkit/io/facts.hpp"

#include "job.hpp"
#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

constexpr std::uint64_t seed = 1;

Checkpoint built_in_model() {
  const H3Config config{.hidden = 160,
                        .heads = 56,
                        .head_dim = 16,
                        .ffn = 608,
                        .layers = 2,
                        .refiner_layers = 1,
                        .text_width = 64,
                        .time_frequencies = 32,
                        .time_hidden = 64,
                        .time_width = 48};
  return Checkpoint(random_weights(config.schema(), seed),
                    Config::parse(R"({"rope_freq_dim": 2})", "the built-in config"));
}

/// Finds a missing or misshapen weight before anything of the config's sizes is made or loaded.
void require_weights(const Checkpoint& checkpoint, const Schema& schema) {
  for (const auto& [name, shape] : schema) {
    if (shape.dims() == 2 && name.ends_with(".weight")) {
      read_linear(checkpoint, name.substr(0, name.rfind('.')), shape);
    } else {
      checkpoint.floats(name, shape);
    }
  }
}

/// Hands out the tensors of the input file, and notices those that nobody asked for.
class InputFile {
 public:
  explicit InputFile(const std::string& path)
      : path_(path), tensors_(read_safetensors(path).tensors) {}

  Tensor optional(const std::string& name) {
    const auto node = tensors_.extract(name);
    return node ? node.mapped() : Tensor{};
  }

  Tensor needed(const std::string& name) {
    if (!tensors_.contains(name))
      throw FileError(text(escaped(path_), ": the input ", name, " is missing"));
    return optional(name);
  }

  /// Runs `checks`, and names the file if they fail.
  void check(const std::function<void()>& checks) const {
    try {
      checks();
    } catch (const InvalidArgument& error) {
      throw FileError(text(escaped(path_), ": ", error.what()));
    }
  }

  void warn_of_the_rest(std::ostream& warnings) {
    tensors_.erase("labels");
    for (const auto& [name, tensor] : tensors_)
      warnings << "warning: ignoring the unknown input " << escaped(name) << '\n';
  }

 private:
  std::string path_;
  TensorMap tensors_;
};

H3Job prepare_h3(const RunOptions& options, const Checkpoint& checkpoint, std::ostream& out,
                 std::ostream& warnings) {
  if (options.train) throw InvalidArgument("tpkit train is for Llama, but this is MiniMax-H3");
  if (options.generate) throw InvalidArgument("--generate is for Llama, but this is MiniMax-H3");
  const H3Config config = H3Config::read(checkpoint);
  require_weights(checkpoint, config.schema());
  out << "MiniMax-H3" << (options.model.empty() ? " (built in)" : "") << ": " << config.layers
      << " blocks, width " << config.hidden << ", " << config.heads << " heads of "
      << config.head_dim << ", MLP " << config.ffn << '\n';
  if (config.naming == H3Naming::diffusers) {
    out << "qkv order: none to assume, since q, k and v are stored apart\n";
  } else if (options.qkv_order == QkvOrder::interleaved) {
    out << "qkv order: interleaved by head, as in the original release\n";
  } else {
    out << "qkv order: stacked, as ComfyUI has it; the original release needs --qkv-order "
           "original\n";
  }
  if (options.input.empty())
    return {config, H3Inputs::random(config, options.tokens.value_or(257), seed)};

  InputFile file(options.input);
  const H3Inputs inputs{file.needed("hidden_states"),
                        file.needed("audio_hidden_states"),
                        file.needed("encoder_hidden_states"),
                        file.needed("video_indices"),
                        file.needed("audio_indices"),
                        file.needed("text_indices"),
                        file.needed("timestep"),
                        file.needed("timestep_indices"),
                        file.needed("token_tags"),
                        file.needed("position_ids")};
  file.check([&] { inputs.checked_tokens(config); });
  for (const float time : to_values<float>(inputs.timestep)) {
    if (time < 0 || time > 1)
      warnings << "warning: timestep " << time << " is not between 0 and 1\n";
  }
  file.warn_of_the_rest(warnings);
  return {config, inputs};
}

/// Inputs that are valid, but hardly what was meant.
void warn_of_slips(const RunOptions& options, const LlamaInputs& inputs, std::ostream& warnings) {
  const Index tokens = inputs.input_ids.size(1);
  if (options.generate && inputs.attention_mask &&
      std::ranges::count(to_values<Index>(inputs.attention_mask.select(1, tokens - 1)), 0) > 0) {
    warnings << "warning: a row ends in padding, and is continued from there; pad on the left\n";
  }
}

LlamaJob prepare_llama(const RunOptions& options, const Checkpoint& checkpoint, std::ostream& out,
                       std::ostream& warnings) {
  if (options.qkv_order)
    throw InvalidArgument("--qkv-order is for MiniMax-H3, but this is a Llama");
  const LlamaConfig config = LlamaConfig::read(checkpoint);
  require_weights(checkpoint, config.schema());
  out << "Llama: " << config.layers << " blocks, width " << config.hidden << ", " << config.heads
      << " heads of " << config.head_dim << " over " << config.kv_heads << " KV heads, MLP "
      << config.intermediate << ", vocabulary " << config.vocabulary << '\n';
  if (options.train) return {config, {}};
  if (options.input.empty())
    return {config,
            {Random(seed).integers({1, options.tokens.value_or(37)}, {0, config.vocabulary})}};

  InputFile file(options.input);
  const LlamaInputs inputs{file.needed("input_ids"), file.optional("attention_mask"),
                           file.optional("position_ids")};
  file.check([&] { inputs.checked_shape(config); });
  file.warn_of_the_rest(warnings);
  warn_of_slips(options, inputs, warnings);
  return {config, inputs};
}

Plan make_plan(const RunOptions& options, std::optional<int> processes, Index heads) {
  if (processes && options.ranks && options.ranks != processes) {
    throw InvalidArgument(text("--ranks asks for ", *options.ranks,
                               " threads, but the launcher started ", *processes,
                               " processes; leave it out"));
  }
  const std::optional<int> ranks = processes ? processes : options.ranks;
  if (!options.mesh) {
    const int count = ranks.value_or(std::max(static_cast<int>(options.shares.size()), 1));
    return {MeshShape::automatic(count, heads), options.shares};
  }
  const MeshShape mesh = given_mesh(*options.mesh, ranks, options.train.has_value());
  if (!processes && mesh.ranks() > max_threads) {
    throw InvalidArgument(text("the mesh ", mesh, " needs ", mesh.ranks(), " ranks, but at most ",
                               max_threads, " run as threads"));
  }
  return {mesh, options.shares};
}

/// All that decides the answer, but for the plan, which the mesh compares itself.
Facts facts_to_agree_on(const RunOptions& options, const Checkpoint& checkpoint,
                        const std::optional<TrainJob>& train) {
  Facts facts = facts_of(checkpoint);
  if (!options.input.empty()) {
    for (const auto& [name, value] : facts_of(read_safetensors(options.input).tensors))
      facts["the input's " + name] = value;
  }
  if (!options.trace.empty()) facts["--trace"] = "it";
  if (options.dtype) facts["--dtype"] = text(*options.dtype);
  if (options.tokens) facts["--tokens"] = text(*options.tokens);
  if (options.generate) facts["--generate"] = text(*options.generate);
  if (options.qkv_order == QkvOrder::interleaved) facts["--qkv-order"] = "original";
  if (train) {
    facts.insert(train->facts.begin(), train->facts.end());
    if (!options.output.empty()) facts["--output"] = "it";
  }
  return facts;
}

}  // namespace

bool is_h3(const Checkpoint& checkpoint) {
  if (H3Config::describes(checkpoint)) return true;
  if (LlamaConfig::describes(checkpoint) || checkpoint.config().has("model_type")) return false;
  checkpoint.fail("its tensors are named like neither MiniMax-H3's nor a Llama's");
}

MeshShape given_mesh(const std::string& axes, std::optional<int> ranks, bool training) {
  MeshShape mesh = MeshShape::parse(axes);
  for (const Axis& axis : mesh.axes()) {
    const auto among = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::count(names, axis.name) > 0;
    };
    if (among({"tp", "sp", "ring", "pp"}) || (training && among({"dp", "fsdp"}))) continue;
    throw InvalidArgument(text("the mesh has an axis ", escaped(axis.name), "; the axes are ",
                               training ? "dp, fsdp, " : "", "tp, sp, ring and pp",
                               among({"dp", "fsdp"}) ? ", and that one is only for train" : ""));
  }
  if (ranks && ranks != mesh.ranks())
    throw InvalidArgument(
        text("the mesh ", mesh, " needs ", mesh.ranks(), " ranks, but there are ", *ranks));
  return mesh;
}

Job prepare(const RunOptions& options, std::optional<int> processes, bool talkative) {
  const Checkpoint checkpoint =
      options.model.empty() ? built_in_model() : Checkpoint(options.model, options.reading);
  // Held back until all is known to be well, so that an error stands alone.
  std::ostringstream out;
  std::ostringstream warnings;
  std::variant<H3Job, LlamaJob> model;
  if (is_h3(checkpoint)) {
    model = prepare_h3(options, checkpoint, out, warnings);
  } else {
    model = prepare_llama(options, checkpoint, out, warnings);
  }
  const std::vector<std::string> unused = unused_tensors(
      checkpoint, std::visit([](const auto& job) { return job.config.schema(); }, model));
  if (!unused.empty()) {
    warnings << "warning: the model does not use " << escaped(unused[0])
             << (unused.size() > 1 ? text(" and ", unused.size() - 1, " more tensors") : "")
             << "; is the config the right one?\n";
  }
  const Plan plan = make_plan(options, processes,
                              std::visit([](const auto& job) { return job.config.heads; }, model));
  std::optional<TrainJob> train;
  if (options.train) {
    const auto check = [&](const Examples& all) {
      LlamaInputs{all.input_ids, all.attention_mask, all.position_ids, all.sequence_ids}
          .checked_shape(std::get<LlamaJob>(model).config, all.labels);
    };
    train = prepare_training(*options.train, options.input, check, warnings);
  }
  std::shared_ptr<FolderLock> lock;
  if (talkative) {
    lock = prepare_outputs(options, checkpoint, warnings);
    std::cerr << warnings.str();
    std::cout << out.str() << std::flush;
  }
  return {options, checkpoint, train,
          model,   plan,       processes ? facts_to_agree_on(options, checkpoint, train) : Facts{},
          lock};
}

}  // namespace cli
