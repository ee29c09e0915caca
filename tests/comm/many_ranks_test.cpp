#include <cmath>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/require_same.hpp"
#include "tpkit/core/span.hpp"
#include "tpkit/cpu/run.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/counting_world.hpp"

namespace tests {
namespace {

/// Floats of many magnitudes, whose sum depends on the order.
float term_of(int rank, Index element) {
  const Index mixed = (element * 7919 + Index{rank} * 104729 + element * rank) % 2003 - 1001;
  return std::ldexp(static_cast<float>(mixed), static_cast<int>((element + 5 * Index{rank}) % 23));
}

Tensor terms_of(int rank, Index count, DType dtype) {
  return tabulate({count}, [&](Index i) { return term_of(rank, i); }, dtype);
}

/// Adds in rank order in f32, and rounds once.
Tensor plain_sum(int ranks, Index count, DType dtype) {
  std::vector<float> sum = to_values<float>(terms_of(0, count, dtype));
  for (int rank = 1; rank < ranks; ++rank) {
    std::ranges::transform(sum, to_values<float>(terms_of(rank, count, dtype)), sum.begin(),
                           std::plus{});
  }
  return host_clone(from_values(sum), dtype);
}

void check_sum(const World& world, const Tensor& want) {
  INFO(want.count(), " of ", want.dtype(), " on ", world.size(), " ranks");
  CHECK(same_bytes(all_reduce(world, terms_of(world.rank(), want.count(), want.dtype())), want));
}

}  // namespace

TEST_SUITE("threads") {
  TEST_CASE("the busiest of 128 ranks sends few messages and bytes in an all-reduce") {
    struct Row {
      Shape shape;
      Index most_messages;
      Index most_bytes;
    };
    const std::vector<Row> rows{{{1}, 21, 8'000},
                                {{4096}, 28, 160'000},
                                {{1 << 18}, 300, 2'400'000},
                                {{8, 8, 8, 8, 8, 8}, 300, 2'400'000}};
    cpu::run_threads(128, [&](const World& world) {
      for (const Row& row : rows) {
        INFO(row.shape);
        const CountingWorld counting{.inner = world, .checks = true};
        const Tensor x = host_zeros(row.shape);
        as_span<float>(x).back() = 1;
        const Tensor sum = all_reduce(World(counting), x);
        as_span<float>(x).back() = 128;
        CHECK(same_bytes(sum, x));
        CHECK(*counting.messages <= row.most_messages);
        CHECK(*counting.messages == detail::all_reduce_messages(x.bytes(), 128));
        CHECK(*counting.sent <= row.most_bytes);
      }
      const CountingWorld counting{world};
      barrier(World(counting));
      CHECK(*counting.messages == 7);
    });
  }

  TEST_CASE("an all-reduce adds in rank order on any number of ranks, whichever way it goes") {
    std::set<detail::AllReduce> ways;
    for (const int ranks : {10, 13, 16, 23}) {
      for (const Index count : {0, 1, 5, 1700, 2501, 6007}) {
        for (const DType dtype : {DType::f32, DType::bf16}) {
          const Tensor want = plain_sum(ranks, count, dtype);
          ways.insert(detail::all_reduce_for(want.bytes(), ranks));
          cpu::run_threads(ranks, [&](const World& world) { check_sum(world, want); });
        }
      }
    }
    CHECK(ways.size() == 4);
  }

  TEST_CASE("many ranks conform, and reduce strided integers and maxima exactly") {
    cpu::run_threads(21, [](const World& world) {
      check_conformance(world);
      constexpr Index large = (Index{1} << 58) + 1;
      for (const Index count : {2, 600}) {
        const Tensor x =
            from_values(std::vector(detail::to_size(2 * count), large + world.rank()), {2, count});
        const Tensor sum = all_reduce(world, x.transpose(0, 1));
        CHECK(sum.shape() == Shape{count, 2});
        CHECK(to_values<Index>(sum) == std::vector(detail::to_size(2 * count), 21 * large + 210));
        CHECK(to_values<Index>(all_reduce(world, x, Reduction::max)).back() == large + 20);
      }
    });
  }

  TEST_CASE("among many ranks, all are told the first that disagrees") {
    cpu::run_threads(19, [](const World& world) {
      for (int odd = 1; odd < world.size(); ++odd) {
        const bool differs = world.rank() == odd || world.rank() == 18;
        const std::string want = detail::concat("rank 0 called all_reduce of f32 [2, 3] but rank ",
                                                odd, " called all_reduce of f32 [3, 2]");
        CHECK_FAILS(MismatchError, want.c_str(),
                    all_reduce(world, filled(differs ? Shape{3, 2} : Shape{2, 3}, 1)));
      }
      CHECK_FAILS(MismatchError, "rank 0 called barrier but rank 1 called split",
                  world.rank() == 0 ? barrier(world) : void(world.split(0, 0)));
      CHECK_FAILS(MismatchError, "on the seed: rank 0 has 1 but rank 11 has 2",
                  require_same(world, {{"the seed", world.rank() == 11 ? "2" : "1"}}));
      CHECK(compare(all_reduce(world, filled({2}, 1)), filled({2}, 19)));
    });
  }

  TEST_CASE("among many ranks, one that fails, returns or stalls ends the job") {
    const auto without_rank_13 = [](const std::function<void(const World&)>& instead,
                                    double seconds) {
      const auto body = [&](const World& world) {
        world.rank() == 13 ? instead(world) : void(all_reduce(world, filled({2000}, 1)));
      };
      cpu::run_threads(20, body, {.timeout = Seconds(seconds)});
    };
    CHECK_FAILS(std::out_of_range, "the cause",
                without_rank_13([](const World&) { throw std::out_of_range("the cause"); }, 100));
    CHECK_FAILS(PeerError, "rank 13 returned while", without_rank_13([](const World&) {}, 100));
    const auto stall = [](const World& world) {
      for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) world.exchange({}, {});
    };
    CHECK_FAILS(TimeoutError, " in all_reduce of f32 [2000]", without_rank_13(stall, 0.1));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("nine ranks add in rank order, whichever way an all-reduce goes") {
    on_ranks(9, [](const World& world) {
      for (const Index count : {3, 2000, 2400}) check_sum(world, plain_sum(9, count, DType::f32));
    });
  }
}

}  // namespace tests
