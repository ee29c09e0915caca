#include "tpkit/pipeline/schedule.hpp"

#include "support/support.hpp"

namespace tests {

TEST_CASE("with_transfers completes a schedule of a user's own") {
  const auto forward = [](int stage) {
    return std::vector{Action{Action::Kind::compute, Direction::forward, stage, 0}};
  };
  const Schedule schedule = with_transfers(Schedule{2, 1, {forward(0), forward(1)}});
  CHECK(schedule.actions == make_schedule(ScheduleKind::forward_only, 2, 2, 1).actions);
  CHECK(Timeline(schedule).idle_fraction() == 0.5);
}

}  // namespace tests
