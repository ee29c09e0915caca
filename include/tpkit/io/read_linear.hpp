#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/io/read_scheme.hpp"
#include "tpkit/quant/linear.hpp"

// Tells a stored layer's format from the file's markers and the configs beside it, and refuses to
// guess: NVFP4 dialects can agree in every name and shape, and a wrong one gives plausible numbers.

namespace tpkit {
namespace detail {

/// A value for `BlockScales::rows` that means one scale for the whole weight.
inline constexpr Index every_row = Index{1} << 40;

/// `read_linear`, but a weight that needs it is left to `Matrix::rearrange`.
Linear stored_linear(const Checkpoint& checkpoint, const std::string& layer,
                     const std::optional<Shape>& shape);

#if TPKIT_DEFINITIONS

class LinearReader {
 public:
  LinearReader(const Checkpoint& checkpoint, std::string layer)
      : checkpoint_(checkpoint),
        layer_(std::move(layer)),
        marker_(comfy_marker(checkpoint_, layer_)),
        by_comfy_(has("comfy_quant") ||
                  (!marker_.empty() && !is_modelopt_single_file(checkpoint_))) {}

  Linear read(const std::optional<Shape>& shape) && {
    const std::string smoothing = spelling({"pre_quant_scale", "input_quantizer._pre_quant_scale"});
    Linear linear{.bias = take("bias"),
                  .input = InputTransform{.pre_quant_scale = take(smoothing)},
                  .name = layer_};
    const auto given = checkpoint_.matrices().find(name("weight"));
    if (by_comfy_) {
      scheme_ = comfy_scheme(marker_);
    } else if (given == checkpoint_.matrices().end()) {
      require_known_keys(marker_, {"format", "full_precision_matrix_mult"});
      if (is_configured()) scheme_ = configured_scheme(checkpoint_, layer_);
    }
    if (given != checkpoint_.matrices().end()) {
      linear.weight = given->second;
      linear.input.order = checkpoint_.input_order(given->first);
      weight_only_ = true;
    } else if (const std::optional<DType> codes = stored_codes()) {
      read_quantized(linear, *codes, shape);
    } else {
      linear.weight = checkpoint_.floats(name("weight"), shape.value_or(matrix("weight").shape()));
      if (scheme_.rotation != 0) fail("its marker says convrot, but its weight is not quantised");
    }

    if (shape && linear.weight.shape() != *shape) {
      fail("its weight has shape ", linear.weight.shape(), ", but the model needs ", *shape);
    }
    if (linear.bias) checkpoint_.floats(name("bias"), {linear.out_features()});
    if (linear.input.pre_quant_scale) checkpoint_.floats(name(smoothing), {linear.in_features()});
    linear.input.rounding = fast_rounding(linear.weight);
    if (linear.can_quantize_input() && quantizes_input()) linear.quantize_input();
    return linear;
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    checkpoint_.fail("layer ", layer_, ": ", parts...);
  }

  std::string name(std::string_view suffix) const { return layer_ + '.' + std::string(suffix); }
  bool has(std::string_view suffix) const { return checkpoint_.contains(name(suffix)); }
  ActivationPrecision wanted() const { return checkpoint_.options().activations; }

  /// The roundings that are not to the weight's own quantised format.
  InputRounding fast_rounding(const Matrix& weight) const {
    const bool for_speed = checkpoint_.rounds_for_speed();
    if (weight.is_dense())
      return for_speed && size_of(weight.codes.dtype()) == 2 ? InputRounding::weight_type
                                                             : InputRounding::none;
    const bool in_8_bits =
        weight.format.has_inline_scales()
            ? for_speed || wanted() >= ActivationPrecision::quantized
            : weight.format == formats::nvfp4 && wanted() >= ActivationPrecision::int8;
    return in_8_bits ? InputRounding::int8_blocks : InputRounding::none;
  }

  bool quantizes_input() const {
    return wanted() == ActivationPrecision::quantized ||
           (wanted() == ActivationPrecision::as_stored && !weight_only_);
  }

