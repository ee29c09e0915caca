#include <atomic>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/cpu/run.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace tests {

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

  TEST_CASE("a long message goes in pieces" * doctest::skip(!mpi::launched())) {
    mpi::Options options;
    options.max_piece_bytes = 64;
    const World world = mpi::adopt(MPI_COMM_WORLD, options);
    const Tensor bytes = tabulate({1000}, [](Index i) { return i % 251; }, DType::u8);
    CHECK(same_bytes(broadcast(world, world.rank() == 0 ? bytes : host_zeros({1000}, DType::u8), 0),
                     bytes));
  }
}
#endif

}  // namespace tests
