#include "tpkit/comm/sequence_parallel.hpp"

#include "cases.hpp"

namespace bench {
namespace {

void time_reduce_scatter(benchmark::State& state, const World& world, const Shape& shape, int dim) {
  Random random(1);
  const Tensor x = uniform(random, shape);
  const Range mine =
      detail::at(balanced_ranges(shape[dim], world.size(), EmptyShares::allow), world.rank());
  std::vector<double> sum = to_values<double>(x.slice(dim, mine));
  for (double& value : sum) value *= world.size();
  expect(compare(reduce_scatter_along_dim(world, x, dim),
                 from_values(sum, shape.with(dim, mine.size())), {1e-6}));
  measure(state, world, [&] { reduce_scatter_along_dim(world, x, dim); });
}

void time_all_reduce(benchmark::State& state, const World& world, Index count) {
  const Tensor ones = from_values(std::vector(detail::to_size(count), 1.F));
  expect(
      compare(all_reduce(world, ones),
              from_values(std::vector(detail::to_size(count), static_cast<float>(world.size())))));
  measure(state, world, [&] { all_reduce(world, ones); });
}

void time_seq_to_heads(benchmark::State& state, const World& world, Index tokens) {
  Random random(2);
  const SequenceParallelContext context(world, {tokens, heads, head_dim});
  const Tensor whole = uniform(random, {3, tokens, heads, head_dim});
  const Tensor mine = upload(world.device(), whole.slice(1, context.local_token_range()));
  const auto exchange = [&] {
    return context.seq_to_heads(mine.select(0, 0), mine.select(0, 1), mine.select(0, 2));
  };
  expect(compare(exchange()[2], whole.select(0, 2).slice(1, context.local_head_range())));
  measure(state, world, exchange);
}

}  // namespace

void add_collective_cases(const World& world) {
  for (const auto& [shape, dim] : {std::pair<Shape, int>{{4, 1024, 512}, 0},
                                   {{4, 1024, 512}, 1},
                                   {{4, 1024, 512}, 2},
                                   {{8, 16, 32}, 1}}) {
    add_case(detail::concat("reduce_scatter/", detail::join(shape, "x"), "/dim", dim),
             [=](benchmark::State& state) { time_reduce_scatter(state, world, shape, dim); });
  }
  add_case("all_reduce/1024",
           [=](benchmark::State& state) { time_all_reduce(state, world, 1024); });
  add_case("seq_to_heads/1024",
           [=](benchmark::State& state) { time_seq_to_heads(state, world, 1024); });
}

}  // namespace bench