  /// The first of the alternative `suffixes` that the layer has a tensor for, or else the first
  /// one.
  std::string spelling(std::initializer_list<const char*> suffixes) const {
    const auto* found = std::ranges::find_if(suffixes, [&](const char* one) { return has(one); });
    return found == suffixes.end() ? *suffixes.begin() : *found;
  }

  /// The layer's tensor, or an absent one. Marks it used; `refuse_the_rest` rejects unused tensors.
  Tensor take(const std::string& suffix) {
    taken_.insert(suffix);
    return checkpoint_.find(name(suffix));
  }

  Tensor matrix(const std::string& suffix) {
    Tensor tensor = checkpoint_.tensor(name(suffix));
    if (tensor.dims() != 2)
      fail("its ", suffix, " has shape ", tensor.shape(), ", expected a matrix");
    return take(suffix);
  }

  /// Absent if the layer has no such tensor.
  Tensor take_scales(const std::string& suffix) {
    Tensor tensor = take(suffix);
    if (!tensor) return {};
    if (is_integer(tensor.dtype())) fail("its ", suffix, " is ", tensor.dtype(), ", not floats");
    for (const float value : to_values<float>(tensor)) {
      if (!std::isfinite(value) || value < 0) fail("its ", suffix, " is ", value);
    }
    return tensor;
  }

  /// Absent if the layer has no such tensor.
  GlobalScale scalar(const std::string& suffix, ScaleRule rule = ScaleRule::multiplies) {
    const Tensor tensor = take_scales(suffix);
    if (!tensor) return {};
    if (tensor.count() != 1)
      fail("its ", suffix, " has shape ", tensor.shape(), ", expected one scale");
    const float value = to_values<float>(tensor)[0];
    if (value == 0 && rule == ScaleRule::divides) fail("its ", suffix, " is 0");
    return GlobalScale::of(value, rule);
  }

  /// e4m3, i8, or u8 for NVFP4. Absent if the weight is none of these.
  std::optional<DType> stored_codes() const {
    if (has("weight_packed") && !has("weight_global_scale"))
      fail("it is in a compressed-tensors format other than NVFP4");
    if (has("weight_packed") || has("weight_scale_2")) return DType::u8;
    const DType stored = checkpoint_.tensor(name("weight")).dtype();
    if (stored == DType::e4m3 || (stored == DType::u8 && scheme_.codes == DType::e4m3))
      return DType::e4m3;
    if (stored == DType::i8 && checkpoint_.is_scaled(name("weight"))) return DType::i8;
    return {};
  }

  /// Whether the quantisation configs apply to this layer. They may be stale for a plain weight.
  bool is_configured() const {
    const bool scaled = checkpoint_.is_scaled(name("weight"));
    return stored_codes() ? scaled || !is_exempt(checkpoint_, layer_) : scaled;
  }

  void read_quantized(Linear& linear, DType codes, const std::optional<Shape>& shape) {
    if (scheme_.codes.value_or(codes) != codes) {
      const auto format = [](DType type) {
        return type == DType::u8 ? "NVFP4" : type == DType::i8 ? "int8" : "FP8";
      };
      fail("its tensors are those of ", format(codes), ", but its marker or config says ",
           format(*scheme_.codes));
    }
    if (codes == DType::u8) {
      read_nvfp4(linear, shape);
    } else {
      read_8_bits(linear, matrix("weight").reinterpret(codes));
    }
    const std::string early_marker = scaled_fp8_marker(checkpoint_);
    if (marker_.flag("full_precision_matrix_mult").value_or(false) ||
        scheme_.inputs == InputScheme::none ||
        (!early_marker.empty() && checkpoint_.tensor(early_marker).count() == 2)) {
      weight_only_ = true;
    }
    linear.input.rotation = scheme_.rotation;
    if (scheme_.rotation != 0 && linear.in_features() % scheme_.rotation != 0) {
      fail("its convrot_groupsize of ", scheme_.rotation, " does not divide its ",
           linear.in_features(), " inputs");
    }
    refuse_the_rest();
  }

