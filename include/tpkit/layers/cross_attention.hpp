#pragma once

#include <optional>

#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/exact_sharing.hpp"

namespace tpkit {

/// Attention from a sequence to a context that every rank has whole, such as a prompt's text. tp
/// shards the heads. Along sp and ring there is nothing to exchange: each rank projects the context
/// for its own heads, and attends from its own tokens.
template <Communicator Comm>
class CrossAttention {
 public:
  /// Uploads this rank's heads of the whole `weights`, whose `k` and `v` read the context. Throws
  /// InvalidArgument if they are causal or have a window. `dtype` is the activations' type. Does
  /// not communicate.
  CrossAttention(const Mesh<Comm>& mesh, const AttentionWeights& weights, DType dtype = DType::f32)
      : mesh_(mesh),
        scale_(weights.scale),
        heads_(mesh, weights),
        q_(mesh, {{weights.q, heads_.query_features()}}, dtype),
        kv_(mesh, {{weights.k, heads_.kv_features()}, {weights.v, heads_.kv_features()}}, dtype),
        out_(mesh, weights.out, heads_.all_query_features(), dtype) {
    detail::require(!weights.causal && weights.window == 0,
                    "cross-attention cannot be causal or have a window");
    detail::require(
        weights.k && weights.v && !weights.gate && !weights.sinks.values &&
            weights.score_cap == 0 && !weights.value_epsilon,
        "cross-attention needs k and v, and has no gate, sinks, cap or norm of the values");
  }

  /// The heads that this rank attends with.
  HeadShare heads() const { return heads_.share(); }
  /// This rank's parts of the projections and of the q/k norms' gains.
  Parameters parameters() const { return parameters_of(q_, kv_, heads_, out_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. `context` is [batch, context tokens,
  /// context width], in the type of `x`. The optional `key_mask`, u8 [batch, context tokens], hides
  /// the tokens at which it holds 0. All ranks must call it.
  ///
  /// The gradient of `context` is only this rank's partial sum. That suits a context which every
  /// rank computes itself, as with a `ReplicatedLinear`: a trainer sums the gradients over ranks.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const Tensor& context,
                 const Tensor& key_mask = {}) const {
    if (x.dims() == 2 && context.dims() == 2)
      return forward(x.with_batch(), tokens, context.with_batch(), key_mask).select(0, 0);
    detail::require_dims(x, 3, "a cross-attention layer's input", "[batch, tokens, width]");
    detail::require_dims(context, 3, "the context", "[batch, context tokens, context width]");
    detail::require(context.size(0) == x.size(0) && context.dtype() == x.dtype(), "the input is ",
                    x.dtype(), ' ', x.shape(), " and the context ", context.dtype(), ' ',
                    context.shape(), ", but their types and batch sizes must be the same");
    const Tensor q = heads_.queries(q_.forward(on_tape_of(context, x), tokens)[0]);
    TokenShare whole_context = tokens;
    whole_context.gathered = {{0, context.size(1)}};
    const Tensors kv = kv_.forward_gathered(
        detail::used_in_parts(mesh_, mesh_.tp(), on_tape_of(x, context)), &whole_context);
    const Tensor k = heads_.keys(kv[0]);
    const Tensor v = heads_.values(kv[1]);
    const AttentionOptions options{{.key_mask = key_mask}, scale_, heads()};
    const Tensor mixed = mesh_.options().exact && Tape::of(q)
                             ? attend_by_heads(q, k, v, options)
                             : attention(mesh_.device(), q, k, v, options);
    return out_.forward(mixed.flatten(-2, -1), tokens);
  }

 private:
  /// A projection's weights get a gradient only if its input is on the tape.
  static Tensor on_tape_of(const Tensor& other, const Tensor& input) {
    return Tape::of(input) ? input : Tape::of(other).constant(input);
  }

  /// sp and ring divide the heads, so that the gradient of a key is no sum over ranks.
  Tensor attend_by_heads(const Tensor& q, const Tensor& k, const Tensor& v,
                         AttentionOptions options) const {
    const Comm& peers = mesh_.token_group();
    const Ranges tokens = detail::exchange_lengths(peers, q, 1, "exact cross-attention");
    const Ranges shares = detail::even_shares(peers, q.size(2));
    const Layout whole(q.shape().with(1, tokens.back().stop));
    const Layout by_tokens = Layout(whole).split(1, tokens);
    const Layout by_heads = Layout(whole).split(2, shares);
    const auto own_heads = [&](const Tensor& x) {
      return detail::used_in_parts(mesh_, peers, heads_.one_for_each_query(x))
          .slice(2, detail::at(shares, peers.rank()));
    };
    const Tensors own{redistribute(peers, {q, by_tokens, by_heads}), own_heads(k), own_heads(v)};
    options.heads.reset();
    return redistribute(
        peers, {attention(mesh_.device(), own[0], own[1], own[2], options), by_heads, by_tokens});
  }

  Mesh<Comm> mesh_;
  std::optional<float> scale_;
  detail::AttentionHeads<Comm> heads_;
  ColumnParallelLinear<Comm> q_;
  ColumnParallelLinear<Comm> kv_;
  RowParallelLinear<Comm> out_;
};

}  // namespace tpkit
