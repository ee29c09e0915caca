#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/portion_projections.hpp"

namespace tpkit {

/// The keys and values that one attention layer hands to later ones, normalised and rotated:
/// [batch, gathered tokens, the tp member's KV heads, head_dim].
struct SharedKeys {
  Tensor k{};  ///< The keys.
  Tensor v{};  ///< The values.
};

/// What one pass gives every attention layer. Each member is optional, and on the device.
struct AttentionInputs {
  Rotation rotation{};       ///< The rotary tables of q and k, for the rank's gathered tokens.
  Tensor key_mask{};         ///< As in `AttentionMask`, for all tokens, cached ones included.
  Tensor sequence_ids{};     ///< As in `AttentionMask`, for all tokens, cached ones included.
  Tensor sequence_starts{};  ///< As in `AttentionMask`, for a ragged batch without a cache.
  /// A layer that projects keys leaves them here, and one that does not reads them here.
  SharedKeys* shared_keys = nullptr;
};

/// Self-attention on any mesh: tp shards the heads, sp (Ulysses) reshards tokens into a further
/// split of the heads, and the ring passes keys between the ranks that still hold different tokens.
template <Communicator Comm>
class Attention {
 public:
  /// Uploads this rank's heads of the whole `weights`, which are on the host. `dtype` is the
  /// activations' type. Does not communicate.
  Attention(const Mesh<Comm>& mesh, const AttentionWeights& weights, DType dtype = DType::f32)
      : mesh_(mesh),
        causal_(weights.causal),
        window_(weights.window),
        scale_(weights.scale),
        score_cap_(weights.score_cap),
        value_epsilon_(weights.value_epsilon),
        has_k_(weights.k),
        has_v_(weights.v),
        gated_(weights.gate),
        in_bf16_(weights.attends_in_bf16),
        heads_(mesh, weights),
        own_heads_(detail::at(mesh.plan().sp_heads(heads_.share()), mesh.sp().rank())),
        qkv_(ColumnParallelLinear<Comm>::fused(mesh, projections(weights), dtype)),
        out_(mesh, weights.out, heads_.all_query_features(), dtype),
        sinks_(mesh, weights.sinks.values, weights.sinks.name) {
    detail::require_window(window_, causal_);
    detail::require(has_k_ || !has_v_, "attention cannot project values but no keys");
    if (sinks_)
      detail::require_shape(weights.sinks.values, {weights.q.out_features() / weights.head_dim},
                            "attention's sinks");
  }

  /// The heads that this rank attends with.
  HeadShare heads() const { return own_heads_; }
  /// This rank's parts of the projections, of the q/k norms' gains, and any sinks.
  Parameters parameters() const { return parameters_of(qkv_, heads_, sinks_, out_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]; the batch is optional. With a
  /// `cache`, the tokens follow the cached ones and are added to them. Any `norm` is applied to `x`
  /// first. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 KvCache* cache = nullptr, const InputNorm* norm = nullptr) const {
    if (x.dims() == 2) return forward(x.with_batch(), tokens, inputs, cache, norm).select(0, 0);
    detail::require_dims(x, 3, "an attention layer's input", "[batch, tokens, width]");
    const bool exact_gradient = mesh_.options().exact && detail::recording_of(x) && !cache;
    const AttentionRoute route =
        exact_gradient
            ? detail::exact_training_route(mesh_.plan(), heads_.share().query)
            : attention_route(mesh_, heads_.share(), x.size(0) * tokens.total, cache != nullptr);
    const AttentionOptions options{
        {causal_, inputs.key_mask, inputs.sequence_ids, 0, 0, window_, inputs.sequence_starts},
        scale_,
        heads(),
        {},
        score_cap_,
        sinks_.value(x),
        in_bf16_};
    const bool plain = has_v_ && !gated_ && !in_bf16_ && !value_epsilon_ && !inputs.shared_keys;
    if (plain && route.portions.size() > 1)
      return by_heads(route, x, tokens, inputs.rotation, options, norm);

    Tensors projected = project(x, tokens, norm);
    const Tensor gate = gated_ ? projected.back() : Tensor{};
    const auto finish = [&](Tensor mixed) {
      mixed = cast(mesh_.device(), mixed, x.dtype()).flatten(-2, -1);
      return out_.forward(
          gated_ ? activate(mesh_.device(), gate, Activation::sigmoid, mixed) : mixed, tokens);
    };
    if (stores_as_it_rotates(inputs, cache))
      return finish(
          attend_to_cache(std::exchange(projected, {}), inputs.rotation, options, *cache));

    auto [q, k, v] = into_heads(std::exchange(projected, {}), inputs);
    if (exact_gradient) {
      k = heads_.one_for_each_query(k);
      v = heads_.one_for_each_query(v);
    }
    if (route.by_queries && !gated_ && !in_bf16_ && out_.overlaps(x, tokens))
      return by_queries(q, k, v, tokens, options);
    return finish(parallel_attention(mesh_, route, std::move(q), std::move(k), std::move(v), tokens,
                                     options, cache));
  }

 private:
  /// Whether the keys can go straight from their projection to a decoder's cache. An exact mesh
  /// keeps to the kernels of a pass without one.
  bool stores_as_it_rotates(const AttentionInputs& inputs, const KvCache* cache) const {
    return cache && cache->assigned_ && mesh_.replica().size() == mesh_.tp().size() &&
           !mesh_.options().exact && has_v_ && !value_epsilon_ && !inputs.shared_keys &&
           !heads_.norms_span_heads();
  }

