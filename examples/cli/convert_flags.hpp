#pragma once

#include "options.hpp"
#include "reading_flags.hpp"

namespace cli {

inline CLI::App* add_convert(CLI::App& app, ConvertCommand& command) {
  CLI::App& convert =
      *app.add_subcommand("convert", "Quantise or dequantise a checkpoint of any model");
  tpkit::ConvertOptions& options = command.converting;
  convert.add_option("IN", command.input, "A folder or .safetensors file")->required();
  convert
      .add_option("OUT", command.output,
                  "The .safetensors file to write, or a folder for it and the model's other files")
      ->required();
  add_choice<tpkit::WeightFormat>(convert, "--to", options.to,
                                  {{"nvfp4", tpkit::WeightFormat::nvfp4},
                                   {"fp8", tpkit::WeightFormat::fp8},
                                   {"int8", tpkit::WeightFormat::int8},
                                   {"bf16", tpkit::WeightFormat::bf16},
                                   {"f32", tpkit::WeightFormat::f32}},
                                  "The weights' new format")
      ->required();
  add_choice(convert, "--dialect", options.dialect, dialects(),
             "Whose conventions to write; by default compressed-tensors for a model of "
             "transformers, and else comfy");
  add_overwrite(convert, options.overwrite);
  convert
      .add_option("--keep", options.keep,
                  "Also leave unquantised the layers whose name contains one of these")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
  add_choice<tpkit::ActivationPrecision>(
      convert, "--activations", command.reading.activations,
      {{"as-stored", tpkit::ActivationPrecision::as_stored},
       {"full", tpkit::ActivationPrecision::full},
       {"quantized", tpkit::ActivationPrecision::quantized}},
      "full marks all layers as weight-only; quantized marks int8 layers to round their input");
  add_reading(convert, command.reading);
  return &convert;
}

}  // namespace cli