  void refuse_the_rest() {
    const auto shifts = [&](const char* suffix) {
      const Tensor points = take(suffix);
      return points && std::ranges::any_of(to_values<float>(points), std::identity{});
    };
    if (shifts("weight_zero_point")) fail("its weight_zero_point is not 0, and tpkit applies none");
    if (shifts("input_zero_point")) scheme_.unfollowed = "an input_zero_point";
    if (take("input_scale_ub")) scheme_.unfollowed = "an input_scale_ub";
    if (!scheme_.unfollowed.empty()) taken_.insert({"output_scale", "output_zero_point"});
    for (const std::string& suffix : suffixes_of(checkpoint_, layer_)) {
      if (!taken_.contains(suffix) && !is_harmless(name(suffix)))
        fail("it has ", suffix, ", which tpkit does not apply");
    }
    if (!scheme_.unfollowed.empty() && wanted() == ActivationPrecision::as_stored) {
      fail("it asks for ", scheme_.unfollowed,
           ", a rounding of activations that tpkit does not reproduce; pass --activations full "
           "(CheckpointOptions::activations) to leave them unrounded");
    }
  }

  void read_8_bits(Linear& linear, const Tensor& codes) {
    const BlockScales scales = block_scales(codes);
    const std::string input_scale = spelling({"input_scale", "scale_input", "activation_scale"});
    const bool whole = scales.rows == every_row;
    const Index width = std::max<Index>(codes.size(1), 1);
    // Inputs are scaled in the weight's own blocks of columns, or else all at once.
    if (scheme_.inputs == InputScheme::by_token &&
        std::min(scheme_.input_group > 0 ? scheme_.input_group : width, width) !=
            std::min(scales.columns, width)) {
      scheme_.unfollowed = "inputs scaled in other blocks than the weight";
    }
    // Inputs with a scale for each token need a grid of scales in the weight too.
    const bool by_token = scheme_.inputs == InputScheme::by_token && quantizes_input();
    if (codes.dtype() == DType::e4m3 && whole && !by_token) {
      linear.weight = Matrix::fp8(codes, GlobalScale::of(to_values<float>(scales.values)[0]));
    } else {
      linear.weight = Matrix::block_scaled(codes, scales);
      if (scheme_.inputs == InputScheme::by_tensor)
        scheme_.unfollowed = "one dynamic scale for all inputs";
    }
    if (scheme_.inputs == InputScheme::by_token || scheme_.inputs == InputScheme::by_tensor ||
        !scheme_.unfollowed.empty()) {
      taken_.insert(input_scale);  // The tools that wrote the layer ignore it too.
    } else {
      linear.input.scale = scalar(input_scale);
      weight_only_ = !linear.input.scale;
    }
  }

  /// ModelOpt adds and drops dimensions of size 1.
  static std::vector<Index> squeezed(const Shape& shape) {
    std::vector<Index> sizes(shape.begin(), shape.end());
    std::erase(sizes, 1);
    return sizes;
  }

  BlockScales block_scales(const Tensor& codes) {
    const std::string suffix = spelling({"weight_scale", "scale_weight", "weight_scale_inv"});
    const Tensor stored = take_scales(suffix);
    const Index rows = codes.size(0);
    const Index width = std::max<Index>(codes.size(1), 1);
    if (suffix == "weight_scale_inv" && !scheme_.stated)
      fail("it is block-scaled, and no config beside it gives its weight_block_size");
    if (!stored) {
      if (scheme_.stated && !by_comfy_) fail("its weight_scale is missing");
      return {from_values(std::vector{1.F}, {1, 1}), every_row, width};
    }
    const Tensor values = host_contiguous(stored);
    if (scheme_.block) {
      const Shape& block = *scheme_.block;
      const Shape grid{ceil_div(rows, block[0]), ceil_div(width, block[1])};
      if (squeezed(values.shape()) != squeezed(grid)) {
        fail("its ", suffix, " has shape ", values.shape(), ", but a weight of ", codes.shape(),
             " in blocks of ", block, " needs ", grid);
      }
      return {values.reshape(grid), block[0], block[1]};
    }
    if (values.count() == 1) return {values.reshape({1, 1}), every_row, width};
    if (values.shape() != Shape{rows} && values.shape() != Shape{rows, 1}) {
      fail("its ", suffix, " has shape ", values.shape(), ", which is neither one scale nor one ",
           "for each of its ", rows, " rows, and no config gives a size of blocks");
    }
    if (codes.dtype() == DType::i8 && !scheme_.stated &&
        checkpoint_.options().dialect.value_or(Dialect::comfy) == Dialect::comfy) {
      fail(
          "it is int8, and no marker with a format or config says whether it is rotated "
          "(ConvRot); if it is not, pass --from-dialect (CheckpointOptions::dialect) as modelopt");
    }
    return {values.reshape({rows, 1}), 1, width};
  }

