// What the libraries under tpkit do by themselves, timed the same way.

#include "cases.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace bench {
namespace {

#ifdef TPKIT_HAS_MPI
/// The bare call, which is not charged for moving a dimension to the front.
void time_mpi_reduce_scatter(benchmark::State& state, const World& world, const Shape& shape) {
  if (!mpi::launched()) return state.SkipWithError("it needs mpirun");
  const Index count = shape.count() / world.size();
  const std::vector<float> ones(detail::to_size(shape.count()), 1);
  std::vector<float> sums(detail::to_size(count));
  measure(state, world, [&] {
    MPI_Reduce_scatter_block(ones.data(), sums.data(), static_cast<int>(count), MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
  });
  expect(compare(from_values(sums),
                 from_values(std::vector(sums.size(), static_cast<float>(world.size())))));
}

void time_mpi_all_reduce(benchmark::State& state, const World& world, int count) {
  if (!mpi::launched()) return state.SkipWithError("it needs mpirun");
  const std::vector<float> ones(detail::to_size(count), 1);
  std::vector<float> sums(ones.size());
  measure(state, world, [&] {
    MPI_Allreduce(ones.data(), sums.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
  expect(compare(from_values(sums),
                 from_values(std::vector(sums.size(), static_cast<float>(world.size())))));
}
#endif

/// Every rank copies a tensor of `shape` within its own memory, at once.
void time_copy(benchmark::State& state, const World& world, const Shape& shape) {
  Random random(1);
  const Tensor from = upload(world.device(), uniform(random, shape));
  const Tensor to = zeros(world.device(), shape);
  measure(state, world,
          [&] { std::memcpy(to.address(), from.address(), detail::to_size(from.bytes())); });
  expect(compare(to, from));
}

#ifdef TPKIT_HAS_OPENBLAS
/// Every rank computes the product of `linear/f32/1024` at once.
void time_openblas(benchmark::State& state, const World& world) {
  constexpr int rows = 1024;
  Random random(1);
  const cpu::Device& device = world.device();
  const Tensor x = upload(device, uniform(random, {rows, hidden}));
  const Tensor weight = upload(device, uniform(random, {inner, hidden}));
  const Tensor out = device.empty({rows, inner});
  openblas_set_num_threads(1);
  const auto multiply = [&] {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, inner, hidden, 1, x.data<float>(),
                hidden, weight.data<float>(), hidden, 0, out.data<float>(), inner);
  };
  multiply();
  measure(state, world, multiply, 2.0 * rows * hidden * inner * world.size());
}
#endif

}  // namespace

void add_peer_cases(const World& world) {
  for (const Shape& shape : {Shape{4, 1024, 512}, Shape{8, 16, 32}}) {
    add_case("peer/copy/" + detail::join(shape, "x"),
             [=](benchmark::State& state) { time_copy(state, world, shape); });
  }
#ifdef TPKIT_HAS_MPI
  add_case("peer/mpi/all_reduce/1024",
           [=](benchmark::State& state) { time_mpi_all_reduce(state, world, 1024); });
  for (const Shape& shape : {Shape{4, 1024, 512}, Shape{8, 16, 32}}) {
    add_case("peer/mpi/" + detail::join(shape, "x"),
             [=](benchmark::State& state) { time_mpi_reduce_scatter(state, world, shape); });
  }
#endif
#ifdef TPKIT_HAS_OPENBLAS
  add_case("peer/openblas/1024", [=](benchmark::State& state) {
    time_openblas(state, world);
  })->Iterations(5);
#endif
}

}  // namespace bench
