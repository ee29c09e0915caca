#include <numeric>

#include "tpkit/cpu/run.hpp"
#include "tpkit/layers/experts.hpp"

#include "support/counting_world.hpp"
#include "support/float64.hpp"

namespace tests {
namespace {

using detail::at;

/// The same tokens and choices on every rank, each of which takes some of the tokens.
struct RoutedTokens {
  static constexpr Index width = 5;

  RoutedTokens(const World& world, std::uint64_t seed, Index count, Index experts, Index slots) {
    Random random(seed);
    x = random.normal({count, width});
    weights = random.normal({count, slots});
    choices = random.integers({count, slots}, {0, experts});
    placement = {to_values<int>(random.integers({experts}, {0, world.size()}))};
    std::vector<double> shares = to_values<double>(random.integers({world.size()}, {0, 3}));
    shares.back() += 1;
    own = at(weighted_ranges(count, shares), world.rank());
  }

  Tensor mine(const Tensor& whole) const { return host_clone(whole.slice(0, own), whole.dtype()); }

  Tensor x;
  Tensor weights;
  Tensor choices;
  ExpertPlacement placement;
  Range own;
};

/// Expert e multiplies by e + 1. It checks the rows, the result and both gradients.
void check_round_trip(const World& world, const RoutedTokens& all, bool exact) {
  const Index slots = all.choices.size(1);
  const Index width = all.x.size(1);
  const std::vector<Index> choices = to_values<Index>(all.choices);
  const std::vector<double> x = to_values<double>(all.x);
  const std::vector<double> weights = to_values<double>(all.weights);
  const Tape tape(world.device());
  const Tensor watched_x = tape.watch(all.mine(all.x));
  const Tensor watched_weights = tape.watch(all.mine(all.weights));
  const Dispatched work =
      dispatch(world, all.placement, watched_x, {watched_weights, all.mine(all.choices)}, {exact});

  std::vector<Index> loads(detail::to_size(world.size()));
  Tensors results{host_tensor({0, width})};
  for (Index expert = 0; expert < all.placement.experts(); ++expert) {
    const int rank = at(all.placement.ranks, expert);
    at(loads, rank) += std::ranges::count(choices, expert);
    std::vector<Index> tokens;
    for (Index choice = 0; rank == world.rank() && choice < std::ssize(choices); ++choice) {
      if (at(choices, choice) == expert) tokens.push_back(choice / slots);
    }
    const Tensor rows = work.rows.slice(0, at(work.rows_of_experts, expert));
    CHECK(same_bytes(rows, take_rows(world.device(), all.x, from_values(tokens))));
    if (!tokens.empty())
      results.push_back(detail::times(world.device(), rows, static_cast<float>(expert + 1)));
  }
  CHECK(work.loads == loads);

  const auto gain_of = [&](Index token) {
    double gain = 0;
    for (Index choice = token * slots; choice < (token + 1) * slots; ++choice)
      gain += at(weights, choice) * static_cast<double>(at(choices, choice) + 1);
    return gain;
  };
  const Tensor scaled =
      tabulate(all.x.shape(), [&](Index i) { return at(x, i) * gain_of(i / width); });
  const Tensor y = combine(work, concatenate(world.device(), results, 0));
  CHECK(compare(y, all.mine(scaled), near_float64));

  tape.backward({y}, {all.mine(all.x)});
  const Tensor d_weights = tabulate(all.weights.shape(), [&](Index choice) {
    const auto row = x.begin() + choice / slots * width;
    return std::inner_product(row, row + width, row, 0.0) *
           static_cast<double>(at(choices, choice) + 1);
  });
  CHECK(compare(tape.gradient(watched_x), all.mine(scaled), near_float64));
  CHECK(compare(tape.gradient(watched_weights), all.mine(d_weights), near_float64));
}

ExpertsWeights random_mixture(Index experts, Index chosen, Index width, Index features) {
  Random random(3);
  const auto weight = [&](Index outputs, Index inputs) {
    return Linear{random.normal({outputs, inputs}, 0.4)};
  };
  ExpertsWeights weights{.router = weight(experts, width), .chosen = chosen};
  for (Index expert = 0; expert < experts; ++expert) {
    MlpWeights& mlp = weights.experts.emplace_back();
    mlp.gate = weight(features, width);
    mlp.up = weight(features, width);
    mlp.down = weight(width, features);
  }
  return weights;
}

/// Every expert on every token, of which each token then keeps its own.
Tensor mixture_in_float64(const ExpertsWeights& weights, const Tensor& x) {
  const auto through = [](const Linear& layer, const Tensor& rows) {
    return float64::linear(rows, layer.weight.codes, layer.bias);
  };
  std::vector<std::vector<double>> results;
  for (const MlpWeights& mlp : weights.experts) {
    results.push_back(to_values<double>(through(
        mlp.down, float64::swiglu(through(mlp.gate.whole(), x), through(mlp.up.whole(), x)))));
  }
  const std::vector<double> logits = to_values<double>(through(weights.router, x));
  const Index experts = std::ssize(results);
  return tabulate(x.shape(), [&](Index i) {
    const auto row = logits.begin() + i / x.size(-1) * experts;
    double sum = 0;
    double total = 0;
    for (Index e = 0; e < experts; ++e) {
      const bool chosen = std::count_if(row, row + experts, [&](double other) {
                            return other > row[e];
                          }) < weights.chosen;
      if (chosen) sum += std::exp(row[e]) * at(at(results, e), i);
      if (chosen || !weights.renormalize) total += std::exp(row[e]);
    }
    return sum / total;
  });
}

Tensor through_experts(const Mesh<World>& mesh, const Experts<World>& layer, const Tensor& x) {
  const TokenShare tokens = mesh.tokens(x.size(1));
  return all_tokens(mesh, layer.forward(own_tokens(mesh, x, tokens), tokens), tokens);
}

/// Counts what a layer asks of its device.
struct WatchedDevice : cpu::Device {
  Tensor download(const Tensor& tensor) const {
    ++*downloads;
    return cpu::Device::download(tensor);
  }
  void matmul(const MatmulProblem& problem) const {
    *products += std::ssize(problem.outputs);
    cpu::Device::matmul(problem);
  }

