#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/expert_share.hpp"
#include "tpkit/layers/norm.hpp"
#include "tpkit/layers/router.hpp"
#include "tpkit/ops/dispatch.hpp"

namespace tpkit {

/// Optional norms of a layer's input and of its result.
struct BranchNorms {
  std::optional<NormWeights> before{};  ///< Of the input.
  std::optional<NormWeights> after{};   ///< Of the result.
};

/// A whole mixture of experts, on the host.
struct ExpertsWeights {
  Linear router{};                    ///< [experts, width]
  std::vector<MlpWeights> experts{};  ///< All of one shape, in any formats. Empty if fused.
  FusedExperts fused{};               ///< An alternative to `experts`.
  Index chosen = 1;                   ///< How many experts each token takes.
  bool renormalize = true;            ///< Whether the weights of a token's experts add up to one.
  Routing routing{};                  ///< By default, a plain softmax.
  RouterTensors router_tensors{};     ///< By default there are none.
  MlpWeights shared{};  ///< Optional: an expert that every token takes, of any inner width.
  std::optional<Linear> shared_gate{};  ///< [1, width]. Its sigmoid weighs the `shared` expert.
  BranchNorms routed_norms{};           ///< Around the routed experts. The router sees neither.
  BranchNorms shared_norms{};           ///< Around the `shared` expert.
};

/// A mixture of experts, for a block's feed-forward slot. Each token goes to the top `chosen`
/// experts by the router's scores, and sums their results weighted by those scores. The router
/// works in f32. Each expert lives whole on one rank of the `group`, but tp divides a shared one.
template <Communicator Comm>
class Experts {
 public:
  /// Uploads the router and this rank's experts, and reads no others. Does not communicate.
  Experts(const ExpertGroup<Comm>& group, const ExpertsWeights& weights, DType dtype = DType::f32)
      : group_(group),
        router_(group.mesh(), weights.router, weights.chosen, weights.renormalize, weights.routing,
                weights.router_tensors),
        placement_(place_experts(group.mesh().plan(), router_.experts(), group.options())),
        share_(share_of(weights, dtype)),
        own_table_(upload(group.mesh().device(), table_of_own())),
        routed_norms_(group.mesh(), weights.routed_norms),
        shared_norms_(group.mesh(), weights.shared_norms) {
    detail::require(share_.count() == placement_.experts() && share_.width() == router_.width(),
                    "a router of shape ", weights.router.weight.shape(), " does not fit ",
                    share_.count(), " experts of width ", share_.width());
    if (weights.shared.up) shared_.emplace(group.mesh(), weights.shared, dtype);
    if (shared_ && weights.shared_gate)
      shared_gate_.emplace(group.mesh(), *weights.shared_gate, DType::f32);
  }

  /// Which rank of the group holds each expert.
  const ExpertPlacement& placement() const { return placement_; }
  /// The numbers of the experts that this rank holds.
  Ranges own_experts() const { return placement_.experts_of(group_.comm().rank()); }
  /// This rank's part of the shared expert's inner width; empty if there is no such expert.
  Range shared_features() const { return shared_ ? shared_->features() : Range{}; }
  /// The router's parameters and every expert's. Those of other ranks' experts are empty.
  Parameters parameters() const {
    return parameters_of(router_, routed_norms_, share_, shared_norms_, shared_, shared_gate_);
  }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. All ranks must call it. The host
  /// waits for the device once, to read how many tokens go to each expert, unless the `tokens` are
  /// replicated and every tp group has all the experts.
  Tensor forward(const Tensor& x, const TokenShare& tokens,
                 const RouterObserver& observer = {}) const {
    detail::require_own_rows(x, tokens);
    const Mesh<Comm>& mesh = group_.mesh();
    if (mesh.options().exact && detail::recording_of(x) && !group_.can_train_exactly())
      detail::refuse_exact_training(
          parameters(), "experts that are spread over neither tp alone nor a whole replica");
    const TopK chosen = router_.forward(x, observer);
    Tensor routed = routed_norms_.around(x, [&](const Tensor& rows) {
      if (!tokens.replicated) return send_to_experts(rows, chosen);
      if (group_.is_within_tp() && !detail::recording_of(x))
        return through_own_experts(rows, chosen);
      const Range own = detail::at(tokens.tp, mesh.tp().rank());
      const Tensor result = send_to_experts(
          rows.slice(-2, own), {chosen.values.slice(-2, own), chosen.indices.slice(-2, own)});
      return mesh.tp().size() == 1 ? result
                                   : all_gather_along_dim(mesh.tp(), result, -2, tokens.tp);
    });
    if (!shared_) return routed;

    const auto& device = mesh.device();
    Tensor shared = shared_norms_.around(detail::branch(device, x), [&](const Tensor& rows) {
      return shared_->forward(rows, tokens);
    });
    if (shared_gate_)
      shared = detail::scale_rows(
          device, shared, activate(device, shared_gate_->forward(x, tokens), Activation::sigmoid));
    return add(device, routed, shared);
  }

