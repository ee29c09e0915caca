#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/io/layer_tensors.hpp"
#include "tpkit/io/tensor_names.hpp"

namespace tpkit {

/// The name and shape of each tensor of a model, as an unquantised checkpoint holds them.
using Schema = std::map<std::string, Shape, std::less<>>;

/// Random f32 host tensors for all of `schema`, scaled to keep activations near unit size. A given
/// `seed` yields identical tensors on every rank.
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

/// Calls `visit(name, known)` for each tensor outside `schema` in the layer of a `schema` matrix.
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

/// Whether an unread tensor is known to change no result.
inline bool is_harmless_extra(const Checkpoint& checkpoint, const std::string& name) {
  // Buffers that can be recomputed from the config, and a head that duplicates a tied embedding.
  constexpr std::array endings{"inv_freq", ".position_ids", ".masked_bias", "._extra_state",
                               "lm_head.weight"};
  const auto found = checkpoint.tensors().find(name);
  const bool is_causal_mask =
      name.ends_with(".bias") && found != checkpoint.tensors().end() && found->second.dims() == 4;
  return is_causal_mask || is_attention_scale(name) || is_other_model(name) ||
         std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace detail

/// The checkpoint's tensors that a model with this schema leaves unread: a sign of the wrong
/// config, or of a variant that computes something else. Known extras, such as a vision tower, are
/// not listed, nor are names that start with one of `passed_over`.
inline std::vector<std::string> unused_tensors(const Checkpoint& checkpoint, const Schema& schema,
                                               const std::vector<std::string>& passed_over = {}) {
  std::set<std::string> unused;
  for (const auto& [name, tensor] : checkpoint.tensors()) unused.insert(name);
  for (const auto& [name, tensor] : checkpoint.opaque()) unused.insert(name);
  detail::visit_beside_weights(checkpoint, schema, [&](const std::string& name, bool known) {
    if (known) unused.erase(name);
  });
  unused.erase(detail::scaled_fp8_marker(checkpoint));
  std::erase_if(unused, [&](const std::string& name) {
    return schema.contains(name) || detail::is_harmless_extra(checkpoint, name) ||
           std::ranges::any_of(passed_over,
                               [&](const auto& start) { return name.starts_with(start); });
  });
  return {unused.begin(), unused.end()};
}

namespace detail {

/// Throws a FileError for unread tensors in a weight's layer, in a numbered block, or under a
/// module that the model reads from, unless their names begin with one of `passed_over`.
inline void refuse_unread(const Checkpoint& checkpoint, const Schema& schema,
                          const std::vector<std::string>& passed_over) {
  visit_beside_weights(checkpoint, schema, [&](const std::string& name, bool known) {
    if (!known && !name.ends_with(".bias"))
      checkpoint.fail("tensor ", name, " lies beside a weight, and tpkit does not apply it");
  });
  std::set<std::string_view> modules;
  for (const auto& [name, shape] : schema) modules.insert(components_of(name)[0]);
  std::vector<std::string> unread = unused_tensors(checkpoint, schema, passed_over);
  std::erase_if(unread, [&](const std::string& name) {
    const std::vector<std::string_view> path = components_of(name);
    return !modules.contains(path[0]) && std::ranges::none_of(path, is_number);
  });
  if (unread.empty()) return;
  const std::size_t shown = std::min<std::size_t>(unread.size(), 4);
  checkpoint.fail("the model does not use ", join(std::span(unread).first(shown)),
                  unread.size() > shown ? concat(" and ", unread.size() - shown, " more") : "",
                  ", so it would compute something else than was trained; is the config the right "
                  "one? To run without those tensors, remove them from the file");
}

}  // namespace detail
}  // namespace tpkit
