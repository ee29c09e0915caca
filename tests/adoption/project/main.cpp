#include <iostream>

#include <tpkit/tpkit.hpp>

#include "model.hpp"

int main([[maybe_unused]] int argc, [[maybe_unused]] char** argv) {
  const auto check = [](const Comm& world) {
    const tpkit::Tensor alone = run_model(world.split(world.rank(), 0));
    const tpkit::Comparison result = compare(run_model(world), alone, {.of_largest = 1e-5});
    if (!result) throw tpkit::Error("the ranks do not give the one-rank answer");
    if (world.rank() == 0) std::cout << world.size() << " ranks: " << result << '\n';
  };
#ifdef TPKIT_HAS_MPI
  return tpkit::mpi::run(argc, argv, check);
#else
  return tpkit::cpu::run(3, check);
#endif
}
