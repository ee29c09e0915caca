#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/io/checkpoint.hpp"
#include "tpkit/quant/linear.hpp"

// Tells a stored layer's format from the file's markers and the configs beside it, and refuses to
// guess: NVFP4 dialects can agree in every name and shape, and a wrong one gives plausible numbers.

namespace tpkit {
namespace detail {

class LinearReader {
 public:
  LinearReader(const Checkpoint& checkpoint, std::string layer)
      : checkpoint_(checkpoint), layer_(std::move(layer)), marker_(read_marker()) {}

  Linear read(const std::optional<Shape>& shape) const {
    Linear linear{.bias = find("bias"), .pre_quant_scale = find("pre_quant_scale")};
    const std::string format = marker_.text("format").value_or("");
    if (!format.empty() && format != "nvfp4" && format != "float8_e4m3fn") {
      fail("its format is ", format, "; tpkit reads nvfp4 and float8_e4m3fn");
    }
    if (find("weight_packed") || find("weight_scale_2")) {
      read_nvfp4(linear, shape);
    } else if (get("weight").dtype() == DType::e4m3 ||
               (format == "float8_e4m3fn" && get("weight").dtype() == DType::u8)) {
      read_fp8(linear);
    } else {
      linear.weight = checkpoint_.floats(name("weight"), shape.value_or(matrix("weight").shape()));
    }

    if (shape && shape_of(linear.weight) != *shape) {
      fail("its weight has shape ", shape_of(linear.weight), ", but the model needs ", *shape);
    }
    if (linear.bias) checkpoint_.floats(name("bias"), {linear.out_features()});
    if (linear.pre_quant_scale) checkpoint_.floats(name("pre_quant_scale"), {linear.in_features()});
    if (marker_.flag("full_precision_matrix_mult").value_or(false))
      linear.full_precision_matrix_mult = true;
    if (const ActivationPrecision wanted = checkpoint_.options().activations;
        wanted != ActivationPrecision::as_stored) {
      linear.full_precision_matrix_mult = wanted != ActivationPrecision::quantized;
      linear.int8_inputs = wanted == ActivationPrecision::int8;
    }
    return linear;
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    checkpoint_.fail("layer ", layer_, ": ", parts...);
  }

  std::string name(std::string_view suffix) const { return layer_ + '.' + std::string(suffix); }
  Tensor find(std::string_view suffix) const { return checkpoint_.find(name(suffix)); }
  Tensor get(std::string_view suffix) const { return checkpoint_.tensor(name(suffix)); }

  Tensor matrix(std::string_view suffix) const {
    Tensor tensor = get(suffix);
    if (tensor.dims() != 2)
      fail("its ", suffix, " has shape ", tensor.shape(), ", expected a matrix");
    return tensor;
  }

  /// Absent if the layer has no such tensor.
  GlobalScale scalar(std::string_view suffix, ScaleRule rule = ScaleRule::multiplies) const {
    const Tensor tensor = find(suffix);
    if (!tensor) return {};
    if (tensor.count() != 1 || is_integer(tensor.dtype())) {
      fail("its ", suffix, " is ", tensor.dtype(), ' ', tensor.shape(),
           "; tpkit reads only one float scale per tensor");
    }
    const float value = to_values<float>(tensor)[0];
    if (!std::isfinite(value) || value < 0 || (value == 0 && rule == ScaleRule::divides))
      fail("its ", suffix, " is ", value);
    return GlobalScale::of(value, rule);
  }

  /// ComfyUI's description of the layer: a tensor of its own, or an entry in the header.
  Config read_marker() const {
    if (const Tensor bytes = find("comfy_quant")) {
      const std::vector<std::uint8_t> text = to_values<std::uint8_t>(bytes);
      return Config::parse(std::string(text.begin(), text.end()), name("comfy_quant"));
    }
    // The header may name layers without the prefix that their tensors have.
    const Config& layers = checkpoint_.quantization().layers;
    std::string_view key = layer_;
    for (const std::string_view prefix : {"model.", "diffusion_model."}) {
      if (!layers.has(key) && key.starts_with(prefix)) key.remove_prefix(prefix.size());
    }
    return layers.section(key);
  }

