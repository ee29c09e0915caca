// As api_0_1.cpp, for what needs MPI, DLPack or Eigen. Never edit it.

#include <doctest/doctest.h>

#include "tpkit/cpu/eigen.hpp"
#include "tpkit/tpkit.hpp"

#ifdef TPKIT_HAS_DLPACK
#include "tpkit/dlpack/dlpack.hpp"
#endif
#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace released_0_1_plug_ins {

using namespace tpkit;

inline Tensor twos() { return Random(1).normal({8, 3}, 0, 2); }

/// Only compiled: the product takes seconds to instantiate, and other tests run it.
using EigenProduct = decltype(&cpu::eigen_product<>);
static_assert(std::same_as<EigenProduct, cpu::LibraryProduct>);

TEST_SUITE("released") {
  TEST_CASE("0.1: a library's product") {
    const cpu::LibraryProduct by_eigen = [](const Tensor& out, const Tensor& x, const Tensor& w) {
      const cpu::EigenMap<const float> weight = cpu::as_eigen<const float>(w);
      cpu::as_eigen<float>(out) = cpu::as_eigen<const float>(x).lazyProduct(weight.transpose());
    };
    const cpu::Device device({.threads = cpu::threads_per_rank(2, 2),
                              .isa = cpu::Isa::portable,
                              .products = cpu::Products::library,
                              .library = by_eigen});
    CHECK(to_values<float>(linear(device, twos(), Linear{twos()})).at(63) == 12);
  }

#ifdef TPKIT_HAS_DLPACK
  TEST_CASE("0.1: DLPack") {
    const Tensor x = twos();
    DLManagedTensor* shared = dlpack::share(x, 0);
    CHECK(dlpack::borrow(shared->dl_tensor).address() == x.address());
    CHECK(compare(dlpack::adopt(shared), x));
  }
#endif
}

#ifdef TPKIT_HAS_MPI
/// Only compiled: MPI starts once in a process.
inline int main_of_a_job(int argc, char** argv) {
  const auto body = [](const mpi::Communicator& world) { barrier(world); };
  return argc > 1 ? mpi::run(argc, argv, body, mpi::Options{}) : mpi::run(argc, argv, body);
}

TEST_SUITE("mpi") {
  TEST_CASE("0.1: MPI" * doctest::skip(!mpi::launched())) {
    const mpi::Options options{
        .timeout = Seconds(100), .check_agreement = true, .max_piece_bytes = 64};
    const mpi::Communicator world = mpi::adopt(MPI_COMM_WORLD, options);
    CHECK(to_values<int>(all_reduce(world, twos())).at(0) == 2 * world.size());
    const mpi::Transport own(MPI_COMM_WORLD, mpi::cpu_device(MPI_COMM_WORLD, Seconds(100)));
    CHECK((own.rank() == world.rank() && world.options().timeout == Seconds(100)));
    CHECK(mpi::local_rank(MPI_COMM_WORLD) <= world.rank());
    static_assert(std::same_as<decltype(mpi::is_cuda_aware()), bool>);
  }
}
#endif

}  // namespace released_0_1_plug_ins
