#ifdef TPKIT_HAS_MPI

#include <filesystem>
#include <fstream>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/mpi/communicator.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/counting_world.hpp"
#include "support/layouts.hpp"

namespace tests {
namespace {

/// Counts the messages that are still sent beside a window.
struct CountingWithWindow : CountingWorld {
  SharedWindow* window() const { return inner.window(); }
  CountingWithWindow split(int color, int key) const { return {CountingWorld::split(color, key)}; }
};

/// The first `ranks` processes and the rest, as two groups. Boxes are small, for many rounds.
World with_small_boxes(int ranks) {
  const World all = mpi::adopt(MPI_COMM_WORLD, {.shared_bytes = 256 + 8192 * Index{ranks - 1}});
  return all.split(all.rank() < ranks ? 0 : 1, 0);
}

Index mapped_windows() {
  std::ifstream maps("/proc/self/maps");
  Index count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/shm/tpkit-") == std::string::npos) continue;
    CHECK(line.ends_with("(deleted)"));
    ++count;
  }
  return count;
}

}  // namespace

TEST_SUITE("mpi" * doctest::skip(!mpi::launched())) {
  TEST_CASE("a window gives the bits of messages, for any two layouts and in many rounds") {
    for (const int ranks : {2, 3, 9}) {
      const World world = with_small_boxes(ranks);
      if (world.size() != ranks) continue;
      CHECK(world.window()->box_bytes() == 4096);
      const World by_messages = CountingWorld{world};
      Random random(1);
      Random own(detail::to_size(world.rank()) + 2);
      for (int trial = 0; trial < 40; ++trial) {
        Shape shape{random.integer({1, 5}), random.integer({1, 9}), random.integer({1, 9})};
        shape[trial % 3] *= 150;
        const Layout from = trial % 4 == 0 ? Layout(shape) : random_layout(random, shape, ranks);
        const Layout to = random_layout(random, shape, ranks);
        const Tensor x = host_clone(own.normal(from.local_shape(world.rank())),
                                    trial % 5 == 0 ? DType::bf16 : DType::f32);
        const Move move{scattered(x, own), from, to};
        INFO("trial ", trial, " on ", ranks, " ranks");
        CHECK(same_bytes(redistribute(world, move), redistribute(by_messages, move)));
      }
    }
  }

  TEST_CASE("collectives on one host send no messages") {
    const World world = with_small_boxes(9);
    Random random(detail::to_size(world.rank()));
    const Tensor x = random.normal({30, 700});
    const std::vector<std::function<Tensor(const World&)>> collectives{
        [&](const World& w) { return all_reduce(w, x); },
        [&](const World& w) { return all_reduce(w, x.slice(0, {0, 3})); },
        [&](const World& w) { return all_reduce(w, x.select(1, 0), Reduction::max); },
        [&](const World& w) { return reduce_scatter_along_dim(w, x, 1); },
        [&](const World& w) { return all_gather_along_dim(w, x.slice(0, {0, w.rank()}), 0); },
        [&](const World& w) { return all_to_all(w, x, 0, 1); },
        [&](const World& w) { return broadcast(w, x, 2); }};
    for (const auto& collective : collectives) {
      const Tensor want = collective(CountingWorld{world});
      // On a busy machine some meeting may be called off, so the best of several counts.
      std::int64_t fewest = 1;
      for (int attempt = 0; attempt < 20 && fewest > 0; ++attempt) {
        const CountingWithWindow counting{{.inner = world, .checks = true}};
        CHECK(same_bytes(collective(counting), want));
        fewest =
            to_values<Index>(all_reduce(world, from_values(std::vector{*counting.messages})))[0];
      }
      CHECK(fewest == 0);
    }
  }

  TEST_CASE("ranks fall back to messages if one is late, or does not use the window") {
    const World world = with_small_boxes(9);
    const Tensor x = filled({3000}, 1);
    const Tensor sum = filled({3000}, static_cast<float>(world.size()));
    const Move move{x, Layout(x.shape()), Layout(x.shape())};
    const bool odd_one = world.rank() == 4;
    for (int repeat = 0; repeat < 2; ++repeat) {
      if (odd_one) std::this_thread::sleep_for(std::chrono::milliseconds(250));
      CHECK(same_bytes(all_reduce(world, x), sum));
      CHECK(same_bytes(odd_one ? Pending(world, {&move, 1}).wait()[0] : redistribute(world, move),
                       sum));
      const World wrapped = CountingWorld{.inner = world, .checks = true};
      CHECK(same_bytes(all_reduce(odd_one ? wrapped : world, x), sum));
      CHECK(same_bytes(all_reduce(world, x), sum));
      CHECK(all_gather_along_dim(world, x, 0).count() == x.count() * world.size());
    }
  }

  TEST_CASE("a window is bounded, goes with its communicator, and is optional") {
    const Index before = mapped_windows();
    {
      const World world = mpi::adopt(MPI_COMM_WORLD, {.shared_bytes = 100'000});
      CHECK(2 * world.window()->box_bytes() * (world.size() - 1) <= 100'000);
      CHECK_NOTHROW(check_conformance(world));
      CHECK(mapped_windows() == before + 1);
    }
    CHECK(mapped_windows() == before);

    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const World world = mpi::adopt(MPI_COMM_WORLD, {.shared_bytes = rank == 1 ? 0 : 1 << 20});
    CHECK(world.window() == nullptr);
    CHECK_NOTHROW(check_conformance(world));
    const auto quarter = static_cast<Index>(std::filesystem::space("/dev/shm").capacity / 4);
    CHECK(detail::SharedMemory(quarter).create() == 0);
    CHECK_FAILS(InvalidArgument, "shared_bytes cannot be negative",
                mpi::adopt(MPI_COMM_WORLD, {.shared_bytes = -1}));
  }
}

}  // namespace tests

#endif
