#pragma once

#include <array>
#include <compare>
#include <ostream>
#include <vector>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// Which pass an `Action` belongs to. A forward goes to later stages, and a backward to earlier
/// ones.
enum class Direction : std::uint8_t { forward, backward };

/// One thing that a rank does for one microbatch on one of its stages.
struct Action {
  /// What the rank does.
  enum class Kind : std::uint8_t {
    receive,  ///< Waits for what the stage needs: its inputs, or its outputs' gradients.
    compute,  ///< Runs the stage's forward or backward.
    send,     ///< Starts passing on what the stage computed, and does not wait.
  };

  Kind kind;            ///< Whether to receive, compute or send.
  Direction direction;  ///< The pass that the work or the message belongs to.
  int stage;            ///< The rank's own stage, counted from 0 over the whole pipeline.
  Index microbatch;     ///< Counted from 0.

  /// The stage that follows in this action's direction. It may lie outside the pipeline.
  int next_stage() const { return direction == Direction::forward ? stage + 1 : stage - 1; }
  /// The stage that comes before in this action's direction. It may lie outside the pipeline.
  int previous_stage() const { return 2 * stage - next_stage(); }

  /// For a send, the neighbouring stage's receive that matches it. For a receive, the matching
  /// send.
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

/// What each rank of a pipeline does in one step, as plain data. Stages go to ranks round-robin.
struct Schedule {
  int stages = 0;                              ///< In the whole pipeline.
  Index microbatches = 0;                      ///< How many pass through each stage in a step.
  std::vector<std::vector<Action>> actions{};  ///< For each rank, what it does, in order.

  /// How many ranks the schedule has actions for.
  int ranks() const { return static_cast<int>(actions.size()); }
  /// The rank that runs `stage`: its number modulo `ranks`.
  int rank_of(int stage) const { return stage % ranks(); }
  /// Whether `stage` is one of the pipeline's, from 0 up to `stages`.
  bool has_stage(int stage) const { return 0 <= stage && stage < stages; }

  /// Whether `stage` and `other` both exist, on different ranks, so that a message must join them.
  bool crosses(int stage, int other) const {
    return has_stage(stage) && has_stage(other) && rank_of(stage) != rank_of(other);
  }
};

}  // namespace tpkit
