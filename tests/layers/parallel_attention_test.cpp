#include "tpkit/layers/parallel_attention.hpp"

#include "layers/attention_trial.hpp"
#include "support/meshes.hpp"

namespace tests {

TEST_SUITE("ranks") {
  TEST_CASE("parallel_attention gives float64's answer on any mesh, with no layer around it") {
    on_ranks(6, [](const World& world) {
      Random random(5);
      for (int trial = 0; trial < 12; ++trial) {
        const Mesh mesh(world, random_plan(random, world.size()),
                        {.overlap_rows = trial % 2, .exact = trial % 3 == 0});
        const Index count = random.integer({1, 20});
        const Tensor q = random.normal({2, count, 10, 3});
        const Tensor k = random.normal({2, count, 5, 3});
        const Tensor v = random.normal({2, count, 5, 3});
        const Tensor want =
            float64::attention(q, k, v, [](Index, Index query, Index key) { return key <= query; });

        const TokenShare tokens = mesh.tokens(count, TokenOrder::zigzag);
        const HeadShare heads =
            detail::at(mesh.plan().tp_heads(all_heads(10, 5), 3), mesh.tp().rank());
        const auto own = [&](const Tensor& x, Range of_heads) {
          return take_ranges(mesh.device(), x.slice(2, of_heads), 1, tokens.gathered);
        };
        const Tensor got = parallel_attention(
            mesh, attention_route(mesh, heads, 2 * count), own(q, heads.query), own(k, heads.kv()),
            own(v, heads.kv()), tokens, {.mask = {.causal = true}});
        INFO("mesh ", mesh.plan().mesh(), ", ", count, " tokens");
        CHECK(compare(got, own(host_clone(want, DType::f32), heads.query), {.absolute = 1e-5}));
      }
    });
  }
}

TEST_CASE("a route says how keys are reached, and refuses tensors that do not fit it") {
  const Plan ring({{"ring", 2}});
  const auto keys = [](const Plan& plan, bool cached, bool fixed_order) {
    return attention_route(plan, {all_heads(4, 2), 1024, cached, fixed_order}).keys;
  };
  CHECK(keys(Plan(), false, true) == KeyAccess::local);
  CHECK(keys(ring, false, false) == KeyAccess::ring);
  CHECK(keys(ring, false, true) == KeyAccess::gathered);
  CHECK(keys(ring, true, false) == KeyAccess::cached);
  CHECK(keys(ring, true, true) == KeyAccess::cached_by_heads);
  CHECK(attention_route(ring, {all_heads(4, 2), 1024}).portions.size() == 2);

  on_ranks(1, [](const World& world) {
    const Mesh mesh(world, Plan());
    const Tensor x = filled({1, 3, 2, 4}, 1);
    const auto attend = [&](HeadShare heads, bool cached) {
      return parallel_attention(mesh, attention_route(mesh, heads, 3, cached), x, x, x,
                                mesh.tokens(3));
    };
    CHECK_FAILS(InvalidArgument, "k has shape [1, 3, 2, 4], expected [1, 3, 1, 4]",
                attend(all_heads(2, 1), false));
    CHECK_FAILS(InvalidArgument, "for a cache, but none was given", attend(all_heads(2, 2), true));
  });
}

}  // namespace tests
