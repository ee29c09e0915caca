#include "tpkit/pipeline/schedule.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

using Kind = Action::Kind;

/// Plays a schedule with no help from `Timeline`, and with the harshest transport: a send blocks
/// until its receive is reached. Returns whether all ranks finish.
bool finishes_with_blocking_sends(const Schedule& schedule) {
  std::vector<std::size_t> done(schedule.actions.size());
  const auto next = [&](int rank) {
    const std::vector<Action>& actions = detail::at(schedule.actions, rank);
    return detail::at(done, rank) < actions.size() ? &actions[detail::at(done, rank)] : nullptr;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      for (const Action* action = next(rank); action != nullptr && action->kind != Kind::receive;
           action = next(rank)) {
        if (action->kind == Kind::send) {
          const int peer = schedule.rank_of(action->next_stage());
          if (next(peer) == nullptr || *next(peer) != action->partner()) break;
          ++detail::at(done, peer);
        }
        ++detail::at(done, rank);
        moved = true;
      }
    }
  }
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (next(rank) != nullptr) return false;
  }
  return true;
}

/// The most microbatches that have gone forward on a stage but not yet backward. Checks that each
/// goes each way once.
Index most_live(const Schedule& schedule, int stage, bool trains) {
  std::vector<int> passes(detail::to_size(schedule.microbatches));
  Index live = 0;
  Index most = 0;
  bool in_order = true;
  for (const Action& action : detail::at(schedule.actions, schedule.rank_of(stage))) {
    if (action.kind != Kind::compute || action.stage != stage) continue;
    const bool forward = action.direction == Direction::forward;
    in_order = in_order && detail::at(passes, action.microbatch)++ == (forward ? 0 : 1);
    most = std::max(most, live += forward ? 1 : -1);
  }
  CHECK((in_order && std::ranges::count(passes, trains ? 2 : 1) == schedule.microbatches));
  return most;
}

}  // namespace

TEST_SUITE("partition") {
  TEST_CASE("every schedule up to 8 stages and 16 microbatches is complete and free of deadlock") {
    for (const ScheduleKind kind :
         {ScheduleKind::forward_only, ScheduleKind::gpipe, ScheduleKind::one_f_one_b}) {
      for (int ranks = 1; ranks <= 8; ++ranks) {
        for (int stages = ranks; stages <= 16; stages += ranks) {
          for (Index microbatches = 1; microbatches <= 16; ++microbatches) {
            INFO("kind ", static_cast<int>(kind), ", ", ranks, " ranks, ", stages, " stages, ",
                 microbatches, " microbatches");
            const Schedule schedule = make_schedule(kind, ranks, stages, microbatches);
            const double idle = Timeline(schedule).idle_fraction();
            CHECK(finishes_with_blocking_sends(schedule));
            const double bubble = (ranks - 1) / static_cast<double>(microbatches + ranks - 1);
            CHECK(idle <= bubble + 1e-9);
            for (int stage = 0; stage < stages; ++stage) {
              const Index live = most_live(schedule, stage, kind != ScheduleKind::forward_only);
              if (kind == ScheduleKind::one_f_one_b && stages == ranks) {
                CHECK(live == std::min<Index>(stages - stage, microbatches));
              }
            }
          }
        }
      }
    }
  }

  TEST_CASE("interleaving shrinks the bubble by the number of stages on a rank") {
    CHECK(Timeline(make_schedule(ScheduleKind::one_f_one_b, 4, 8, 8)).idle_fraction() ==
          doctest::Approx(3.0 / 19));
  }

  TEST_CASE("a schedule prints as a timeline") {
    CHECK(detail::concat(make_schedule(ScheduleKind::one_f_one_b, 2, 2, 3)) ==
          "rank 0  F0 F1 .  .  B0    F2 B1    .  B2\n"
          "rank 1  .  F0 B0    F1 B1    F2 B2\n"
          "idle 25%\n");
  }

  TEST_CASE("a faulty schedule is refused without running") {
    const Schedule good = make_schedule(ScheduleKind::one_f_one_b, 2, 2, 2);
    const auto changed = [&](const std::function<void(std::vector<Action>&)>& change) {
      Schedule schedule = good;
      change(schedule.actions[0]);
      return Timeline(schedule);
    };
    CHECK_FAILS(
        InvalidArgument,
        "the schedule deadlocks: rank 0 waits at the receive for the backward of microbatch 0",
        changed([](auto& actions) { std::swap(actions[1], actions[4]); }));
    CHECK_FAILS(InvalidArgument, "deadlocks",
                changed([](auto& actions) { std::swap(actions[3], actions[4]); }));
    CHECK_FAILS(InvalidArgument, "lacks the backward of microbatch 1 on stage 0",
                changed([](auto& actions) { actions.pop_back(); }));
    CHECK_FAILS(InvalidArgument, "repeats the forward of microbatch 0",
                changed([](auto& actions) { actions.push_back(actions[0]); }));
    CHECK_FAILS(InvalidArgument, "rank 0 cannot do the forward of microbatch 0 on stage 1",
                changed([](auto& actions) { actions[0].stage = 1; }));
    CHECK_FAILS(InvalidArgument, "cannot schedule 3 stages",
                make_schedule(ScheduleKind::gpipe, 2, 3, 4));
  }

  TEST_CASE("costs are cut so that the dearest part is as cheap as can be") {
    CHECK(cost_balanced_ranges(std::vector<double>{0, 5, 1, 1, 1, 1, 1, 4}, 3) ==
          Ranges{{0, 2}, {2, 7}, {7, 8}});
    CHECK(cost_balanced_ranges(std::vector<double>{0, 0, 9}, 3) == Ranges{{0, 1}, {1, 2}, {2, 3}});
    CHECK_FAILS(InvalidArgument, "cannot cut 2 items into 3",
                cost_balanced_ranges(std::vector<double>{1, 1}, 3));
  }
}

}  // namespace tests
