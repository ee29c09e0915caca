#pragma once

#include <span>
#include <vector>

#include "tpkit/core/band.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/ops/indexing.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {
namespace detail {

/// What the forward and the backward of a convolution both read.
struct ConvolutionInputs {
  Rows<const float> x;
  Rows<const float> weight;
  Rows<const float> history;  // Optional: `taps` - 1 rows for each sequence.
  Rows<const Index> places;   // For each token: its sequence's number, and its index in that.
  Index tokens;
  Index taps;
  Index channels;

  /// The input that lies `back` tokens before `token`, or null for zeros.
  TPKIT_HOST_DEVICE const float* before(Index token, Index back) const {
    if (places[token][1] >= back) return x[token - back];
    return history.data ? history[(places[token][0] + 1) * (taps - 1) + places[token][1] - back]
                        : nullptr;
  }

  /// Sets `count` floats to the sum over `terms` of the products of the pair of arrays
  /// `factors(term)`. A term counts as zero if its first array is null.
  TPKIT_HOST_DEVICE static void sum_products(float* to, Index count, Index terms, auto lanes,
                                             auto factors) {
    lanes.for_each(count, [&](Index i) { to[i] = 0; });
    for (Index term = 0; term < terms; ++term) {
      const float* a = nullptr;
      const float* b = nullptr;
      factors(term, a, b);
      if (a) lanes.for_each(count, [&](Index i) { to[i] += a[i] * b[i]; });
    }
  }
};

struct Convolve {
  ConvolutionInputs in;
  Rows<float> out;

  TPKIT_HOST_DEVICE void operator()(Index token, auto lanes) const {
    in.sum_products(out[token], in.channels, in.taps, lanes, [&](Index tap, auto& a, auto& b) {
      a = in.before(token, in.taps - 1 - tap);
      b = in.weight[tap];
    });
  }
};

struct ConvolveToInput {
  ConvolutionInputs in;
  Rows<const float> d_out;
  Rows<float> d_x;

  TPKIT_HOST_DEVICE void operator()(Index token, auto lanes) const {
    in.sum_products(d_x[token], in.channels, in.taps, lanes, [&](Index back, auto& a, auto& b) {
      if (token + back < in.tokens && in.places[token + back][1] >= back) a = d_out[token + back];
      b = in.weight[in.taps - 1 - back];
    });
  }
};

/// A kernel's row is one tap of a strip of channels, whose terms it adds in the tokens' order.
struct ConvolveToWeight {
  static constexpr Index strip = 256;

  ConvolutionInputs in;
  Rows<const float> d_out;
  Rows<float> d_weight;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index tap = row % in.taps;
    const Index first = row / in.taps * strip;
    in.sum_products(d_weight[tap] + first, clamped(in.channels - first, 0, strip), in.tokens, lanes,
                    [&](Index token, auto& a, auto& b) {
                      const float* input = in.before(token, in.taps - 1 - tap);
                      a = input ? input + first : nullptr;
                      b = d_out[token] + first;
                    });
  }
};

/// Throws unless the `sequences` lie end to end, and cover the `tokens`.
inline void require_sequences(std::span<const Range> sequences, Index tokens) {
  Index next = 0;
  for (const Range sequence : sequences) {
    require(sequence.start == next && sequence.stop >= next, "the sequence ", sequence,
            " should start at token ", next);
    next = sequence.stop;
  }
  require(next == tokens, "the sequences have ", next, " tokens, but there are ", tokens);
}

/// Replaces each of the `histories` by the last `length` rows of its sequence so far. `stacked` is
/// the old ones, end to end.
template <Device D>
void advance_histories(const D& device, std::span<Tensor> histories, const Tensor& stacked,
                       const Tensor& x, std::span<const Range> sequences, Index length) {
  std::vector<Transfer> copies;
  for (Index number = 0; number < std::ssize(histories); ++number) {
    const Range tokens = at(sequences, number);
    const Index old = std::max<Index>(length - tokens.size(), 0);
    const Tensor& history = at(histories, number) = device.empty({length, x.size(1)}, DType::f32);
    copies.push_back({history.slice(0, {0, old}),
                      {stacked.slice(0, Range{-old, 0}.shifted((number + 1) * length))}});
    copies.push_back({history.slice(0, {old, length}),
                      {x.slice(0, Range{old - length, 0}.shifted(tokens.stop))}});
  }
  device.transfer(copies, Reduction::sum);
}

}  // namespace detail

/// A short convolution along each of the `sequences` of x [tokens, channels], one channel at a
/// time: a token's result is the sum of `weight` [taps, channels] times the last `taps` inputs, its
/// own last. Both are f32, as is the new result.
///
/// Inputs before a sequence's start are zeros, unless there are `histories`, one for each sequence.
/// An absent one is zeros, and each is replaced by what the sequence's next call needs. There is
/// then no gradient.
template <Device D>
Tensor causal_convolution(const D& device, const Tensor& x, const Tensor& weight,
                          std::span<const Range> sequences, std::span<Tensor> histories = {}) {
  using namespace detail;
  require_dims(x, 2, "a convolution's input", "[tokens, channels]");
  require_dims(weight, 2, "a convolution's weight", "[taps, channels]");
  const Index tokens = x.size(0);
  const Index channels = x.size(1);
  const Index taps = weight.size(0);
  require_shape(weight, {std::max<Index>(taps, 1), channels}, "a convolution's weight");
  require_sequences(sequences, tokens);
  require(histories.empty() || (histories.size() == sequences.size() && !needs_gradient(x)),
          "a convolution needs a history for each sequence or for none, and none for a gradient");

  std::vector<Index> table;
  for (Index number = 0; number < std::ssize(sequences); ++number) {
    for (Index index = 0; index < at(sequences, number).size(); ++index)
      table.insert(table.end(), {number, index});
  }
  for (Tensor& history : histories)
    history = history ? history : zeros(device, {taps - 1, channels});
  const Tensors held{as_matrix(device, x), as_matrix(device, weight),
                     histories.empty()
                         ? Tensor{}
                         : concatenate(device, Tensors(histories.begin(), histories.end()), 0),
                     upload(device, from_values(table, {tokens, 2}))};
  const ConvolutionInputs in{Rows<const float>(held[0]),
                             Rows<const float>(held[1]),
                             Rows<const float>(held[2]),
                             Rows<const Index>(held[3]),
                             tokens,
                             taps,
                             channels};
  const Tensor out = device.empty(x.shape(), DType::f32);
  device.for_rows(tokens, channels, Convolve{in, Rows<float>(out)});
  advance_histories(device, histories, held[2], held[0], sequences, taps - 1);

  const auto backward = [device, in, held, to_weight = needs_gradient(weight)](const Tensor& d) {
    const Tensor d_x = device.empty(d.shape(), DType::f32);
    const Tensor d_weight = empty_if(to_weight, device, held[1].shape());
    device.for_rows(in.tokens, in.channels,
                    ConvolveToInput{in, Rows<const float>(d), Rows<float>(d_x)});
    device.for_rows(to_weight ? in.taps * ceil_div(in.channels, ConvolveToWeight::strip) : 0,
                    in.tokens * ConvolveToWeight::strip,
                    ConvolveToWeight{in, Rows<const float>(d), Rows<float>(d_weight)});
    return Tensors{d_x, d_weight};
  };
  return record(out, {held[0], held[1]}, backward);
}

}  // namespace tpkit