  void read_nvfp4(Linear& linear, const std::optional<Shape>& shape) {
    const bool packed = has("weight_packed");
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
    linear.input.scale = scalar(packed ? "input_global_scale" : "input_scale", rule);
    weight_only_ = !linear.input.scale && dialect != Dialect::comfy;
    if (!scheme_.unfollowed.empty()) taken_.insert("input_scale");  // Of another format.
  }

  static Shape scale_shape(const Tensor& codes, ScaleLayout layout) {
    return nvfp4_scale_shape(codes.size(0), codes.size(1) / 8, layout);
  }

  Dialect decide_dialect(const Tensor& codes, const Tensor& scales) const {
    constexpr const char* dialect_option = "--from-dialect (CheckpointOptions::dialect)";
    const std::optional<Dialect> given = checkpoint_.options().dialect;
    const bool could_be_plain = scales.shape() == scale_shape(codes, ScaleLayout::row_major);
    const bool could_be_tiled = scales.shape() == scale_shape(codes, ScaleLayout::tiled);
    const bool single_file = is_modelopt_single_file(checkpoint_);
    const auto contradiction = [&](std::string_view writer) {
      fail(dialect_option, " says ", *given, ", but the checkpoint says that ", writer,
           " wrote it");
    };

    if (by_comfy_) {
      if (given && given != Dialect::comfy) contradiction("ComfyUI");
      return Dialect::comfy;
    }
    const bool given_modelopt = given == Dialect::modelopt || given == Dialect::modelopt_tiled;
    if (modelopt_settings(checkpoint_).empty() && !given_modelopt) {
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

  /// Writers pad to 16 and do not record it, so the true shape is known only from other tensors.
  Shape true_shape(const Nvfp4View& view, const Linear& linear) const {
    const Config recorded = checkpoint_.quantization().shapes.section(layer_);
    return {recorded.size("rows").value_or(linear.bias ? linear.bias.count() : view.rows()),
            recorded.size("columns").value_or(linear.input.pre_quant_scale
                                                  ? linear.input.pre_quant_scale.count()
                                                  : view.columns)};
  }

  Nvfp4View cropped(Nvfp4View view, const Shape& shape) const {
    if (shape.dims() != 2 || (view.rows() != shape[0] && view.rows() != round_up(shape[0], 16)) ||
        view.columns != round_up(shape[1], 16)) {
      fail("its codes hold a weight of ", Matrix(view).shape(), ", which is not ", shape,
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
  bool by_comfy_;
  LayerScheme scheme_;
  bool weight_only_ = false;  // Whether the files say to leave the input unrounded.
  std::set<std::string> taken_{"comfy_quant"};
};

TPKIT_INLINE Linear stored_linear(const Checkpoint& checkpoint, const std::string& layer,
                                  const std::optional<Shape>& shape) {
  return LinearReader(checkpoint, layer).read(shape);
}

#endif

}  // namespace detail

/// The linear whose tensors are named `layer`.weight and so on, in the format in which it is
/// stored. The result has no adapters. It views the checkpoint's memory, unless the file arranges
/// the codes otherwise than a `Matrix`. If `shape` is given, as [out_features, in_features], the
/// weight must have it, or is cropped to it if padded. Throws a FileError that names the layer and
/// the fault.
inline Linear read_linear(const Checkpoint& checkpoint, const std::string& layer,
                          const std::optional<Shape>& shape = {}) {
  Linear linear = detail::stored_linear(checkpoint, layer, shape);
  linear.weight = detail::rearranged(linear.weight);
  return linear;
}

}  // namespace tpkit
