#pragma once

#include <map>
#include <string>
#include <vector>

#include "tpkit/io/config.hpp"
#include "tpkit/quant/low_rank.hpp"

namespace tpkit {

/// All that a checkpoint's adapters change in its model, under the model's own names. A `Statement`
/// works it out, and `convert` merges it into the weights.
struct AdapterUpdates {
  /// What is added to the weight of each layer.
  std::map<std::string, std::vector<LowRank>, std::less<>> low_rank{};
  TensorMap tensors{};  ///< Host tensors that take the place of the checkpoint's, or join them.
  /// The keys of the config that change with them, such as `tie_word_embeddings`.
  detail::Json settings = detail::Json::object();

  /// How many layers and tensors change.
  std::size_t size() const { return low_rank.size() + tensors.size(); }
  /// Whether nothing changes.
  bool empty() const { return size() == 0; }
};

}  // namespace tpkit
