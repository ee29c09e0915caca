#pragma once

#include <vector>

#include "tpkit/partition/ranges.hpp"

// A model as a sequence of pieces, the units of a pipeline: input layers, each block, output
// layers.

namespace tpkit {

/// The cost of each piece of a model, in any one measure, for `Stages`: `input` for the input
/// layers, `block` for each of the `blocks`, and `output` for the output layers.
inline std::vector<double> piece_costs(double input, Index blocks, double block, double output) {
  std::vector<double> costs(detail::to_size(blocks + 2), block);
  costs.front() = input;
  costs.back() = output;
  return costs;
}

namespace detail {

/// The range of pieces in each of `count` pipeline stages. Spare stages are empty, and come just
/// before the last, so that the first stage has the input layers and the last the output layers.
inline Ranges stages_of(const std::vector<double>& costs, Index count) {
  Ranges stages = cost_balanced_ranges(costs, std::min(count, std::ssize(costs)));
  const Index last = stages.back().start;
  stages.insert(stages.end() - 1, to_size(count - std::ssize(stages)), Range{last, last});
  return stages;
}

}  // namespace detail
}  // namespace tpkit
