#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/io/checkpoint.hpp"

namespace tpkit {

/// The name and shape of each tensor of a model, as an unquantised checkpoint holds them.
using Schema = std::map<std::string, Shape, std::less<>>;

/// f32 weights that keep activations near unit size, the same for one seed on every rank.
inline TensorMap random_weights(const Schema& schema, std::uint64_t seed) {
  Random random(seed);
  TensorMap tensors;
  for (const auto& [name, shape] : schema) {
    tensors[name] = shape.dims() == 2
                        ? random.normal(shape, 1 / std::sqrt(shape[1]))
                        : random.normal(shape, 0.1, name.ends_with(".weight") ? 1 : 0);
  }
  return tensors;
}

/// The checkpoint's tensors that a model with this schema leaves unread: a sign of the wrong
/// config, or of a variant that computes something else.
inline std::vector<std::string> unused_tensors(const Checkpoint& checkpoint, const Schema& schema) {
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto weight = schema.find(name.substr(0, name.rfind('.')) + ".weight");
    const bool of_linear = weight != schema.end() && weight->second.dims() == 2;
    // Frequencies that the config gives too, a tied head, and the scales of an FP8 KV cache.
    const bool redundant = name.ends_with("inv_freq") || name == "lm_head.weight" ||
                           name.ends_with(".k_scale") || name.ends_with(".v_scale");
    if (!schema.contains(name) && !of_linear && !redundant) unused.push_back(name);
  }
  return unused;
}

}  // namespace tpkit
