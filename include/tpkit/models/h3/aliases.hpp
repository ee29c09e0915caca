#pragma once

#include <string>
#include <vector>

#include "tpkit/models/h3/names.hpp"
#include "tpkit/runtime/layer_specs.hpp"

// An adapter for H3 may use either `H3Naming`, regardless of which one the checkpoint uses.

namespace tpkit::detail {

/// The layer and weight rows that hold one projection, such as a block's k, in one naming.
struct H3Place {
  std::string layer;
  Index out_features;
  Ranges rows;
};

/// The places of all projections, in an order that does not depend on `naming`. `Config` is
/// `H3Config`.
template <class Config>
std::vector<H3Place> h3_places(const Config& config, H3Naming naming, const std::string& prefix,
                               QkvOrder order) {
  const H3Names names{naming, prefix};
  std::vector<H3Place> places;
  const auto whole = [&](const std::string& layer, Index outputs) {
    places.push_back({layer, outputs, {{0, outputs}}});
  };
  for (const std::string& layer : {names.video_in, names.audio_in, names.text_in})
    whole(layer, config.hidden);
  whole(names.time_first, config.time_hidden);
  whole(names.time_second, config.time_width);
  whole(names.final_modulation, 2 * config.hidden);
  whole(names.video_out, config.video_width);
  whole(names.audio_out, config.audio_width);

  const Index inner = config.heads * config.head_dim;
  const AttentionSpec attention{
      .heads = config.heads, .kv_heads = config.heads, .head_dim = config.head_dim, .order = order};
  const std::vector<Ranges> fused = attention.fused_rows();
  const Range front{0, config.ffn};
  const Range back = front.shifted(config.ffn);
  for (const std::string& block : names.all_blocks(config.layers, config.refiner_layers)) {
    for (std::size_t i = 0; i < 3; ++i) {
      if (names.qkv.size() == 3) {
        whole(block + names.qkv[i], inner);
      } else {
        places.push_back({block + names.qkv[0], 3 * inner, fused[i]});
      }
    }
    for (const bool gate : {true, false}) {
      const bool first = gate == (naming == H3Naming::original);
      places.push_back({block + names.mlp_in, 2 * config.ffn, {first ? front : back}});
    }
    whole(block + names.attention_out, config.hidden);
    whole(block + names.mlp_out, config.hidden);
    whole(block + "adaln_proj.linear", 18 * config.hidden);
  }
  return places;
}

/// `order` is that of the checkpoint's fused q, k and v.
template <class Config>
LayerAliases h3_aliases(const Config& config, QkvOrder order) {
  const std::vector<H3Place> own = h3_places(config, config.naming, config.prefix, order);
  LayerAliases aliases;
  for (const H3Naming naming : {H3Naming::diffusers, H3Naming::original}) {
    const std::vector<H3Place> stacked = h3_places(config, naming, "", QkvOrder::stacked);
    const std::vector<H3Place> interleaved = h3_places(config, naming, "", QkvOrder::interleaved);
    for (std::size_t i = 0; i < own.size(); ++i) {
      aliases.emplace(own[i].layer, LayerAlias{stacked[i].layer, stacked[i].out_features,
                                               own[i].rows, stacked[i].rows, interleaved[i].rows});
    }
  }
  return aliases;
}

}  // namespace tpkit::detail
