#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tpkit/model/statement.hpp"
#include "tpkit/quant/linear.hpp"

// Which of an adapter's layers go where in a model.

namespace tpkit {

/// Another name by which adapters know some outputs of a model's linear, as when their library
/// keeps q, k and v apart and the checkpoint fuses them.
struct LayerAlias {
  std::string name;    ///< The name of the other linear, as adapters have it.
  Index out_features;  ///< All the outputs of the other linear.
  Ranges outputs;  ///< The outputs of the model's linear that the other holds, in ascending order.
  Ranges rows;     ///< Where each of the `outputs` is among those of the other linear.
  /// In place of `rows`, for an adapter with `interleaved_qkv`.
  std::optional<Ranges> interleaved_rows{};
};

/// Aliases by the name of the model's linear. A linear that is listed is known to adapters by its
/// aliases only.
using LayerAliases = std::multimap<std::string, LayerAlias, std::less<>>;

/// The size and the layers of a `new_adapter`.
struct NewAdapterOptions {
  Index rank = 8;                 ///< The width between each layer's two matrices: PEFT's `r`.
  std::optional<double> alpha{};  ///< Updates are scaled by alpha / rank; by 1 if it is absent.
  /// Chooses the linears whose whole name is one of these, or ends in a dot and one of these, as
  /// PEFT's `target_modules` does. If empty, the blocks' own linears.
  std::vector<std::string> targets{};
  std::uint64_t seed = 0;  ///< Decides the noise. Give all ranks the same.
};

/// An adapter to train, for the model that made `statement`. It starts as PEFT's do, with uniform
/// noise in `down` and zeros in `up`, so that it changes nothing yet.
inline Adapter new_adapter(const Statement& statement, const NewAdapterOptions& options = {}) {
  const Index rank = options.rank;
  const double alpha = options.alpha.value_or(static_cast<double>(rank));
  detail::require(rank >= 1 && alpha > 0 && alpha < 1e38,
                  "an adapter needs a positive rank and alpha, got ", rank, " and ", alpha);
  const auto is_bulk = statement.bulk_layers();
  std::set<std::string> unmet(options.targets.begin(), options.targets.end());
  Random random(options.seed);
  Adapter adapter{"the new adapter"};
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

namespace detail {

/// Hands out the layers of some adapters, and keeps count of them.
class AdapterMatcher {
 public:
  LayerAliases aliases;

  /// What `adapters` add to `linear`, whose weight is a mere shape unless it `has_values`.
  std::vector<LowRank> updates(const std::vector<Adapter>& adapters, const Linear& linear,
                               bool has_values) {
    const Shape shape = shape_of(linear.weight);
    std::vector<LowRank> found;
    for (const Adapter& adapter : adapters) {
      // Only the last one can be trained, and the others' parameters need other names.
      const std::string prefix = &adapter == &adapters.back()
                                     ? std::string(peft_prefix)
                                     : concat("adapter", &adapter - adapters.data() + 1, '.');
      for (const LayerAlias& alias : names_of(linear.name, shape[0])) {
        const AdapterLayer* own = adapter.find(alias.name);
        if (own == nullptr) continue;
        const Shape theirs{own->up.size(0), own->down.size(1)};
        if (const Shape wanted{alias.out_features, shape[1]}; theirs != wanted) {
          fail_in(adapter.title, "layer ", own->name, " is for a weight of ", theirs,
                  ", but the model's is ", wanted, "; is it another model's adapter?");
        }
        if (own->base && has_values && !has_weight(linear, own->base)) {
          fail_in(adapter.title, "tensor ", own->name,
                  ".base_layer.weight differs from the model's weight, which PEFT would replace");
        }
        used_.insert(own);
        found.push_back(
            {own->down, own->up, own->scale, alias.outputs,
             adapter.interleaved_qkv ? alias.interleaved_rows.value_or(alias.rows) : alias.rows,
             prefix + alias.name});
      }
    }
    return found;
  }

  void require_all_used(const std::vector<Adapter>& adapters) const {
    for (const Adapter& adapter : adapters) {
      std::vector<std::string> unused;
      for (const auto& [key, layer] : adapter.layers) {
        if (!used_.contains(&layer)) unused.push_back(layer.name);
      }
      if (unused.empty()) continue;
      fail_in(adapter.title, "layer ", unused[0], " matches no linear layer of the model (",
              unused.size(), " of its ", adapter.layers.size(),
              " layers match none); is it another model's adapter?");
    }
  }

 private:
  /// Row by row, since the two may be large and of different types.
  static bool has_weight(const Linear& linear, const Tensor& weight) {
    const Tensor* own = dense_weight(linear);
    if (own == nullptr || own->shape() != weight.shape()) return false;
    for (Index row = 0; row < weight.size(0); ++row) {
      if (to_values<float>(own->select(0, row)) != to_values<float>(weight.select(0, row)))
        return false;
    }
    return true;
  }

  std::vector<LayerAlias> names_of(const std::string& layer, Index outputs) const {
    std::vector<LayerAlias> names;
    for (auto [next, end] = aliases.equal_range(layer); next != end; ++next)
      names.push_back(next->second);
    if (names.empty()) names.push_back({layer, outputs, {{0, outputs}}, {{0, outputs}}});
    return names;
  }

  std::set<const AdapterLayer*> used_;
};

}  // namespace detail
}  // namespace tpkit
