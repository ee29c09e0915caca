#include "tpkit/layers/block.hpp"
#include "tpkit/layers/experts.hpp"
#include "tpkit/layers/vocabulary.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

/// A layer of a user's, for either place in a block.
struct Echo {
  Tensor forward(const Tensor& x, const TokenShare& /*tokens*/, const AttentionInputs& /*in*/ = {},
                 KvCache* /*cache*/ = nullptr) const {
    return x;
  }
  Parameters parameters() const { return {}; }
};
static_assert(Mixer<Echo> && FeedForward<Echo>);

}  // namespace

TEST_CASE("a block takes a mixer and a feed-forward layer of a user's own") {
  on_ranks(2, [](const World& world) {
    const Mesh mesh(world, MeshShape{{"tp", 2}});
    const TokenShare tokens = mesh.tokens(2);
    const VocabParallelEmbedding embedding(mesh, filled({5, 4}, 1), DType::f32, "words",
                                           EmbeddingOptions{.scale = 3, .padding_id = 0});
    const Tensor x = embedding.forward(host_zeros({1, 2}, DType::i64), tokens);
    CHECK(first_value(x) == 3);

    const NormWeights norm{.epsilon = 0};
    const TransformerBlock<World, Echo, Echo> block(
        mesh, BlockNorms{.after_attention = norm, .before_mlp = norm}, Echo{}, Echo{});
    CHECK(first_value(block.feed_forward(block.mix(x, tokens), tokens)) == doctest::Approx(5));
  });
}

TEST_CASE("a layer of a user's own can dispatch tokens to experts, and watch a router") {
  CHECK(ExpertPlacement::weighted(3, std::vector{2.0, 1.0}).ranks == std::vector{0, 0, 1});
  on_ranks(2, [](const World& world) {
    const ExpertPlacement placement = ExpertPlacement::balanced(3, world.size());
    const TopK chosen{.values = from_values(std::vector<float>{1, 2}, {1, 2}),
                      .indices = from_values(std::vector<Index>{world.rank(), 2}, {1, 2})};
    const Dispatched<World> work =
        dispatch(world, placement, filled({1, 4}, 1), chosen, DispatchOptions{.exact = true});
    CHECK((work.loads == std::vector<Index>{2, 2} &&
           work.rows_of_experts.at(2).size() == Index{2} * world.rank()));
    CHECK(first_value(combine(work, work.rows)) == 3);

    const Mesh mesh(world, MeshShape{{"tp", 2}});
    const ExpertGroup group(mesh, ExpertOptions{.placement = placement});
    CHECK(place_experts(mesh.plan(), placement.experts(), group.options()).ranks ==
          placement.ranks);
    const FusedExperts fused{.gate_up = filled({3, 2, 4}, 1),
                             .down = filled({3, 4, 1}, 1),
                             .activation = Activation::relu,
                             .name = "experts"};
    const Experts experts(
        group,
        ExpertsWeights{
            .router = Linear{filled({3, 4}, 1)}, .fused = fused, .chosen = 2, .renormalize = true});
    CHECK(experts.own_experts() == experts.placement().experts_of(group.comm().rank()));
    std::vector<Index> choices;
    const RouterObserver observer = [&](const Tensor& /*logits*/, const Tensor& made) {
      choices = to_values<Index>(made);
    };
    CHECK(first_value(experts.forward(filled({1, 1, 4}, 1), mesh.tokens(2), observer)) == 16);
    CHECK(choices == std::vector<Index>{0, 1});
  });
}

}  // namespace tests
