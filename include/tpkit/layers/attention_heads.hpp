#pragma once

#include <array>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/layers/head_exchange.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"

// What self-attention and cross-attention share: their weights, and a tp member's heads.

namespace tpkit {

/// A whole attention layer on the host, in any weight formats.
struct AttentionWeights {
  LinearPart q{};  ///< [heads * head_dim, width]
  /// [KV heads * head_dim, width]. The KV heads must divide the heads. Absent in a layer that reads
  /// another's `SharedKeys`.
  LinearPart k{};
  LinearPart v{};       ///< Shaped like `k`. If only `v` is absent, `k` projects the values too.
  Linear out{};         ///< [width, heads * head_dim]
  Index head_dim = 0;   ///< The width of one head.
  bool causal = false;  ///< Whether a query sees only its own key and earlier ones.
  /// An optional RMS norm of the queries, with no bias. A weight of [head_dim] normalises each head
  /// alone; one with a gain per output, all heads together.
  NormWeights q_norm{};
  NormWeights k_norm{};  ///< An optional norm of the keys, of the kinds that `q_norm` may be.
  std::optional<float> scale{};  ///< Multiplies the scores; 1 / sqrt(head_dim) by default.
  /// A sliding window: unless 0, a query sees this many keys, its own included. Needs `causal`.
  Index window = 0;
  LinearPart gate{};    ///< Optional, shaped like `q`. Its sigmoid multiplies the input of `out`.
  NamedTensor sinks{};  ///< Optional, [heads]; see `AttentionOptions::sinks`.
  float score_cap = 0;  ///< As in `AttentionOptions`.
  /// If set, each head of the values gets an RMS norm with this epsilon and no gain.
  std::optional<float> value_epsilon{};
  Index shared_kv_heads = 0;  ///< Without `k`: the KV heads of the layer whose keys are read.
  /// tp cuts the heads at multiples of this many features, and of what the format of `out` needs.
  /// Layers that share keys must come to the same number.
  Index alignment = 1;
  /// Whether q, k and v are rounded to bf16 even if the activations are f32, which halves a cache.
  /// A device may then round the softmax's weights too.
  bool attends_in_bf16 = false;
};

namespace detail {

/// q, k or v, after any rounding for `AttentionWeights::attends_in_bf16`.
template <Device D>
Tensor as_attended(const D& device, const Tensor& x, bool in_bf16) {
  return in_bf16 && x.dtype() == DType::f32 ? cast(device, x, DType::bf16) : x;
}

/// The heads that this rank projects, and the reshape, q/k norm and rotation that turn the
/// projections' outputs into attention's inputs.
template <Communicator Comm>
class AttentionHeads {
 public:
  AttentionHeads(const Mesh<Comm>& mesh, const AttentionWeights& weights)
      : mesh_(mesh),
        head_dim_(weights.head_dim),
        shares_(mesh.plan().tp_heads(checked_heads(weights), head_dim_,
                                     std::lcm(weights.alignment, weights.out.share_alignment()))),
        share_(at(shares_, mesh.tp().rank())),
        q_norm_(make_norm(weights.q_norm, weights.q, share_.query, &HeadShare::query)),
        k_norm_(make_norm(weights.k_norm, weights.k, share_.kv(), &HeadShare::owned_kv)) {}

  HeadShare share() const { return share_; }
  Index head_dim() const { return head_dim_; }
  Range query_features() const { return share_.query.scaled(head_dim_); }
  /// The `query_features` of every tp member.
  Ranges all_query_features() const { return features_of(shares_, head_dim_); }
  Range kv_features() const { return share_.kv().scaled(head_dim_); }
  Parameters parameters() const { return parameters_of(q_norm_.gain, k_norm_.gain); }

  /// Each is [batch, tokens, own features] -> [batch, tokens, own heads, head_dim]. All ranks must
  /// call them.
  Tensor queries(const Tensor& x, const Rotation& rotation = {}) const {
    return prepare(x, q_norm_, rotation);
  }
  Tensor keys(const Tensor& x, const Rotation& rotation = {}) const {
    return prepare(x, k_norm_, rotation);
  }
  Tensor values(const Tensor& x) const { return split_heads(x); }

  /// See the function of that name.
  Tensor one_for_each_query(const Tensor& x) const {
    return detail::one_for_each_query(mesh_, shares_, x);
  }

  /// Whether a norm needs all the heads of a token at once.
  bool norms_span_heads() const { return q_norm_.across > 0 || k_norm_.across > 0; }

  /// The norms of q and k, on the tape of `x`, unless they span heads. All ranks along fsdp must
  /// call it.
  std::array<HeadNorm, 2> norms_by_head(const Tensor& x) const {
    return {norm_of(x, q_norm_), norm_of(x, k_norm_)};
  }

 private:
  struct QkNorm {
    Parameter gain;
    float epsilon;
    float gain_offset;
    Index across = 0;  // For a norm across heads: the features of all ranks,
    Range counted{};   // the local features that this rank adds to the sum of squares,
    Ranges owners{};   // and the heads that each tp member adds.
  };

