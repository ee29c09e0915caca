#pragma once

#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/models/h3/final_layer.hpp"

namespace tpkit::detail {

/// What H3 is built from: whole weights on the host.
struct H3Weights {
  Linear video_in{};
  Linear audio_in{};
  Linear text_in{};
  NormWeights refiner_norm{};
  std::vector<BlockWeights> refiner{};
  std::vector<BlockWeights> blocks{};
  std::vector<Linear> modulations{};  ///< One for each block.
  H3FinalWeights final_layer{};
  bool rounds_inputs = false;
};

}  // namespace tpkit::detail
