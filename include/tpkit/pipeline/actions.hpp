#pragma once

#include <array>
#include <compare>
#include <ostream>
#include <vector>

#include "tpkit/core/base.hpp"

namespace tpkit {

enum class Direction : std::uint8_t { forward, backward };

/// One thing that a rank does for one microbatch on one of its stages.
struct Action {
  enum class Kind : std::uint8_t {
    receive,  ///< Waits for what the stage needs: its inputs, or its outputs' gradients.
    compute,
    send,  ///< Starts passing on what the stage computed, and does not wait.
  };

  Kind kind;
  Direction direction;
  int stage;
  Index microbatch;

  int next_stage() const { return direction == Direction::forward ? stage + 1 : stage - 1; }
  int previous_stage() const { return 2 * stage - next_stage(); }

  /// The receive that matches a send, or the reverse.
  Action partner() const {
    if (kind == Kind::send) return {Kind::receive, direction, next_stage(), microbatch};
    return {Kind::send, direction, previous_stage(), microbatch};
  }

  friend bool operator==(const Action&, const Action&) = default;
  friend auto operator<=>(const Action&, const Action&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Action& action) {
    return out << std::array{"the receive for the ", "the ",
                             "the send of the "}[static_cast<std::size_t>(action.kind)]
               << (action.direction == Direction::forward ? "forward" : "backward")
               << " of microbatch " << action.microbatch << " on stage " << action.stage;
  }
};

/// What each rank of a pipeline does in one step, as plain data. Stages are dealt round the ranks.
struct Schedule {
  int stages = 0;
  Index microbatches = 0;
  std::vector<std::vector<Action>> actions{};  ///< For each rank, in order.

  int ranks() const { return static_cast<int>(actions.size()); }
  int rank_of(int stage) const { return stage % ranks(); }
  bool has_stage(int stage) const { return 0 <= stage && stage < stages; }

  /// Whether both stages exist, on different ranks.
  bool crosses(int stage, int other) const {
    return has_stage(stage) && has_stage(other) && rank_of(stage) != rank_of(other);
  }
};

}  // namespace tpkit
