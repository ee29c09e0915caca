#pragma once

#include <utility>
#include <vector>

#include "tpkit/partition/experts.hpp"
#include "tpkit/partition/layout.hpp"

namespace tpkit::detail {

/// Rows of activations that one rank owns and sends to another's experts. All rows are numbered as
/// in one global tensor, and each rank stores its rows in that order.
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

/// The rows that move between ranks for a mixture-of-experts layer, worked out from all ranks'
/// routing counts. A choice is one (token, expert) pair.
struct ExpertTraffic {
  /// `counts[r]` holds how many of rank r's tokens go to each expert, and then to each rank.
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

  RowTraffic tokens;       ///< A row for each token and each rank that it is routed to.
  RowTraffic choices;      ///< A row for each choice, by expert, then rank, then token.
  Ranges rows_of_experts;  ///< Each expert's rows among the choices sent to this rank.
};

}  // namespace tpkit::detail
