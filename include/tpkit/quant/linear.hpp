#pragma once

#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/quant/hadamard.hpp"
#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/low_rank.hpp"
#include "tpkit/quant/matrix.hpp"

namespace tpkit {

/// A linear layer's weights and settings: y = rotate(x * pre_quant_scale) weight^T + bias +
/// adapters(x). It refers to its tensors and copies none of them. Most code uses `Linear`.
template <class Weight>
struct BasicLinear {
  Weight weight{};           ///< [out_features, in_features]
  Tensor bias{};             ///< [out_features], optional.
  Tensor pre_quant_scale{};  ///< [in_features], optional. Multiplies x, as AWQ and SmoothQuant ask.
  /// The global scale for quantising x. If it is absent, the scale comes from x's largest magnitude
  /// on any rank or, with `weight_scales`, from that of each token and block of columns.
  GlobalScale input_scale{};
  /// With a quantised weight: whether x stays as it is. If false, x is quantised to the weight's
  /// format.
  bool full_precision_matrix_mult = true;
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.
  /// With an NVFP4 weight: whether x is rounded to 8 bits by `round_to_int8`, whatever
  /// `full_precision_matrix_mult` says.
  bool int8_inputs = false;
  /// Scales by row or by block. If they are present, `weight` is a tensor of i8 or e4m3 codes.
  BlockScales weight_scales{};
  Index input_rotation = 0;         ///< Unless 0, x goes through `hadamard` in groups of this size.
  std::vector<LowRank> adapters{};  ///< Low-rank updates, each added to the output.
  /// For a layer that would quantise x by its largest magnitude on any rank: whether to round each
  /// token by its own magnitude instead, back into x's type. The layers of an exact mesh set it.
  bool scale_each_token = false;

  /// The width of y: the weight's rows.
  Index out_features() const { return detail::shape_of(weight)[0]; }
  /// The width of x: the weight's columns.
  Index in_features() const { return detail::shape_of(weight)[1]; }

  /// `slice_inputs` can cut at multiples of this number: 16 for NVFP4, and whole rotated groups.
  Index input_alignment() const {
    return std::lcm(detail::column_alignment(weight), std::max<Index>(input_rotation, 1));
  }

