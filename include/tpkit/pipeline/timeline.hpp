#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <ostream>
#include <set>
#include <string>
#include <vector>

#include "tpkit/core/error.hpp"
#include "tpkit/core/range.hpp"
#include "tpkit/pipeline/actions.hpp"

namespace tpkit {
namespace detail {

enum class Transfers : std::uint8_t { listed, implied };

}  // namespace detail

/// A simulation of a schedule, with no ranks running. A forward takes one unit of time, a backward
/// two and a message none. Messages follow the strictest transport's rules: a rank's messages run
/// in order, and each waits until both its sender and its receiver have posted it.
class Timeline {
 public:
  /// A forward or a backward, and when it runs.
  struct Span {
    Action action;  ///< Always of the kind `compute`.
    Range time;     ///< In units of one forward, from the start of the step.
  };

  /// Simulates `schedule`. Throws an InvalidArgument if it would deadlock, or misses or repeats an
  /// action.
  explicit Timeline(const Schedule& schedule) : Timeline(schedule, detail::Transfers::listed) {}

  /// Simulates a schedule whose sends and receives may be implied. For tpkit's own
  /// `with_transfers`.
  Timeline(const Schedule& schedule, detail::Transfers transfers)
      : schedule_(schedule),
        implied_(transfers == detail::Transfers::implied),
        lanes_(schedule.actions.size()) {
    require_complete();
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < schedule_.ranks(); ++rank) {
        while (advance(rank)) moved = true;
      }
    }
    std::vector<std::string> stuck;
    for (int rank = 0; rank < schedule_.ranks(); ++rank) {
      if (const Action* action = next_of(rank)) {
        stuck.push_back(detail::concat("rank ", rank, " waits at ", *action));
      }
    }
    detail::require(stuck.empty(), "the schedule deadlocks: ", detail::join(stuck, "; "));
  }

  /// The forwards and backwards of `rank`, in order.
  const std::vector<Span>& spans(int rank) const {
    return detail::checked_at(lanes_, rank, "rank").spans;
  }

  /// When the last rank finishes, in units of one forward.
  Index duration() const { return std::ranges::max(lanes_, {}, &Lane::time).time; }

  /// The pipeline bubble: the fraction of all ranks' time in which they compute nothing.
  double idle_fraction() const {
    Index busy = 0;
    for (const Lane& lane : lanes_) {
      for (const Span& span : lane.spans) busy += span.time.size();
    }
    return 1 - static_cast<double>(busy) / static_cast<double>(duration() * schedule_.ranks());
  }

  /// A line for each rank: F3 is the forward of microbatch 3, and B3 its backward. On a rank's
  /// second stage they are F3' and B3', on its third F3'' and B3'', and so on.
  friend std::ostream& operator<<(std::ostream& out, const Timeline& timeline) {
    const Schedule& schedule = timeline.schedule_;
    const std::size_t cell = std::to_string(schedule.microbatches - 1).size() + 2 +
                             detail::to_size((schedule.stages - 1) / schedule.ranks());
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      std::string line;
      for (const auto& [action, time] : timeline.spans(rank)) {
        while (line.size() < detail::to_size(time.start) * cell)
          line += '.' + std::string(cell - 1, ' ');
        line +=
            detail::concat(action.direction == Direction::forward ? 'F' : 'B', action.microbatch,
                           std::string(detail::to_size(action.stage / schedule.ranks()), '\''));
        line.resize(detail::to_size(time.stop) * cell, ' ');
      }
      const std::string number = std::to_string(rank);
      out << "rank "
          << std::string(std::to_string(schedule.ranks() - 1).size() - number.size(), ' ') << number
          << "  " << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
    }
    return out << "idle " << std::lround(100 * timeline.idle_fraction()) << "%\n";
  }

 private:
  using Kind = Action::Kind;

  struct Lane {
    std::size_t done = 0;
    Index time = 0;
    std::deque<Action> sends{};  // Started, and not yet received.
    Index sends_finished = 0;    // When the latest completed send was received.
    std::vector<Span> spans{};
  };

  void require_complete() const {
    using detail::require;
    require(schedule_.ranks() >= 1 && schedule_.stages >= schedule_.ranks() &&
                schedule_.microbatches >= 1,
            "a schedule needs a microbatch, and a stage for each rank; this one has ",
            schedule_.microbatches, " microbatches, ", schedule_.stages, " stages and ",
            schedule_.ranks(), " ranks");
    std::set<Action> listed;
    bool trains = false;
    for (int rank = 0; rank < schedule_.ranks(); ++rank) {
      for (const Action& action : detail::at(schedule_.actions, rank)) {
        require(schedule_.has_stage(action.stage) && schedule_.rank_of(action.stage) == rank &&
                    Range{0, schedule_.microbatches}.contains(action.microbatch) &&
                    is_needed(action),
                "rank ", rank, " cannot do ", action);
        require(listed.insert(action).second, "the schedule repeats ", action);
        trains = trains || action.direction == Direction::backward;
      }
    }
    for (int stage = 0; stage < schedule_.stages; ++stage) {
      for (Index microbatch = 0; microbatch < schedule_.microbatches; ++microbatch) {
        for (const Kind kind : {Kind::receive, Kind::compute, Kind::send}) {
          for (const Direction direction :
               {Direction::forward, trains ? Direction::backward : Direction::forward}) {
            const Action action{kind, direction, stage, microbatch};
            require(!is_needed(action) || listed.contains(action), "the schedule lacks ", action);
          }
        }
      }
    }
  }

  bool is_needed(const Action& action) const {
    return action.kind == Kind::compute ||
           (!implied_ && schedule_.crosses(action.stage, action.partner().stage));
  }

  const Action* next_of(int rank) const {
    const std::vector<Action>& actions = detail::at(schedule_.actions, rank);
    const std::size_t done = detail::at(lanes_, rank).done;
    return done < actions.size() ? &actions[done] : nullptr;
  }

  /// The actions that must be finished before this one starts.
  std::vector<Action> causes(const Action& action) const {
    const auto [kind, direction, stage, microbatch] = action;
    if (kind == Kind::receive) return {action.partner()};
    if (kind == Kind::send) return {{Kind::compute, direction, stage, microbatch}};
    std::vector<Action> all;
    if (direction == Direction::backward)
      all.push_back({Kind::compute, Direction::forward, stage, microbatch});
    if (const Action receive{Kind::receive, direction, stage, microbatch}; is_needed(receive)) {
      all.push_back(receive);
    } else if (schedule_.has_stage(action.previous_stage())) {
      all.push_back({Kind::compute, direction, action.previous_stage(), microbatch});
    }
    return all;
  }

  bool advance(int rank) {
    const Action* action = next_of(rank);
    if (action == nullptr) return false;
    Lane& lane = detail::at(lanes_, rank);
    Index start = lane.time;
    for (const Action& cause : causes(*action)) {
      const auto found = finished_.find(cause);
      if (found == finished_.end()) return false;
      start = std::max(start, found->second);
    }
    if (action->kind == Kind::receive) {
      Lane& sender = detail::at(lanes_, schedule_.rank_of(action->previous_stage()));
      if (!lane.sends.empty() || sender.sends.front() != action->partner()) return false;
      sender.sends.pop_front();
      start = sender.sends_finished = std::max({start, lane.sends_finished, sender.sends_finished});
    }
    lane.time = start;
    if (action->kind == Kind::send) lane.sends.push_back(*action);
    if (action->kind == Kind::compute) {
      lane.time += action->direction == Direction::forward ? 1 : 2;
      lane.spans.push_back({*action, {start, lane.time}});
    }
    finished_[*action] = lane.time;
    ++lane.done;
    return true;
  }

  Schedule schedule_;
  bool implied_;
  std::vector<Lane> lanes_;
  std::map<Action, Index> finished_;
};

}  // namespace tpkit