  std::shared_ptr<Index> downloads = std::make_shared<Index>();
  std::shared_ptr<Index> products = std::make_shared<Index>();
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("tokens reach their experts in order and come back, with any placement and shares") {
    for (const int ranks : {1, 2, 3, 5, 8}) {
      on_ranks(ranks, [](const World& world) {
        std::uint64_t seed = 0;
        for (const Index tokens : {0, 1, 9, 300}) {
          for (const auto& [experts, slots] : {std::pair<Index, Index>{1, 1}, {3, 2}, {37, 4}}) {
            INFO(world.size(), " ranks, ", tokens, " tokens, seed ", seed);
            const RoutedTokens all(world, ++seed, tokens, experts, slots);
            check_round_trip(world, all, false);
            check_round_trip(world, all, true);
          }
        }
      });
    }
  }

  TEST_CASE("all tokens may choose one expert, forward and backward") {
    on_ranks(4, [](const World& world) {
      RoutedTokens all(world, 1, 70, 6, 1);
      all.choices = filled({70, 1}, 4, DType::i64);
      check_round_trip(world, all, false);
      check_round_trip(world, all, true);
    });
  }

  TEST_CASE("a token goes to a rank once, however many of its experts are there") {
    on_ranks(2, [](const World& world) {
      const CountingWorld counting{world};
      const TopK chosen{
          filled({10, 3}, 1),
          tabulate(
              {10, 3}, [&](Index i) { return i % 3 + (world.rank() == 0 ? 3 : 0); }, DType::i64)};
      const Dispatched work =
          dispatch(World(counting), ExpertPlacement::balanced(6, 2), filled({10, 1000}, 1), chosen);
      CHECK(work.rows.shape() == Shape{30, 1000});
      CHECK(*counting.sent == (6 + 2 + 2) * 8 + 10 * (4000 + 3 * 12));
      *counting.sent = 0;
      CHECK(compare(combine(work, work.rows), filled({10, 1000}, 3)));
      CHECK(*counting.sent == 10 * 4000);
    });
  }

