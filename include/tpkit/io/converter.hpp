#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/converted_config.hpp"
#include "tpkit/io/requantize.hpp"
#include "tpkit/io/write_linear.hpp"

namespace tpkit::detail {

/// The work of `convert`, once `options.roles` has every tensor of the checkpoint.
template <Device D>
class Converter {
 public:
  Converter(const D& device, const Checkpoint& checkpoint, const ConvertOptions& options,
            Dialect dialect, const Rearrangement& rearrangement)
      : device_(device),
        checkpoint_(checkpoint),
        options_(options),
        dialect_(dialect),
        rearrangement_(rearrangement),
        others_(checkpoint.tensors()),
        encoder_(dialect),
        config_(checkpoint, options, dialect) {
    refuse_other_kinds();
    others_.erase(scaled_fp8_marker(checkpoint));
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      const bool is_weight = name.ends_with(".weight") || name.ends_with(".weight_packed");
      if (is_weight && tensor.dims() == 2) plan_layer(name.substr(0, name.rfind('.')));
    }
    for (const auto& [name, tensor] : others_) {
      if (size_of(tensor.dtype()) == 1 && checkpoint.is_scaled(name))
        checkpoint.fail("tensor ", name, " of shape ", tensor.shape(),
                        " is quantised, but is no linear's weight");
      const bool exact = options.roles.at(name) == WeightRole::exact;
      specs_[name] = {
          exact && options.to == WeightFormat::bf16 ? tensor.dtype() : plain_dtype(tensor.dtype()),
          tensor.shape()};
    }
    for (const std::string& part : options.keep) {
      const auto matches = [&](const Layer& layer) {
        return layer.name.find(part) != std::string::npos;
      };
      require(std::ranges::any_of(layers_, matches), "no layer to keep has \"", part,
              "\" in its name");
    }
    for (const auto& [name, updates] : options.updates.low_rank) {
      require(std::ranges::count(layers_, name, &Layer::name) > 0, "an adapter is for the layer ",
              printable(name), ", but the checkpoint has no such linear to merge it into");
    }
  }

  /// The config to put beside the file.
  Config config() const { return config_.for_other_tools(); }

  void write(const Path& path) {
    Metadata notes = rearrangement_.notes;
    notes.merge(config_.metadata(encoder_.padded_shapes()));
    SafetensorsWriter writer(path, specs_, notes, checkpoint_.opaque());
    Index done = 0;
    const auto write_as_announced = [&](const TensorMap& tensors) {
      for (const auto& [name, tensor] : tensors) {
        const DType dtype = specs_.at(name).dtype;
        writer.write(name, dtype == tensor.dtype() ? tensor : host_clone(tensor, dtype));
      }
      report(options_.progress, ++done, std::ssize(layers_) + std::ssize(others_));
    };
    for (const Layer& layer : layers_) {
      ConvertedLayer report = layer.report;
      write_as_announced(encoder_.tensors(layer.name, converted(layer, report)));
      if (options_.on_layer) options_.on_layer(report);
    }
    for (const auto& [name, tensor] : others_) write_as_announced({{name, tensor}});
    require_updates_to_survive();
    checkpoint_.require_unchanged();
    writer.commit();
    if (config_.drops_kv_scheme() && options_.on_warning) {
      options_.on_warning("the scheme for quantising the KV cache is dropped from the config: " +
                          to_text(kv_cache_scheme(checkpoint_)));
    }
  }

 private:
  struct Layer {
    std::string name;
    Linear source;
    /// The layer to write. Unless `keeps_weight`, its weight and scales are only shape
    /// placeholders.
    Linear target;
    WeightFormat format;
    bool keeps_weight;
    ConvertedLayer report;
  };

  bool quantizing() const { return is_quantized(options_.to); }

