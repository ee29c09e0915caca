#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/float64.hpp"
#include "support/layouts.hpp"

namespace tests {
namespace {

using detail::at;

/// Whole numbers from 0 to 15, which differ from rank to rank.
std::vector<float> small_numbers(Index count, int rank) {
  std::vector<float> values(detail::to_size(count));
  for (Index i = 0; i < count; ++i)
    at(values, i) = static_cast<float>((i * 2654435761 >> (7 + rank)) % 16);
  return values;
}

/// This rank's share of the sum, from moving `dim` first and reducing in f32 without tpkit.
Tensor expected_share(const World& world, const Tensor& x, int dim) {
  const Ranges shares = balanced_ranges(x.size(dim), world.size(), EmptyShares::allow);
  const Range mine = at(shares, world.rank());
  const Tensor moved = x.transpose(0, dim);
  std::vector<Index> counts = range_lengths(shares);
  for (Index& count : counts) count *= x.count() / x.size(dim);
  if (const auto values = mpi_reduce_scatter(to_values<float>(moved), counts)) {
    return from_values(*values, moved.shape().with(0, mine.size())).transpose(0, dim);
  }
  std::vector<float> sum(detail::to_size(x.count()));
  for (int rank = 0; rank < world.size(); ++rank)
    std::ranges::transform(sum, small_numbers(x.count(), rank), sum.begin(), std::plus{});
  return from_values(sum, x.shape()).slice(dim, mine);
}

/// One seeded case, known whole to every rank.
struct Trial {
  Trial(const World& world, std::uint64_t seed) : random(seed) {
    constexpr std::array types{DType::f32, DType::bf16, DType::f16, DType::f64,
                               DType::i32, DType::i64,  DType::u8};
    dtype = at(types, random.integer({0, std::ssize(types)}));
    for (Index dims = random.integer({1, 5}); dims > 0; --dims)
      shape.push_back(random.integer({random.uniform() < 0.1 ? 0 : 1, 8}));
    if (random.uniform() < 0.1) shape[0] = 700;
    for (int rank = 0; rank < world.size(); ++rank)
      inputs.push_back(host_clone(random.integers(shape, {0, 16}), dtype));
  }

  int any_dim() { return static_cast<int>(random.integer({-shape.dims(), shape.dims()})); }

  Tensor reduced(const std::function<double(double, double)>& combine) const {
    Tensor result = inputs[0];
    for (std::size_t rank = 1; rank < inputs.size(); ++rank)
      result = float64::zip(result, inputs[rank], combine);
    return host_clone(result, dtype);
  }

  Random random;
  DType dtype;
  Shape shape;
  std::vector<Tensor> inputs;
};

/// The flat index in the whole of each element that `rank` holds.
std::vector<Index> held_elements(const Layout& layout, int rank) {
  std::vector<Index> elements{0};
  for (int dim = 0; dim < layout.shape().dims(); ++dim) {
    std::vector<Index> longer;
    for (const Index outer : elements) {
      for (const Index index : indices_of(layout.share(rank, dim)))
        longer.push_back(outer * layout.shape()[dim] + index);
    }
    elements = longer;
  }
  return elements;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("the communicator conforms") {
    for (const int ranks : {1, 2, 3, 8})
      on_ranks(ranks, [](const World& world) { CHECK_NOTHROW(check_conformance(world)); });
  }

  TEST_CASE("reduce-scatter along any dimension equals a reduction of the rearranged tensor") {
    for (const int ranks : {2, 4, 8}) {
      on_ranks(ranks, [](const World& world) {
        for (const Shape& shape : {Shape{8, 16, 32},
                                   {16, 64, 128},
                                   {4, 1024, 512},
                                   {16, 3, 128},
                                   {64, 5, 512},
                                   {128, 7, 512}}) {
          const Tensor x = from_values(small_numbers(shape.count(), world.rank()), shape);
          for (int dim = 0; dim < 3; ++dim) {
            const Tensor expected = expected_share(world, x, dim);
            for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
              INFO(shape, " along ", dim, " in ", dtype);
              const Tensor input = host_clone(x, dtype);
              const Tensor want = host_clone(expected, dtype);
              for (int repeat = 0; repeat < 8; ++repeat) {
                CHECK(same_bytes(reduce_scatter_along_dim(world, input, dim), want));
                CHECK(same_bytes(reduce_scatter_along_dim(world, input, dim - 3), want));
              }
            }
          }
        }
      });
    }
  }

