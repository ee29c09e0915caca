#pragma once

#include "tpkit/io/checkpoint.hpp"

#include "flags.hpp"

// The flags that say how to read a model's files.

namespace cli {

inline std::vector<std::pair<std::string, tpkit::Dialect>> dialects() {
  std::vector<std::pair<std::string, tpkit::Dialect>> choices;
  for (const std::string_view name : tpkit::dialect_names)
    choices.emplace_back(name, static_cast<tpkit::Dialect>(choices.size()));
  choices.emplace_back("comfyui", tpkit::Dialect::comfy);
  return choices;
}

/// PATH or PATH:SCALE. The name of a file that exists may hold a colon.
inline tpkit::AdapterFile parse_adapter(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string::npos || std::filesystem::exists(text)) return {text};
  float scale = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data() + colon + 1, last, scale);
  if (error == std::errc{} && end == last && std::isfinite(scale))
    return {text.substr(0, colon), scale};
  throw CLI::ValidationError("--lora", "there is no " + text + ", and " + text.substr(colon + 1) +
                                           " is not a finite number to scale by");
}

inline void add_reading(CLI::App& app, tpkit::CheckpointOptions& options) {
  add_choice(app, "--from-dialect", options.dialect, dialects(),
             "Who wrote the quantised layers, if the files do not say");
  const auto qkv_order = [](const char* order) { return tpkit::Metadata{{"qkv-order", order}}; };
  add_choice<tpkit::Metadata>(
      app, "--qkv-order", options.hints,
      {{"comfy", qkv_order("stacked")},
       {"original", qkv_order("interleaved")},
       {"stacked", qkv_order("stacked")},
       {"interleaved", qkv_order("interleaved")}},
      "H3: the rows of qkv_proj, if the files do not tell: stacked as ComfyUI has them, or "
      "interleaved by head as in the original release");
  const auto add_adapters = [&options](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) options.adapters.push_back(parse_adapter(text));
  };
  app.add_option_function<std::vector<std::string>>(
         "--lora", add_adapters, "Add this adapter, a PEFT folder or a file; may be repeated")
      ->allow_extra_args(false)
      ->type_name("PATH[:SCALE]");
}

inline void add_activations(CLI::App& app, tpkit::CheckpointOptions& options) {
  add_choice<tpkit::ActivationPrecision>(
      app, "--activations", options.activations,
      {{"as-stored", tpkit::ActivationPrecision::as_stored},
       {"full", tpkit::ActivationPrecision::full},
       {"quantized", tpkit::ActivationPrecision::quantized},
       {"int8", tpkit::ActivationPrecision::int8},
       {"fast", tpkit::ActivationPrecision::fast}},
      "Whether layers round their input; by default as the checkpoint says. fast is the fastest on "
      "a CPU, and the default for GGUF");
}

}  // namespace cli