  /// Refuses unsupported quantisers and adapters: a copy would lose the config that explains them.
  void refuse_other_kinds() const {
    if (!other_quantizer(checkpoint_.tensors(), checkpoint_.config()).empty() ||
        (quantizing() && looks_like_adapter(checkpoint_.tensors())))
      checkpoint_.fail("cannot convert it");
    for (const auto& [name, matrix] : checkpoint_.matrices())
      require(matrix.format.has_inline_scales(),
              "cannot convert the weights of Checkpoint::with_matrices");
    for (const auto& [name, tensor] : checkpoint_.opaque()) {
      if (name.ends_with(".weight") || checkpoint_.is_scaled(name)) checkpoint_.tensor(name);
    }
    // Reading a quantised linear checks the config, but some methods leave no readable linear.
    const Config settings = quantization_settings(checkpoint_);
    if (settings.has("quant_method") && checkpoint_.matrices().empty() &&
        has_integer_matrix(checkpoint_.tensors()))
      quantization_method(checkpoint_);
    if (settings.text("quant_method") == "compressed-tensors") require_plain_compression(settings);
  }

  /// Weights that were already quantised round back to their old values, unless an update is large.
  void require_updates_to_survive() const {
    constexpr double least = 0.9;
    // Checked per format, so that a large update to an unquantised layer cannot hide a loss in the
    // quantised ones.
    for (const auto& [format, merged] : merged_) {
      if (merged.kept >= least * merged.whole) continue;
      fail(
          "only ", std::max(0.0, std::floor(100 * merged.kept / merged.whole)),
          "% of the adapters' update would survive rounding, and ", 100 * least,
          "% must; keep the adapter beside the model (--lora), merge it into f32, or quantise from "
          "the unquantised model with the adapter");
    }
  }

  /// Records how much of the adapters' update to a layer survives in its `rounded` values.
  void measure_merge(const Layer& layer, const Tensor& wanted, const Tensor& rounded) {
    if (layer.source.adapters.empty()) return;
    Layer bare = layer;
    bare.source.adapters.clear();
    const Projection part = project_change(device_, new_values(bare), wanted, rounded);
    Projection& sum = merged_[layer.format];
    sum = {sum.kept + part.kept, sum.whole + part.whole};
  }

  /// The type in which a tensor that is not quantised is written.
  DType plain_dtype(DType stored) const {
    if (quantizing() || is_integer(stored)) return stored;
    return options_.to == WeightFormat::bf16 ? DType::bf16 : DType::f32;
  }

  std::string reason_to_keep(const std::string& name, const Linear& source) const {
    const auto in_name = [&](const std::string& part) {
      return name.find(part) != std::string::npos;
    };
    if (std::ranges::any_of(options_.keep, in_name)) return "asked for";
    const std::string weight = name + ".weight";
    if (options_.roles.at(checkpoint_.contains(weight) ? weight : weight + "_packed") !=
        WeightRole::bulk)
      return "sensitive";
    if (source.weight.shape().count() == 0) return "empty";
    const bool ragged =
        options_.to == WeightFormat::nvfp4 && source.in_features() % nvfp4_block != 0;
    return ragged && dialect_ != Dialect::comfy ? "its inputs are no multiple of 16" : "";
  }

  Linear read_source(const std::string& name) const {
    const auto shape = options_.shapes.find(name + ".weight");
    Linear source =
        stored_linear(checkpoint_, name,
                      shape == options_.shapes.end() ? std::nullopt : std::optional(shape->second));
    if (!source.input.quantizes()) source.input.rounding = InputRounding::none;
    if (const auto updates = options_.updates.low_rank.find(name);
        updates != options_.updates.low_rank.end())
      source.adapters = updates->second;
    require_valid(source);
    return source;
  }

