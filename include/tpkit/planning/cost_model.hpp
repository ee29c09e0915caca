#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "tpkit/planning/costs.hpp"
#include "tpkit/planning/estimator.hpp"
#include "tpkit/runtime/pieces.hpp"

// What one forward pass over one sequence costs each rank. Pure functions: no rank need be running.

namespace tpkit {
namespace detail {

inline std::vector<int> divisors_of(int number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

}  // namespace detail

/// Returns what `work` costs each rank of `plan`, whose mesh may have the axes tp, sp, ring and pp.
///
/// The stages run one after another. A stage's time is its busiest rank's FLOPs / `flops` + the
/// most bytes sent by a rank / `link` + exchanges * `latency`. Bytes for other hosts go at
/// `network` instead. An offloaded stage takes at least its blocks' bytes / `fetch`. The estimate
/// assumes no overlap, and counts every rank as equally fast.
inline PlanCost estimate(const ModelOutline& model, const Plan& plan, const Workload& work = {}) {
  const Ranges stages = detail::stages_of(model.costs, plan.mesh().size("pp"));
  const detail::Estimator estimator(model, plan, work, stages);
  const std::vector<detail::BlockMessages> messages = estimator.message_counters(plan);
  PlanCost cost;
  cost.total = estimator.run([&](RankCost rank) {
    if (!rank.blocks.empty()) {
      const auto number = static_cast<int>(cost.ranks.size());
      rank.messages_per_block = estimator.messages_per_block(messages, number, rank.blocks);
      rank.sent_in_training = estimator.sent_in_training(plan, number);
    }
    cost.ranks.push_back(rank);
  });
  return cost;
}

/// Every mesh of `ranks` that can run the model: those that fit in memory, fastest first, and then
/// the others, smallest first.
inline std::vector<MeshCost> rank_meshes(const ModelOutline& model, int ranks,
                                         const Workload& work = {}) {
  detail::require(1 <= ranks && ranks <= MeshShape::max_ranks, "cannot make a mesh of ", ranks,
                  " ranks");
  std::vector<MeshCost> meshes;
  for (const int pp : detail::divisors_of(ranks)) {
    if (pp > model.blocks() + 2) break;
    const Ranges stages = detail::stages_of(model.costs, pp);
    for (const int ring : detail::divisors_of(ranks / pp)) {
      for (const int sp : detail::divisors_of(ranks / pp / ring)) {
        std::vector<Axis> axes{
            {"tp", ranks / pp / ring / sp}, {"sp", sp}, {"ring", ring}, {"pp", pp}};
        std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
        const Plan plan{MeshShape(axes)};
        meshes.push_back(detail::Estimator(model, plan, work, stages).run([](const RankCost&) {}));
      }
    }
  }
  std::ranges::sort(meshes, {}, [](const MeshCost& cost) {
    return std::tuple(cost.fits ? 0 : cost.memory, cost.seconds, cost.memory);
  });
  return meshes;
}

}  // namespace tpkit
