#include "tpkit/comm/mesh.hpp"

#include "support/support.hpp"

namespace tests {

TEST_SUITE("ranks") {
  TEST_CASE("a mesh takes groups that exist already") {
    on_ranks(6, [](const World& world) {
      const World pair = world.split(world.rank() / 2, world.rank());
      const World triple = world.split(world.rank() % 2, world.rank());
      const Mesh mesh(world, Plan({{"tp", 2}, {"dp", 3}}), {}, {{"tp", pair}, {"dp", triple}});
      // A collective ends only if all its ranks call it on the same communicator.
      const Tensor own = filled({1}, static_cast<float>(world.rank()));
      const bool first = world.rank() % 2 == 0;
      CHECK(first_value(all_reduce(first ? pair : mesh.tp(), own)) == world.rank() / 2 * 4 + 1);
      CHECK(first_value(all_reduce(first ? pair : mesh.replica(), own)) ==
            world.rank() / 2 * 4 + 1);
      CHECK(first_value(all_reduce(world.rank() < 2 ? triple : mesh.axis("dp"), own)) ==
            (first ? 6 : 9));
    });
  }
}

TEST_CASE("a mesh refuses a group of other ranks, or of no axis") {
  on_ranks(4, [](const World& world) {
    const Plan plan({{"tp", 2}, {"dp", 2}});
    const World backwards = world.split(world.rank() / 2, -world.rank());
    CHECK_FAILS(InvalidArgument, world.rank() < 2 ? "has the ranks 1, 0" : "has the ranks 3, 2",
                Mesh(world, plan, {}, {{"tp", backwards}}));
    CHECK_FAILS(InvalidArgument, "named sp, which is no axis",
                Mesh(world, plan, {}, {{"sp", backwards}}));
  });
}

}  // namespace tests
