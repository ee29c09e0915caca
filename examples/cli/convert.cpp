#include <iostream>

#include "commands.hpp"
#include "outputs.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;

/// A known model tells its weights' roles, and the true shapes of padded ones. Any other converts
/// all the same.
Statement statement_of(const Checkpoint& checkpoint) try {
  if (find_family(checkpoint, families<CpuWorld>()) == nullptr) return {};
  return describe_model(WeightSource::shapes(checkpoint)).statement;
} catch (const FileError& error) {
  std::cerr << "warning: tpkit cannot run this model, so padded weights may stay padded: "
            << error.what() << '\n';
  return {};
}

/// Other tools want a folder with the config and the tokenizer beside the weights.
void complete_folder(const Path& output, const Config& config, const Checkpoint& original) {
  const Path name = output.filename();
  if (config.empty() ||
      (name != "model.safetensors" && name != "diffusion_pytorch_model.safetensors"))
    return;
  const Path path = output.parent_path() / "config.json";
  if (std::filesystem::exists(path)) {
    std::cout << "left " << escaped(path)
              << " as it was; tpkit reads the config inside the new file\n";
  } else {
    config.write(path);
    std::cout << "wrote " << escaped(path) << '\n';
  }
  add_companions(original, output.parent_path());
}

}  // namespace

void convert(const ConvertCommand& command) {
  const Stopwatch watch;
  const Checkpoint checkpoint(command.input, command.reading);
  refuse_to_hide_shards(command.output);
  ProgressLine progress("convert", true);
  Index quantized = 0;
  ConvertOptions options = command.converting;
  const Statement statement = statement_of(checkpoint);
  options.shapes = statement.schema();
  options.roles = statement.roles();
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
  const Config config = tpkit::convert(cpu::Device(), checkpoint, command.output, options);
  progress.clear();
  std::cout << text("wrote ", escaped(command.output), ": ",
                    std::filesystem::file_size(command.output), " bytes, ", quantized,
                    " quantised layers",
                    quantized > 0 ? text(" in the dialect ", options.dialect) : "", ", ",
                    watch.seconds(), " s\n");
  complete_folder(command.output, config, checkpoint);
}

}  // namespace cli
