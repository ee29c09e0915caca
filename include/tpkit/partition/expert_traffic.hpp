#pragma once

#include <utility>
#include <vector>

#include "tpkit/partition/experts.hpp"
#include "tpkit/partition/layout.hpp"

namespace tpkit::detail {

/// Rows that belong to one rank and are worked on by another. They are counted as parts of one
/// tensor, and each rank keeps its own in that tensor's order.
class RowTraffic {
 public:
  explicit RowTraffic(int ranks) : home_(to_size(ranks)), away_(to_size(ranks)) {}

  /// The next `count` rows belong to the rank `home` and visit the rank `away`.
  void add(Index count, int home, int away) {
    append(at(home_, home), {total_, total_ + count});
    append(at(away_, away), {total_, total_ + count});
    total_ += count;
  }

  Layout at_home(Index width) const { return Layout({total_, width}).split(0, home_); }
  Layout away(Index width) const { return Layout({total_, width}).split(0, away_); }
  Index rows_at_home(int rank) const { return total_length(at(home_, rank)); }
  Index rows_away(int rank) const { return total_length(at(away_, rank)); }

 private:
  std::vector<Ranges> home_;
  std::vector<Ranges> away_;
  Index total_ = 0;
};

/// The rows that move between ranks for a layer of experts, worked out from all ranks' counts of
/// their tokens' choices.
struct ExpertTraffic {
  /// Row r of `counts` is rank r's: the choices of each expert, and then the tokens for each rank.
  ExpertTraffic(const ExpertPlacement& placement, const std::vector<std::vector<Index>>& counts,
                int rank)
      : tokens(static_cast<int>(counts.size())), choices(tokens) {
    const auto ranks = static_cast<int>(counts.size());
    for (int home = 0; home < ranks; ++home) {
      for (int away = 0; away < ranks; ++away)
        tokens.add(at(at(counts, home), placement.experts() + away), home, away);
    }
    for (Index expert = 0; expert < placement.experts(); ++expert) {
      const Index start = choices.rows_away(rank);
      for (int home = 0; home < ranks; ++home)
        choices.add(at(at(counts, home), expert), home, at(placement.ranks, expert));
      rows_of_experts.push_back({start, choices.rows_away(rank)});
    }
  }

  RowTraffic tokens;       ///< A row for each token and each rank that holds an expert of it.
  RowTraffic choices;      ///< A row for each choice, by expert, then rank, then token.
  Ranges rows_of_experts;  ///< Among the choices that this rank works on.
};

}  // namespace tpkit::detail
