#pragma once

#include <optional>
#include <vector>

#include "tpkit/layers/kv_cache.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/ring_attention.hpp"
#include "tpkit/ops/rotary.hpp"

namespace tpkit {

struct AttentionWeights {
  LinearPart q{};
  LinearPart k{};  ///< Fewer outputs than q make it grouped-query attention.
  LinearPart v{};
  Linear out{};
  Index head_dim = 0;
  bool causal = false;
  /// Optional RMS norms, with no bias. A weight of [head_dim] normalises each head alone; one with
  /// a gain per output, all together.
  NormWeights q_norm{};
  NormWeights k_norm{};
  std::optional<float> scale{};  ///< 1 / sqrt(head_dim) by default.
  Index window =
      0;  ///< Unless 0, a query sees only so many keys, its own included. Needs `causal`.
};

/// What one pass gives every attention layer, all optional and on the device.
struct AttentionInputs {
  Rotation rotation{};    ///< For the rank's gathered tokens.
  Tensor key_mask{};      ///< See `AttentionMask`. For all tokens, cached ones included.
  Tensor sequence_ids{};  ///< Likewise.
};

/// Self-attention on any mesh: tp cuts the heads, sp trades tokens for a further cut of the heads,
/// and the ring passes keys between the ranks that still hold different tokens.
template <Communicator Comm>
class Attention {
 public:
  Attention(const Mesh<Comm>& mesh, const AttentionWeights& weights, DType dtype = DType::f32)
      : mesh_(mesh),
        head_dim_(weights.head_dim),
        causal_(weights.causal),
        window_(weights.window),
        scale_(weights.scale),
        heads_(detail::at(
            mesh.plan().tp_heads(checked_heads(weights), head_dim_, weights.out.input_alignment()),
            mesh.tp().rank())),
        sp_heads_(mesh.plan().sp_heads(heads_)),
        qkv_(mesh,
             {{weights.q, heads_.query.scaled(head_dim_)},
              {weights.k, heads_.kv().scaled(head_dim_)},
              {weights.v, heads_.kv().scaled(head_dim_)}},
             dtype),
        out_(mesh, weights.out, heads_.query.scaled(head_dim_), dtype),
        q_norm_(make_norm(weights.q_norm, weights.q, heads_.query, heads_.query)),
        k_norm_(make_norm(weights.k_norm, weights.k, heads_.kv(), heads_.owned_kv())) {
    detail::require_window(window_, causal_);
  }

  /// The heads that this rank attends with.
  HeadShare heads() const { return detail::at(sp_heads_, mesh_.sp().rank()); }
  Parameters parameters() const { return parameters_of(qkv_, q_norm_.gain, k_norm_.gain, out_); }

  /// [batch, own tokens, width] -> the same. With a cache, the tokens follow those in it and are
  /// added to it. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 KvCache* cache = nullptr) const {
    if (x.dims() == 2) return forward(x.with_batch(), tokens, inputs, cache).select(0, 0);
    detail::require_dims(x, 3, "an attention layer's input", "[batch, tokens, width]");
    const bool overlaps = !cache && detail::pieces_of_rows(mesh_, x, tokens) > 0;
    const Index pieces = overlaps ? detail::most_head_pieces : 1;
    const auto mix = [&](const detail::Qkv& qkv, HeadShare share) {
      return attend(qkv, share, tokens, inputs, cache, pieces);
    };
    const Tensor mixed = mesh_.sp().size() == 1
                             ? mix(project(x, tokens, inputs.rotation), heads())
                             : detail::attend_over_sp(mesh_, project(x, tokens, inputs.rotation),
                                                      tokens, sp_heads_, pieces, mix);
    return out_.forward(mixed.flatten(-2, -1), tokens);
  }

 private:
  struct QkNorm {
    Parameter gain;
    float epsilon;
    float gain_offset;
    Index across = 0;  // If it spans heads: the features of all ranks,
    Range counted{};   // and the local ones that this rank adds to their sum.
  };

