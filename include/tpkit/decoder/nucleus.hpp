#pragma once

#include <cmath>
#include <cstdint>

#include "tpkit/core/band.hpp"
#include "tpkit/ops/top_k.hpp"

// Kernels that find top-p's threshold logit without sorting or synchronising with the host. This is
// a radix select, four bits at a time from the top: each round sums the probability under each
// value of the next digit, and takes the digit at which the cumulative probability reaches p. Sums
// are in fixed point, so the answer does not depend on how the vocabulary is split over ranks.

namespace tpkit::detail {

/// One row's `Sampling`, as the kernels read it from the device.
struct RowSettings {
  std::uint64_t key = 0;  ///< Determines the row's noise.
  Index top_k = 0;
  double top_p = 1;
  float sharpness = 0;    ///< One over the temperature, or zero for a greedy choice.
  float least_score = 0;  ///< The logarithm of min-p.
  float penalty = 1;
  float unused = 0;  ///< Rounds the size up to whole `Index`es.
};

/// A long row of logits is cut into slabs, each a row of a kernel, so that one sequence is work
/// for many threads or blocks.
struct LogitSlabs {
  Index count;
  Index width;  ///< Of the whole row.

  TPKIT_HOST_DEVICE Index row(Index slab) const { return slab / count; }
  TPKIT_HOST_DEVICE Index length() const { return ceil_div(width, count); }
  TPKIT_HOST_DEVICE Index start(Index slab) const {
    return clamped(slab % count * length(), 0, width);
  }
  TPKIT_HOST_DEVICE Index size(Index slab) const {
    return clamped(width - start(slab), 0, length());
  }
};

inline constexpr int digit_bits = 4;
inline constexpr Index digit_values = Index{1} << digit_bits;

/// The fixed-point weight of a row's likeliest token. The sum of 2^24 weights fits in an `Index`.
inline constexpr float top_weight = 0x1p38F;

// A row is one sequence's logits. Its search state is two integers, both zero at first: the
// digits of the threshold's `Tournament::rank_of` found so far, and the weight still needed from
// the tokens whose logits start with those digits.

/// Writes a histogram of a slab's token weights by the digit at bit `shift`, over the tokens that
/// match the digits found so far. Each strip of the slab is first tallied separately.
struct WeighDigits {
  /// After the first rounds few tokens match, so this many are looked over at once, in vectors.
  static constexpr Index glance = 32;

  Rows<const float> logits;
  Rows<const float> weights;
  Rows<const Index> searches;
  Rows<Index> tallies;  // Like `out`, with a row for each slab.
  Rows<Index> out;
  const RowSettings* settings;
  LogitSlabs slabs;
  Index strips;
  int shift;

  TPKIT_HOST_DEVICE void operator()(Index slab, auto lanes) const {
    const Index row = slabs.row(slab);
    const Index width = settings[row].top_p == 1 ? 0 : slabs.size(slab);
    const Index length = ceil_div(width, strips);
    const float* logit = logits[row] + slabs.start(slab);
    const float* weight = weights[row] + slabs.start(slab);
    const auto found = static_cast<std::uint32_t>(searches[row][0]);
    const auto digits_of = [&](Index i) { return Tournament::rank_of(logit[i]) >> shift; };
    lanes.for_each(strips, [&](Index strip) {
      Index* tally = tallies[slab] + strip * digit_values;
      for (Index digit = 0; digit < digit_values; ++digit) tally[digit] = 0;
      const Index stop = (strip + 1) * length < width ? (strip + 1) * length : width;
      for (Index first = strip * length; first < stop; first += glance) {
        const Index end = first + glance < stop ? first + glance : stop;
        unsigned matches = 0;
        for (Index i = first; i < end; ++i)
          matches += digits_of(i) >> digit_bits == found ? 1U : 0U;
        for (Index i = first; matches > 0 && i < end; ++i) {
          if (digits_of(i) >> digit_bits == found)
            tally[digits_of(i) % digit_values] += static_cast<Index>(weight[i]);
        }
      }
    });
    lanes.for_each(digit_values, [&](Index digit) {
      Index sum = 0;
      for (Index strip = 0; strip < strips; ++strip)
        sum += tallies[slab][strip * digit_values + digit];
      out[slab][digit] = sum;
    });
  }
};

/// Adds up the histograms of a row's slabs.
struct AddHistograms {
  Rows<const Index> slabs;
  Rows<Index> out;
  Index count;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(digit_values, [&](Index digit) {
      Index sum = 0;
      for (Index slab = 0; slab < count; ++slab) sum += slabs[row * count + slab][digit];
      out[row][digit] = sum;
    });
  }
};

/// Picks a row's next digit from all ranks' histograms. The last round writes the threshold logit.
struct ChooseDigit {
  Rows<const Index> weights;  // Each rank's histogram, in rank order.
  Index width;
  Rows<Index> searches;
  const RowSettings* settings;
  int shift;
  float* least;

  TPKIT_HOST_DEVICE Index sum_of(Index row, Index first, Index step) const {
    Index sum = 0;
    for (Index i = first; i < width; i += step) sum += weights[row][i];
    return sum;
  }

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const double top_p = settings[row].top_p;
    if (top_p == 1) return;
    lanes.for_each(1, [&](Index) {
      Index& found = searches[row][0];
      Index& wanted = searches[row][1];
      if (shift + digit_bits == 32) {
        const Index total = sum_of(row, 0, 1);
        const auto share = static_cast<Index>(ceil(top_p * static_cast<double>(total)));
        wanted = share < 1 ? 1 : share < total ? share : total;
      }
      Index digit = digit_values - 1;
      for (; digit > 0 && sum_of(row, digit, digit_values) < wanted; --digit)
        wanted -= sum_of(row, digit, digit_values);
      found = found << digit_bits | digit;
      if (shift == 0) least[row] = Tournament::value_of(static_cast<std::uint32_t>(found));
    });
  }
};

}  // namespace tpkit::detail
