#pragma once

#include <optional>
#include <vector>

#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/cached_attention.hpp"
#include "tpkit/layers/exact_ring.hpp"
#include "tpkit/layers/overlapped_attention.hpp"

namespace tpkit {

/// What one pass gives every attention layer. Each member is optional, and on the device.
struct AttentionInputs {
  Rotation rotation{};    ///< Of q and k, for the rank's gathered tokens.
  Tensor key_mask{};      ///< As in `AttentionMask`, for all tokens, cached ones included.
  Tensor sequence_ids{};  ///< As in `AttentionMask`, for all tokens, cached ones included.
};

/// Self-attention on any mesh: tp cuts the heads, sp trades tokens for a further cut of the heads,
/// and the ring passes keys between the ranks that still hold different tokens.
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
  /// This rank's parts of the projections and of the q/k norms' gains.
  Parameters parameters() const { return parameters_of(qkv_, heads_, out_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]; the batch is optional. With a
  /// `cache`, the tokens follow the cached ones and are added to them. Any `norm` is applied to `x`
  /// first. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const AttentionInputs& inputs = {},
                 KvCache* cache = nullptr, const InputNorm* norm = nullptr) const {
    if (x.dims() == 2) return forward(x.with_batch(), tokens, inputs, cache, norm).select(0, 0);
    detail::require_dims(x, 3, "an attention layer's input", "[batch, tokens, width]");
    if (!cache && !detail::runs_in_waves<Comm> && mesh_.sp().size() == 1 &&
        mesh_.ring().size() == 1 && out_.cuts(x, tokens) > 0)
      return by_queries(project(x, tokens, inputs.rotation, norm), tokens, inputs);

    const Index most = cache ? 1 : detail::portions_of_heads(mesh_, x, tokens, heads_.share());
    const auto mix = [&](const detail::Qkv& qkv, HeadShare share) {
      return attend(qkv, share, tokens, inputs, cache, most);
    };
    const std::vector<detail::HeadPortion> portions =
        detail::head_portions(sp_heads_, most, !detail::runs_in_waves<Comm>);
    const Index count = std::ssize(portions);
    const Index sp = mesh_.sp().size();
    if (sp == 1 && (count == 1 || mesh_.ring().size() == 1 || mesh_.fixed_order())) {
      const Tensor mixed = mix(project(x, tokens, inputs.rotation, norm), heads());
      return out_.forward(mixed.flatten(-2, -1), tokens);
    }

    detail::QkvSource<Comm> source = source_of(x, tokens, inputs.rotation, norm, count);
    const bool sliced = count > 1 && out_.may_slice(x, heads_.head_dim()) &&
                        detail::worth_slicing(mesh_, heads_.query_features().size(), count * sp);
    detail::OutputSink<Comm> sink(mesh_, out_, heads_.share(), x, sliced);
    if (sp > 1) {
      detail::attend_over_sp(mesh_, source, sink, tokens, portions, mix);
    } else {
      detail::attend_over_ring(mesh_, source, sink, tokens, portions, options_for(heads(), inputs));
    }
    return sink.result(tokens);
  }

 private:
  /// With tp alone: attends from the other members' tokens first, so that their sums travel while
  /// this rank attends from its own. The gather has checked that the members agree; another check
  /// would make those with early tokens wait for those with late ones.
  Tensor by_queries(const detail::Qkv& qkv, const TokenShare& tokens,
                    const AttentionInputs& inputs) const {
    AttentionOptions options = options_for(heads(), inputs);
    return out_.in_portions(qkv[0].flatten(-2, -1), tokens, Agreement::assumed, [&](Range rows) {
      options.mask.query_offset = rows.start;
      return attention(mesh_.device(), qkv[0].slice(1, rows), qkv[1], qkv[2], options)
          .flatten(-2, -1);
    });
  }

  detail::QkvSource<Comm> source_of(const Tensor& x, const TokenShare& tokens,
                                    const Rotation& rotation, const InputNorm* norm,
                                    Index portions) const {
    const Index features = heads_.query_features().size() + 2 * heads_.kv_features().size();
    // Off a tape, all the slices of k and v share one pass over `x`, and so do those of q.
    const Index products = portions * (detail::recording_of(x) ? 3 * mesh_.sp().size() : 2);
    if (portions == 1 || heads_.norms_span_heads() || !qkv_.may_slice(x) ||
        !detail::worth_slicing(mesh_, features, products))
      return {mesh_, project(x, tokens, rotation, norm), heads_.share()};
    detail::require_own_rows(x, tokens);
    const Tensor rows = norm ? normalize(mesh_.device(), x, norm->weights, norm->modulation) : x;
    return {mesh_, rows, qkv_.values(rows), heads_, rotation};
  }

  AttentionOptions options_for(HeadShare share, const AttentionInputs& inputs) const {
    return {{causal_, inputs.key_mask, inputs.sequence_ids, 0, 0, window_}, scale_, share};
  }

  detail::Qkv project(const Tensor& x, const TokenShare& tokens, const Rotation& rotation,
                      const InputNorm* norm) const {
    const std::vector<Tensor> qkv = norm ? qkv_.forward(x, tokens, *norm) : qkv_.forward(x, tokens);
    return {heads_.queries(qkv[0], rotation), heads_.keys(qkv[1], rotation), heads_.values(qkv[2])};
  }

  Tensor attend(const detail::Qkv& qkv, HeadShare share, const TokenShare& tokens,
                const AttentionInputs& inputs, KvCache* cache, Index portions) const {
    const AttentionOptions options = options_for(share, inputs);
    if (mesh_.fixed_order() && mesh_.ring().size() > 1) {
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