  static HeadShare checked_heads(const AttentionWeights& weights) {
    const Index head_dim = weights.head_dim;
    const Index inner = weights.q.out_features();
    const Index kv = weights.k.out_features();
    detail::require(head_dim >= 1 && inner % head_dim == 0 && kv % head_dim == 0 &&
                        weights.v.out_features() == kv && weights.out.in_features() == inner,
                    "attention with head_dim ", head_dim, " cannot have ", inner, " q, ", kv,
                    " k and ", weights.v.out_features(), " v features and an output that reads ",
                    weights.out.in_features());
    return all_heads(inner / head_dim, kv / head_dim);
  }

  QkNorm make_norm(const NormWeights& norm, const LinearPart& projection, Range held,
                   Range owned) const {
    detail::require(norm.kind == NormKind::rms && !norm.bias,
                    "a q/k norm must be an RMS norm with no bias");
    const Tensor& gain = norm.weight;
    const std::string name = detail::member_name(norm.name, "weight");
    if (!gain || gain.shape() == Shape{head_dim_})
      return {Parameter(mesh_, gain, name), norm.epsilon, norm.gain_offset};
    const Index features = projection.out_features();
    detail::require_shape(gain, {features}, "a q/k norm's gain, unless per head,");
    const Range mine = held.scaled(head_dim_);
    return {Parameter(mesh_, gain.slice(0, mine), {name, gain.shape(), 0, {mine}}, DType::f32),
            norm.epsilon, norm.gain_offset, features, owned.shifted(-held.start).scaled(head_dim_)};
  }

  Tensor split_heads(const Tensor& x) const {
    return x.unflatten(-1, {x.size(-1) / head_dim_, head_dim_});
  }

  Tensor prepare(const Tensor& x, const QkNorm& qk, const Rotation& rotation) const {
    HeadNorm norm{qk.gain.value(x), qk.epsilon, {}, qk.gain_offset};
    if (qk.across > 0) {
      norm.gain = split_heads(norm.gain);
      norm.mean_square = all_reduce(
          mesh_.tp(), detail::sum_squares(mesh_.device(), x.slice(-1, qk.counted), qk.across));
    }
    return normalize_and_rotate(mesh_.device(), split_heads(x), norm, rotation);
  }

  detail::Qkv project(const Tensor& x, const TokenShare& tokens, const Rotation& rotation) const {
    const std::vector<Tensor> qkv = qkv_.forward(x, tokens);
    return {prepare(qkv[0], q_norm_, rotation), prepare(qkv[1], k_norm_, rotation),
            split_heads(qkv[2])};
  }

  Tensor attend(const detail::Qkv& qkv, HeadShare share, const TokenShare& tokens,
                const AttentionInputs& inputs, KvCache* cache, Index pieces) const {
    const auto& device = mesh_.device();
    const Comm& ring = mesh_.ring();
    const Index past = cache ? cache->length() : 0;
    const AttentionOptions options{
        {causal_, inputs.key_mask, inputs.sequence_ids, past, 0, window_}, scale_, share};
    auto [q, k, v] = qkv;
    if (cache) {
      cache->append(device, k, v, detail::at(tokens.ring, ring.rank()), tokens.total);
      k = cache->keys();
      v = cache->values();
    }
    if (ring.size() == 1) return attention(device, q, k, v, options);
    const PartialAttention result =
        past == 0 ? ring_attention(ring, q, k, v, tokens.ring, tokens.ring, options, pieces)
                  : detail::attend_where_keys_are(ring, q, k, v, tokens.ring, cache->positions(),
                                                  options);
    return cast(device, result.out, q.dtype());
  }

  Mesh<Comm> mesh_;
  Index head_dim_;
  bool causal_;
  Index window_;
  std::optional<float> scale_;
  HeadShare heads_;  // Those that this rank projects.
  std::vector<HeadShare> sp_heads_;
  ColumnParallelLinear<Comm> qkv_;
  RowParallelLinear<Comm> out_;
  QkNorm q_norm_;
  QkNorm k_norm_;
};

}  // namespace tpkit
