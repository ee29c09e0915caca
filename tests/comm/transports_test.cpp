#include <atomic>

#include <unistd.h>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/comm/require_same.hpp"
#include "tpkit/cpu/run.hpp"
#include "tpkit/nccl/lifeline.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/support.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace tests {
namespace {

bool has_gibibytes(long count) {
  return sysconf(_SC_PHYS_PAGES) >= (count << 30) / sysconf(_SC_PAGE_SIZE);
}

}  // namespace

TEST_SUITE("threads") {
  TEST_CASE("one rank's exception stops the others, and is the one rethrown") {
    std::atomic<int> told = 0;
    const auto body = [&](const World& world) {
      if (world.rank() == 2) throw std::out_of_range("the first cause");
      const std::string message = message_of<PeerError>([&] { all_reduce(world, filled({8}, 1)); });
      told += message == "rank 2 failed: the first cause";
      barrier(world);
    };
    CHECK_FAILS(std::out_of_range, "the first cause", cpu::run_threads(3, body));
    CHECK(told == 2);
  }

  TEST_CASE("a rank that returns early is named") {
    const auto body = [](const World& world) {
      if (world.rank() != 2) world.split(0, 0);
    };
    CHECK_FAILS(PeerError, "rank 2 returned while", cpu::run_threads(3, body));
  }

  TEST_CASE("a deadlock ends at the deadline, naming the operation and the silent rank") {
    const auto body = [](const World& world) { receive(world, 1 - world.rank()); };
    CHECK_FAILS(TimeoutError, " in receive", cpu::run_threads(2, body, {.timeout = Seconds(0.05)}));
    CHECK_FAILS(TimeoutError, "waited 0.05 s for rank ",
                cpu::run_threads(2, body, {.timeout = Seconds(0.05)}));
  }

  TEST_CASE("without agreement checks, unequal messages still never overrun") {
    const auto body = [](const World& world) { all_reduce(world, filled({8 + world.rank()}, 1)); };
    CHECK_FAILS(MismatchError, "bytes but rank",
                cpu::run_threads(2, body, {.check_agreement = false}));
  }

  TEST_CASE("an abandoned exchange of borrowed memory ends the job, and leaves that alone") {
    float borrowed = 0;
    const auto body = [&](const World& world) {
      if (world.rank() == 0)
        world.exchange({}, std::array{Message{1, Tensor::borrow(&borrowed, {1})}});
      barrier(world);
    };
    CHECK_FAILS(PeerError, "rank 0 failed: it left an exchange of borrowed memory unfinished",
                cpu::run_threads(2, body));
    CHECK(borrowed == 0);
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("an abandoned exchange keeps its buffers, and its place in the order") {
    on_ranks(2, [](const World& world) {
      const World side = world.split(0, 0);
      std::weak_ptr<const void> abandoned;
      if (world.rank() == 0) {
        const Message message{1, host_zeros({5000})};
        abandoned = message.data.owner();
        side.exchange({}, {&message, 1});
      }
      CHECK(abandoned.expired() == (world.rank() != 0));
      barrier(world);
      if (world.rank() == 1) side.exchange(std::array{Message{0, filled({5000}, 1)}}, {}).wait();
      CHECK(compare(all_reduce(side, filled({2}, 3)), filled({2}, 6)));
    });
  }

  TEST_CASE("NCCL's lifeline tells who is behind, and who has returned too soon") {
    on_ranks(4, [](const World& world) {
      using nccl::detail::Lifeline;
      Lifeline lifeline(world);
      if (world.rank() == 0) {
        const detail::Tally posted{{1, {3, 2}}, {2, {3, 2}}, {3, {3, 2}}};
        barrier(world);
        CHECK(lifeline.roll_call(posted, posted) == std::set{2, 3});
        CHECK_FAILS(PeerError, "rank 3 returned while rank 0", lifeline.require_alive(posted));
      } else {
        // Rank 1 has matched all, rank 2 lacks a send and rank 3 a receive.
        const detail::Posted posted{world.rank() == 2 ? 1 : 2, world.rank() == 3 ? 2 : 3};
        lifeline.tell(world.rank() == 2 ? Lifeline::State::waiting : Lifeline::State::returned,
                      {{0, posted}});
        barrier(world);
      }
    });
  }

  TEST_CASE("all ranks are told the first fact that differs") {
    on_ranks(3, [](const World& world) {
      const auto with = [&](const Facts& on_last) {
        require_same(world, world.rank() == 2 ? on_last : Facts{{"b", "1"}, {"c", "x\ny"}});
      };
      CHECK_NOTHROW(with({{"b", "1"}, {"c", "x\ny"}}));
      CHECK_FAILS(MismatchError, "ranks disagree on c: rank 0 has x\\x0ay but rank 2 has x",
                  with({{"b", "1"}, {"c", "x"}}));
      CHECK_FAILS(MismatchError, "on a: rank 0 has none but rank 2 has 7", with({{"a", "7"}}));
      CHECK_FAILS(MismatchError, "on b: rank 0 has 1 but rank 2 has none", with({}));
      CHECK_FAILS(MismatchError, "on d: rank 0 has none",
                  with({{"b", "1"}, {"c", "x\ny"}, {"d", ""}}));
    });
  }
}

TEST_SUITE("large") {
  TEST_CASE("a message of more than 2 GiB arrives whole, given 6 GiB of memory" *
            doctest::skip(!has_gibibytes(6))) {
    on_ranks(2, [](const World& world) {
      constexpr Index total = (Index{1} << 31) + 16;
      const Tensor period = tabulate({251 << 12}, [](Index i) { return i % 251; }, DType::u8);
      const auto for_each_period = [&](const Tensor& bytes, auto action) {
        for (Index start = 0; start < total; start += period.count()) {
          const Index length = std::min(period.count(), total - start);
          action(bytes.slice(0, {start, start + length}), period.slice(0, {0, length}));
        }
      };
      if (world.rank() == 0) {
        const Tensor bytes = world.device().empty({total}, DType::u8);
        for_each_period(bytes, host_copy);
        return send(world, bytes, 1);
      }
      const Tensor bytes = receive(world, 0);
      REQUIRE(bytes.shape() == Shape{total});
      Index wrong = 0;
      for_each_period(bytes, [&](const Tensor& a, const Tensor& b) { wrong += !same_bytes(a, b); });
      CHECK(wrong == 0);
    });
  }
}

#ifdef TPKIT_HAS_MPI
TEST_SUITE("mpi") {
  TEST_CASE("an adopted communicator conforms, and leaves its owner's messages alone" *
            doctest::skip(!mpi::launched())) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm third = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 3, rank, &third);
    int untouched = -1;
    MPI_Request listening = MPI_REQUEST_NULL;
    MPI_Irecv(&untouched, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, third, &listening);
    CHECK_NOTHROW(check_conformance(World(mpi::adopt(third))));
    MPI_Cancel(&listening);
    MPI_Wait(&listening, MPI_STATUS_IGNORE);
    CHECK(untouched == -1);
    CHECK(MPI_Comm_free(&third) == MPI_SUCCESS);
  }

  TEST_CASE("adopting a communicator has a deadline" * doctest::skip(!mpi::launched())) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm pair = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < 2 ? 0 : MPI_UNDEFINED, rank, &pair);
    if (rank == 0) {
      CHECK_FAILS(TimeoutError, "rank 0 waited 0.05 s for the other ranks in adopting",
                  mpi::adopt(pair, {.timeout = Seconds(0.05)}));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) {  // Comes late, which leaves MPI with nothing unfinished.
      const mpi::detail::Handle copy(mpi::detail::Handle::duplicate(pair, Seconds(60)));
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }

  TEST_CASE("a long message goes in fragments" * doctest::skip(!mpi::launched())) {
    const World world = mpi::adopt(MPI_COMM_WORLD, {.max_fragment_bytes = 64, .shared_bytes = 0});
    const Tensor bytes = tabulate({1000}, [](Index i) { return i % 251; }, DType::u8);
    CHECK(same_bytes(broadcast(world, world.rank() == 0 ? bytes : host_zeros({1000}, DType::u8), 0),
                     bytes));
  }
}
#endif

}  // namespace tests
