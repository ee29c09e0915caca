#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/io/layer_tensors.hpp"

namespace tpkit {

/// The name and shape of each tensor of a model, as an unquantised checkpoint holds them.
using Schema = std::map<std::string, Shape, std::less<>>;

/// Seeded f32 host tensors for all of `schema`, scaled to keep activations near unit size. One seed
/// gives the same on every rank.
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

namespace detail {

/// Calls `visit(name, known)` for each tensor beside a matrix of `schema` that the schema lacks.
inline void visit_beside_weights(const Checkpoint& checkpoint, const Schema& schema,
                                 const std::function<void(const std::string&, bool)>& visit) {
  for (const auto& [weight, shape] : schema) {
    if (!weight.ends_with(".weight") || shape.dims() != 2) continue;
    const std::string layer = weight.substr(0, weight.rfind('.'));
    for (const std::string& suffix : suffixes_of(checkpoint, layer)) {
      const std::string name = concat(layer, '.', suffix);
      if (schema.contains(name)) continue;
      visit(name, std::ranges::count(weight_suffixes, suffix) > 0 || suffix == "output_scale" ||
                      suffix == "output_zero_point" || is_harmless(name));
    }
  }
}

/// A tensor that lies beside a weight is likely to change what the weight means.
inline void refuse_unknown_beside_weights(const Checkpoint& checkpoint, const Schema& schema) {
  visit_beside_weights(checkpoint, schema, [&](const std::string& name, bool known) {
    if (!known && !name.ends_with(".bias"))
      checkpoint.fail("tensor ", name, " lies beside a weight, and tpkit does not apply it");
  });
}

}  // namespace detail

/// The checkpoint's tensors that a model with this schema leaves unread: a sign of the wrong
/// config, or of a variant that computes something else.
inline std::vector<std::string> unused_tensors(const Checkpoint& checkpoint, const Schema& schema) {
  std::set<std::string> unused;
  for (const auto& [name, tensor] : checkpoint.tensors()) unused.insert(name);
  for (const auto& [name, tensor] : checkpoint.opaque()) unused.insert(name);
  detail::visit_beside_weights(checkpoint, schema, [&](const std::string& name, bool known) {
    if (known) unused.erase(name);
  });
  unused.erase(detail::scaled_fp8_marker(checkpoint));
  std::erase_if(unused, [&](const std::string& name) {
    // The config gives the frequencies too, and a tied head repeats the embedding.
    return schema.contains(name) || name.ends_with("inv_freq") || name == "lm_head.weight" ||
           detail::is_attention_scale(name);
  });
  return {unused.begin(), unused.end()};
}

}  // namespace tpkit
