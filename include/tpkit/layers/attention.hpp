#pragma once

#include <optional>
#include <vector>

#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/cached_attention.hpp"
#include "tpkit/layers/exact_ring.hpp"

namespace tpkit {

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
        causal_(weights.causal),
        window_(weights.window),
        scale_(weights.scale),
        heads_(mesh, weights),
        sp_heads_(mesh.plan().sp_heads(heads_.share())),
        qkv_(mesh,
             {{weights.q, heads_.query_features()},
              {weights.k, heads_.kv_features()},
              {weights.v, heads_.kv_features()}},
             dtype),
        out_(mesh, weights.out, heads_.all_query_features(), dtype) {
    detail::require_window(window_, causal_);
  }

  /// The heads that this rank attends with.
  HeadShare heads() const { return detail::at(sp_heads_, mesh_.sp().rank()); }
  Parameters parameters() const { return parameters_of(qkv_, heads_, out_); }

  /// [batch, own tokens, width] -> the same. With a cache, the tokens follow those in it and are
  /// added to it. Any `norm` is applied to `x` first. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 KvCache* cache = nullptr, const InputNorm* norm = nullptr) const {
    if (x.dims() == 2) return forward(x.with_batch(), tokens, inputs, cache, norm).select(0, 0);
    detail::require_dims(x, 3, "an attention layer's input", "[batch, tokens, width]");
    const Index portions = cache ? 1 : detail::portions_of_heads(mesh_, x, tokens, heads_.share());
    const auto mix = [&](const detail::Qkv& qkv, HeadShare share) {
      return attend(qkv, share, tokens, inputs, cache, portions);
    };
    const Tensor mixed =
        mesh_.sp().size() == 1
            ? mix(project(x, tokens, inputs.rotation, norm), heads())
            : detail::attend_over_sp(mesh_, project(x, tokens, inputs.rotation, norm), tokens,
                                     sp_heads_, portions, mix);
    return out_.forward(mixed.flatten(-2, -1), tokens);
  }

 private:
  detail::Qkv project(const Tensor& x, const TokenShare& tokens, const Rotation& rotation,
                      const InputNorm* norm) const {
    const std::vector<Tensor> qkv = norm ? qkv_.forward(x, tokens, *norm) : qkv_.forward(x, tokens);
    return {heads_.queries(qkv[0], rotation), heads_.keys(qkv[1], rotation), heads_.values(qkv[2])};
  }

  Tensor attend(const detail::Qkv& qkv, HeadShare share, const TokenShare& tokens,
                const AttentionInputs& inputs, KvCache* cache, Index portions) const {
    const AttentionOptions options{
        {causal_, inputs.key_mask, inputs.sequence_ids, 0, 0, window_}, scale_, share};
    if (mesh_.options().exact && mesh_.ring().size() > 1) {
      return cache ? detail::attend_with_cache_by_heads(mesh_, qkv, tokens, share, options, *cache)
                   : detail::attend_to_gathered_keys(mesh_, qkv, tokens, options);
    }
    if (cache) return detail::attend_with_cache(mesh_, qkv, tokens, options, *cache);
    const auto& [q, k, v] = qkv;
    if (mesh_.ring().size() == 1) return attention(mesh_.device(), q, k, v, options);
    const PartialAttention result =
        ring_attention(mesh_.ring(), q, k, v, tokens.ring, tokens.ring, options, portions);
    return cast(mesh_.device(), result.out, q.dtype());
  }

  Mesh<Comm> mesh_;
  bool causal_;
  Index window_;
  std::optional<float> scale_;
  detail::AttentionHeads<Comm> heads_;
  std::vector<HeadShare> sp_heads_;
  ColumnParallelLinear<Comm> qkv_;
  RowParallelLinear<Comm> out_;
};

}  // namespace tpkit
