#include <iostream>

#include "tpkit/io/folder_lock.hpp"

#include "commands.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// A known model tells its weights' roles, the true shapes of padded ones, and where its adapters
/// go. Any other converts all the same, but takes no adapter.
Statement statement_of(const Checkpoint& checkpoint) {
  const auto described = [&] { return describe_model(WeightSource::shapes(checkpoint)).statement; };
  if (!checkpoint.adapters().empty()) return described();
  try {
    return find_family(checkpoint, families<CpuWorld>()) == nullptr ? Statement{} : described();
  } catch (const FileError& error) {
    std::cerr << "warning: tpkit cannot run this model, so padded weights may stay padded: "
              << error.what() << '\n';
    return {};
  }
}

/// OUT may name a folder, which then gets the file under its library's name for it.
Path output_file(const Path& output, const Checkpoint& checkpoint) {
  if (std::error_code unknown; output.has_filename() && !is_directory(output, unknown))
    return output;
  return output / (usual_dialect(checkpoint) == Dialect::comfy
                       ? "diffusion_pytorch_model.safetensors"
                       : "model.safetensors");
}

/// The tools besides tpkit that read the new file, or why none does.
std::string other_readers(Dialect dialect, bool quantized, const Config& config, bool in_folder) {
  const Config scheme = config.section("quantization_config");
  const std::string advice = config.has("model_type")
                                 ? "; for transformers, convert with --dialect compressed-tensors"
                                 : "";
  if (quantized && dialect == Dialect::comfy)
    return "and by ComfyUI, if it has the model under these tensors' names" + advice;
  if (!scheme.empty() && !scheme.has("quant_method"))
    return quantized ? "alone, since ModelOpt's engines need scales for the inputs" + advice
                     : "alone, since other tools would not apply its pre_quant_scale";
  if (dialect == Dialect::modelopt_tiled && quantized)
    return "and by tools that take ModelOpt's single-file export" + advice;
  const bool guarded = config.text("attn_implementation").value_or("").starts_with("none");
  if (guarded && !quantized)
    return "alone, since transformers reads this model's experts only if they are fused";
  std::string tools = "the tools that read the unquantised model";
  if (quantized && dialect == Dialect::modelopt) {
    tools = "engines that take ModelOpt's export";
  } else if (guarded) {
    tools = "tools that use compressed-tensors, but not transformers, which misreads such experts";
  } else if (quantized) {
    tools = config.has("model_type") ? "transformers with compressed-tensors installed"
                                     : "tools that use compressed-tensors";
  }
  const bool needs_folder = !in_folder && (quantized || config.has("model_type"));
  return text(
      "and by ", tools,
      needs_folder ? ", if it is written as model.safetensors into a folder of its own" : "",
      quantized && dialect == Dialect::modelopt ? advice : "");
}

}  // namespace

void convert(const ConvertCommand& command) {
  const Stopwatch watch;
  CheckpointOptions reading = command.reading;
  // However the layers rounded their inputs, plain weights do not.
  if (command.converting.to == WeightFormat::f32 || command.converting.to == WeightFormat::bf16)
    reading.activations = ActivationPrecision::full;
  const Checkpoint checkpoint(command.input, reading);
  const Path output = output_file(command.output, checkpoint);
  const Dialect dialect = command.converting.dialect.value_or(usual_dialect(checkpoint));
  const bool in_folder = output.filename() == "model.safetensors" ||
                         output.filename() == "diffusion_pytorch_model.safetensors";
  std::optional<FolderLock> lock;  // A training run may be about to save there.
  if (std::error_code unknown; in_folder && is_directory(output.parent_path() / ".", unknown))
    lock.emplace(output.parent_path() / ".");
  ProgressLine progress("convert", true);
  Index quantized = 0;
  ConvertOptions options = command.converting;
  const Statement statement = statement_of(checkpoint);
  options.shapes = statement.schema();
  options.roles = statement.roles();
  options.updates = statement.updates;
  options.on_warning = [&](const std::string& warning) {
    progress.clear();
    std::cerr << "warning: " << escaped(warning) << '\n';
  };
  options.progress = std::ref(progress);
  options.on_layer = [&](const ConvertedLayer& layer) {
    if (!layer.error && layer.kept_because.empty()) return;
    progress.clear();
    quantized += layer.error ? 1 : 0;
    std::cout << text(escaped(layer.name), ' ', layer.shape, ": ",
                      layer.error ? text("relative RMS error ", *layer.error)
                                  : text("kept (", layer.kept_because, ')'),
                      '\n')
              << std::flush;
    if (layer.became_weight_only)
      std::cerr << "warning: " << escaped(layer.name) << " no longer quantises its input\n";
  };
  const Config config = tpkit::convert(cpu::Device(), checkpoint, output, options);
  progress.clear();
  std::cout << text("wrote ", escaped(output), ": ", std::filesystem::file_size(output), " bytes, ",
                    quantized, " quantised layers",
                    quantized > 0 ? text(" in the dialect ", dialect) : "", ", ", watch.seconds(),
                    " s\n");
  if (!options.updates.empty())
    std::cout << "merged the adapters into " << options.updates.size() << " layers\n";
  if (in_folder && !config.empty()) std::cout << "wrote the config, and any tokenizer, beside it\n";
  std::cout << "it is read by tpkit " << other_readers(dialect, quantized > 0, config, in_folder)
            << '\n';
}

}  // namespace cli