  /// This layer as a `Linear`, which shares its tensors.
  template <std::same_as<Matrix> Any>
  operator BasicLinear<Any>() const {
    return {weight,
            bias,
            pre_quant_scale,
            input_scale,
            full_precision_matrix_mult,
            name,
            int8_inputs,
            weight_scales,
            input_rotation,
            adapters,
            scale_each_token};
  }
};

/// A linear whose weight has any format. Layers are built from it.
using Linear = BasicLinear<Matrix>;
/// A linear whose weight is known to be NVFP4. It converts to a `Linear`.
using Nvfp4Linear = BasicLinear<Nvfp4View>;

/// What `slice_inputs` returns: a linear over some inputs of a larger one.
template <class Weight>
struct InputSlice {
  BasicLinear<Weight> linear;  ///< Gives this slice's term of the output. It has no bias.
  Tensor bias;  ///< The larger linear's, to add once after the sum over slices. May be absent.
};

/// The weight of `linear` as one matrix: a `ScaledView` if it has `weight_scales`. Copies nothing.
inline AnyMatrix weight_of(const Linear& linear) {
  if (!linear.weight_scales) return detail::as_any(linear.weight);
  const auto* codes = std::get_if<Tensor>(&linear.weight);
  detail::require(codes != nullptr, "a linear with weight_scales needs a tensor of codes");
  return ScaledView{*codes, linear.weight_scales};
}

namespace detail {

/// Null if the weight is quantised.
inline const Tensor* dense_weight(const Linear& linear) {
  return linear.weight_scales ? nullptr : std::get_if<Tensor>(&linear.weight);
}

/// How a layer rounds its input, and what the scale of that rounding depends on.
enum class InputRounding : std::uint8_t {
  none,
  int8_blocks,     ///< See `round_to_int8`.
  as_stored,       ///< The layer's `input_scale`.
  by_token,        ///< Each token's largest magnitudes.
  by_split_token,  ///< As `by_token`, but other ranks hold some of a token's columns.
  by_all_tokens,   ///< The largest magnitude on any rank.
};

inline InputRounding input_rounding(const Linear& linear) {
  if (linear.int8_inputs && std::holds_alternative<Nvfp4View>(linear.weight))
    return InputRounding::int8_blocks;
  if (linear.full_precision_matrix_mult || dense_weight(linear)) return InputRounding::none;
  if (linear.input_scale) return InputRounding::as_stored;
  if (!linear.weight_scales)
    return linear.scale_each_token ? InputRounding::by_token : InputRounding::by_all_tokens;
  return linear.weight_scales.first_column ? InputRounding::by_split_token
                                           : InputRounding::by_token;
}

template <class Weight>
void require_valid(const BasicLinear<Weight>& linear) {
  if (linear.bias) require_shape(linear.bias, {linear.out_features()}, "a linear's bias");
  if (linear.pre_quant_scale) {
    require_shape(linear.pre_quant_scale, {linear.in_features()}, "a linear's pre_quant_scale");
  }
  if (linear.input_scale) require_scale(linear.input_scale, "a linear's input scale");
  if (linear.weight_scales) require_valid(std::get<ScaledView>(weight_of(linear)));
  const Index group = linear.input_rotation;
  require(group == 0 || (is_power_of_4(group) && linear.in_features() % group == 0),
          "a linear's input_rotation must be a power of 4 that divides its ", linear.in_features(),
          " inputs, got ", group);
  for (const LowRank& adapter : linear.adapters) require_valid(adapter, shape_of(linear.weight));
}

}  // namespace detail

/// The linear that gives the outputs in `ranges` of the host `linear`, in that order, with their
/// bias, scales and adapters. Never requantises.
template <class Weight>
BasicLinear<Weight> select_outputs(BasicLinear<Weight> linear, const Ranges& ranges) {
  detail::require_valid(linear);
  linear.weight = detail::select_rows(linear.weight, ranges);
  if (linear.bias) linear.bias = detail::select_rows(linear.bias, ranges);
  if (linear.weight_scales)
    linear.weight_scales = detail::select_rows(linear.weight_scales, ranges);
  for (LowRank& adapter : linear.adapters) adapter = detail::select_outputs(adapter, ranges);
  return linear;
}

/// The part of the host `linear` that reads the inputs in `range`. Never requantises, so it throws
/// an InvalidArgument unless the cuts fall on multiples of `input_alignment` or at the end.
template <class Weight>
InputSlice<Weight> slice_inputs(BasicLinear<Weight> linear, Range range) {
  detail::require_valid(linear);
  linear.weight = detail::slice_columns(linear.weight, range);
  if (linear.pre_quant_scale) linear.pre_quant_scale = linear.pre_quant_scale.slice(0, range);
  const Index group = std::max<Index>(linear.input_rotation, 1);
  detail::require(range.start % group == 0 && range.stop % group == 0, "the inputs ", range,
                  " would split a group of ", group, " that is rotated together");
  if (BlockScales& scales = linear.weight_scales)
    scales.first_column = scales.first_column.value_or(0) + range.start;
  for (LowRank& adapter : linear.adapters) adapter.down = adapter.down.slice(1, range);
  Tensor bias = std::exchange(linear.bias, {});
  return {std::move(linear), std::move(bias)};
}

/// The outputs in `ranges` of a host NVFP4 linear, as `select_outputs` gives them.
inline Nvfp4Linear select_nvfp4_outputs(const Nvfp4Linear& linear, const Ranges& ranges) {
  return select_outputs(linear, ranges);
}

/// The inputs from `start` up to `stop` of a host NVFP4 linear, as `slice_inputs` gives them.
inline InputSlice<Nvfp4View> slice_nvfp4_inputs(const Nvfp4Linear& linear, Index start,
                                                Index stop) {
  return slice_inputs(linear, {start, stop});
}

/// A copy of the host `linear` on `device`, for use with activations of type `activations`.
/// Quantised weights stay packed.
template <Device D>
Linear upload(const D& device, const Linear& linear, DType activations) {
  detail::require_valid(linear);
  Matrix weight = linear.weight;
  if (FusingDevice<D> && detail::input_rounding(linear) == detail::InputRounding::int8_blocks) {
    // Such a product is fast enough to wait for scales that lie far apart.
    auto& view = std::get<Nvfp4View>(weight);
    detail::require_valid(view);
    if (std::exchange(view.scale_layout, ScaleLayout::row_major) == ScaleLayout::tiled)
      view.scales = untile_scales(view.scales, view.rows(), view.blocks());
  }
  Linear copy = linear;
  copy.weight = linear.weight_scales ? upload(device, std::get<Tensor>(weight))
                                     : detail::upload_matrix(device, weight, activations);
  copy.weight_scales.values = upload(device, linear.weight_scales.values, DType::f32);
  copy.bias = upload(device, linear.bias, DType::f32);
  copy.pre_quant_scale = upload(device, linear.pre_quant_scale, DType::f32);
  copy.input_scale = detail::upload_scale(device, linear.input_scale);
  for (LowRank& adapter : copy.adapters) {
    adapter = detail::spread(adapter, linear.out_features());
    adapter.down = upload(device, adapter.down, activations);
    adapter.up = upload(device, adapter.up, activations);
  }
  return copy;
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
