#pragma once

#include <array>
#include <set>
#include <string>

#include "tpkit/io/read_linear.hpp"

// The reverse of read_linear.hpp: a layer's tensors, and the markers that each dialect's own tools
// look for.

namespace tpkit {

enum class WeightFormat : std::uint8_t { f32, bf16, fp8, nvfp4 };

namespace detail {

/// The tensors that make up a layer's weight, in any format and dialect.
inline constexpr std::array weight_suffixes{
    "weight",      "weight_packed",      "weight_scale", "weight_scale_2", "weight_global_scale",
    "input_scale", "input_global_scale", "scale_weight", "scale_input",    "comfy_quant"};

inline std::optional<WeightFormat> format_of(const Matrix& weight) {
  if (std::holds_alternative<Tensor>(weight)) return {};
  return std::holds_alternative<Fp8View>(weight) ? WeightFormat::fp8 : WeightFormat::nvfp4;
}

/// Every layer is announced first, since a file's header comes before its tensors.
class LinearEncoder {
 public:
  explicit LinearEncoder(Dialect dialect)
      : dialect_(dialect), conventions_(conventions_of(dialect)) {}

  /// The tensors that `linear` will have in `format`; `dtype` is for a weight that is not
  /// quantised.
  TensorSpecs announce(const std::string& layer, const Linear& linear, WeightFormat format,
                       DType dtype) {
    const Shape shape = shape_of(linear.weight);
    const std::string at = layer + '.';
    if (format != WeightFormat::nvfp4 && format != WeightFormat::fp8) {
      plain_.insert(layer);
      return {{at + "weight", {dtype, shape}}};
    }
    format_ = format;
    smoothed_ = smoothed_ || linear.pre_quant_scale;
    (keeps_input_scale(linear) ? with_input_scale_ : weight_only_).insert(layer);
    const Names names = names_of(format);
    const TensorSpec scalar{DType::f32, scalar_shape()};
    TensorSpecs specs{{at + names.global_scale, scalar}, {at + names.codes, {DType::e4m3, shape}}};
    if (format == WeightFormat::nvfp4) {
      const Index blocks = ceil_div(shape[1], nvfp4_block);
      const Shape codes{padded_rows(shape[0]), blocks * nvfp4_block / 2};
      specs[at + names.codes] = {DType::u8, codes};
      specs[at + "weight_scale"] = {DType::e4m3,
                                    nvfp4_scale_shape(shape[0], blocks, conventions_.scale_layout)};
      if (Shape{codes[0], 2 * codes[1]} != shape)
        shapes_[layer] = {{"rows", shape[0]}, {"columns", shape[1]}};
    }
    if (keeps_input_scale(linear)) specs[at + names.input_scale] = scalar;
    if (dialect_ == Dialect::comfy)
      specs[at + "comfy_quant"] = {DType::u8, marker(linear, format).shape()};
    return specs;
  }

  /// Those tensors, from a host linear in the announced format.
  TensorMap tensors(const std::string& layer, const Linear& linear) const {
    const std::string at = layer + '.';
    const std::optional<WeightFormat> format = format_of(linear.weight);
    if (!format) return {{at + "weight", std::get<Tensor>(linear.weight)}};
    const Names names = names_of(*format);
    const ScaleRule rule =
        format == WeightFormat::nvfp4 ? conventions_.rule : ScaleRule::multiplies;
    TensorMap tensors;
    if (const auto* view = std::get_if<Nvfp4View>(&linear.weight)) {
      tensors[at + names.codes] = codes(*view);
      tensors[at + "weight_scale"] =
          gather_scales(view->scales, view->scale_layout, Ranges{{0, view->rows()}},
                        {0, view->blocks()}, conventions_.scale_layout);
      tensors[at + names.global_scale] = scalar(view->global_scale, rule);
    } else {
      tensors[at + names.codes] = std::get<Fp8View>(linear.weight).codes;
      tensors[at + names.global_scale] = scalar(std::get<Fp8View>(linear.weight).scale, rule);
    }
    if (keeps_input_scale(linear))
      tensors[at + names.input_scale] = scalar(linear.input_scale, rule);
    if (dialect_ == Dialect::comfy) tensors[at + "comfy_quant"] = marker(linear, *format);
    return tensors;
  }

  /// The model's config, saying how the announced layers are quantised.
  Config config(const Config& original) const {
    Json json = original.json();
    json.erase("quantization_config");
    if (format_ && dialect_ != Dialect::comfy) {
      json["quantization_config"] =
          dialect_ == Dialect::compressed_tensors ? compressed_tensors_scheme() : modelopt_scheme();
    }
    return Config::parse(to_text(json), original.file());
  }

