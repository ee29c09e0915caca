#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include "tpkit/core/error.hpp"

namespace tpkit {

/// What the learning rate does after its warm-up.
enum class RateDecay : std::uint8_t {
  constant,  ///< It stays at the full rate.
  linear,    ///< It falls along a straight line.
  cosine,    ///< It falls along half a cosine wave.
};

/// Each `RateDecay` as the command and snapshots spell it, in the order of the enumerators.
inline constexpr std::array<std::string_view, 3> rate_decay_names{"constant", "linear", "cosine"};

/// How the learning rate rises and falls, as in transformers' constant, linear and cosine schedules
/// with a warm-up. The rate depends only on the number of the step, so a resumed run follows the
/// same curve.
struct RateSchedule {
  Index warmup = 0;                       ///< Steps over which the rate rises from zero.
  RateDecay decay = RateDecay::constant;  ///< The curve after the warm-up.
  Index total_steps = 0;      ///< The length of the run, with the warm-up. The decay ends there.
  double final_fraction = 0;  ///< The fraction of the full rate at which the decay ends and stays.

  /// The fraction of the full rate for the step that follows `done` steps.
  double factor(Index done) const {
    const auto ratio = [](Index a, Index b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    if (done < warmup) return ratio(done, warmup);
    if (decay == RateDecay::constant) return 1;
    if (done >= total_steps) return final_fraction;
    const double progress = ratio(done - warmup, total_steps - warmup);
    const double left =
        decay == RateDecay::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
    return final_fraction + (1 - final_fraction) * left;
  }
};

namespace detail {

inline void require_valid(const RateSchedule& rates) {
  require(rates.warmup >= 0 && rates.total_steps >= 0,
          "the warm-up and the total steps must not be negative, got ", rates.warmup, " and ",
          rates.total_steps);
  require(rates.decay == RateDecay::constant || rates.total_steps > rates.warmup,
          "a decaying learning rate needs more total steps than the warm-up's ", rates.warmup,
          ", got ", rates.total_steps);
  require(rates.final_fraction >= 0 && rates.final_fraction <= 1,
          "the final fraction of the learning rate must be from 0 to 1, got ",
          rates.final_fraction);
}

}  // namespace detail
}  // namespace tpkit
