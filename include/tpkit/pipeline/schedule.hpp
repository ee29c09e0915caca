#pragma once

#include <algorithm>
#include <ostream>
#include <vector>

#include "tpkit/partition/ranges.hpp"
#include "tpkit/pipeline/timeline.hpp"

namespace tpkit {

/// The orders of forwards and backwards that `make_schedule` knows.
enum class ScheduleKind : std::uint8_t {
  forward_only,  ///< No backward, as for inference or validation.
  gpipe,         ///< All forwards, then all backwards.
  one_f_one_b,   ///< 1F1B: early backwards. Interleaved, if a rank has several stages.
};

/// Adds the sends and receives to a `bare` schedule, which has only forwards and backwards. All
/// ranks order their messages by earliest start time, so every send meets its receive even on a
/// transport that, like NCCL, runs a rank's messages strictly in order.
inline Schedule with_transfers(const Schedule& bare) {
  struct Shipment {
    Index time;
    int sender;
    Action send;
  };
  const Timeline timeline(bare, detail::Transfers::implied);
  std::vector<std::vector<Shipment>> incoming(bare.actions.size());
  const auto send_after = [&](const Timeline::Span& span, int rank) {
    const Action work = span.action;
    return Shipment{
        span.time.stop, rank, {Action::Kind::send, work.direction, work.stage, work.microbatch}};
  };
  for (int rank = 0; rank < bare.ranks(); ++rank) {
    for (const Timeline::Span& span : timeline.spans(rank)) {
      if (!bare.crosses(span.action.stage, span.action.next_stage())) continue;
      detail::at(incoming, bare.rank_of(span.action.next_stage()))
          .push_back(send_after(span, rank));
    }
  }

  Schedule full{bare.stages, bare.microbatches, {}};
  const auto order = [](const Shipment& shipment) {
    return std::pair(shipment.time, shipment.sender);
  };
  for (int rank = 0; rank < bare.ranks(); ++rank) {
    std::vector<Shipment>& waiting = detail::at(incoming, rank);
    std::ranges::sort(waiting, std::greater{}, order);
    std::vector<Action>& actions = full.actions.emplace_back();
    const auto receive_before = [&](std::pair<Index, int> limit) {
      for (; !waiting.empty() && order(waiting.back()) < limit; waiting.pop_back()) {
        actions.push_back(waiting.back().send.partner());
      }
    };
    for (const Timeline::Span& span : timeline.spans(rank)) {
      receive_before({span.time.start + 1, 0});
      actions.push_back(span.action);
      if (!bare.crosses(span.action.stage, span.action.next_stage())) continue;
      receive_before({span.time.stop, rank});
      actions.push_back(send_after(span, rank).send);
    }
  }
  return full;
}

/// A schedule of that `kind`, with its sends and receives, for any number of `microbatches`. Throws
/// an InvalidArgument unless `ranks` divides `stages`.
inline Schedule make_schedule(ScheduleKind kind, int ranks, int stages, Index microbatches) {
  detail::require(ranks >= 1 && stages >= 1 && stages % ranks == 0 && microbatches >= 1,
                  "cannot schedule ", stages, " stages and ", microbatches, " microbatches on ",
                  ranks, " ranks: each rank needs the same number of stages, and a microbatch");
  const int laps = stages / ranks;
  // Microbatches pass through the stages in groups large enough to keep every rank busy.
  const Ranges groups = balanced_ranges(microbatches, std::max<Index>(microbatches / ranks, 1));
  Schedule bare{stages, microbatches, {}};
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<Action> forwards;
    std::vector<Action> backwards;
    for (const Range group : groups) {
      for (int lap = 0; lap < laps; ++lap) {
        for (Index microbatch = group.start; microbatch < group.stop; ++microbatch) {
          forwards.push_back(
              {Action::Kind::compute, Direction::forward, lap * ranks + rank, microbatch});
          if (kind == ScheduleKind::forward_only) continue;
          backwards.push_back({Action::Kind::compute, Direction::backward,
                               (laps - 1 - lap) * ranks + rank, microbatch});
        }
      }
    }
    const Index later_ranks = ranks - 1 - rank;
    const Index warm_up = kind != ScheduleKind::one_f_one_b ? std::ssize(forwards)
                          : laps == 1                       ? later_ranks
                                      : (laps - 1) * groups[0].size() + 2 * later_ranks;
    std::vector<Action>& actions = bare.actions.emplace_back();
    for (Index i = 0; i < std::ssize(forwards) + warm_up; ++i) {
      if (i < std::ssize(forwards)) actions.push_back(detail::at(forwards, i));
      if (Range{0, std::ssize(backwards)}.contains(i - warm_up)) {
        actions.push_back(detail::at(backwards, i - warm_up));
      }
    }
  }
  return with_transfers(bare);
}

/// Prints the `Timeline` of `schedule`: a line of forwards and backwards for each rank.
inline std::ostream& operator<<(std::ostream& out, const Schedule& schedule) {
  return out << Timeline(schedule);
}

}  // namespace tpkit
