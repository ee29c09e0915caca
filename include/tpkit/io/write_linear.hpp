#pragma once

#include <bit>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tpkit/io/write_scheme.hpp"

// The reverse of read_linear.hpp: a layer's tensors, as each dialect names and lays them out.

namespace tpkit::detail {

/// Encodes layers for a file. `announce` every layer first, since the header precedes the tensors.
class LinearEncoder {
 public:
  explicit LinearEncoder(Dialect dialect)
      : dialect_(dialect), conventions_(conventions_of(dialect)) {}

  /// Whether the dialect's tools would read the codes and scales of `linear` as they are.
  bool can_hold(const Linear& linear, WeightFormat format) const {
    const bool int8 = format == WeightFormat::int8;
    if (linear.input.rotation != 0 && !(int8 && dialect_ == Dialect::comfy)) return false;
    if (format == WeightFormat::nvfp4) return true;
    if (linear.input.pre_quant_scale) return false;
    const std::string strategy = strategy_of(linear);
    return dialect_ == Dialect::compressed_tensors || strategy == (int8 ? "channel" : "tensor") ||
           (strategy == "tensor" && dialect_ == Dialect::comfy);
  }

  /// Whether the dialect can ask for inputs that are rounded as those of `linear` are.
  bool can_round_inputs(const Linear& linear, WeightFormat format) const {
    const bool stored = static_cast<bool>(linear.input.scale);
    if (dialect_ == Dialect::compressed_tensors) return stored || format != WeightFormat::nvfp4;
    if (format == WeightFormat::int8) return !stored && dialect_ == Dialect::comfy;
    return stored || (format == WeightFormat::nvfp4 && dialect_ == Dialect::comfy);
  }

  /// The tensors that `linear` will have in `format`; `dtype` is for a weight that is not
  /// quantised. Of the weight and its scales only the shapes count.
  TensorSpecs announce(const std::string& layer, const Linear& linear, WeightFormat format,
                       DType dtype) {
    const Shape shape = linear.weight.shape();
    const std::string at = layer + '.';
    TensorSpecs specs;
    if (const Tensor& scale = linear.input.pre_quant_scale)
      specs[at + "pre_quant_scale"] = {is_quantized(format) ? scale.dtype() : dtype, scale.shape()};
    if (!is_quantized(format)) {
      specs[at + "weight"] = {dtype, shape};
      return specs;
    }
    const Names names = names_of(format);
    specs[at + names.scale] = {DType::f32, scale_shape(linear)};
    specs[at + names.codes] = {format == WeightFormat::int8 ? DType::i8 : DType::e4m3, shape};
    if (format == WeightFormat::nvfp4) {
      const Index blocks = ceil_div(shape[1], nvfp4_block);
      const Shape codes{padded_rows(shape[0]), blocks * nvfp4_block / 2};
      specs[at + names.codes] = {DType::u8, codes};
      specs[at + "weight_scale"] = {DType::e4m3,
                                    nvfp4_scale_shape(shape[0], blocks, conventions_.scale_layout)};
      if (Shape{codes[0], 2 * codes[1]} != shape)
        shapes_[layer] = {{"rows", shape[0]}, {"columns", shape[1]}};
    }
    if (keeps_input_scale(linear)) specs[at + names.input_scale] = {DType::f32, scalar_shape()};
    if (dialect_ == Dialect::comfy)
      specs[at + "comfy_quant"] = {DType::u8, marker(linear, format).shape()};
    return specs;
  }

  /// The tensors that `announce` promised, from a host linear in the announced format.
  TensorMap tensors(const std::string& layer, const Linear& linear) const {
    const std::string at = layer + '.';
    const std::optional<WeightFormat> format = format_of(linear);
    TensorMap tensors;
    if (linear.input.pre_quant_scale)
      tensors[at + "pre_quant_scale"] = linear.input.pre_quant_scale;
    if (!format) {
      tensors[at + "weight"] = linear.weight.codes;
      return tensors;
    }
    const Names names = names_of(*format);
    const ScaleRule rule =
        format == WeightFormat::nvfp4 ? conventions_.rule : ScaleRule::multiplies;
    const Matrix& weight = linear.weight;
    tensors[at + names.codes] = weight.codes;
    tensors[at + names.scale] =
        weight.has_scale_grid()
            ? host_clone(weight.scales.values, DType::f32).reshape(scale_shape(linear))
            : scalar(weight.global_scale, rule);
    if (weight.format == formats::nvfp4) {
      const Nvfp4View view = weight.as_nvfp4();
      tensors[at + names.codes] = codes(view);
      tensors[at + "weight_scale"] =
          gather_scales(view.scales, view.scale_layout, Ranges{{0, view.rows()}},
                        {0, view.blocks()}, conventions_.scale_layout);
    }
    if (keeps_input_scale(linear))
      tensors[at + names.input_scale] = scalar(linear.input.scale, rule);
    if (dialect_ == Dialect::comfy) tensors[at + "comfy_quant"] = marker(linear, *format);
    return tensors;
  }

  /// The true shapes of the announced layers that are padded.
  const Json& padded_shapes() const { return shapes_; }

 private:
  struct Names {
    const char* codes;
    const char* scale;
    const char* input_scale;
  };

  Names names_of(WeightFormat format) const {
    if (format != WeightFormat::nvfp4) return {"weight", "weight_scale", "input_scale"};
    if (dialect_ == Dialect::compressed_tensors)
      return {"weight_packed", "weight_global_scale", "input_global_scale"};
    return {"weight", "weight_scale_2", "input_scale"};
  }

  /// Only ComfyUI can mark a layer that has an input scale as weight-only.
  bool keeps_input_scale(const Linear& linear) const {
    return linear.input.scale && (dialect_ == Dialect::comfy || linear.input.quantizes());
  }

  Index padded_rows(Index rows) const {
    return dialect_ == Dialect::comfy ? round_up(rows, 16) : rows;
  }
  Shape scalar_shape() const {
    return dialect_ == Dialect::compressed_tensors ? Shape{1} : Shape{};
  }

  Shape scale_shape(const Linear& linear) const {
    if (strategy_of(linear) == "tensor") return scalar_shape();
    const bool modelopt = dialect_ != Dialect::comfy && dialect_ != Dialect::compressed_tensors;
    return modelopt ? Shape{linear.out_features()} : linear.weight.scales.values.shape();
  }

  Tensor scalar(const GlobalScale& scale, ScaleRule rule) const {
    const float value = to_values<float>(scale.value)[0];
    return from_values(std::vector{scale.rule == rule ? value
                                   : value == 0       ? 1
                                                      : 1 / value},
                       scalar_shape());
  }

  Tensor codes(const Nvfp4View& view) const {
    Tensor bytes = host_zeros(view.codes.shape().with(0, padded_rows(view.rows())), DType::u8);
    host_copy(bytes.slice(0, {0, view.rows()}), view.codes);
    if (view.nibble_order != conventions_.nibble_order) {
      for (std::uint8_t& pair : std::span(bytes.data<std::uint8_t>(), to_size(bytes.count())))
        pair = std::rotl(pair, 4);
    }
    return bytes;
  }

  static Tensor marker(const Linear& linear, WeightFormat format) {
    const std::string text = comfy_marker_of(linear, format);
    return from_values(std::vector<std::uint8_t>(text.begin(), text.end()));
  }

  Dialect dialect_;
  Conventions conventions_;
  Json shapes_ = Json::object();
};

}  // namespace tpkit::detail
