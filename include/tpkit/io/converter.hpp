#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/core/progress.hpp"
#include "tpkit/io/write_linear.hpp"
#include "tpkit/quant/quantize.hpp"
#include "tpkit/quant/weight_role.hpp"

namespace tpkit {

/// What `convert` did with one layer.
struct ConvertedLayer {
  std::string name;
  Shape shape;
  std::optional<double> error;  ///< If it was quantised: the weight's relative RMS error.
  std::string kept_because;     ///< If it was left alone although the target is a quantised format.
  /// It quantised its input with no stored scale, which the new format or dialect cannot say; or it
  /// had a scale for another format.
  bool became_weight_only = false;
};

struct ConvertOptions {
  WeightFormat to = WeightFormat::nvfp4;
  Dialect dialect = Dialect::comfy;
  /// Layers to leave unquantised: those whose name contains one of these, besides sensitive ones.
  std::vector<std::string> keep{};
  /// The true shapes of weights, by tensor name, for files that pad them without saying so.
  std::map<std::string, Shape, std::less<>> shapes{};
  std::function<void(const ConvertedLayer&)> on_layer{};
  Progress progress{};  ///< In tensors and layers.
  /// By tensor name, as `Statement::roles` gives them. Other tensors' roles are guessed by name.
  std::map<std::string, WeightRole, std::less<>> roles{};
};

namespace detail {

/// Per row: the sum of squares of got - want, and of want.
template <class T>
struct SquaredError {
  Rows<const float> got;
  Rows<const T> want;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* a = got[row];
    const T* b = want[row];
    const float wrong = lanes.sum(width, [&](Index i) { return (a[i] - b[i]) * (a[i] - b[i]); });
    const float total = lanes.sum(width, [&](Index i) { return float{b[i]} * b[i]; });
    lanes.for_each(2, [&](Index i) { out[row][i] = i == 0 ? wrong : total; });
  }
};

/// The work of `convert`, once `options.roles` has every tensor of the checkpoint.
template <Device D>
class Converter {
 public:
  Converter(const D& device, const Checkpoint& checkpoint, const ConvertOptions& options)
      : device_(device),
        checkpoint_(checkpoint),
        options_(options),
        others_(checkpoint.tensors()),
        encoder_(options.dialect) {
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      const std::size_t dot = name.rfind('.');
      const bool is_weight = name.ends_with(".weight") || name.ends_with(".weight_packed");
      if (is_weight && tensor.dims() == 2) plan_layer(name.substr(0, dot));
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
  }

  Config write(const Path& path) {
    const Config config = encoder_.config(checkpoint_.config());
    SafetensorsWriter writer(path, specs_, encoder_.metadata(checkpoint_.metadata(), config));
    Index done = 0;
    const auto step = [&] {
      report(options_.progress, ++done, std::ssize(layers_) + std::ssize(others_));
    };
    for (const Layer& layer : layers_) {
      ConvertedLayer report = layer.report;
      for (const auto& [name, tensor] : encoder_.tensors(layer.name, converted(layer, report)))
        writer.write(name, tensor);
      if (options_.on_layer) options_.on_layer(report);
      step();
    }
    for (const auto& [name, tensor] : others_) {
      const DType dtype = specs_.at(name).dtype;
      writer.write(name, dtype == tensor.dtype() ? tensor : host_clone(tensor, dtype));
      step();
    }
    writer.commit();
    return config;
  }

 private:
  struct Layer {
    std::string name;
    Linear source;
    WeightFormat format;
    DType dtype;  // Of a weight that is not quantised.
    ConvertedLayer report;
  };

  bool quantizing() const {
    return options_.to == WeightFormat::nvfp4 || options_.to == WeightFormat::fp8;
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
    if (shape_of(source.weight).count() == 0) return "empty";
    const bool ragged =
        options_.to == WeightFormat::nvfp4 && source.in_features() % nvfp4_block != 0;
    return ragged && options_.dialect != Dialect::comfy ? "its inputs are no multiple of 16" : "";
  }

  void plan_layer(const std::string& name) {
    const Tensor weight = checkpoint_.find(name + ".weight");
    const Tensor bias = checkpoint_.find(name + ".bias");
    const bool plain = weight && !checkpoint_.is_scaled(name + ".weight");
    // Not a linear as we know them: a table of integers, or GPT-2's transposed Conv1D.
    if (plain && (is_integer(weight.dtype()) || (bias && bias.shape() != Shape{weight.size(0)})))
      return;
    const auto shape = options_.shapes.find(name + ".weight");
    Linear source =
        read_linear(checkpoint_, name,
                    shape == options_.shapes.end() ? std::nullopt : std::optional(shape->second));
    const std::optional<WeightFormat> stored = format_of(source.weight);
    ConvertedLayer report{
        name, shape_of(source.weight), {}, quantizing() ? reason_to_keep(name, source) : ""};

    WeightFormat format = options_.to;
    if (!report.kept_because.empty()) {
      // Only ComfyUI can describe two quantised formats in one file.
      const bool can_stay = !plain && (stored == options_.to || options_.dialect == Dialect::comfy);
      format = can_stay ? stored.value_or(WeightFormat::f32) : WeightFormat::f32;
    }
    if (format != stored || (!source.input_scale && options_.dialect != Dialect::comfy)) {
      report.became_weight_only = stored && quantizing() && !source.full_precision_matrix_mult;
      source.input_scale = {};
      source.full_precision_matrix_mult = true;
    }
    if (source.pre_quant_scale && quantizing() && options_.dialect == Dialect::compressed_tensors) {
      checkpoint_.fail("layer ", name,
                       " has a pre_quant_scale, which compressed-tensors would not apply; choose "
                       "another dialect");
    }

    const DType dtype = plain_dtype(plain ? weight.dtype() : DType::f32);
    for (const char* suffix : weight_suffixes) others_.erase(name + '.' + suffix);
    specs_.merge(encoder_.announce(name, source, format, dtype));
    groups_[fusion_group(name)].push_back(layers_.size());
    layers_.push_back({name, source, format, dtype, report});
  }

