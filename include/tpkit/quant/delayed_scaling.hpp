#pragma once

#include <cmath>
#include <ostream>

#include "tpkit/quant/quantize.hpp"

// FP8 training casts a tensor with a scale that earlier steps left, so that it needs no pass to
// measure the tensor first. The rules are those of Transformer Engine's fused update.

namespace tpkit {

/// Which of the remembered largest magnitudes sets the next scale.
enum class AmaxRule : std::uint8_t { max, most_recent };

/// How FP8 training chooses its delayed scales. Inputs and weights are cast to E4M3, and gradients
/// to E5M2.
struct Fp8Recipe {
  Index history = 1024;  ///< How many steps' largest magnitudes are kept, the current one included.
  AmaxRule rule = AmaxRule::max;  ///< Which magnitude of the history sets the scale.
  int margin = 0;  ///< Headroom: each scale is divided by 2 to this power. From 0 to 100.

  friend bool operator==(const Fp8Recipe&, const Fp8Recipe&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Fp8Recipe& recipe) {
    return out << "delayed scaling, hybrid, "
               << (recipe.rule == AmaxRule::max ? "max" : "most_recent") << ", history "
               << recipe.history << ", margin " << recipe.margin;
  }
};

namespace detail {

/// One tensor's entries in some `DelayedScales`: f32 scalars on the device.
struct DelayedScale {
  Tensor amax;
  Tensor scale;
  Tensor inverse;
};

/// What one linear needs to multiply in FP8.
struct Fp8Scales {
  DelayedScale input;
  DelayedScale weight;
  DelayedScale gradient;
};

struct UpdateScales {
  Rows<const float> history;
  Rows<float> next_history;
  float* scales;
  float* inverses;
  Index length;
  AmaxRule rule;
  float range;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* old = history[row];
    const bool seen = old[0] != 0;
    // A NaN compares false, so that the maximum passes over it.
    const float largest = rule == AmaxRule::max
                              ? lanes.max(length, [&](Index i) { return old[i] > 0 ? old[i] : 0; })
                              : old[0];
    lanes.for_each(length, [&](Index i) {
      next_history[row][i] = i == 0 ? 0 : !seen ? old[i] : old[(i + 1) % length];
    });
    lanes.for_each(1, [&](Index) {
      const auto finite = [](float x) { return bit_cast<std::uint32_t>(x) < float_infinity_bits; };
      if (seen && largest > 0 && finite(largest)) {
        const float scale = range / largest;
        scales[row] = finite(scale) ? scale : bit_cast<float>(float_infinity_bits - 1);
      }
      inverses[row] = 1 / scales[row];
    });
  }
};

/// The codes of `x` times its scale. If `observe`, this step's amax is raised to that of `x`.
template <class Code, Device D>
Matrix cast_delayed(const D& device, const Tensor& x, const DelayedScale& state, bool observe) {
  if (observe) reduce_into(device, state.amax, {state.amax, amax(device, x)}, Reduction::max);
  return Matrix::fp8(rescale<Code>(device, x, {state.scale}, ScaleRule::multiplies),
                     {state.inverse});
}

}  // namespace detail

/// The histories and scales of some tensors that are cast to one FP8 format, on a device.
class DelayedScales {
 public:
  /// State for so many `tensors`, which are cast to `format`: e4m3 or e5m2. Histories start as
  /// zeros, and scales as ones.
  template <Device D>
  DelayedScales(const D& device, Index tensors, DType format, const Fp8Recipe& recipe)
      : recipe_(checked(recipe)),
        range_(
            std::ldexp(format == DType::e4m3 ? E4M3::largest() : E5M2::largest(), -recipe.margin)),
        history_(zeros(device, {tensors, recipe.history})),
        scales_(upload(device, from_values(std::vector(detail::to_size(tensors), 1.F)))),
        inverses_(upload(device, from_values(std::vector(detail::to_size(tensors), 1.F)))) {
    detail::require(format == DType::e4m3 || format == DType::e5m2, format, " is no FP8 format");
  }

  /// Each tensor's largest magnitudes, f32 [tensors, history]. Column 0 is the current step's, and
  /// the earlier steps' follow, the oldest first.
  const Tensor& history() const { return history_; }
  /// What each tensor is multiplied by when it is cast, f32 [tensors].
  const Tensor& scales() const { return scales_; }

  /// Ends a step: chooses new scales and moves the histories on. A tensor whose largest magnitude
  /// in this step was zero is left alone. If the chosen magnitude is infinite or NaN, the scale
  /// stays.
  template <Device D>
  void update(const D& device) const {
    const Tensor next = device.empty(history_.shape(), DType::f32);
    device.for_rows(
        history_.size(0), recipe_.history,
        detail::UpdateScales{Rows<const float>(history_), Rows<float>(next), scales_.data<float>(),
                             inverses_.data<float>(), recipe_.history, recipe_.rule, range_});
    copy(device, history_, next);
  }

  /// Views of the current magnitude and scale of tensor number `tensor`. For tpkit's own linears.
  detail::DelayedScale operator[](Index tensor) const {
    return {history_.select(0, tensor).select(0, 0), scales_.select(0, tensor),
            inverses_.select(0, tensor)};
  }

 private:
  static Fp8Recipe checked(const Fp8Recipe& recipe) {
    detail::require(recipe.history >= 1 && 0 <= recipe.margin && recipe.margin <= 100,
                    "an FP8 recipe needs a history of at least 1 and a margin from 0 to 100, got ",
                    recipe.history, " and ", recipe.margin);
    return recipe;
  }

  Fp8Recipe recipe_;
  float range_;
  Tensor history_;
  Tensor scales_;
  Tensor inverses_;
};

}  // namespace tpkit