  TEST_CASE("reduce-scatter sends the rearranged buffer, and all-gather undoes the scatter") {
    on_ranks(2, [](const World& world) {
      const Tensor x = tabulate({2, 3, 5}, [&](Index i) { return i + Index{100} * world.rank(); });
      const Tensor sum = tabulate({2, 3, 5}, [](Index i) { return 2 * i + 100; });
      for (const int dim : {0, 1, 2, -1}) {
        const Tensor mine = reduce_scatter_along_dim(world, x, dim);
        CHECK(compare(mine, sum.slice(dim, at(balanced_ranges(x.size(dim), 2), world.rank()))));
        CHECK(compare(all_gather_along_dim(world, mine, dim), sum));
      }
      CHECK(reduce_scatter_along_dim(world, x, 2).shape() ==
            Shape{2, 3, world.rank() == 0 ? 3 : 2});
    });
  }

  TEST_CASE("every collective matches float64 on random shapes, strides, types and shares") {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      on_ranks(ranks, [](const World& world) {
        for (std::uint64_t seed = 0; seed < 30; ++seed) {
          Trial trial(world, seed * 10 + detail::to_size(world.size()));
          INFO("seed ", seed, ": ", trial.dtype, ' ', trial.shape);
          Random strides(seed + detail::to_size(world.rank()));
          const Tensor x = scattered(at(trial.inputs, world.rank()), strides);
          const Tensor sum = trial.reduced(std::plus{});
          const int dim = trial.any_dim();
          const int other = trial.any_dim();
          const Ranges shares = random_shares(trial.random, x.size(dim), world.size());
          const Ranges other_shares = random_shares(trial.random, x.size(other), world.size());
          const Tensor part = scattered(sum.slice(dim, at(shares, world.rank())), strides);
          const auto root = static_cast<int>(trial.random.integer({0, world.size()}));

          CHECK(same_bytes(all_reduce(world, x), sum));
          CHECK(same_bytes(all_reduce(world, x, Reduction::max),
                           trial.reduced([](double a, double b) { return std::max(a, b); })));
          CHECK(same_bytes(reduce_scatter_along_dim(world, x, dim, shares), part));
          CHECK(same_bytes(all_gather_along_dim(world, part, dim), sum));
          CHECK(same_bytes(all_to_all(world, part, dim, shares, other, other_shares),
                           sum.slice(other, at(other_shares, world.rank()))));
          CHECK(same_bytes(
              all_to_all(world, part, dim, other),
              sum.slice(other, at(balanced_ranges(x.size(other), world.size(), EmptyShares::allow),
                                  world.rank()))));
          CHECK(same_bytes(broadcast(world, x, root), at(trial.inputs, root)));
          if (world.size() == 1) continue;
          const int previous = (world.rank() + world.size() - 1) % world.size();
          auto sending = start_send(world, x, (world.rank() + 1) % world.size());
          CHECK(same_bytes(receive(world, previous), at(trial.inputs, previous)));
          sending.wait();
        }
      });
    }
  }