  void plan_layer(const std::string& name) {
    const Tensor weight = checkpoint_.find(name + ".weight");
    const Tensor bias = checkpoint_.find(name + ".bias");
    const bool plain = weight && !checkpoint_.is_scaled(name + ".weight") &&
                       !checkpoint_.matrices().contains(name + ".weight");
    // Not a linear as we know them: a table of integers, or GPT-2's transposed Conv1D.
    if (plain && !checkpoint_.contains(name + ".comfy_quant") &&
        (is_integer(weight.dtype()) || (bias && bias.shape() != Shape{weight.size(0)})))
      return;
    const Linear source = read_source(name);
    const std::optional<WeightFormat> stored = format_of(source);
    Layer layer{
        name,
        source,
        source,
        options_.to,
        false,
        {name, source.weight.shape(), {}, quantizing() ? reason_to_keep(name, source) : ""}};

    const bool can_stay = stored && source.adapters.empty() && encoder_.can_hold(source, *stored);
    if (!layer.report.kept_because.empty()) {
      // Only ComfyUI can describe two quantised formats in one file.
      const bool fits = stored == options_.to || dialect_ == Dialect::comfy;
      layer.format = can_stay && !plain && fits ? *stored : WeightFormat::f32;
    }
    layer.keeps_weight = can_stay && layer.format == stored;
    if (!layer.keeps_weight) layer.target = fresh_target(source, layer.format);
    plan_inputs(layer);
    if (layer.target.input.pre_quant_scale && quantizing() &&
        dialect_ == Dialect::compressed_tensors) {
      checkpoint_.fail("layer ", name,
                       " has a pre_quant_scale, which compressed-tensors would not apply; choose "
                       "another dialect");
    }

    // Merged values need more bits than an unscaled FP8 weight has.
    const bool same_type = plain && (source.adapters.empty() || size_of(weight.dtype()) > 1);
    for (const std::string_view suffix : weight_suffixes) others_.erase(concat(name, '.', suffix));
    specs_.merge(encoder_.announce(name, layer.target, layer.format,
                                   plain_dtype(same_type ? weight.dtype() : DType::f32)));
    config_.add(name, layer.target, layer.format);
    groups_[fusion_group(name)].push_back(layers_.size());
    layers_.push_back(std::move(layer));
  }

  /// The target layer for a weight that is encoded anew. Any rotation and adapters are folded into
  /// the weight. So is a pre_quant_scale, if there are adapters or if other tools would ignore it.
  Linear fresh_target(const Linear& source, WeightFormat format) const {
    Linear target{Matrix(formats::dense, source.in_features(), source.weight.codes)};
    if (source.adapters.empty() && format != WeightFormat::fp8 && format != WeightFormat::int8)
      target.input.pre_quant_scale = source.input.pre_quant_scale;
    if (format != WeightFormat::int8) return target;
    target.weight.format = formats::int8;
    target.weight.scales = {host_tensor({source.out_features(), 1}), 1, source.in_features()};
    if (dialect_ != Dialect::comfy) return target;
    for (const Index group : {4, 16, 64, 256}) {
      if (source.in_features() % group == 0) target.input.rotation = group;
    }
    return target;
  }

  /// A layer keeps quantising its input if its format is unchanged and the dialect can express
  /// that.
  void plan_inputs(Layer& layer) const {
    const Linear& source = layer.source;
    Linear& target = layer.target;
    const bool same_inputs =
        format_of(source) == layer.format &&
        static_cast<bool>(source.input.pre_quant_scale) ==
            static_cast<bool>(target.input.pre_quant_scale) &&
        (!source.input.scale || source.input.rotation == target.input.rotation);
    target.input.scale = same_inputs ? source.input.scale : GlobalScale{};
    // int8 needs no calibration, so input quantisation can be turned on while converting.
    const bool asked = layer.format == WeightFormat::int8 &&
                       checkpoint_.options().activations == ActivationPrecision::quantized;
    target.input.rounding = InputRounding::none;
    if (!(same_inputs || asked) || !encoder_.can_round_inputs(target, layer.format)) {
      layer.report.became_weight_only = quantizing() && source.input.quantizes();
      target.input.scale = {};
    } else if (asked || source.input.quantizes()) {
      target.quantize_input();
    }
  }

