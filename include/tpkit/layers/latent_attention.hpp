#pragma once

#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/attention.hpp"
#include "tpkit/layers/latent_cache.hpp"
#include "tpkit/layers/latent_expansion.hpp"
#include "tpkit/layers/norm.hpp"

namespace tpkit {

/// A whole multi-head latent attention layer on the host, in any weight formats. Each token has one
/// latent of `rank` channels, from which all heads' keys and values are made, and `rotated_dim`
/// more channels of key that all heads share. Only those are rotated.
struct LatentAttentionWeights {
  std::optional<Linear> q_down{};  ///< Optional: [query rank, width]
  NormWeights q_norm{};            ///< Follows `q_down`, if there is one.
  Linear q{};                      ///< [heads * (key_dim + rotated_dim), query rank or else width]
  Linear kv_down{};                ///< [rank + rotated_dim, width]
  NormWeights kv_norm{};           ///< Of the latent, [rank].
  Linear kv_up{};   ///< [heads * (key_dim + value_dim), rank]. Its input is never quantised.
  Linear out{};     ///< [width, heads * value_dim]
  Index heads = 0;  ///< The number of heads.
  /// Multiplies the scores; 1 / sqrt(key_dim + rotated_dim) by default.
  std::optional<float> scale{};
  bool attends_in_bf16 = false;  ///< As in `AttentionWeights`.
};

namespace detail {

struct LatentSizes {
  Index rank, rotated, value, key, query;

  explicit LatentSizes(const LatentAttentionWeights& weights)
      : rank(weights.kv_up.in_features()),
        rotated(weights.kv_down.out_features() - rank),
        value(weights.out.in_features() / std::max<Index>(weights.heads, 1)),
        key(weights.kv_up.out_features() / std::max<Index>(weights.heads, 1) - value),
        query(key + rotated) {
    require(rotated >= 0 && value >= 1 && key >= 1 &&
                weights.out.in_features() == weights.heads * value &&
                weights.kv_up.out_features() == weights.heads * (key + value) &&
                weights.q.out_features() == weights.heads * query,
            "latent attention with ", weights.heads, " heads cannot have q ",
            weights.q.weight.shape(), ", kv_down ", weights.kv_down.weight.shape(), ", kv_up ",
            weights.kv_up.weight.shape(), " and out ", weights.out.weight.shape());
  }
};

}  // namespace detail

/// Causal latent attention on any mesh, as in DeepSeek-V3. Heads are divided as `Attention`'s are.
/// A cache holds only the latents, and the ranks of a replica divide it by tokens.
template <Communicator Comm>
class LatentAttention {
 public:
  /// Uploads this rank's heads of the whole `weights`, which are on the host. `dtype` is the
  /// activations' type. Does not communicate.
  LatentAttention(const Mesh<Comm>& mesh, const LatentAttentionWeights& weights,
                  DType dtype = DType::f32)
      : mesh_(mesh),
        sizes_(weights),
        scale_(weights.scale.value_or(1 / std::sqrt(static_cast<float>(sizes_.query)))),
        attends_in_bf16_(weights.attends_in_bf16),
        shares_(mesh.plan().tp_heads(all_heads(weights.heads, 1), sizes_.value,
                                     weights.out.share_alignment())),
        q_(mesh, {{weights.q, share().query.scaled(sizes_.query)}}, dtype),
        kv_down_(mesh, weights.kv_down, dtype),
        kv_norm_(mesh, weights.kv_norm),
        kv_up_(mesh, weights.kv_up, share().query, sizes_.key, sizes_.value, dtype),
        out_(mesh, weights.out, detail::features_of(shares_, sizes_.value), dtype) {
    if (weights.q_down)
      q_down_.emplace(QueryBottleneck{{mesh, *weights.q_down, dtype}, {mesh, weights.q_norm}});
  }

  /// The heads that this rank attends with, in a pass without a cache.
  HeadShare heads() const {
    return detail::at(mesh_.plan().sp_heads({share().query}), mesh_.sp().rank());
  }
  /// This rank's parts of the projections, and the norms' gains.
  Parameters parameters() const {
    return parameters_of(q_down_, q_, kv_down_, kv_norm_, kv_up_, out_);
  }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. With a `cache`, the tokens follow
  /// the cached ones and are added to them. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 KvCache* cache = nullptr) const {
    detail::require_dims(x, 3, "a latent attention layer's input", "[batch, tokens, width]");
    Halves q = queries(x, tokens, inputs.rotation);
    Halves k = latents(x, tokens, inputs.rotation);
    const AttentionOptions options{
        .mask = {true, inputs.key_mask, inputs.sequence_ids, 0, 0, 0, inputs.sequence_starts},
        .scale = scale_,
        .may_round_weights = attends_in_bf16_};
    // Expanded keys are less work for many queries, but an exact mesh must round as a cache does.
    const Tensor mixed =
        cache || mesh_.options().exact
            ? attend_absorbed(std::exchange(q, {}), std::exchange(k, {}), tokens, options, cache)
            : attend_expanded(std::exchange(q, {}), std::exchange(k, {}), tokens, options);
    return out_.forward(mixed.flatten(-2, -1), tokens);
  }

