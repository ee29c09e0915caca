#include "tpkit/layers/experts.hpp"

#include "cases.hpp"

namespace bench {
namespace {

// A layer of Qwen3-30B-A3B, with a quarter of its experts.
constexpr Index mixture_width = 2048;
constexpr Index expert_features = 768;
constexpr Index expert_count = 32;
constexpr Index experts_chosen = 8;
constexpr Index mixture_tokens = 1024;
constexpr double mixture_flop =
    6.0 * mixture_tokens * experts_chosen * mixture_width * expert_features;

MlpWeights random_mlp(Random& random, Index features) {
  MlpWeights mlp;
  mlp.gate = Linear{random_weight(random, features, mixture_width, "f32")};
  mlp.up = Linear{random_weight(random, features, mixture_width, "f32")};
  mlp.down = Linear{random_weight(random, mixture_width, features, "f32")};
  return mlp;
}

/// A function that passes the rank's share of `count` tokens through `layer`.
std::function<Tensor()> pass_through(const Mesh<World>& mesh, const auto& layer, Index count) {
  Random random(2);
  const TokenShare tokens = mesh.tokens(count);
  const Tensor x =
      upload(mesh.device(), own_tokens(mesh, uniform(random, {1, count, mixture_width}), tokens));
  return [layer, x, tokens] { return layer.forward(x, tokens); };
}

void time_experts(benchmark::State& state, const World& world) {
  Random random(1);
  ExpertsWeights weights{.router = {random_weight(random, expert_count, mixture_width, "f32")},
                         .chosen = experts_chosen};
  while (std::ssize(weights.experts) < expert_count)
    weights.experts.push_back(random_mlp(random, expert_features));
  const Mesh mesh(world, MeshShape{{"tp", world.size()}});
  const ExpertGroup group(mesh);
  const Experts layer(group, weights);
  {
    const Mesh alone(mesh.alone(), Plan());
    expect(compare(all_tokens(mesh, pass_through(mesh, layer, 9)(), mesh.tokens(9)),
                   pass_through(alone, Experts(ExpertGroup<World>(alone), weights), 9)(),
                   Tolerance::for_type(DType::f32)));
  }
  const std::function<Tensor()> pass = pass_through(mesh, layer, mixture_tokens);
  pass();
  measure(state, world, pass, mixture_flop);
}

/// An MLP with the same arithmetic.
void time_dense_twin(benchmark::State& state, const World& world) {
  Random random(1);
  const Mesh mesh(world, MeshShape{{"tp", world.size()}});
  const std::function<Tensor()> pass = pass_through(
      mesh, Mlp(mesh, random_mlp(random, experts_chosen * expert_features)), mixture_tokens);
  pass();
  measure(state, world, pass, mixture_flop);
}

/// With experts that give back what they get.
void time_dispatch_and_combine(benchmark::State& state, const World& world) {
  Random random(detail::to_size(world.rank()));
  const Index own = mixture_tokens / world.size();
  const Tensor x = upload(world.device(), uniform(random, {own, mixture_width}));
  TopK chosen = top_k(world.device(), uniform(random, {own, expert_count}), experts_chosen);
  chosen.values = softmax(world.device(), chosen.values);
  const auto placement = ExpertPlacement::balanced(expert_count, world.size());
  const auto round_trip = [&] {
    const Dispatched work = dispatch(world, placement, x, chosen);
    return combine(work, work.rows);
  };
  expect(compare(round_trip(), x, Tolerance::for_type(DType::f32)));
  measure(state, world, round_trip);
}

}  // namespace

void add_experts_cases(const World& world) {
  add_case("experts/layer", [=](benchmark::State& state) {
    time_experts(state, world);
  })->Iterations(5);
  add_case("experts/dense", [=](benchmark::State& state) {
    time_dense_twin(state, world);
  })->Iterations(5);
  add_case("dispatch_and_combine",
           [=](benchmark::State& state) { time_dispatch_and_combine(state, world); });
}

}  // namespace bench
