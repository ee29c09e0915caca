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

/// The range of pieces in each of `count` pipeline stages.
inline Ranges stages_of(const std::vector<double>& costs, Index count) {
  require(count <= std::ssize(costs), "cannot cut a model into ", count,
          " stages without an empty one: it has ", costs.size(),
          " pieces, namely its input layers, ", costs.size() - 2, " blocks and its output layers");
  return cost_balanced_ranges(costs, count);
}

}  // namespace detail
}  // namespace tpkit