  TEST_CASE("all ranks refuse a choice that is no expert, and placements that differ") {
    on_ranks(3, [](const World& world) {
      const auto send = [&](const ExpertPlacement& placement, float choice) {
        return dispatch(
            world, placement, filled({2, 4}, 0),
            {filled({2, 1}, 1), filled({2, 1}, world.rank() == 1 ? choice : 0, DType::i64)});
      };
      for (const float choice : {-1.F, 2.F}) {
        CHECK_FAILS(InvalidArgument, "2 of the 2 choices on rank 1 are not among the 2 experts",
                    send({{0, 1}}, choice));
      }
      CHECK_FAILS(InvalidArgument, "expert 1 is placed on rank 3", send({{0, 3}}, 0));
      CHECK_FAILS(MismatchError, "rank 0 and rank 2 called dispatch with different placements",
                  send({{0, world.rank() / 2}}, 0));
    });
  }

  TEST_CASE("a mixture matches float64 over any axes, and a rank holds only its own experts") {
    ExpertsWeights weights = random_mixture(5, 3, 6, 7);
    for (MlpWeights& mlp : weights.experts) mlp.down.bias = filled({6}, 0.25);
    const Tensor x = Random(4).normal({2, 9, 6});
    for (const bool renormalize : {false, true}) {
      weights.renormalize = renormalize;
      const Tensor want = mixture_in_float64(weights, x);
      on_ranks(8, [&](const World& world) {
        const Mesh mesh(world,
                        Plan(MeshShape::parse("tp=2,sp=2,ring=2"), {3, 1, 1, 1, 2, 1, 1, 1}));
        for (const auto& axes : std::vector<std::vector<std::string>>{
                 {}, {"dp"}, {"ring", "tp"}, {"sp", "ring"}, {"tp", "sp", "ring"}}) {
          const ExpertGroup group(mesh, {.over = axes});
          const Experts layer(group, weights);
          CHECK(compare(through_experts(mesh, layer, x), want, near_float64));
          Index held = 0;
          for (const Parameter& parameter : layer.parameters()) held += parameter.value().count();
          CHECK(held == Index{5} * 6 + total_length(layer.own_experts()) * (3 * 6 * 7 + 6));
        }
      });
    }
  }
}

TEST_CASE("experts follow the shares of their ranks, and a placement must fit") {
  const Plan plan(MeshShape::parse("tp=2,sp=2"), {3, 1, 3, 1});
  CHECK(place_experts(plan, 4).ranks == std::vector{0, 0, 0, 1});
  CHECK(place_experts(plan, 8, {.over = {"sp", "tp"}}).ranks ==
        std::vector{0, 0, 0, 1, 2, 2, 2, 3});
  CHECK(ExpertPlacement::balanced(2, 3).ranks == std::vector{0, 1});
  CHECK_FAILS(InvalidArgument, "but not over fsdp", place_experts(plan, 4, {.over = {"fsdp"}}));
  CHECK_FAILS(InvalidArgument, "sp is given twice", place_experts(plan, 4, {.over = {"sp", "sp"}}));
  CHECK_FAILS(InvalidArgument, "the ranks of 2 experts, but a layer has 4",
              place_experts(plan, 4, {.placement = ExpertPlacement{{0, 1}}}));
}

TEST_CASE("one token waits for the device once, and multiplies only by its chosen experts") {
  const ExpertsWeights weights = random_mixture(9, 2, 6, 7);
  const Tensor x = Random(5).normal({1, 1, 6});
  const std::vector<WatchedDevice> devices(2);
  run_threads(devices, [&](const auto& world) {
    const Mesh mesh(world, MeshShape{{"tp", 2}});
    const TokenShare tokens = mesh.tokens(1);
    const ExpertGroup group(mesh);
    Experts(group, weights).forward(own_tokens(mesh, x, tokens), tokens);
    CHECK(*world.device().downloads == 1);
  });
  CHECK(*devices[0].products + *devices[1].products == 2 + 2 * 3);  // Each rank has the router.
}

}  // namespace tests