 private:
  struct QueryBottleneck {
    ReplicatedLinear<Comm> linear;
    Norm<Comm> norm;

    Parameters parameters() const { return parameters_of(linear, norm); }
  };

  /// The channels that are not rotated and those that are: [batch, gathered tokens, heads, width].
  struct Halves {
    Tensor plain;
    Tensor rotated;
  };

  HeadShare share() const { return detail::at(shares_, mesh_.tp().rank()); }
  const typename Comm::Device& device() const { return mesh_.device(); }

  Halves halves_of(const Tensor& x, const Rotation& rotation) const {
    const Index plain = x.size(3) - sizes_.rotated;
    return {x.slice(3, {0, plain}),
            normalize_and_rotate(device(), x.slice(3, {plain, x.size(3)}), {}, rotation)};
  }

  Tensor joined(const Halves& x) const { return concatenate(device(), {x.plain, x.rotated}, -1); }

  Halves queries(const Tensor& x, const TokenShare& tokens, const Rotation& rotation) const {
    const Tensor rows = q_down_ ? q_down_->norm.forward(q_down_->linear.forward(x, tokens))
                                : detail::branch(device(), x);
    return halves_of(
        q_.forward(rows, tokens)[0].unflatten(-1, {share().query.size(), sizes_.query}), rotation);
  }

  /// A token's latent is made once, by the rank that has the token. It counts as one head.
  Halves latents(const Tensor& x, const TokenShare& tokens, const Rotation& rotation) const {
    const Tensor y = kv_down_.forward(x, tokens);
    const Tensor own = joined(
        {kv_norm_.forward(y.slice(2, {0, sizes_.rank})), y.slice(2, {sizes_.rank, y.size(2)})});
    return halves_of(detail::gather_over_tp(mesh_, own, tokens).unflatten(2, {1, y.size(2)}),
                     rotation);
  }

  /// The one head of `x`, if this rank has queries to read it.
  Tensor as_kv_head(const Tensor& x) const { return x.slice(2, {0, share().kv().size()}); }

  /// q, k or v, in the type in which attention reads it.
  Tensor rounded(const Tensor& x) const {
    return detail::as_attended(device(), x, attends_in_bf16_);
  }

  Tensor attend_expanded(Halves q, Halves k, const TokenShare& tokens,
                         const AttentionOptions& options) const {
    const DType dtype = q.plain.dtype();
    Tensor queries = rounded(joined(std::exchange(q, {})));
    Tensor kv = kv_up_.expand(k.plain.select(2, 0), tokens);
    Tensor keys =
        rounded(joined({kv.slice(3, {0, sizes_.key}),
                        detail::one_for_each_query(mesh_, shares_, as_kv_head(k.rotated))}));
    Tensor values = rounded(contiguous(device(), kv.slice(3, {sizes_.key, kv.size(3)})));
    kv = {};
    k = {};
    const AttentionRoute route =
        attention_route(mesh_, {share().query}, keys.size(0) * tokens.total);
    return cast(device(),
                parallel_attention(mesh_, route, std::move(queries), std::move(keys),
                                   std::move(values), tokens, options),
                dtype);
  }

  Tensor attend_absorbed(const Halves& q, const Halves& k, const TokenShare& tokens,
                         const AttentionOptions& options, KvCache* cache) const {
    const auto weight = kv_up_.absorbed(q.plain);
    const auto into_values = [&](const Tensor& sums) {
      return weight.into_values(cast(device(), sums, q.plain.dtype()));
    };
    const Tensor wide = rounded(joined({weight.into_queries(q.plain), q.rotated}));
    Tensor keys = rounded(joined(k));
    if (cache)
      return into_values(detail::attend_to_latents(mesh_, shares_, wide, keys, sizes_.rank, tokens,
                                                   options, *cache));
    const bool training = detail::recording_of(wide) != nullptr;
    keys =
        training ? detail::one_for_each_query(mesh_, shares_, as_kv_head(keys)) : as_kv_head(keys);
    const AttentionRoute route = training
                                     ? detail::exact_training_route(mesh_.plan(), share().query)
                                     : attention_route(mesh_, share(), wide.size(0) * tokens.total);
    return into_values(parallel_attention(mesh_, route, wide, keys, keys.slice(3, {0, sizes_.rank}),
                                          tokens, options));
  }

  Mesh<Comm> mesh_;
  detail::LatentSizes sizes_;
  float scale_;
  bool attends_in_bf16_;
  std::vector<HeadShare> shares_;  // Of each tp member. The latent is their one KV head.
  std::optional<QueryBottleneck> q_down_;
  ColumnParallelLinear<Comm> q_;
  ReplicatedLinear<Comm> kv_down_;
  Norm<Comm> kv_norm_;
  detail::LatentExpansion<Comm> kv_up_;
  RowParallelLinear<Comm> out_;
};

}  // namespace tpkit
