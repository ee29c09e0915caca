#include <cmath>

#include "tpkit/compiled/layers.hpp"

#include "support/support.hpp"

namespace tests {

TEST_SUITE("ranks") {
  TEST_CASE("a long sequence passes through an MLP in chunks, with float64's answer") {
    constexpr Index width = 3;
    constexpr Index features = 5;
    constexpr Index count = 25013;
    Random random(1);
    const Tensor x = random.normal({2, count, width});
    const Tensor up = random.normal({features, width});
    const Tensor down = random.normal({width, features});
    const std::vector<double> rows = to_values<double>(x);
    const std::vector<double> ups = to_values<double>(up);
    const std::vector<double> downs = to_values<double>(down);
    const Tensor expected = tabulate(x.shape(), [&](Index element) {
      double total = 0;
      for (Index f = 0; f < features; ++f) {
        double inner = 0;
        for (Index i = 0; i < width; ++i)
          inner += detail::at(rows, element / width * width + i) * detail::at(ups, f * width + i);
        total += inner / (1 + std::exp(-inner)) * detail::at(downs, element % width * features + f);
      }
      return total;
    });

    for (const Plan& plan :
         {Plan(), Plan({{"tp", 3}}, {3, 0, 1}), Plan(MeshShape{{"tp", 2}, {"ring", 2}})}) {
      on_ranks(plan.mesh().ranks(), [&](const World& world) {
        INFO("mesh ", plan.mesh());
        const Mesh mesh(world, plan);
        const TokenShare tokens = mesh.tokens(count, TokenOrder::zigzag);
        CHECK(detail::mlp_chunks(total_length(tokens.gathered), mesh.tp().size()) > 1);
        const Mlp mlp(mesh, {.up = Linear{up}, .down = Linear{down}});
        const Tensor got = mlp.forward(own_tokens(mesh, x, tokens), tokens);
        CHECK(compare(all_tokens(mesh, got, tokens), expected, near_float64));
      });
    }
  }

  TEST_CASE("chunks leave the scales of quantised inputs as they are uncut, on a tape") {
    constexpr Index count = 9001;
    Random random(2);
    const Tensor x = random.normal({1, count, 4});
    const auto quantised = [&](const Shape& shape, bool by_token) {
      const Tensor codes = host_clone(random.normal(shape), DType::e4m3);
      Linear layer{by_token
                       ? Matrix::block_scaled(codes, {filled({shape[0], 1}, 0.5F), 1, shape[1]})
                       : Matrix::fp8(codes, GlobalScale::of(1))};
      layer.quantize_input();
      return layer;
    };
    for (const bool by_token : {true, false}) {
      const MlpWeights weights{.up = quantised({6, 4}, by_token),
                               .down = quantised({4, 6}, by_token)};
      on_ranks(2, [&](const World& world) {
        const Mesh mesh(world, MeshShape{{"tp", 2}});
        const TokenShare tokens = mesh.tokens(count);
        const Mlp mlp(mesh, weights);
        const Tensor own = own_tokens(mesh, x, tokens);
        const Tape tape(world.device());
        CHECK(same_bytes(mlp.forward(own, tokens), mlp.forward(tape.constant(own), tokens)));
      });
    }
  }
}

}  // namespace tests