  TEST_CASE("redistribution sums overlaps and zeroes gaps, for any two layouts") {
    for (const int ranks : {1, 2, 3, 5}) {
      on_ranks(ranks, [](const World& world) {
        Random random(detail::to_size(world.size()));
        for (int trial = 0; trial < 100; ++trial) {
          const Shape shape{random.integer({1, 7}), random.integer({1, 7}), random.integer({1, 4})};
          const Layout from = random_layout(random, shape, world.size());
          const Layout to = random_layout(random, shape, world.size());
          std::vector<double> whole(detail::to_size(shape.count()));
          std::vector<Tensor> inputs;
          for (int rank = 0; rank < world.size(); ++rank) {
            inputs.push_back(random.normal(from.local_shape(rank)));
            const std::vector<double> values = to_values<double>(inputs.back());
            std::size_t next = 0;
            for (const Index element : held_elements(from, rank))
              at(whole, element) += values[next++];
          }
          const std::vector<Index> mine = held_elements(to, world.rank());
          const Tensor want = tabulate(
              to.local_shape(world.rank()), [&](Index i) { return at(whole, at(mine, i)); },
              DType::f64);
          CHECK(compare(redistribute(world, {at(inputs, world.rank()), from, to}), want,
                        {.absolute = 1e-5}));
        }
      });
    }
  }

  TEST_CASE("sums are taken in rank order, wide, and rounded once") {
    on_ranks(9, [](const World& world) {
      const bool first = world.rank() == 0;
      CHECK(to_values<float>(all_reduce(world, filled({}, first ? 256 : 1, DType::bf16)))[0] ==
            264);
      CHECK(to_values<float>(all_reduce(world, filled({9000}, first ? 0x1p24F : 1)))[8999] ==
            0x1p24F);
      const Index large = (Index{1} << 59) + 1;
      CHECK(to_values<Index>(all_reduce(world, from_values(std::vector{large})))[0] == 9 * large);
      CHECK(std::isnan(to_values<float>(
          all_reduce(world, filled({1}, world.rank() == 4 ? NAN : 1), Reduction::max))[0]));
    });
  }

  TEST_CASE("several redistributions can be in flight") {
    on_ranks(3, [](const World& world) {
      const Layout whole({4});
      const std::array first{Move{filled({4}, 1), whole, whole}};
      const std::array second{Move{filled({4}, 2), whole, whole}};
      Pending early(world, first);
      Pending late(world, second);
      CHECK(compare(late.wait()[0], filled({4}, 6)));
      while (!early.test()) std::this_thread::yield();
      CHECK(compare(early.wait()[0], filled({4}, 3)));
    });
  }

  TEST_CASE("a mesh has a communicator per axis") {
    on_ranks(6, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"data", 3}, {"tp", 2}});
      const Tensor me = from_values(std::vector{world.rank()});
      const int pair = world.rank() / 2 * 2;
      const int column = world.rank() % 2;
      CHECK(to_values<int>(all_gather_along_dim(mesh.tp(), me, 0)) == std::vector{pair, pair + 1});
      CHECK(to_values<int>(all_gather_along_dim(mesh.axis("data"), me, 0)) ==
            std::vector{column, column + 2, column + 4});
      CHECK(mesh.replica().size() == 2);
      CHECK(mesh.ring().size() == 1);
      CHECK_FAILS(InvalidArgument, "needs 4 ranks, but there are 6",
                  Mesh(world, MeshShape{{"tp", 4}}));
    });
  }

  TEST_CASE("ranks that disagree are all told what each called") {
    on_ranks(2, [](const World& world) {
      const bool first = world.rank() == 0;
      const Tensor x = filled({8}, 1);
      CHECK_FAILS(MismatchError,
                  "rank 0 called all_reduce of f32 [8] but rank 1 called all_reduce of f32 [9]",
                  all_reduce(world, filled({first ? 8 : 9}, 1)));
      CHECK_FAILS(MismatchError, "all_reduce of bf16 [8]",
                  all_reduce(world, first ? x : filled({8}, 1, DType::bf16)));
      CHECK_FAILS(MismatchError, "rank 0 called all_gather",
                  first ? all_gather_along_dim(world, x, 0) : all_reduce(world, x));
      CHECK_FAILS(MismatchError, "other shares",
                  reduce_scatter_along_dim(world, x, 0, {{0, first ? 3 : 4}, {first ? 3 : 4, 8}}));
      CHECK_FAILS(MismatchError, "Mesh(sp=2)", Mesh(world, MeshShape{{first ? "tp" : "sp", 2}}));
      CHECK(compare(all_reduce(world, x), filled({8}, 2)));
    });
  }
}

}  // namespace tests
