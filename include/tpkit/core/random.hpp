#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "tpkit/core/host.hpp"

namespace tpkit {

/// A seeded generator of random numbers. One seed gives the same numbers on every rank, whatever
/// its standard library.
class Random {
 public:
  /// Starts the sequence of `seed`, which may be any number.
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// Draws an integer uniformly from `range`. Throws if the range is empty.
  Index integer(Range range) {
    detail::require(!range.empty(), "cannot draw from the empty range ", range);
    return range.start + static_cast<Index>(next() % static_cast<std::uint64_t>(range.size()));
  }

  /// Draws a number uniformly from (0, 1].
  double uniform() { return static_cast<double>((next() >> 11) + 1) * 0x1p-53; }

  /// A new f32 host tensor drawn from the normal distribution with this standard deviation and
  /// mean.
  Tensor normal(const Shape& shape, double deviation = 1, double mean = 0) {
    Tensor tensor = host_tensor(shape);
    for (float& value : std::span(tensor.data<float>(), detail::to_size(shape.count()))) {
      const double radius = std::sqrt(-2 * std::log(uniform()));
      value = static_cast<float>(mean +
                                 deviation * radius * std::cos(2 * std::numbers::pi * uniform()));
    }
    return tensor;
  }

  /// A new i64 host tensor drawn uniformly from `range`.
  Tensor integers(const Shape& shape, Range range) {
    Tensor tensor = host_tensor(shape, DType::i64);
    for (Index& value : std::span(tensor.data<Index>(), detail::to_size(shape.count())))
      value = integer(range);
    return tensor;
  }

 private:
  std::uint64_t next() {  // SplitMix64
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }

  std::uint64_t state_;
};

}  // namespace tpkit
