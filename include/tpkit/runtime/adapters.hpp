#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tpkit/runtime/statement.hpp"

namespace tpkit {

/// The size and the layers of a `new_adapter`.
struct NewAdapterOptions {
  Index rank = 8;                 ///< The LoRA rank: PEFT's `r`.
  std::optional<double> alpha{};  ///< Updates are scaled by alpha / rank; by 1 if it is absent.
  /// Selects the linears whose full name is a target, or ends in a dot and a target, as PEFT's
  /// `target_modules` does. If empty, selects the blocks' linears (`WeightRole::bulk`).
  std::vector<std::string> targets{};
  std::uint64_t seed = 0;  ///< Seeds the initialisation. Must be equal on all ranks.
  float dropout = 0;       ///< See `Adapter::dropout`.
};

/// A new LoRA adapter to train, for the model whose weights `statement` lists. As in PEFT, `down`
/// starts as uniform noise and `up` as zeros, so that the adapter changes nothing yet.
inline Adapter new_adapter(const Statement& statement, const NewAdapterOptions& options = {}) {
  const Index rank = options.rank;
  const double alpha = options.alpha.value_or(static_cast<double>(rank));
  detail::require(rank >= 1 && alpha > 0 && alpha < 1e38,
                  "an adapter needs a positive rank and alpha, got ", rank, " and ", alpha);
  const auto is_bulk = statement.bulk_layers();
  std::set<std::string> unmet(options.targets.begin(), options.targets.end());
  Random random(options.seed);
  Adapter adapter{.title = "the new adapter", .dropout = options.dropout};
  for (const auto& [layer, shape] : statement.linears) {
    bool chosen = options.targets.empty() && is_bulk(layer);
    for (const std::string& target : options.targets) {
      if (layer != target && !layer.ends_with('.' + target)) continue;
      chosen = true;
      unmet.erase(target);
    }
    if (!chosen) continue;
    const Tensor down = host_tensor({rank, shape[1]});
    const double bound = 1 / std::sqrt(shape[1]);
    std::generate_n(down.data<float>(), down.count(),
                    [&] { return static_cast<float>(bound * (2 * random.uniform() - 1)); });
    adapter.layers[detail::layer_key(layer)] = {
        layer, down, host_zeros({shape[0], rank}),
        static_cast<float>(alpha / static_cast<double>(rank))};
  }
  detail::require(!statement.linears.empty(), "the model has no linear layer to adapt");
  if (!unmet.empty()) {
    detail::fail("no linear layer's name ends in ", printable(*unmet.begin()),
                 "; the model has layers such as ", statement.linears.rbegin()->first);
  }
  return adapter;
}

}  // namespace tpkit
