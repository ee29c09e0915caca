#pragma once

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/quant/cutting.hpp"
#include "tpkit/quant/hadamard.hpp"
#include "tpkit/quant/low_rank.hpp"
#include "tpkit/quant/matmul.hpp"

namespace tpkit {

/// How a linear with a quantised weight rounds its input. The last three quantise the input to the
/// weight's own format (W8A8 or W4A4), and differ in where the scale comes from.
enum class InputRounding : std::uint8_t {
  none,  ///< The input stays as it is (weight-only).
  /// By `round_to_int8`, which is faster on the CPU. Only for a weight in NVFP4, or with inline
  /// scales.
  int8_blocks,
  weight_type,   ///< To the type in which a dense weight is held, such as bf16.
  stored_scale,  ///< With `InputTransform::scale`.
  /// With a scale from the largest magnitude on any rank. Only for a weight with a global scale.
  per_tensor,
  /// With a scale for each token, and for each tile of columns if the weight has a grid of scales.
  per_token,
};

/// What a linear does to its input x before the product, in the order of the members.
struct InputTransform {
  Tensor pre_quant_scale{};  ///< [in_features], optional. Multiplies x, as AWQ and SmoothQuant ask.
  Index rotation = 0;        ///< Unless 0, x goes through `hadamard` in groups of this size.
  InputRounding rounding = InputRounding::none;  ///< How x is rounded.
  GlobalScale scale{};                           ///< For `InputRounding::stored_scale`.
  /// i64 [in_features], optional: for each column of the weight, the input that it multiplies. This
  /// applies before the other members.
  Tensor order{};

  /// Whether x is quantised to the weight's format.
  bool quantizes() const { return rounding >= InputRounding::stored_scale; }
};

/// A linear layer's weights and settings: y = input(x) weight^T + bias + adapters(x). It refers to
/// its tensors and copies none of them. Layers are built from it.
struct Linear {
  Matrix weight{};                  ///< [out_features, in_features], in any format.
  Tensor bias{};                    ///< [out_features], optional.
  InputTransform input{};           ///< By default, x is multiplied as it is.
  std::vector<LowRank> adapters{};  ///< Low-rank updates, each added to the output.
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.

  /// The width of y: the weight's rows.
  Index out_features() const { return weight.shape()[0]; }
  /// The width of x: the weight's columns.
  Index in_features() const { return weight.shape()[1]; }

  /// `slice_inputs` can cut at multiples of this number: whole blocks, and whole rotated groups.
  Index input_alignment() const {
    return std::lcm(weight.format.block_columns, std::max<Index>(input.rotation, 1));
  }

  /// Whether a `RowParallelLinear` always shards this layer by its outputs: if its inputs are
  /// reordered, or its blocks are so wide that shares of whole blocks would be uneven.
  bool is_cut_by_outputs() const { return input.order || weight.format.has_wide_blocks(); }

  /// The tp members' shares of a `RowParallelLinear`'s inputs should start at multiples of this.
  Index share_alignment() const { return is_cut_by_outputs() ? 1 : input_alignment(); }

  /// Whether tpkit can quantise an input to the weight's format: FP8, int8 or NVFP4.
  bool can_quantize_input() const {
    return !weight.is_dense() && formats::is_built_in(weight.format) &&
           !weight.format.has_inline_scales();
  }

  /// Makes the layer quantise its input as checkpoints usually mean it: with the stored scale if
  /// there is one, else per token for a weight with a grid of scales, else per tensor.
  void quantize_input() {
    input.rounding = input.scale               ? InputRounding::stored_scale
                     : weight.has_scale_grid() ? InputRounding::per_token
                                               : InputRounding::per_tensor;
  }
};

/// A linear whose weight is known to be NVFP4, with the fields that its checkpoints have. It
/// converts to a `Linear`.
struct Nvfp4Linear {
  Nvfp4View weight{};                      ///< [out_features, in_features]
  Tensor bias{};                           ///< [out_features], optional.
  Tensor pre_quant_scale{};                ///< [in_features], optional. Multiplies the input.
  GlobalScale input_scale{};               ///< Optional: the global scale for quantising the input.
  bool full_precision_matrix_mult = true;  ///< If false, the input is quantised to NVFP4 too.