 private:
  struct Norms {
    std::optional<Norm<Comm>> before;
    std::optional<Norm<Comm>> after;

    Norms(const Mesh<Comm>& mesh, const BranchNorms& whole) {
      if (whole.before) before.emplace(mesh, *whole.before);
      if (whole.after) after.emplace(mesh, *whole.after);
    }

    Parameters parameters() const { return parameters_of(before, after); }

    Tensor around(const Tensor& x, const auto& layer) const {
      const Tensor y = layer(before ? before->forward(x) : x);
      return after ? after->forward(y) : y;
    }
  };

  Tensor send_to_experts(const Tensor& x, const TopK& chosen) const {
    Dispatched<Comm> work =
        dispatch(group_.comm(), placement_, x, chosen, {.exact = group_.mesh().fixed_order()});
    if (group_.options().on_loads) group_.options().on_loads(work.loads);
    return combine(work, share_.forward(std::exchange(work.rows, {}), work.rows_of_experts));
  }

  /// For tokens that all ranks of the group have: each rank runs those that chose its experts, and
  /// one all-reduce joins the results. In a fixed order that adds only zeros to each choice's.
  Tensor through_own_experts(const Tensor& x, const TopK& chosen) const {
    const auto& device = group_.mesh().device();
    const Comm& comm = group_.comm();
    const Index experts = placement_.experts();
    const Tensor choices = contiguous(device, detail::as_matrix(device, chosen.indices));
    const Tensor weights = detail::as_matrix(device, chosen.values);
    detail::SortedChoices order =
        detail::sort_choices(device, choices, {own_table_.data<Index>(), experts, experts, false});
    if (group_.options().on_loads) report_loads(choices);
    Tensor y = share_.forward(
        detail::copy_to_places(device, detail::as_matrix(device, x), order, choices.count()),
        order.counts);
    if (comm.size() > 1 && group_.mesh().fixed_order()) {
      y = all_reduce(comm, take_rows(device, y, order.places.flatten(0, 1)));
      order.places =
          upload(device, from_values(indices_of(Ranges{{0, choices.count()}}), choices.shape()));
      y = detail::sum_by_row(device, y, order, weights);
    } else {
      y = detail::sum_by_row(device, y, order, weights);
      if (comm.size() > 1) y = all_reduce(comm, y);
    }
    return cast(device, y, x.dtype()).reshape(x.shape());
  }

  void report_loads(const Tensor& choices) const {
    std::vector<Index> loads(detail::to_size(group_.comm().size()));
    for (const Index expert : to_values<Index>(group_.mesh().device().download(choices)))
      ++detail::at(loads, detail::checked_at(placement_.ranks, expert, "expert"));
    group_.options().on_loads(loads);
  }

  Tensor table_of_own() const {
    std::vector<Index> table(detail::to_size(placement_.experts()), -1);
    for (const Index expert : indices_of(own_experts())) detail::at(table, expert) = expert;
    return from_values(table);
  }

  detail::ExpertShare<Comm> share_of(const ExpertsWeights& weights, DType dtype) const {
    detail::require(weights.experts.empty() == static_cast<bool>(weights.fused.down),
                    "a mixture needs its experts either one by one or fused");
    if (weights.experts.empty()) return {group_, weights.fused, own_experts(), dtype};
    return {group_, weights.experts, own_experts(), dtype};
  }

  ExpertGroup<Comm> group_;
  detail::Router<Comm> router_;
  ExpertPlacement placement_;
  detail::ExpertShare<Comm> share_;
  Tensor own_table_;  // Each expert's number, or -1 if another rank has it.
  Norms routed_norms_;
  Norms shared_norms_;
  std::optional<Mlp<Comm>> shared_;
  std::optional<ReplicatedLinear<Comm>> shared_gate_;
};

}  // namespace tpkit
