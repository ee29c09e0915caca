#pragma once

#include <cmath>

#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

namespace tpkit {

/// The settings of the AdamW optimiser. The defaults, and the arithmetic, are PyTorch's.
struct AdamW {
  double learning_rate = 1e-3;  ///< The full rate, which a `RateSchedule` scales.
  double beta1 = 0.9;           ///< Decay of the gradient's running mean; below 1.
  double beta2 = 0.999;         ///< Decay of the squared gradient's running mean; below 1.
  double epsilon = 1e-8;        ///< Added to the update's denominator, the root mean square.
  double weight_decay = 0.01;   ///< A step shrinks each weight by this times the learning rate.
};

namespace detail {

inline void require_valid(const AdamW& adamw) {
  const auto usable = [](double value) { return std::isfinite(value) && value >= 0; };
  require(usable(adamw.learning_rate) && usable(adamw.epsilon) && usable(adamw.weight_decay),
          "the learning rate, epsilon and weight decay must be finite and not negative, got ",
          adamw.learning_rate, ", ", adamw.epsilon, " and ", adamw.weight_decay);
  require(usable(adamw.beta1) && adamw.beta1 < 1 && usable(adamw.beta2) && adamw.beta2 < 1,
          "AdamW's betas must be at least 0 and below 1, got ", adamw.beta1, " and ", adamw.beta2);
}

/// Clips gradients by their norm, which stays on the device so that the host need not wait.
struct Clipping {
  const float* squared_norm = nullptr;  ///< On the device. Null: no clipping.
  float limit = 0;

  TPKIT_HOST_DEVICE float factor() const {
    const float ratio = squared_norm ? limit / (sqrtf(*squared_norm) + 1e-6F) : 1;
    return ratio > 1 ? 1 : ratio;
  }
};

struct AdamWUpdate {
  static constexpr Index width = 4096;

  float* weights;
  float* first_moments;
  float* second_moments;
  const float* gradients;
  Index count;
  Clipping clipping;
  float kept;
  float first_rate;
  float second_rate;
  float step_size;
  float second_correction;
  float epsilon;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index start = row * width;
    const float factor = clipping.factor();
    lanes.for_each(count - start < width ? count - start : width, [&](Index place) {
      const Index i = start + place;
      const float gradient = gradients[i] * factor;
      const float first = first_moments[i] + first_rate * (gradient - first_moments[i]);
      const float second =
          second_moments[i] + second_rate * (gradient * gradient - second_moments[i]);
      first_moments[i] = first;
      second_moments[i] = second;
      weights[i] = weights[i] * kept -
                   step_size * first / (square_root(second) * second_correction + epsilon);
    });
  }
};

/// Takes AdamW step `step`, counted from one, in place on contiguous f32 tensors of one shape.
template <Device D>
void adamw_update(const D& device, const Tensor& weights, const Tensor& first_moments,
                  const Tensor& second_moments, const Tensor& gradients, const AdamW& adamw,
                  Index step, Clipping clipping) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const auto warmed = [&](double beta) { return 1 - std::pow(beta, static_cast<double>(step)); };
  device.for_rows(
      ceil_div(weights.count(), AdamWUpdate::width), AdamWUpdate::width,
      AdamWUpdate{weights.data<float>(), first_moments.data<float>(), second_moments.data<float>(),
                  parameter_data(device, gradients, weights.shape(), "a gradient"), weights.count(),
                  clipping, narrow(1 - adamw.learning_rate * adamw.weight_decay),
                  narrow(1 - adamw.beta1), narrow(1 - adamw.beta2),
                  narrow(adamw.learning_rate / warmed(adamw.beta1)),
                  narrow(1 / std::sqrt(warmed(adamw.beta2))), narrow(adamw.epsilon)});
}

}  // namespace detail
}  // namespace tpkit