  /// The width of the output: the weight's rows.
  Index out_features() const { return weight.rows(); }
  /// The width of the input: the weight's columns.
  Index in_features() const { return weight.columns; }

  /// This layer as a `Linear`, which shares its tensors.
  operator Linear() const {
    Linear linear{weight, bias, InputTransform{.pre_quant_scale = pre_quant_scale}};
    linear.input.scale = input_scale;
    if (!full_precision_matrix_mult) linear.quantize_input();
    return linear;
  }
};

/// What `slice_inputs` and `slice_nvfp4_inputs` return: a linear over some inputs of a larger one.
template <class Layer>
struct InputSlice {
  Layer linear;  ///< Gives this slice's term of the output. It has no bias.
  Tensor bias;   ///< The larger linear's, to add once after the sum over slices. May be absent.
};

namespace detail {

/// Whether a token's scale depends on columns that other ranks hold.
inline bool splits_token_scales(const Linear& linear) {
  return linear.input.rounding == InputRounding::per_token && linear.weight.scales.first_column;
}

inline void require_possible_rounding(const Linear& linear) {
  const Matrix& weight = linear.weight;
  const InputRounding rounding = linear.input.rounding;
  if (rounding == InputRounding::none) return;
  require(rounding == InputRounding::weight_type ? weight.is_dense()
          : rounding == InputRounding::int8_blocks
              ? int8_block(weight.format) > 0
              : linear.can_quantize_input() &&
                    (rounding != InputRounding::per_tensor || weight.format.has_global_scale),
          "a linear whose weight is ", weight.format.name, " cannot round its input in that way");
  require(rounding != InputRounding::stored_scale || linear.input.scale,
          "a linear that rounds with a stored scale needs input.scale");
}

inline void require_valid(const Linear& linear) {
  const InputTransform& input = linear.input;
  require_valid(linear.weight);
  require_possible_rounding(linear);
  if (linear.bias) require_shape(linear.bias, {linear.out_features()}, "a linear's bias");
  if (input.pre_quant_scale)
    require_shape(input.pre_quant_scale, {linear.in_features()}, "a linear's pre_quant_scale");
  if (input.order)
    require_shape(input.order, {linear.in_features()}, "the order of a linear's inputs");
  if (input.scale) require_scale(input.scale, "a linear's input scale");
  const Index group = input.rotation;
  require(group == 0 || (is_power_of_4(group) && linear.in_features() % group == 0),
          "a linear's input rotation must be a power of 4 that divides its ", linear.in_features(),
          " inputs, got ", group);
  for (const LowRank& adapter : linear.adapters) require_valid(adapter, linear.weight.shape());
}

inline Nvfp4Linear as_nvfp4(const Linear& linear) {
  return {linear.weight.as_nvfp4(), linear.bias, linear.input.pre_quant_scale, linear.input.scale,
          !linear.input.quantizes()};
}

}  // namespace detail

/// The linear that gives the outputs in `ranges` of the host `linear`, in that order, with their
/// bias, scales and adapters. Never requantises.
inline Linear select_outputs(Linear linear, const Ranges& ranges) {
  detail::require_valid(linear);
  linear.weight = detail::select_rows(linear.weight, ranges);
  if (linear.bias) linear.bias = detail::select_rows(linear.bias, ranges);
  for (LowRank& adapter : linear.adapters) adapter = detail::select_outputs(adapter, ranges);
  return linear;
}

/// The part of the host `linear` that reads the inputs in `range`. Never requantises, so it throws
/// an InvalidArgument unless the cuts fall on multiples of `input_alignment` or at the end.
inline InputSlice<Linear> slice_inputs(Linear linear, Range range) {
  detail::require_valid(linear);
  detail::require(!linear.input.order || range == Range{0, linear.in_features()},
                  "a linear that reorders its inputs can be cut only by its outputs");
  linear.weight = detail::slice_columns(linear.weight, range);
  if (Tensor& scale = linear.input.pre_quant_scale) scale = scale.slice(0, range);
  const Index group = std::max<Index>(linear.input.rotation, 1);
  detail::require(range.start % group == 0 && range.stop % group == 0, "the inputs ", range,
                  " would split a group of ", group, " that is rotated together");
  for (LowRank& adapter : linear.adapters) adapter.down = adapter.down.slice(1, range);
  Tensor bias = std::exchange(linear.bias, {});
  return {std::move(linear), std::move(bias)};
}

/// The outputs in `ranges` of a host NVFP4 linear, as `select_outputs` gives them.
inline Nvfp4Linear select_nvfp4_outputs(const Nvfp4Linear& linear, const Ranges& ranges) {
  return detail::as_nvfp4(select_outputs(linear, ranges));
}

/// The inputs from `start` up to `stop` of a host NVFP4 linear, as `slice_inputs` gives them.
inline InputSlice<Nvfp4Linear> slice_nvfp4_inputs(const Nvfp4Linear& linear, Index start,
                                                  Index stop) {
  return {detail::as_nvfp4(slice_inputs(linear, {start, stop}).linear), linear.bias};
}

/// A copy of the host `linear` on `device`, for use with activations of type `activations`.
/// Quantised weights stay packed.
template <Device D>
Linear upload(const D& device, Linear linear, DType activations) {
  detail::require_valid(linear);
  Matrix& weight = linear.weight;
  InputTransform& input = linear.input;
  // An integer product is so fast that it would wait for tiled scales, which lie far apart.
  if (input.rounding == InputRounding::int8_blocks &&
      std::exchange(weight.scales.layout, ScaleLayout::row_major) == ScaleLayout::tiled) {
    weight.scales.values = untile_scales(weight.scales.values, linear.out_features(),
                                         weight.format.blocks(weight.columns));
  }
  weight = detail::upload_matrix(device, weight, activations);
  linear.bias = upload(device, linear.bias, DType::f32);
  input.pre_quant_scale = upload(device, input.pre_quant_scale, DType::f32);
  input.order = upload(device, input.order, DType::i64);
  input.scale.value = upload(device, input.scale.value);
  for (LowRank& adapter : linear.adapters) {
    adapter = detail::spread(adapter, linear.out_features());
    adapter.down = upload(device, adapter.down, activations);
    adapter.up = upload(device, adapter.up, activations);
  }
  return linear;
}

/// One of the projections that a fused linear holds, such as its keys, or else all of a linear.
/// Nothing is selected until a rank asks for its own outputs.
class LinearPart {
 public:
  /// An absent part, which tests false.
  LinearPart() = default;
  /// The `outputs` of the host linear `whole`, in that order.
  LinearPart(Linear whole, Ranges outputs)
      : whole_(std::move(whole)), outputs_(std::move(outputs)), present_(true) {}
  /// All the outputs of the host linear `whole`.
  LinearPart(const Linear& whole) : LinearPart(whole, {{0, whole.out_features()}}) {}