  /// Engines that fuse q, k and v, or gate and up, need one global scale for them.
  static std::string fusion_group(const std::string& name) {
    constexpr std::array<std::pair<std::string_view, const char*>, 6> leaders{
        {{"k_proj", "q_proj"},
         {"v_proj", "q_proj"},
         {"to_k", "to_q"},
         {"to_v", "to_q"},
         {"up_proj", "gate_proj"},
         {".w3", ".w1"}}};
    for (const auto& [part, leader] : leaders) {
      if (name.ends_with(part)) return name.substr(0, name.size() - part.size()) + leader;
    }
    return name;
  }

  Linear in_new_order(const Layer& layer, const Linear& linear) const {
    const auto order = rearrangement_.outputs.find(layer.name);
    if (order == rearrangement_.outputs.end()) return linear;
    Linear moved = select_outputs(linear, order->second);
    if (linear.weight.has_scale_grid() && strategy_of(linear) == "tensor")
      moved.weight.scales = linear.weight.scales;
    return moved;
  }

  /// The values that the layer's new weight stands for, on the device.
  Tensor new_values(const Layer& layer) const {
    Linear source = in_new_order(layer, layer.source);
    if (layer.target.input.pre_quant_scale) source.input.pre_quant_scale = {};
    const Tensor weight = effective_weight(device_, source);
    const Index group = layer.target.input.rotation;
    return group == 0 ? weight : hadamard(device_, weight, group);
  }

  float largest_of(const Tensor& weight) const {
    return to_values<float>(device_.download(amax(device_, weight)))[0];
  }

  Tensor shared_amax(const Layer& layer, const Tensor& weight) {
    const std::string group = fusion_group(layer.name);
    const auto [known, is_new] = group_amax_.try_emplace(group, largest_of(weight));
    for (const std::size_t member : groups_.at(group)) {
      const Layer& other = layers_[member];
      if (is_new && other.name != layer.name && other.format == layer.format)
        known->second = std::max(known->second, largest_of(new_values(other)));
    }
    return upload(device_, from_values(std::vector{known->second}, {}));
  }

  Linear converted(const Layer& layer, ConvertedLayer& report) {
    if (layer.keeps_weight) {
      if (report.kept_because.empty()) report.error = 0;  // Only rearranged.
      return in_new_order(layer, layer.target);
    }
    Linear result = layer.target;
    if (!is_quantized(layer.format)) {
      const Linear& source = layer.source;
      if (source.weight.is_dense() && source.adapters.empty()) {
        result.weight = in_new_order(layer, source).weight;
      } else {
        const Tensor weight = new_values(layer);
        const DType dtype = specs_.at(layer.name + ".weight").dtype;
        result.weight = host_clone(device_.download(weight), dtype);
        if (!source.adapters.empty()) measure_merge(layer, weight, stored_values(device_, result));
      }
      return result;
    }
    const Tensor weight = new_values(layer);
    const Tensor largest =
        layer.format == WeightFormat::int8 ? Tensor{} : shared_amax(layer, weight);
    result.weight =
        download_matrix(device_, quantize_weight(device_, weight, layer.format, dialect_, largest));
    const Tensor rounded = stored_values(device_, result);
    measure_merge(layer, weight, rounded);
    report.error = relative_error(device_, rounded, weight);
    if (!std::isfinite(*report.error))
      checkpoint_.fail("layer ", layer.name, ": its weight is not all finite");
    return result;
  }

  const D& device_;
  const Checkpoint& checkpoint_;
  const ConvertOptions& options_;
  Dialect dialect_;
  const Rearrangement& rearrangement_;
  TensorMap others_;  // Tensors that are not part of a linear's weight.
  LinearEncoder encoder_;
  ConvertedConfig config_;
  std::vector<Layer> layers_;
  TensorSpecs specs_;
  std::map<std::string, std::vector<std::size_t>> groups_;  // Of fused layers, by their index.
  std::map<std::string, float> group_amax_;
  std::map<WeightFormat, Projection> merged_;
};

}  // namespace tpkit::detail
