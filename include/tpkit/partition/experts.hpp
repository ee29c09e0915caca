#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tpkit/partition/axes.hpp"

namespace tpkit {

/// Which rank holds each expert. A rank may hold any number of them, or none.
struct ExpertPlacement {
  std::vector<int> ranks{};  ///< Element e is the rank that holds expert e.

  /// Gives each rank consecutive experts, in proportion to its entry in `weights`.
  static ExpertPlacement weighted(Index experts, std::span<const double> weights) {
    ExpertPlacement placement;
    int rank = 0;
    for (const Range share : weighted_ranges(experts, weights))
      placement.ranks.resize(detail::to_size(share.stop), rank++);
    return placement;
  }

  /// Gives each of `count` ranks consecutive experts, as evenly as can be.
  static ExpertPlacement balanced(Index experts, int count) {
    detail::require(count >= 1, "cannot place experts on ", count, " ranks");
    return weighted(experts, std::vector(detail::to_size(count), 1.0));
  }

  /// The number of experts on all ranks together.
  Index experts() const { return std::ssize(ranks); }

  /// The numbers of the experts that `rank` holds, in ascending order.
  Ranges experts_of(int rank) const {
    Ranges own;
    for (Index expert = 0; expert < experts(); ++expert) {
      if (detail::at(ranks, expert) == rank) detail::append(own, {expert, expert + 1});
    }
    return own;
  }
};

/// How a model's experts are spread over a mesh. All ranks must use the same options.
struct ExpertOptions {
  /// The mesh axes to spread the experts over: any of tp, sp, ring and dp, or tp if none is named.
  /// The ranks that differ only along these axes form a group, which holds each expert once.
  std::vector<std::string> over{};
  /// Which rank of a group holds each expert, with the group's ranks counted in the mesh's order.
  /// By default each gets consecutive experts, in proportion to its share in the plan.
  std::optional<ExpertPlacement> placement{};
  /// If set, each layer's forward calls it with the number of tokens that each rank of the group
  /// works on. A token counts once for each of its experts on that rank.
  std::function<void(const std::vector<Index>& loads)> on_loads{};
};

namespace detail {

inline void require_valid(const ExpertPlacement& placement, int ranks) {
  for (Index expert = 0; expert < placement.experts(); ++expert) {
    const int rank = at(placement.ranks, expert);
    require(0 <= rank && rank < ranks, "expert ", expert, " is placed on rank ", rank,
            ", but the experts are spread over ", ranks, ranks == 1 ? " rank" : " ranks");
  }
}

inline AxisNames expert_axes(const ExpertOptions& options) {
  for (const std::string& axis : options.over) {
    require(axis == "tp" || axis == "sp" || axis == "ring" || axis == "dp",
            "experts can be spread over tp, sp, ring and dp, but not over ", printable(axis));
    require(std::ranges::count(options.over, axis) == 1, "the experts' axis ", axis,
            " is given twice");
  }
  return options.over.empty() ? AxisNames(1, "tp") : options.over;
}

}  // namespace detail

/// Which rank of a group holds each of a layer's `experts` under `options`. Throws if the options
/// do not fit the layer or the plan.
inline ExpertPlacement place_experts(const Plan& plan, Index experts,
                                     const ExpertOptions& options = {}) {
  const detail::AxisNames axes = detail::expert_axes(options);
  if (!options.placement)
    return ExpertPlacement::weighted(experts, detail::weights_along(plan, axes));
  detail::require(options.placement->experts() == experts, "the placement gives the ranks of ",
                  options.placement->experts(), " experts, but a layer has ", experts);
  detail::require_valid(*options.placement, detail::size_along(plan.mesh(), axes));
  return *options.placement;
}

}  // namespace tpkit
