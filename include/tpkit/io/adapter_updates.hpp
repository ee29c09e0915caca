#pragma once

#include <map>
#include <string>
#include <vector>

#include "tpkit/io/config.hpp"
#include "tpkit/quant/low_rank.hpp"

namespace tpkit {

/// Everything that a checkpoint's adapters change in its model, under the model's own names. A
/// `Statement` collects these updates, and `convert` merges them into the weights.
struct AdapterUpdates {
  /// What is added to the weight of each layer.
  std::map<std::string, std::vector<LowRank>, std::less<>> low_rank{};
  TensorMap tensors{};  ///< Host tensors that replace the checkpoint's, or are new.
  /// The keys of the config that change with them, such as `tie_word_embeddings`.
  detail::Json settings = detail::Json::object();

  /// How many layers and tensors change.
  std::size_t size() const { return low_rank.size() + tensors.size(); }
  /// Whether nothing changes.
  bool empty() const { return size() == 0; }
};

}  // namespace tpkit