  void read_fp8(Linear& linear) const {
    if (find("weight_scale_inv"))
      fail("it is block-scaled FP8; tpkit reads only one scale per tensor");
    refuse_other_maths();
    GlobalScale scale = scalar(find("scale_weight") ? "scale_weight" : "weight_scale");
    linear.weight =
        Fp8View{matrix("weight").reinterpret(DType::e4m3), scale ? scale : GlobalScale::of(1)};
    linear.input_scale = scalar(find("scale_input") ? "scale_input" : "input_scale");
    linear.full_precision_matrix_mult = !linear.input_scale;
  }

  void read_nvfp4(Linear& linear, const std::optional<Shape>& shape) const {
    const bool packed = static_cast<bool>(find("weight_packed"));
    if (packed && !find("weight_global_scale"))
      fail("it is in a compressed-tensors format other than NVFP4");
    refuse_other_maths();
    const Tensor codes = matrix(packed ? "weight_packed" : "weight");
    const Tensor scales = matrix("weight_scale");
    if (codes.dtype() != DType::u8 || codes.size(1) % 8 != 0 ||
        (scales.dtype() != DType::e4m3 && scales.dtype() != DType::u8)) {
      fail("NVFP4 needs u8 codes in blocks of 8 bytes and e4m3 scales, but it has ", codes.dtype(),
           ' ', codes.shape(), " and ", scales.dtype(), ' ', scales.shape());
    }
    const Dialect dialect = packed ? Dialect::compressed_tensors : decide_dialect(codes, scales);
    const auto [order, layout, rule] = conventions_of(dialect);
    if (scales.shape() != scale_shape(codes, layout)) {
      fail("its scales have shape ", scales.shape(), ", but codes of ", codes.shape(),
           " in the dialect ", dialect, " need ", scale_shape(codes, layout));
    }
    Nvfp4View view{codes,
                   scales.reinterpret(DType::e4m3),
                   scalar(packed ? "weight_global_scale" : "weight_scale_2", rule),
                   2 * codes.size(1),
                   order,
                   layout};
    // The writers divide by the global scale, so an all-zero tensor gets NaN block scales.
    if (to_values<float>(view.global_scale.value)[0] == 0)
      view.scales = host_zeros(scales.shape(), DType::e4m3);
    linear.weight = cropped(view, shape ? *shape : true_shape(view, linear));
    linear.input_scale = scalar(packed ? "input_global_scale" : "input_scale", rule);
    linear.full_precision_matrix_mult = !linear.input_scale && dialect != Dialect::comfy;
  }

  static Shape scale_shape(const Tensor& codes, ScaleLayout layout) {
    return nvfp4_scale_shape(codes.size(0), codes.size(1) / 8, layout);
  }

  /// ModelOpt's settings, from wherever it put them; empty if it did not write this checkpoint.
  Config modelopt_settings() const {
    for (const Config& config :
         {checkpoint_.quantization().header, checkpoint_.config().section("quantization_config")}) {
      if (config.text("quant_method") == "modelopt") return config;
    }
    const Config& file = checkpoint_.quantization().file;
    return file.section("producer").text("name") == "modelopt" ? file.section("quantization")
                                                               : Config{};
  }

