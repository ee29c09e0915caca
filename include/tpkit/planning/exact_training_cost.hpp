#pragma once

#include <algorithm>

#include "tpkit/partition/plan.hpp"
#include "tpkit/planning/block_share.hpp"

namespace tpkit::detail {

/// The bytes that one rank sends in the forward and backward of a dense decoder's block, on an
/// exact mesh. It mirrors ops/exact_products.hpp and `exact_training_route`. Gradients have 4
/// bytes.
class ExactTrainingCost {
 public:
  /// `heads` are those of the rank's tp member, and `sp` and `ring` are its coordinates.
  ExactTrainingCost(const BlockShare& share, const Plan& plan, HeadShare heads, Index sp,
                    Index ring)
      : share_(share), heads_(heads) {
    const HeadShare after_sp = at(plan.sp_heads({heads.query}), sp);
    after_sp_ = features_of(after_sp.query);
    after_ring_ = features_of(at(split_heads(after_sp, plan.weights("ring")), ring).query);
  }

  double sent() const {
    const double projections =
        linear(share_.projected_q, share_.hidden) +
        2 * linear(share_.projected_kv, share_.hidden, features_of(heads_.owned_kv()));
    const double mlp = share_.mlp_inputs * linear(share_.features, share_.hidden);
    return projections + around_pair(share_.projected_q, share_.all_q) + to_owners_of_kv() +
           to_heads(share_.gathered, share_.ringed, share_.projected_q, after_sp_) +
           to_heads(share_.ringed, share_.total, after_sp_, after_ring_) +
           4 * share_.sent_by_norm(share_.gathered) + mlp +
           around_pair(share_.features, share_.all_features);
  }

 private:
  double features_of(Range heads) const {
    return static_cast<double>(heads.size()) * share_.head_dim;
  }

  /// The operands of a linear's two backward products. The rank sends `owned` rows of the weight.
  double linear(double outputs, double inputs, double owned) const {
    const double peers = share_.sp * share_.ring;
    const double to_input =
        (share_.tp - 1) * (share_.gathered * outputs + owned * inputs / share_.tp);
    const double to_weight = (peers - 1) * share_.gathered *
                             (std::max(outputs, inputs) / peers + std::min(outputs, inputs));
    return (to_input + to_weight) * share_.element;
  }

  double linear(double outputs, double inputs) const { return linear(outputs, inputs, outputs); }

  /// `BlockShare::sent_by_pair`, the reverse of each of its exchanges, and the second linear.
  double around_pair(double own_inner, double inner) const {
    const double reversed = (share_.gathered - share_.own) * share_.hidden +
                            share_.gathered * (inner - own_inner) +
                            share_.own * (share_.hidden - share_.outputs);
    return share_.sent_by_pair(share_.hidden, own_inner) + reversed * 4 +
           linear(share_.outputs, inner);
  }

  /// The gradients of k and v for the query heads whose KV head another tp member owns.
  double to_owners_of_kv() const {
    const Range foreign =
        intersect(heads_.query, {0, heads_.owned_kv().start * heads_.heads_per_kv});
    return 2 * share_.gathered * features_of(foreign) * 4;
  }

  /// q, k and v go from `own` of `all` tokens to `after` of `before` features, and the result comes
  /// back. The gradients then go the other way.
  double to_heads(double own, double all, double before, double after) const {
    const double out = own * (before - after);
    const double back = (all - own) * after;
    return (3 * out + back) * share_.element + (3 * back + out) * 4;
  }

  BlockShare share_;
  HeadShare heads_;
  double after_sp_;
  double after_ring_;
};

}  // namespace tpkit::detail