  static HeadShare checked_heads(const AttentionWeights& weights) {
    const Index head_dim = weights.head_dim;
    const Index inner = weights.q.out_features();
    const Index kv = weights.k ? weights.k.out_features() : weights.shared_kv_heads * head_dim;
    require(!weights.gate || weights.gate.out_features() == inner, "attention's gate has ",
            weights.gate.out_features(), " features, and its queries ", inner);
    require(head_dim >= 1 && inner % head_dim == 0 && kv % head_dim == 0 &&
                (!weights.v || weights.v.out_features() == kv) &&
                weights.out.in_features() == inner,
            "attention with head_dim ", head_dim, " cannot have ", inner, " q, ", kv, " k and ",
            weights.v.out_features(), " v features and an output that reads ",
            weights.out.in_features());
    return all_heads(inner / head_dim, kv / head_dim);
  }

  QkNorm make_norm(const NormWeights& norm, const LinearPart& projection, Range held,
                   const std::function<Range(const HeadShare&)>& owned) const {
    require(norm.kind == NormKind::rms && !norm.bias,
            "a q/k norm must be an RMS norm with no bias");
    const Tensor& gain = norm.weight;
    const std::string name = member_name(norm.name, "weight");
    if (!gain || gain.shape() == Shape{head_dim_})
      return {Parameter(mesh_, gain, name), norm.epsilon, norm.gain_offset};
    const Index features = projection.out_features();
    require_shape(gain, {features}, "a q/k norm's gain, unless per head,");
    const Range mine = held.scaled(head_dim_);
    Ranges owners;
    for (const HeadShare share : shares_) owners.push_back(owned(share));
    return {Parameter(mesh_, gain.slice(0, mine), {name, gain.shape(), 0, {mine}}, DType::f32),
            norm.epsilon,
            norm.gain_offset,
            features,
            owned(share_).shifted(-held.start).scaled(head_dim_),
            owners};
  }

  /// A `HeadNorm::mean_square`, over the features of all tp members.
  Tensor mean_square(const Tensor& x, const QkNorm& qk) const {
    const auto& device = mesh_.device();
    const Tensor counted = x.slice(-1, qk.counted);
    if (!mesh_.fixed_order())
      return all_reduce(mesh_.tp(), sum_squares(device, counted, qk.across));

    // No mesh splits a head, so per-head sums are the same on every mesh.
    const Tensor by_head = sum_squares(device, split_heads(counted), qk.across);
    const auto add_heads = [mesh = mesh_, owners = qk.owners](const Tensor& own) {
      return sum_each_row(mesh.device(), all_gather_along_dim(mesh.tp(), own, -1, owners));
    };
    const Index owned = by_head.size(-1);
    if (!mesh_.options().exact || !needs_gradient(x)) {
      const auto backward = [tp = mesh_.tp(), owned](const Tensor& d) {
        return Tensors{repeated(tp.device(), all_reduce(tp, d), owned)};
      };
      return record(add_heads(by_head.detached()), {by_head}, backward, IfUnused::run);
    }
    // The heads' gradients are added in head order too. Only a head's owner has any.
    const auto backward =
        [device, add_heads,
         heads = Range{0, owned}.shifted(qk.counted.start / head_dim_)](const Tensor& d) {
          return Tensors{repeated(device, add_heads(d.slice(-1, heads)), heads.size())};
        };
    return record(repeated(device, add_heads(by_head.detached()), x.size(-1) / head_dim_),
                  {by_head}, backward, IfUnused::run);
  }

  /// f32 [...] -> [..., copies]
  static Tensor repeated(const typename Comm::Device& device, const Tensor& x, Index copies) {
    Shape shape = x.shape();
    shape.push_back(1);
    if (copies == 0) return device.empty(shape.with(-1, 0), DType::f32);
    return concatenate(device, Tensors(to_size(copies), x.reshape(shape)), -1);
  }

  Tensor split_heads(const Tensor& x) const {
    return x.unflatten(-1, {x.size(-1) / head_dim_, head_dim_});
  }

  static HeadNorm norm_of(const Tensor& x, const QkNorm& qk) {
    return {qk.gain.value(x), qk.epsilon, {}, qk.gain_offset};
  }

  Tensor prepare(const Tensor& x, const QkNorm& qk, const Rotation& rotation) const {
    HeadNorm norm = norm_of(x, qk);
    if (qk.across > 0) {
      norm.gain = split_heads(norm.gain);
      norm.mean_square = mean_square(x, qk);
    }
    return normalize_and_rotate(mesh_.device(), split_heads(x), norm, rotation);
  }

  Mesh<Comm> mesh_;
  Index head_dim_;
  std::vector<HeadShare> shares_;  // Of each tp member.
  HeadShare share_;
  QkNorm q_norm_;
  QkNorm k_norm_;
};

}  // namespace detail
}  // namespace tpkit
