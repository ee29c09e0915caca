#pragma once

#include <functional>
#include <vector>

#include "tpkit/decoder/padded_rows.hpp"
#include "tpkit/ops/loss.hpp"

// A loss of one's own for a decoder, as a function of the labels' log-probabilities.

namespace tpkit {

/// The labels of one sequence that count, with the model's log-probability of each.
struct ScoredLabels {
  Index row;                   ///< The row of the inputs that holds the sequence.
  std::vector<Index> columns;  ///< Where each label is in that row.
  /// For each label, its log-probability after the sequence's earlier tokens.
  std::vector<float> log_probabilities;
};

/// One sequence's term of a loss.
struct LossTerm {
  double value = 0;  ///< The term itself. `backward` returns the sum of all sequences' values.
  /// The derivative of the loss by each of the log-probabilities. For a weighted cross entropy,
  /// that is minus the label's weight.
  std::vector<float> slopes{};
};

/// Gives a sequence's term. It runs on every rank of the last pipeline stage that has the sequence,
/// perhaps more than once, so it must give equal results there. It is not called for a sequence
/// without labels.
using DecoderLoss = std::function<LossTerm(const ScoredLabels&)>;

namespace detail {

/// The sum of `loss` over a microbatch, as an f32 scalar on the tape of `entropies`. Those are the
/// cross entropies of all its tokens against their `targets`. The host waits for them.
template <Device D>
Tensor own_loss_of(const D& device, const DecoderLoss& loss, const Tensor& entropies,
                   const PackedBatch& batch, const StrippedInputs& inputs,
                   const std::vector<std::vector<Index>>& targets) {
  const std::vector<float> values = to_values<float>(device.download(entropies));
  std::vector<float> slopes(values.size());
  double total = 0;
  for (std::size_t part = 0; part < batch.parts.size(); ++part) {
    const std::vector<Index>& labels = at(targets, batch.parts[part].index);
    const std::vector<Index>& places = at(inputs.places, batch.parts[part].index);
    ScoredLabels scored{places[0] / inputs.shape[1], {}, {}};
    std::vector<Index> tokens;
    for (Index i = 0; i < std::ssize(labels); ++i) {
      if (at(labels, i) < 0) continue;
      scored.columns.push_back(at(places, i + 1) % inputs.shape[1]);
      scored.log_probabilities.push_back(
          -at(values, tokens.emplace_back(batch.sequences[part].start + i)));
    }
    if (tokens.empty()) continue;
    const LossTerm term = loss(scored);
    require(term.slopes.size() == tokens.size(), "a loss gave ", term.slopes.size(),
            " slopes for the ", tokens.size(), " labels of a sequence in row ", scored.row);
    total += term.value;
    for (std::size_t i = 0; i < tokens.size(); ++i) at(slopes, tokens[i]) = term.slopes[i];
  }
  const auto backward = [device, by = from_values(slopes, entropies.shape())](const Tensor& d) {
    return Tensors{scaled_difference(device, by.shape(), upload(device, by), {}, -1, d)};
  };
  return record(upload(device, from_values(std::vector{static_cast<float>(total)}, {})),
                {entropies}, backward);
}

}  // namespace detail
}  // namespace tpkit