  /// Whether the part is present.
  explicit operator bool() const { return present_; }
  /// How many outputs this part has.
  Index out_features() const { return total_length(outputs_); }
  /// The width of the input, which all parts of a linear share.
  Index in_features() const { return whole_.in_features(); }

  /// The linear that this is a part of.
  const Linear& whole() const { return whole_; }

  /// Which outputs of `whole` are this part's outputs in `range`.
  Ranges places(Range range) const {
    detail::require(range.within({0, out_features()}), "the outputs ", range, " are outside the ",
                    out_features(), " of a linear");
    return detail::subranges(outputs_, range);
  }

  /// The linear that gives this part's outputs in `range`, as `select_outputs` makes it.
  Linear select(Range range) const { return select_outputs(whole_, places(range)); }

 private:
  Linear whole_;
  Ranges outputs_;
  bool present_ = false;
};

/// Cuts the outputs of `fused` into consecutive parts of these `sizes`, which must add up to its
/// `out_features`.
inline std::vector<LinearPart> unfuse(const Linear& fused, const std::vector<Index>& sizes) {
  std::vector<LinearPart> parts;
  Index start = 0;
  for (const Index size : sizes) {
    parts.emplace_back(fused, Ranges{{start, start + size}});
    start += size;
  }
  detail::require(start == fused.out_features(), "parts of ", detail::join(sizes),
                  " outputs do not add up to the fused linear's ", fused.out_features());
  return parts;
}

}  // namespace tpkit
