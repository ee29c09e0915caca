#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/diffusion/sinusoids.hpp"
#include "tpkit/partition/plan.hpp"

// A diffusion model's timesteps, on the host. A pass has few distinct timesteps, so the modulation
// is computed once for each, and every token looks up its own by index (a tag); see `TaggedRows`.

namespace tpkit {

/// The distinct timesteps of a diffusion model's pass, and which of them each token has.
struct Timesteps {
  std::vector<float> values;  ///< Distinct, and the same on all ranks of a replica.
  Tensor tags;  ///< i64 [batch, own tokens] on the host: each token's index in `values`.
};

/// Finds the distinct values in a host `timestep`, and tags this rank's `tokens` with them. The
/// values are finite, and given per batch item, [batch], or per token, [batch, tokens]. A first
/// dimension of 1 is broadcast over the batch.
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

}  // namespace tpkit