  Tensor attend_to_cache(Tensors projected, const Rotation& rotation,
                         const AttentionOptions& options, KvCache& cache) const {
    const auto& device = mesh_.device();
    const auto heads = [&](std::size_t part) {
      return heads_.values(std::exchange(projected[part], {}));
    };
    const auto [q, keys] = cache.pool_.append(
        device, *cache.assigned_,
        {{heads(0), heads(1), heads(2)}, heads_.norms_by_head({}), rotation, in_bf16_}, window_);
    const DType type = detail::unfinished_type(options, q.dtype());
    return detail::finish_attention(device, keys.attend(device, q, options, type), options,
                                    q.dtype());
  }

  /// Those of q, k, v and the gate that the layer has, in that order.
  auto projections(const AttentionWeights& weights) const {
    std::vector<typename ColumnParallelLinear<Comm>::Part> parts{
        {weights.q, heads_.query_features()}};
    if (has_k_) parts.push_back({weights.k, heads_.kv_features()});
    if (has_v_) parts.push_back({weights.v, heads_.kv_features()});
    if (gated_) parts.push_back({weights.gate, heads_.query_features()});
    return parts;
  }

  Tensors project(const Tensor& x, const TokenShare& tokens, const InputNorm* norm) const {
    return norm ? qkv_.forward(x, tokens, *norm) : qkv_.forward(x, tokens);
  }

  detail::Qkv into_heads(const Tensors& projected, const AttentionInputs& inputs) const {
    const auto rounded = [&](const Tensor& x) {
      return detail::as_attended(mesh_.device(), x, in_bf16_);
    };
    const Tensor q = rounded(heads_.queries(projected[0], inputs.rotation));
    SharedKeys* const shared = inputs.shared_keys;
    if (!has_k_) {
      detail::require(shared && shared->k,
                      "attention with no k needs AttentionInputs::shared_keys");
      return {q, rounded(shared->k), rounded(shared->v)};
    }
    SharedKeys own{heads_.keys(projected[1], inputs.rotation),
                   heads_.values(projected[has_v_ ? 2 : 1])};
    if (value_epsilon_) own.v = normalize(mesh_.device(), own.v, {.epsilon = *value_epsilon_});
    if (shared) *shared = own;
    return {q, rounded(own.k), rounded(own.v)};
  }

  /// Attends from the other tp members' tokens first, so that their reduce-scatter overlaps with
  /// attention for this rank's own. The all-gather has checked that the members agree; another
  /// check would make members with early tokens wait for those with late ones.
  Tensor by_queries(const Tensor& q, const Tensor& k, const Tensor& v, const TokenShare& tokens,
                    AttentionOptions options) const {
    return out_.forward_by_rows(q.flatten(-2, -1), tokens, Agreement::assumed, [&](Range rows) {
      options.mask.query_offset = rows.start;
      return attention(mesh_.device(), q.slice(1, rows), k, v, options).flatten(-2, -1);
    });
  }

  /// `parallel_attention`, with each projection also run per chunk of heads if `worth_slicing`.
  Tensor by_heads(const AttentionRoute& route, const Tensor& x, const TokenShare& tokens,
                  const Rotation& rotation, const AttentionOptions& options,
                  const InputNorm* norm) const {
    const auto source = source_of(route, x, tokens, rotation, norm);
    const Index products = std::ssize(route.portions) * mesh_.sp().size();
    if (!out_.may_slice(x, heads_.head_dim()) ||
        !detail::worth_slicing(mesh_, heads_.query_features().size(), products)) {
      const Tensor mixed = detail::attend_and_join(mesh_, route, source, tokens, options, nullptr);
      return out_.forward(mixed.flatten(-2, -1), tokens);
    }
    Tensor total;
    const auto sink = detail::projecting_sink(mesh_.device(), route, out_.local_part(x), total);
    detail::attend_in_portions(mesh_, route, source, sink, tokens, options, nullptr);
    return out_.with_bias(total, x.dtype());
  }

  detail::HeadSource<typename Comm::Device> source_of(const AttentionRoute& route, const Tensor& x,
                                                      const TokenShare& tokens,
                                                      const Rotation& rotation,
                                                      const InputNorm* norm) const {
    const Index features = heads_.query_features().size() + 2 * heads_.kv_features().size();
    // Without a tape, all slices of k and v share one pass over `x`, and all slices of q another.
    const Index products =
        std::ssize(route.portions) * (detail::recording_of(x) ? 3 * mesh_.sp().size() : 2);
    if (heads_.norms_span_heads() || !qkv_.may_slice(x) ||
        !detail::worth_slicing(mesh_, features, products))
      return detail::whole_heads(mesh_, route, into_heads(project(x, tokens, norm), {rotation}));
    detail::require_own_rows(x, tokens);
    const Tensor rows = norm ? normalize(mesh_.device(), x, norm->weights, norm->modulation) : x;
    return detail::projected_heads(mesh_, route, rows, qkv_.local_parts(rows), heads_, rotation);
  }

  Mesh<Comm> mesh_;
  bool causal_;
  Index window_;
  std::optional<float> scale_;
  float score_cap_;
  std::optional<float> value_epsilon_;
  bool has_k_;
  bool has_v_;
  bool gated_;
  bool in_bf16_;
  detail::AttentionHeads<Comm> heads_;
  HeadShare own_heads_;
  ColumnParallelLinear<Comm> qkv_;
  RowParallelLinear<Comm> out_;
  Parameter sinks_;
};

}  // namespace tpkit
