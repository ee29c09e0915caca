#pragma once

#include <span>
#include <string>
#include <utility>

#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/matrix.hpp"

namespace tpkit {

/// y = (x * pre_quant_scale) weight^T + bias. It describes tensors and copies none of them.
template <class Weight>
struct BasicLinear {
  Weight weight{};           ///< [out_features, in_features]
  Tensor bias{};             ///< [out_features], optional.
  Tensor pre_quant_scale{};  ///< [in_features], optional.
  /// The global scale for quantising x. Absent: taken from x's largest magnitude on any rank.
  GlobalScale input_scale{};
  /// With a quantised weight: leave x as it is, instead of quantising it to the weight's format.
  bool full_precision_matrix_mult = true;
  std::string name{};  ///< Its tensors are called `name`.weight and `name`.bias. Training needs it.
  /// With an NVFP4 weight: round x to 8 bits, whatever the flag above says. See `round_to_int8`.
  bool int8_inputs = false;

  Index out_features() const { return detail::shape_of(weight)[0]; }
  Index in_features() const { return detail::shape_of(weight)[1]; }

  /// The inputs can be cut at multiples of this.
  Index input_alignment() const { return detail::column_alignment(weight); }

  template <std::same_as<Matrix> Any>
  operator BasicLinear<Any>() const {
    return {weight, bias,       pre_quant_scale, input_scale, full_precision_matrix_mult,
            name,   int8_inputs};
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

namespace detail {

inline bool rounds_to_int8(const Linear& linear) {
  return linear.int8_inputs && std::holds_alternative<Nvfp4View>(linear.weight);
}

template <class Weight>
void require_valid(const BasicLinear<Weight>& linear) {
  if (linear.bias) require_shape(linear.bias, {linear.out_features()}, "a linear's bias");
  if (linear.pre_quant_scale) {
    require_shape(linear.pre_quant_scale, {linear.in_features()}, "a linear's pre_quant_scale");
  }
  if (linear.input_scale) require_scale(linear.input_scale, "a linear's input scale");
}

}  // namespace detail

/// The outputs in `ranges` of a host linear, in that order, with their bias. Never requantises.
template <class Weight>
BasicLinear<Weight> select_outputs(BasicLinear<Weight> linear, const Ranges& ranges) {
  detail::require_valid(linear);
  linear.weight = detail::select_rows(linear.weight, ranges);
  if (linear.bias) linear.bias = detail::select_rows(linear.bias, ranges);
  return linear;
}

/// The inputs in `range` of a host linear. Never requantises, so NVFP4 is cut at multiples of 16.
template <class Weight>
InputSlice<Weight> slice_inputs(BasicLinear<Weight> linear, Range range) {
  detail::require_valid(linear);
  linear.weight = detail::slice_columns(linear.weight, range);
  if (linear.pre_quant_scale) linear.pre_quant_scale = linear.pre_quant_scale.slice(0, range);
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
  if (Int8Device<D> && detail::rounds_to_int8(linear)) {
    // Such a product is fast enough to wait for scales that lie far apart.
    auto& view = std::get<Nvfp4View>(weight);
    detail::require_valid(view);
    if (std::exchange(view.scale_layout, ScaleLayout::row_major) == ScaleLayout::tiled)
      view.scales = untile_scales(view.scales, view.rows(), view.blocks());
  }
  return {detail::upload_matrix(device, weight, activations),
          upload(device, linear.bias, DType::f32),
          upload(device, linear.pre_quant_scale, DType::f32),
          detail::upload_scale(device, linear.input_scale),
          linear.full_precision_matrix_mult,
          linear.name,
          linear.int8_inputs};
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
