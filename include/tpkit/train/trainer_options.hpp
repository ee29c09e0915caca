#pragma once

#include <optional>

#include "tpkit/train/adamw.hpp"
#include "tpkit/train/fp8_layers.hpp"
#include "tpkit/train/name_filter.hpp"
#include "tpkit/train/rate_schedule.hpp"

namespace tpkit {

/// How a `Trainer` updates the weights. The same on all ranks.
struct TrainerOptions {
  AdamW adamw{};         ///< The optimiser's settings.
  NameFilter decayed{};  ///< The parameters that weight decay applies to; all by default.
  /// If set, gradients are scaled down so that their norm over all parameters is at most this.
  std::optional<double> max_gradient_norm{};
  std::optional<Fp8Options> fp8{};      ///< If set, the linears that it chooses multiply in FP8.
  Index bucket_bytes = Index{8} << 20;  ///< The approximate size of a gradient bucket, in bytes.
  RateSchedule rates{};                 ///< Scales `adamw.learning_rate` from step to step.
  /// Whether weight decay also applies to one-dimensional tensors: norms and biases.
  bool decay_vectors = true;
  NameFilter frozen{};  ///< The parameters that keep their values; none by default.
  /// Whether `save` and `export_weights` may replace a model, adapter or snapshot that this run
  /// neither wrote nor resumed.
  bool overwrite = false;

  /// Throws an InvalidArgument if `adamw`, `rates` or `max_gradient_norm` is out of range. A
  /// `Trainer` calls it; call it earlier to find out before a model is loaded.
  void check() const {
    detail::require_valid(adamw);
    detail::require_valid(rates);
    const double limit = max_gradient_norm.value_or(1);
    detail::require(limit > 0 && limit < 1e38,
                    "the largest gradient norm must be positive and finite, got ", limit);
  }
};

}  // namespace tpkit