  Metadata metadata(Metadata notes, const Config& config) const {
    for (const char* key :
         {"_quantization_metadata", "quantization_config", dialect_key, shapes_key})
      notes.erase(key);
    notes.try_emplace("format", "pt");
    notes[version_key] = format_version;
    notes[config_key] = to_text(config.json());
    if (format_) notes[dialect_key] = concat(dialect_);
    if (!shapes_.empty()) notes[shapes_key] = to_text(shapes_);
    if (const Config scheme = config.section("quantization_config"); !scheme.empty()) {
      notes["quantization_config"] = to_text(scheme.json());
    }
    return notes;
  }

 private:
  struct Names {
    const char* codes;
    const char* global_scale;
    const char* input_scale;
  };

  Names names_of(WeightFormat format) const {
    if (format == WeightFormat::fp8) return {"weight", "weight_scale", "input_scale"};
    if (dialect_ == Dialect::compressed_tensors)
      return {"weight_packed", "weight_global_scale", "input_global_scale"};
    return {"weight", "weight_scale_2", "input_scale"};
  }

  /// Only ComfyUI can mark a layer that has an input scale as weight-only.
  bool keeps_input_scale(const Linear& linear) const {
    return linear.input_scale && (dialect_ == Dialect::comfy || !linear.full_precision_matrix_mult);
  }

  Index padded_rows(Index rows) const {
    return dialect_ == Dialect::comfy ? round_up(rows, 16) : rows;
  }
  Shape scalar_shape() const {
    return dialect_ == Dialect::compressed_tensors ? Shape{1} : Shape{};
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
    const std::string text = concat(
        R"({"format": ")", format == WeightFormat::fp8 ? "float8_e4m3fn" : "nvfp4", '"',
        linear.full_precision_matrix_mult ? R"(, "full_precision_matrix_mult": true})" : "}");
    return from_values(std::vector<std::uint8_t>(text.begin(), text.end()));
  }

  /// One group for the layers that quantise their input and one for those that do not.
  Json config_groups(const Json& weights, const Json& inputs) const {
    Json groups = Json::object();
    const bool mixed = !with_input_scale_.empty() && !weight_only_.empty();
    for (const std::set<std::string>* layers : {&with_input_scale_, &weight_only_}) {
      if (layers->empty()) continue;
      Json group{{"weights", weights},
                 {"targets", mixed ? Json(*layers) : Json::array({"Linear"})}};
      if (layers == &with_input_scale_) group["input_activations"] = inputs;
      const std::string name = concat("group_", groups.size());
      groups[name] = group;
    }
    return groups;
  }

  Json element_format() const {
    Json format{
        {"type", "float"}, {"num_bits", format_ == WeightFormat::fp8 ? 8 : 4}, {"dynamic", false}};
    if (format_ == WeightFormat::nvfp4) format["group_size"] = nvfp4_block;
    return format;
  }

  /// A tied head has no tensor of its own, but other tools build a linear for it.
  Json ignored() const {
    std::set<std::string> layers = plain_;
    if (!with_input_scale_.contains("lm_head") && !weight_only_.contains("lm_head"))
      layers.insert("lm_head");
    return layers;
  }

  Json modelopt_scheme() const {
    const char* algorithm = format_ == WeightFormat::fp8 ? "FP8"
                            : with_input_scale_.empty()  ? "W4A16_NVFP4"
                            : smoothed_                  ? "NVFP4_AWQ"
                                                         : "NVFP4";
    return {{"quant_method", "modelopt"},
            {"quant_algo", algorithm},
            {"ignore", ignored()},
            {"config_groups", config_groups(element_format(), element_format())}};
  }

  Json compressed_tensors_scheme() const {
    const bool nvfp4 = format_ == WeightFormat::nvfp4;
    Json weights = element_format();
    weights["symmetric"] = true;
    weights["strategy"] = nvfp4 ? "tensor_group" : "tensor";
    if (nvfp4) weights["scale_dtype"] = "torch.float8_e4m3fn";
    Json inputs = weights;
    if (nvfp4) inputs["dynamic"] = "local";
    const char* format = nvfp4                       ? "nvfp4-pack-quantized"
                         : with_input_scale_.empty() ? "naive-quantized"
                                                     : "float-quantized";
    return {{"quant_method", "compressed-tensors"},
            {"format", format},
            {"quantization_status", "compressed"},
            {"ignore", ignored()},
            {"config_groups", config_groups(weights, inputs)}};
  }

  Dialect dialect_;
  Conventions conventions_;
  std::optional<WeightFormat> format_;  // Of the quantised layers, if there are any.
  bool smoothed_ = false;               // Whether one has a pre_quant_scale.
  std::set<std::string> plain_;
  std::set<std::string> weight_only_;
  std::set<std::string> with_input_scale_;
  Json shapes_ = Json::object();
};

}  // namespace detail
}  // namespace tpkit
