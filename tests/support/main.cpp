#include <iostream>

// First in each program of tests, so that all of them know what tpkit::compiled holds.
#include "tpkit/all.hpp"

#include "support/support.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"

namespace {

// doctest gives test cases no way to take arguments.
const tpkit::mpi::Communicator* processes = nullptr;
MPI_Comm working = MPI_COMM_NULL;

void on_processes(int ranks, const std::function<void(const tests::World&)>& body) {
  REQUIRE_MESSAGE(ranks <= processes->size(), "start this test with more processes");
  const int color = processes->rank() < ranks ? 0 : 1;
  try {
    const tpkit::mpi::Communicator group = processes->split(color, 0);
    MPI_Comm_split(MPI_COMM_WORLD, color, 0, &working);
    if (color == 0) body(group);
    MPI_Comm_free(&working);
  } catch (const std::exception& error) {
    processes->abort(error.what());
    throw;
  }
}

}  // namespace
#endif

namespace tests {

void on_ranks(int ranks, const std::function<void(const World&)>& body) {
  const auto labelled = [&](const World& world) {
    INFO("rank ", world.rank(), " of ", ranks);
    body(world);
  };
#ifdef TPKIT_HAS_MPI
  if (processes != nullptr) return on_processes(ranks, labelled);
#endif
  cpu::run_threads(ranks, labelled);
}

std::optional<std::vector<float>> mpi_reduce_scatter(
    [[maybe_unused]] const std::vector<float>& values,
    [[maybe_unused]] const std::vector<Index>& counts) {
#ifdef TPKIT_HAS_MPI
  if (processes != nullptr) {
    const std::vector<int> narrow(counts.begin(), counts.end());
    std::vector<float> mine(detail::to_size(detail::at(counts, processes->rank())));
    MPI_Reduce_scatter(values.data(), mine.data(), narrow.data(), MPI_FLOAT, MPI_SUM, working);
    return mine;
  }
#endif
  return {};
}

}  // namespace tests

int main(int argc, char** argv) try {
#ifdef TPKIT_HAS_MPI
  if (tpkit::mpi::launched()) {
    return tpkit::mpi::run(argc, argv, [&](const tpkit::mpi::Communicator& world) {
      processes = &world;
      doctest::Context context(argc, argv);
      context.setOption("minimal", world.rank() != 0);
      if (context.run() != 0) throw std::runtime_error("tests failed");
    });
  }
#endif
  return doctest::Context(argc, argv).run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
