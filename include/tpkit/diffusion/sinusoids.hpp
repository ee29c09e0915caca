#pragma once

#include <cmath>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"

namespace tpkit {

/// The embedding of some `times`, f32 [times, width] on the host: the cosines and then the sines of
/// each time at the frequencies 10000^(-j / (width / 2)). An odd width ends in a zero.
inline Tensor sinusoids(std::span<const float> times, Index width) {
  Tensor out = host_zeros({std::ssize(times), width});
  const Rows<float> rows(out);
  const Index half = width / 2;
  for (Index j = 0; j < half; ++j) {
    const double frequency = std::pow(10000.0, -static_cast<double>(j) / static_cast<double>(half));
    for (Index m = 0; m < out.size(0); ++m) {
      rows[m][j] = static_cast<float>(std::cos(detail::at(times, m) * frequency));
      rows[m][half + j] = static_cast<float>(std::sin(detail::at(times, m) * frequency));
    }
  }
  return out;
}

}  // namespace tpkit
