#pragma once

#include "tpkit/partition/heads.hpp"

namespace tpkit {

/// What one rank holds of a model and a sequence.
struct RankShare {
  Index tokens = 0;   ///< How many tokens of the sequence it holds between layers.
  HeadShare heads{};  ///< The heads that it attends with.
  Range features{};   ///< Its features of each MLP.
  Index blocks = 0;   ///< How many blocks its stages have.
  Ranges experts{};   ///< Its experts, in each block that has them.
};

}  // namespace tpkit
