#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

#include "tpkit/layers/linear.hpp"

namespace tpkit {

/// A whole MLP on the host, in any weight formats.
struct MlpWeights {
  LinearPart gate{};                         ///< [features, width]. Absent in a plain MLP.
  LinearPart up{};                           ///< [features, width]
  Linear down{};                             ///< [width, features]
  Activation activation = Activation::silu;  ///< Applied to the gate's outputs, or else to `up`'s.
  SwigluClamp clamp{};                       ///< By default there is none.
};

namespace detail {

/// How many chunks the `gathered` tokens of a tp group of `members` pass through an MLP in. A chunk
/// is long enough to hide the cost of reading the weights again.
inline Index mlp_chunks(Index gathered, Index members) {
  constexpr Index tokens_of_member = 4096;
  return std::max<Index>(ceil_div(gathered, tokens_of_member * members), 1);
}

}  // namespace detail

/// down(activation(gate(x)) * up(x)), or down(activation(up(x))), with the inner width cut over tp.
template <Communicator Comm>
class Mlp {
 public:
  /// Uploads this rank's features of the whole `weights`. `dtype` is the activations' type. Does
  /// not communicate.
  Mlp(const Mesh<Comm>& mesh, const MlpWeights& weights, DType dtype = DType::f32)
      : mesh_(mesh),
        activation_(weights.activation),
        clamp_(weights.clamp),
        may_chunk_(may_chunk(mesh, weights)),
        down_(mesh, weights.down, dtype),
        up_(ColumnParallelLinear<Comm>::fused(mesh, inner_parts(weights, down_.inputs()), dtype)) {}

  /// This rank's part of the inner width.
  Range features() const { return down_.inputs(); }
  /// This rank's parts of the projections.
  Parameters parameters() const { return parameters_of(up_, down_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. A long sequence runs in chunks of
  /// tokens, so that its wide inner activations never all exist at once. Any `norm` is applied to
  /// `x` first. All ranks must call it.
  Tensor forward(const Tensor& x, const TokenShare& tokens, const InputNorm* norm = nullptr) const {
    const Index chunks = detail::mlp_chunks(total_length(tokens.gathered), mesh_.tp().size());
    // A tape would keep every chunk.
    if (chunks == 1 || !may_chunk_ || detail::recording_of(x)) return at_once(x, tokens, norm);

    detail::require_own_rows(x, tokens);
    Tensor out;
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const auto rows_among = [&](Index count) {
        return detail::at(balanced_ranges(count, chunks, EmptyShares::allow), chunk);
      };
      TokenShare part = tokens;  // Some tokens of every tp member.
      part.gathered = {};
      for (Range& member : part.tp) {
        const Range rows = rows_among(member.size()).shifted(member.start);
        member = Range{0, rows.size()}.shifted(total_length(part.gathered));
        std::ranges::copy(detail::subranges(tokens.gathered, rows),
                          std::back_inserter(part.gathered));
      }
      const Range own = rows_among(x.size(-2));
      part.own = detail::subranges(tokens.own, own);
      const InputNorm of_chunk = norm ? detail::of_tokens(mesh_.device(), *norm, own) : InputNorm{};
      const Tensor result = at_once(x.slice(-2, own), part, norm ? &of_chunk : nullptr);
      if (!out) out = mesh_.device().empty(result.shape().with(-2, x.size(-2)), result.dtype());
      copy(mesh_.device(), out.slice(-2, own), result);
    }
    return out;
  }

 private:
  using Parts = std::vector<typename ColumnParallelLinear<Comm>::Part>;

  /// Whether tokens may go in chunks: not if fsdp would gather the weights for each chunk, or if an
  /// input's quantisation scale depends on all tokens.
  static bool may_chunk(const Mesh<Comm>& mesh, const MlpWeights& weights) {
    for (const Linear* layer : {&weights.gate.whole(), &weights.up.whole(), &weights.down}) {
      const bool together = layer->input.rounding == InputRounding::per_tensor;
      if (together && !mesh.options().exact) return false;
    }
    return mesh.axis("fsdp").size() == 1;
  }

  Tensor at_once(const Tensor& x, const TokenShare& tokens, const InputNorm* norm) const {
    Tensors inner = norm ? up_.forward(x, tokens, *norm) : up_.forward(x, tokens);
    inner = {activate(mesh_.device(), inner[0], activation_,
                      inner.size() == 2 ? inner[1] : Tensor{}, clamp_)};
    return down_.forward(inner[0], tokens);
  }

  static Parts inner_parts(const MlpWeights& weights, Range features) {
    detail::require(static_cast<bool>(weights.up), "an MLP needs an up projection");
    Parts parts;
    if (weights.gate) parts.push_back({weights.gate, features});
    parts.push_back({weights.up, features});
    for (const auto& part : parts) {
      detail::require(part.whole.out_features() == weights.down.in_features(), "an MLP widens to ",
                      part.whole.out_features(), " features but narrows from ",
                      weights.down.in_features());
    }
    return parts;
  }

  Mesh<Comm> mesh_;
  Activation activation_;
  SwigluClamp clamp_;
  bool may_chunk_;
  RowParallelLinear<Comm> down_;
  ColumnParallelLinear<Comm> up_;
};

}  // namespace tpkit
