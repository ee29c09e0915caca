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

/// y = rotate(x * pre_quant_scale) weight^T + bias + adapters(x). It describes tensors and copies
/// none of them.
template <class Weight>
struct BasicLinear {
  Weight weight{};           ///< [out_features, in_features]
  Tensor bias{};             ///< [out_features], optional.
  Tensor pre_quant_scale{};  ///< [in_features], optional.
  /// The global scale for quantising x. Absent: taken from x's largest magnitude on any rank, or
  /// with `weight_scales` from that of each token and block of columns.
  GlobalScale input_scale{};
  /// With a quantised weight: leave x as it is, instead of quantising it to the weight's format.
  bool full_precision_matrix_mult = true;
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.
  /// With an NVFP4 weight: round x to 8 bits, whatever the flag above says. See `round_to_int8`.
  bool int8_inputs = false;
  /// If present, `weight` is a tensor of i8 or e4m3 codes, which these multiply.
  BlockScales weight_scales{};
  Index input_rotation = 0;  ///< Unless 0, x goes through `hadamard` in groups of this size.
  std::vector<LowRank> adapters{};
  /// Where x would be quantised by its largest magnitude on any rank: round each token by its own
  /// instead, back into x's type. The layers of an exact mesh set it.
  bool scale_each_token = false;

  Index out_features() const { return detail::shape_of(weight)[0]; }
  Index in_features() const { return detail::shape_of(weight)[1]; }

  /// The inputs can be cut at multiples of this.
  Index input_alignment() const {
    return std::lcm(detail::column_alignment(weight), std::max<Index>(input_rotation, 1));
  }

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

/// A linear in any format. Layers take this.
using Linear = BasicLinear<Matrix>;
using Nvfp4Linear = BasicLinear<Nvfp4View>;

/// Some inputs of a linear. The bias is apart because it is added once, after the sum over slices.
template <class Weight>
struct InputSlice {
  BasicLinear<Weight> linear;
  Tensor bias;
};

/// A linear's weight together with its scales.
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
  by_token,        ///< Each token's largest magnitudes,
  by_split_token,  ///< of which other ranks hold some columns.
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

/// The outputs in `ranges` of a host linear, in that order, with their bias. Never requantises.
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

/// The inputs in `range` of a host linear. Never requantises: see `input_alignment`.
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

/// `select_outputs` for NVFP4.
inline Nvfp4Linear select_nvfp4_outputs(const Nvfp4Linear& linear, const Ranges& ranges) {
  return select_outputs(linear, ranges);
}

/// `slice_inputs` for NVFP4.
inline InputSlice<Nvfp4View> slice_nvfp4_inputs(const Nvfp4Linear& linear, Index start,
                                                Index stop) {
  return slice_inputs(linear, {start, stop});
}

/// A copy of a host linear on `device`, for use with activations of type `activations`.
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
  /// Absent: it tests false.
  LinearPart() = default;
  LinearPart(Linear whole, Ranges outputs)
      : whole_(std::move(whole)), outputs_(std::move(outputs)), present_(true) {}
  LinearPart(const Linear& whole) : LinearPart(whole, {{0, whole.out_features()}}) {}

  explicit operator bool() const { return present_; }
  Index out_features() const { return total_length(outputs_); }
  Index in_features() const { return whole_.in_features(); }

  const Linear& whole() const { return whole_; }

  /// Where the outputs `range` of this part are in the whole.
  Ranges places(Range range) const {
    detail::require(range.within({0, out_features()}), "the outputs ", range, " are outside the ",
                    out_features(), " of a linear");
    return detail::subranges(outputs_, range);
  }

  /// The outputs `range` of this part.
  Linear select(Range range) const { return select_outputs(whole_, places(range)); }

 private:
  Linear whole_;
  Ranges outputs_;
  bool present_ = false;
};

/// The parts of a linear whose outputs are `sizes[0]` of one, then `sizes[1]` of the next, and so
/// on.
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
