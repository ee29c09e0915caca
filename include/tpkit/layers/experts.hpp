#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "tpkit/layers/expert_share.hpp"
#include "tpkit/ops/dispatch.hpp"
#include "tpkit/ops/softmax.hpp"

namespace tpkit {

/// A whole mixture of experts, on the host.
struct ExpertsWeights {
  Linear router{};                    ///< [experts, width]
  std::vector<MlpWeights> experts{};  ///< All of one shape, in any formats. Empty if fused.
  FusedExperts fused{};               ///< An alternative to `experts`.
  Index chosen = 1;                   ///< How many experts each token takes.
  bool renormalize = true;            ///< Whether the weights of a token's experts add up to one.
};

/// A function that is shown a router's f32 `logits` [batch, own tokens, experts], on the tape if
/// there is one, and the i64 `choices` [batch, own tokens, chosen]. Both are on the device.
using RouterObserver = std::function<void(const Tensor& logits, const Tensor& choices)>;

/// A mixture of experts, for a block's feed-forward slot. Each token goes to the top `chosen`
/// experts by the router's softmax, and sums their results weighted by those probabilities. The
/// router works in f32. Each expert lives whole on one rank of the `group`.
template <Communicator Comm>
class Experts {
 public:
  /// Uploads the router and this rank's experts, and reads no others. Does not communicate.
  Experts(const ExpertGroup<Comm>& group, const ExpertsWeights& weights, DType dtype = DType::f32)
      : group_(group),
        router_(group.mesh(), weights.router, DType::f32),
        placement_(place_experts(group.mesh().plan(), router_.out_features(), group.options())),
        share_(share_of(weights, dtype)),
        chosen_(weights.chosen),
        renormalize_(weights.renormalize) {
    detail::require(
        share_.count() == placement_.experts() && share_.width() == router_.in_features(),
        "a router of shape ", weights.router.weight.shape(), " does not fit ", share_.count(),
        " experts of width ", share_.width());
    detail::require(1 <= chosen_ && chosen_ <= share_.count(), "a token cannot choose ", chosen_,
                    " of ", share_.count(), " experts");
    // FP8 would change which experts are chosen.
    for (const Parameter& parameter : router_.parameters()) parameter.state().of_linear = false;
  }

  /// Which rank of the group holds each expert.
  const ExpertPlacement& placement() const { return placement_; }
  /// The numbers of the experts that this rank holds.
  Ranges own_experts() const { return placement_.experts_of(group_.comm().rank()); }
  /// The router's parameters and every expert's. Those of other ranks' experts are empty.
  Parameters parameters() const { return parameters_of(router_, share_); }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. All ranks must call it. The host
  /// synchronises with the device once, to read how many tokens go to each expert.
  Tensor forward(const Tensor& x, const TokenShare& tokens,
                 const RouterObserver& observer = {}) const {
    detail::require_own_rows(x, tokens);
    const Mesh<Comm>& mesh = group_.mesh();
    if (mesh.options().exact && detail::recording_of(x) && !group_.can_train_exactly())
      detail::refuse_exact_training(
          parameters(), "experts that are spread over neither tp alone nor a whole replica");
    const Tensor logits = router_.forward(x);
    // The softmax of the chosen logits is the whole softmax, renormalised.
    TopK chosen =
        top_k(mesh.device(), renormalize_ ? logits : softmax(mesh.device(), logits), chosen_);
    if (renormalize_) chosen.values = softmax(mesh.device(), chosen.values);
    if (observer) observer(logits, chosen.indices);

    Dispatched<Comm> work =
        dispatch(group_.comm(), placement_, x, chosen, {.exact = mesh.fixed_order()});
    if (group_.options().on_loads) group_.options().on_loads(work.loads);
    return combine(work, share_.forward(std::exchange(work.rows, {}), work.rows_of_experts));
  }

 private:
  detail::ExpertShare<Comm> share_of(const ExpertsWeights& weights, DType dtype) const {
    detail::require(weights.experts.empty() == static_cast<bool>(weights.fused.down),
                    "a mixture needs its experts either one by one or fused");
    if (weights.experts.empty()) return {group_, weights.fused, own_experts(), dtype};
    return {group_, weights.experts, own_experts(), dtype};
  }

  ExpertGroup<Comm> group_;
  ReplicatedLinear<Comm> router_;
  ExpertPlacement placement_;
  detail::ExpertShare<Comm> share_;
  Index chosen_;
  bool renormalize_;
};

}  // namespace tpkit
