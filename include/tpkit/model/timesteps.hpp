#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/partition/plan.hpp"

// A diffusion model's times, on the host. A pass has few distinct ones, so a modulation is worked
// out once for each, and tokens look theirs up by a tag; see `TaggedRows`.

namespace tpkit {

struct Timesteps {
  std::vector<float> values;  ///< Distinct, and the same on all ranks of a replica.
  Tensor tags;                ///< i64 [batch, own tokens]: the index of each token's time.
};

/// From finite times for each row, [batch], or for each token, [batch, tokens]. A batch of 1 serves
/// all rows.
inline Timesteps distinct_timesteps(const Tensor& timestep, Index batch, const TokenShare& tokens) {
  const std::vector<float> given = to_values<float>(timestep);
  std::vector<float> values = given;
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  std::vector<Index> tags;
  for (Index row = 0; row < batch; ++row) {
    const Index from = row % timestep.size(0);
    for (const Index token : indices_of(tokens.own)) {
      const float time =
          detail::at(given, timestep.dims() == 1 ? from : from * tokens.total + token);
      tags.push_back(std::ranges::lower_bound(values, time) - values.begin());
    }
  }
  return {values, from_values(tags, {batch, total_length(tokens.own)})};
}

/// f32 [times, width]: the cosines and then the sines of each time at the frequencies
/// 10000^(-j / (width / 2)). An odd width ends in a zero.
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
