#pragma once

#include "tpkit/comm/mesh.hpp"

#include "support/support.hpp"

namespace tests {

/// Calls `check` on every mesh of tp, sp and ring with 1 to 8 ranks, and on one with unequal shares
/// for each rank count.
inline void on_every_mesh(const std::function<void(const Mesh<World>&)>& check) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    on_ranks(ranks, [&](const World& world) {
      std::vector<Plan> plans;
      for (int tp = 1; tp <= ranks; ++tp) {
        for (int sp = 1; tp * sp <= ranks; ++sp) {
          if (ranks % (tp * sp) == 0)
            plans.emplace_back(MeshShape{{"tp", tp}, {"sp", sp}, {"ring", ranks / (tp * sp)}});
        }
      }
      Random random(detail::to_size(ranks));
      const MeshShape any = detail::at(plans, random.integer({0, std::ssize(plans)})).mesh();
      plans.emplace_back(any, to_values<double>(random.integers({ranks}, {1, 6})));
      for (const Plan& plan : plans) {
        INFO("mesh ", plan.mesh());
        check(Mesh(world, plan));
      }
    });
  }
}

}  // namespace tests