  /// The weight on the device, in a type that kernels take.
  Tensor decoded(const Matrix& weight) const {
    if (const auto* dense = std::get_if<Tensor>(&weight)) {
      return upload(device_, *dense, is_compute_type(dense->dtype()) ? dense->dtype() : DType::f32);
    }
    const Matrix packed = upload_matrix(device_, weight, DType::f32);
    if (const auto* fp8 = std::get_if<Fp8View>(&packed)) return dequantize(device_, *fp8);
    return dequantize(device_, std::get<Nvfp4View>(packed));
  }

  /// Engines that fuse q, k and v, or gate and up, need one global scale for them.
  static std::string fusion_group(const std::string& name) {
    constexpr std::array<std::pair<std::string_view, const char*>, 5> leaders{
        {{"k_proj", "q_proj"},
         {"v_proj", "q_proj"},
         {"to_k", "to_q"},
         {"to_v", "to_q"},
         {"up_proj", "gate_proj"}}};
    for (const auto& [part, leader] : leaders) {
      if (name.ends_with(part)) return name.substr(0, name.size() - part.size()) + leader;
    }
    return name;
  }

  float largest_of(const Tensor& weight) const {
    return to_values<float>(device_.download(amax(device_, weight)))[0];
  }

  Tensor shared_amax(const Layer& layer, const Tensor& weight) {
    const std::string group = fusion_group(layer.name);
    const auto [known, is_new] = group_amax_.try_emplace(group, largest_of(weight));
    for (const std::size_t member : groups_.at(group)) {
      const Layer& other = layers_[member];
      if (is_new && other.name != layer.name && other.format == layer.format) {
        known->second = std::max(known->second, largest_of(decoded(other.source.weight)));
      }
    }
    return upload(device_, from_values(std::vector{known->second}, {}));
  }

  Linear converted(const Layer& layer, ConvertedLayer& report) {
    Linear result = layer.source;
    const bool quantized = layer.format == WeightFormat::nvfp4 || layer.format == WeightFormat::fp8;
    if (!quantized) {
      const auto* dense = std::get_if<Tensor>(&layer.source.weight);
      const Tensor values = dense ? *dense : device_.download(decoded(layer.source.weight));
      result.weight = values.dtype() == layer.dtype ? values : host_clone(values, layer.dtype);
    } else if (layer.format == format_of(layer.source.weight)) {
      if (report.kept_because.empty()) report.error = 0;  // Only rearranged.
    } else {
      const Tensor weight = decoded(layer.source.weight);
      result.weight = quantize(weight, shared_amax(layer, weight), layer.format);
      report.error = relative_error(decoded(result.weight), weight);
      if (!std::isfinite(*report.error))
        checkpoint_.fail("layer ", layer.name, ": its weight is not all finite");
    }
    return result;
  }

  Matrix quantize(const Tensor& weight, const Tensor& largest, WeightFormat format) const {
    if (format == WeightFormat::fp8) {
      const Fp8View view = quantize_fp8(device_, weight, fp8_scale(device_, largest));
      return Fp8View{device_.download(view.codes), {device_.download(view.scale.value)}};
    }
    const GlobalScale scale =
        nvfp4_global_scale(device_, largest, options_.dialect, weight.dtype());
    Nvfp4View view = quantize_nvfp4(device_, weight, scale, options_.dialect);
    for (Tensor* part : {&view.codes, &view.scales, &view.global_scale.value})
      *part = device_.download(*part);
    return view;
  }

  double relative_error(const Tensor& got, const Tensor& want) const {
    const Tensor squares = device_.empty({want.size(0), 2}, DType::f32);
    dispatch(want.dtype(), [&]<class T>(T) {
      device_.for_rows(want.size(0), want.size(1),
                       SquaredError<T>{Rows<const float>(got), Rows<const T>(want),
                                       Rows<float>(squares), want.size(1)});
    });
    const auto total = [&](Index column) {
      const std::vector<double> rows =
          to_values<double>(device_.download(squares.select(1, column)));
      return std::reduce(rows.begin(), rows.end());
    };
    const double wrong = total(0);
    return wrong == 0 ? 0 : std::sqrt(wrong / total(1));
  }

  const D& device_;
  const Checkpoint& checkpoint_;
  const ConvertOptions& options_;
  TensorMap others_;  // Tensors that are not part of a linear's weight.
  LinearEncoder encoder_;
  std::vector<Layer> layers_;
  TensorSpecs specs_;
  std::map<std::string, std::vector<std::size_t>> groups_;  // Of fused layers, by their index.
  std::map<std::string, float> group_amax_;
};

}  // namespace detail

}  // namespace tpkit
