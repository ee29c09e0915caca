#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tpkit/io/adapter.hpp"
#include "tpkit/io/tensor_names.hpp"
#include "tpkit/quant/low_rank.hpp"

// Matches an adapter's layers to a model's.

namespace tpkit {

/// Another name by which adapters know some outputs of a model's linear, as when the adapter's
/// library keeps q, k and v separate and the checkpoint fuses them.
struct LayerAlias {
  std::string name;    ///< The name of the adapter's linear.
  Index out_features;  ///< The number of outputs of the adapter's linear.
  Ranges outputs;      ///< The model linear's outputs that the alias covers, in ascending order.
  Ranges rows;         ///< The weight row of each of those `outputs` in the adapter's linear.
  /// In place of `rows`, for an adapter with `interleaved_qkv`.
  std::optional<Ranges> interleaved_rows{};

  /// An alias `name` for a whole layer that has `outputs` output features.
  static LayerAlias whole(std::string name, Index outputs = 0) {
    return {std::move(name), outputs, {{0, outputs}}, {{0, outputs}}};
  }
};

/// Aliases by the name of the model's linear. A linear that is listed is known to adapters by its
/// aliases only.
using LayerAliases = std::multimap<std::string, LayerAlias, std::less<>>;

namespace detail {

/// Looks up the adapters' tensors for each layer, and tracks which of them stay unused.
class AdapterMatcher {
 public:
  LayerAliases aliases;

  /// What `adapters` add to the linear or embedding `layer`, whose weight is [outputs, inputs].
  std::vector<LowRank> updates(const std::vector<Adapter>& adapters, const std::string& layer,
                               const Shape& shape, bool of_embedding = false) {
    std::vector<LowRank> found;
    for (const Adapter& adapter : adapters) {
      // Only the last adapter can be trained; the others' parameters need distinct prefixes.
      const bool last = &adapter == &adapters.back();
      const std::string prefix =
          last ? std::string(peft_prefix) : concat("adapter", &adapter - adapters.data() + 1, '.');
      if (!(adapter.dropout >= 0 && adapter.dropout < 1))
        fail_in(adapter.title, "its dropout is ", adapter.dropout, ", but must be below 1");
      for (const LayerAlias& alias : names_of(layer, shape[0])) {
        const AdapterLayer* own = adapter.find(alias.name);
        if (own == nullptr || !own->down || own->of_embedding != of_embedding) continue;
        require_fit(adapter, *own, {own->up.size(0), own->down.size(1)},
                    {alias.out_features, shape[1]});
        used_.insert({&own->down, &own->up});
        found.push_back(
            {own->down, own->up, own->scale, alias.outputs,
             adapter.interleaved_qkv ? alias.interleaved_rows.value_or(alias.rows) : alias.rows,
             prefix + alias.name, last ? adapter.dropout : 0});
      }
    }
    return found;
  }

  /// The model's tensor `name` with `adapters` applied; absent if no adapter replaces it or adds to
  /// it. `stored` returns the checkpoint's values, and is called only if they are needed.
  Tensor changed(const std::vector<Adapter>& adapters, const std::string& name, const Shape& shape,
                 const std::function<Tensor()>& stored) {
    const auto [layer, is_bias] = layer_of(name);
    Tensor values;
    for (const Adapter& adapter : adapters) {
      for (const LayerAlias& alias : names_of(std::string(layer), shape[0])) {
        const AdapterLayer* own = adapter.find(alias.name);
        if (own == nullptr || alias.rows != alias.outputs ||
            total_length(alias.rows) != alias.out_features)
          continue;
        const auto take = [&](const Tensor& tensor, float keep) {
          if (!tensor) return;
          require_fit(adapter, *own, tensor.shape(), shape);
          used_.insert(&tensor);
          values = keep == 0 && adapter.strength == 1
                       ? tensor
                       : weighted_sum(values ? values : stored(), keep, tensor, adapter.strength);
        };
        take(is_bias ? own->bias : own->weight, 1 - adapter.strength);
        take(is_bias ? own->bias_difference : own->weight_difference, 1);
      }
    }
    return values;
  }

  void require_all_used(const std::vector<Adapter>& adapters) const {
    for (const Adapter& adapter : adapters) {
      std::vector<std::string> unused;
      std::size_t elsewhere = 0;  // PEFT's targets often match a vision tower's layers too.
      for (const auto& [key, layer] : adapter.layers) {
        const auto is_left = [&, &own = layer](auto member) {
          return own.*member && !used_.contains(&(own.*member));
        };
        if (std::ranges::none_of(adapter_members, is_left)) continue;
        unused.push_back(layer.name);
        if (is_other_model(layer.name) && ++elsewhere < adapter.layers.size()) unused.pop_back();
      }
      if (unused.empty()) continue;
      fail_in(adapter.title, "layer ", unused[0],
              " matches no linear layer or tensor of the model (", unused.size(), " of its ",
              adapter.layers.size(), " layers match none); is it another model's adapter?");
    }
  }

 private:
  static void require_fit(const Adapter& adapter, const AdapterLayer& layer, const Shape& theirs,
                          const Shape& wanted) {
    if (theirs == wanted) return;
    fail_in(adapter.title, "layer ", layer.name, " is for a weight of ", theirs,
            ", but the model's is ", wanted, "; is it another model's adapter?");
  }

  static Tensor weighted_sum(const Tensor& a, float of_a, const Tensor& b, float of_b) {
    require(a.shape() == b.shape(), "an adapter that resizes a tensor cannot be scaled");
    Tensor sum = host_clone(a, DType::f32);
    float* next = sum.data<float>();
    for (const float value : to_values<float>(b)) {
      *next = of_a * *next + of_b * value;
      ++next;
    }
    return sum;
  }

  std::vector<LayerAlias> names_of(const std::string& layer, Index outputs) const {
    std::vector<LayerAlias> names;
    for (auto [next, end] = aliases.equal_range(layer); next != end; ++next)
      names.push_back(next->second);
    if (names.empty()) names.push_back(LayerAlias::whole(layer, outputs));
    return names;
  }

  std::set<const Tensor*> used_;
};

}  // namespace detail
}  // namespace tpkit