  Dialect decide_dialect(const Tensor& codes, const Tensor& scales) const {
    constexpr const char* dialect_option = "--from-dialect (CheckpointOptions::dialect)";
    const std::optional<Dialect> given = checkpoint_.options().dialect;
    const bool could_be_plain = scales.shape() == scale_shape(codes, ScaleLayout::row_major);
    const bool could_be_tiled = scales.shape() == scale_shape(codes, ScaleLayout::tiled);
    const bool single_file = checkpoint_.quantization().header.text("quant_method") == "modelopt";
    const auto contradiction = [&](std::string_view writer) {
      fail(dialect_option, " says ", *given, ", but the checkpoint says that ", writer,
           " wrote it");
    };

    if (find("comfy_quant") || (!marker_.empty() && !single_file)) {
      if (given && given != Dialect::comfy) contradiction("ComfyUI");
      return Dialect::comfy;
    }
    const bool given_modelopt = given == Dialect::modelopt || given == Dialect::modelopt_tiled;
    if (modelopt_settings().empty() && !given_modelopt) {
      if (given == Dialect::comfy) return Dialect::comfy;
      fail(
          "it is NVFP4 in ModelOpt's or ComfyUI's naming, which put the nibbles of a byte in "
          "opposite orders, and neither the file nor a config beside it says which; pass ",
          dialect_option, " as modelopt, modelopt-tiled or comfy");
    }
    if (given && !given_modelopt) contradiction("ModelOpt");
    if (could_be_plain != could_be_tiled)
      return could_be_tiled ? Dialect::modelopt_tiled : Dialect::modelopt;
    if (const auto own = checkpoint_.metadata().find(dialect_key);
        own != checkpoint_.metadata().end()) {
      return own->second == concat(Dialect::modelopt_tiled) ? Dialect::modelopt_tiled
                                                            : Dialect::modelopt;
    }
    if (given || !single_file || !could_be_plain) return given.value_or(Dialect::modelopt);
    fail(
        "ModelOpt's single-file export does not record whether it tiled the scales, and their "
        "shape ",
        scales.shape(), " fits both; pass ", dialect_option, " as modelopt or modelopt-tiled");
  }

  /// Schemes that store the same tensors as ours but compute something else.
  void refuse_other_maths() const {
    Config settings = modelopt_settings();
    if (settings.text("quant_algo") == "MIXED_PRECISION")
      settings = settings.section("quantized_layers").section(layer_);
    const std::string algorithm = settings.text("quant_algo").value_or("NVFP4");
    constexpr std::array<std::string_view, 4> known{"NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "FP8"};
    if (std::ranges::count(known, algorithm) == 0)
      settings.refuse("quant_algo", "tpkit runs " + join(known));
    const Config scheme = checkpoint_.config().section("quantization_config");
    if (!scheme.section("transform_config").empty())
      scheme.refuse("transform_config", "tpkit applies no transforms");
    for (const char* suffix : {"weight_g_idx", "svdquant_lora_a"}) {
      if (find(suffix)) fail("it has ", suffix, ", which tpkit does not apply");
    }
  }

  /// Writers pad to 16 and do not record it, so the true shape is known only from other tensors.
  Shape true_shape(const Nvfp4View& view, const Linear& linear) const {
    const Config recorded = checkpoint_.quantization().shapes.section(layer_);
    return {recorded.size("rows").value_or(linear.bias ? linear.bias.count() : view.rows()),
            recorded.size("columns").value_or(
                linear.pre_quant_scale ? linear.pre_quant_scale.count() : view.columns)};
  }

  Nvfp4View cropped(Nvfp4View view, const Shape& shape) const {
    if (shape.dims() != 2 || (view.rows() != shape[0] && view.rows() != round_up(shape[0], 16)) ||
        view.columns != round_up(shape[1], 16)) {
      fail("its codes hold a weight of ", shape_of(view), ", which is not ", shape,
           " or that padded to 16");
    }
    view.codes = view.codes.slice(0, {0, shape[0]});
    if (view.scale_layout == ScaleLayout::row_major)
      view.scales = view.scales.slice(0, {0, shape[0]});
    view.columns = shape[1];
    return view;
  }

  const Checkpoint& checkpoint_;
  std::string layer_;
  Config marker_;
};

}  // namespace detail

/// The linear whose tensors are named `layer`.weight and so on, dense, FP8 or NVFP4 as it is
/// stored. It views the checkpoint's memory. `shape`, [out_features, in_features], is checked, and
/// crops a padded weight. Throws a FileError that names the layer and the fault.
inline Linear read_linear(const Checkpoint& checkpoint, const std::string& layer,
                          const std::optional<Shape>& shape = {}) {
  Linear linear = detail::LinearReader(checkpoint, layer).read(shape);
  linear.name = layer;
  return linear;
}

}  // namespace tpkit
