#pragma once

#include <cfloat>
#include <cmath>

#include "tpkit/decoder/nucleus.hpp"
#include "tpkit/ops/dropout.hpp"
#include "tpkit/ops/math.hpp"

// The row kernels with which `IdChooser` picks tokens. A row is one sequence's logits.

namespace tpkit::detail {

/// Applies a repetition penalty. `ids` holds each id of a row once, and then -1.
struct Penalize {
  Rows<float> logits;
  Rows<const Index> ids;
  const RowSettings* settings;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float penalty = settings[row].penalty;
    lanes.for_each(width, [&](Index i) {
      if (ids[row][i] < 0) return;
      float& logit = logits[row][ids[row][i]];
      logit = logit < 0 ? logit * penalty : logit / penalty;
    });
  }
};

/// A candidate for the next token. Tensors store one as three floats.
struct Candidate {
  float score;
  float id;
  float logit;

  TPKIT_HOST_DEVICE static Candidate at(const float* floats) {
    return {floats[0], floats[1], floats[2]};
  }

  TPKIT_HOST_DEVICE bool is_finite() const {
    return (bit_cast<std::uint32_t>(score) & ~float_sign_bit) < float_infinity_bits;
  }
};

/// Which of a row's tokens can be sampled.
struct DrawLimits {
  const RowSettings* settings;
  Rows<const float> likeliest;  // Each row's top `Candidate`. Absent in a greedy pass.
  Rows<const float> least;      // Each row's threshold logit. Absent in a greedy pass.

  TPKIT_HOST_DEVICE bool draws(Index row) const {
    return likeliest.data && settings[row].sharpness > 0 &&
           Candidate::at(likeliest[row]).is_finite();
  }
  TPKIT_HOST_DEVICE float top(Index row) const { return Candidate::at(likeliest[row]).logit; }
  TPKIT_HOST_DEVICE float bottom(Index row) const {
    return *least[row] > -FLT_MAX ? *least[row] : -FLT_MAX;
  }
};

/// Writes a slab's best candidate. NaN scores as infinity.
struct BestCandidate {
  Rows<const float> logits;
  Rows<float> scores;
  DrawLimits limits;
  Index first_id;
  Rows<float> out;  // With a row for each slab.
  LogitSlabs slabs;

  TPKIT_HOST_DEVICE float uniform(Index row, Index id) const {
    const std::uint64_t bits =
        scramble(limits.settings[row].key ^ scramble(static_cast<std::uint64_t>(id)));
    const float value = static_cast<float>(static_cast<Index>(bits >> 1 | 1)) * 0x1p-63F;
    return value < 1 ? value : 1 - 0x1p-24F;
  }

  /// Gumbel noise. Large noise comes from values near zero, where floats are finest.
  TPKIT_HOST_DEVICE static float noise(float uniform) { return -logf(-log1pf(-uniform)); }

  /// More than the `noise`, which is below -log(uniform), from the float's exponent alone.
  TPKIT_HOST_DEVICE static float noise_bound(float uniform) {
    return static_cast<float>(127 - (bit_cast<std::int32_t>(uniform) >> 23)) * 0.7F;
  }

  TPKIT_HOST_DEVICE void operator()(Index slab, auto lanes) const {
    const Index row = slabs.row(slab);
    const Index start = slabs.start(slab);
    const Index width = slabs.size(slab);
    const float* in = logits[row] + start;
    float* score = scores[row] + start;
    const float none = negative_infinity();
    if (limits.draws(row)) {
      const float largest = limits.top(row);
      const float least = limits.bottom(row);
      const float sharpness = limits.settings[row].sharpness;
      const float least_score = limits.settings[row].least_score;
      // The likeliest token's score. Most others cannot reach it, and need no logarithms.
      const float to_beat =
          noise(uniform(row, static_cast<Index>(Candidate::at(limits.likeliest[row]).id)));
      lanes.for_each(width, [&](Index i) {
        const float scaled = (in[i] - largest) * sharpness;
        score[i] = none;
        if (in[i] < least || scaled < least_score) return;
        const float drawn = uniform(row, first_id + start + i);
        if (scaled + noise_bound(drawn) >= to_beat) score[i] = scaled + noise(drawn);
      });
    } else {
      lanes.for_each(width, [&](Index i) { score[i] = in[i] == in[i] ? in[i] : -none; });
    }
    const float best = lanes.max(width, [&](Index i) { return score[i]; });
    const float place = -lanes.max(width, [&](Index i) {
      return score[i] == best ? -static_cast<float>(static_cast<std::int32_t>(i)) : none;
    });
    lanes.for_each(1, [&](Index) {
      out[slab][0] = best;
      out[slab][1] = width == 0 ? 0 : static_cast<float>(first_id + start) + place;
      out[slab][2] = width == 0 ? none : in[static_cast<Index>(place)];
    });
  }
};

/// Writes the best of the slabs' candidates, the first on a tie, and its id: -1 if not finite.
struct BestOffer {
  Rows<const float> offers;
  Index width;
  Rows<float> winners;
  Index* ids;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(1, [&](Index) {
      const float* top = offers[row];
      for (Index i = 3; i < width; i += 3) top = offers[row][i] > *top ? offers[row] + i : top;
      for (Index i = 0; i < 3; ++i) winners[row][i] = top[i];
      const Candidate winner = Candidate::at(top);
      winners[row][1] = winner.is_finite() ? winner.id : -1;
      ids[row] = static_cast<Index>(winners[row][1]);
    });
  }
};

/// Writes a row's k-th largest logit, or the lowest float if it has no top-k.
struct KthLargest {
  Rows<const float> descending;
  const RowSettings* settings;
  float* least;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index k = settings[row].top_k;
    lanes.for_each(1, [&](Index) { least[row] = k == 0 ? -FLT_MAX : descending[row][k - 1]; });
  }
};

/// Writes each token's probability, scaled so that the likeliest token has `top_weight`.
struct WeighTokens {
  Rows<const float> logits;
  DrawLimits limits;
  Rows<float> out;
  LogitSlabs slabs;

  TPKIT_HOST_DEVICE void operator()(Index slab, auto lanes) const {
    const Index row = slabs.row(slab);
    const Index width = slabs.size(slab);
    const float* in = logits[row] + slabs.start(slab);
    float* to = out[row] + slabs.start(slab);
    if (limits.settings[row].top_p == 1) return;
    if (!limits.draws(row)) return lanes.for_each(width, [&](Index i) { to[i] = 0; });
    const float sharpness = limits.settings[row].sharpness;
    const float largest = limits.top(row);
    const float least = limits.bottom(row);
    lanes.for_each(width, [&](Index i) {
      const float weight = exponential((in[i] - largest) * sharpness) * top_weight;
      to[i] = bit_cast<float>(choose(in[i] < least, 0, bit_cast<std::uint32_t>(weight)));
    });
  }
};

}  // namespace tpkit::detail
