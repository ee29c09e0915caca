#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/partition/experts.hpp"
#include "tpkit/runtime/outline.hpp"

namespace tpkit::detail {

/// What a mixture of experts costs one rank on average, if every choice is equally likely.
struct ExpertsCost {
  Index experts = 0;  ///< The experts that the rank holds.
  double arithmetic = 0;
  double sent = 0;
  double peak = 0;     ///< Bytes, beside the layer's input.
  Index messages = 0;  ///< Assuming that it sends tokens and results to every other rank.
};

/// The probability that a token is routed to at least one of a rank's `own` experts.
inline double chance_of_visit(const ExpertsOutline& layer, Index own) {
  double none = 1;
  for (Index choice = 0; choice < layer.chosen && none > 0; ++choice)
    none *= real(layer.count - own - choice) / real(layer.count - choice);
  return 1 - none;
}

/// The cost to each rank of a stage, given the `tokens` that each has.
inline std::vector<ExpertsCost> experts_costs(const ModelOutline& model, const Plan& plan,
                                              const ExpertOptions& options,
                                              const std::vector<double>& tokens, bool exact) {
  std::vector<ExpertsCost> costs(tokens.size());
  const ExpertsOutline& layer = model.experts;
  if (layer.blocks.empty()) return costs;
  const MeshShape& mesh = plan.mesh();
  const AxisNames axes = expert_axes(options);
  const AxisNames others = other_axes(mesh, axes);
  const auto ranks = static_cast<int>(tokens.size());

  std::vector<Index> held(to_size(size_along(mesh, axes)));
  for (const int rank : place_experts(plan, layer.count, options).ranks) ++at(held, rank);
  double visits = 0;  // The expected number of ranks that a token goes to.
  for (const Index count : held) visits += chance_of_visit(layer, count);
  std::vector<double> tokens_of_group(tokens.size());
  for (int rank = 0; rank < ranks; ++rank)
    at(tokens_of_group, position_along(mesh, others, rank)) += at(tokens, rank);

  // Three exchanges: the counts, the two or three tensors of a dispatch, and the results.
  const auto size = static_cast<int>(held.size());
  const Index messages = Index{3} * agreement_messages(size) + Index{size - 1} * (exact ? 4 : 5);
  const double members = real(std::ssize(held));
  const double element = real(size_of(model.dtype));
  const double chosen = real(layer.chosen);
  const double token_bytes = real(model.hidden) * element;
  const double sum_bytes = real(model.hidden) * 4;
  const double inner_bytes = real(layer.features) * element;
  for (int rank = 0; rank < ranks; ++rank) {
    const Index experts = at(held, position_along(mesh, axes, rank));
    const double own = at(tokens, rank);
    const double all = at(tokens_of_group, position_along(mesh, others, rank));
    const double visit = chance_of_visit(layer, experts);
    const double choices = chosen * real(experts) / real(layer.count);  // Per token, on this rank.
    const double rows = all * choices;

    const double counts = (members - 1) * (real(layer.count) + members + 2) * 8;
    const double out = own * (visits - visit) * (token_bytes + chosen * (exact ? 8 : 12));
    const double back = (all - own) * (exact ? choices * token_bytes : visit * sum_bytes);
    const double travelling = members == 1 ? 0 : own * visits + all * visit;
    // In exact mode each choice's result returns unsummed: packed to send, and sorted on arrival.
    const double packed = back + own * (chosen - choices) * token_bytes;
    const double returning = members == 1 ? own * sum_bytes
                             : exact      ? own * chosen * token_bytes + packed
                                          : travelling * sum_bytes;
    at(costs, rank) = {
        experts,
        2 * real(model.hidden) * (own * real(layer.count) + 3 * rows * real(layer.features)),
        counts + out + back,
        std::max({travelling * token_bytes, rows * token_bytes + returning,
                  rows * (2 * inner_bytes + std::max(token_bytes, inner_bytes))}),
        messages};
  }
  return costs;
}

}  // namespace tpkit::detail
