#include "support/training.hpp"

namespace tests {
namespace {

/// Serves as a mixer and as a feed-forward part.
struct Doubler {
  Tensor forward(const Tensor& x, const TokenShare& /*tokens*/,
                 const AttentionInputs& /*inputs*/ = {}, KvCache* /*cache*/ = nullptr) const {
    return add(device, x, x);
  }
  static Parameters parameters() { return {}; }

  cpu::Device device;
};

}  // namespace

TEST_SUITE("model") {
  TEST_CASE("a block takes any mixer and feed-forward part, and norms on either side") {
    on_ranks(1, [](const World& world) {
      const Mesh mesh(world, Plan());
      const Doubler twice{mesh.device()};
      const BlockNorms norms{.after_mlp = NormWeights{.weight = filled({2}, 5), .epsilon = 0}};
      const TransformerBlock block(mesh, norms, twice, twice);
      // (1, -1) becomes (3, -3), and the norm then makes (5, -5) of (6, -6).
      CHECK(compare(block.forward(floats({1, -1}, {1, 1, 2}), mesh.tokens(1)),
                    floats({8, -8}, {1, 1, 2}), near_float64));
      CHECK(block.parameters().size() == 1);
    });
  }

  TEST_CASE("a fused linear gives q, k and v in either order, also for grouped heads") {
    const Checkpoint file(TensorMap{{"qkv.weight", tabulate({8, 1}, [](Index i) { return i; })},
                                    {"out.weight", filled({1, 4}, 0)}});
    AttentionSpec spec{.heads = 4, .kv_heads = 2, .head_dim = 1};
    spec.qkv = {"qkv"};
    spec.out = "out";
    const auto rows = [&](LinearPart AttentionWeights::* part) {
      const LinearPart held = spec.weights(WeightSource(file), 1).*part;
      return to_values<int>(held.select({0, held.out_features()}).weight.codes);
    };
    CHECK(rows(&AttentionWeights::k) == std::vector{4, 5});
    spec.order = QkvOrder::interleaved;
    CHECK(rows(&AttentionWeights::q) == std::vector{0, 1, 4, 5});
    CHECK(rows(&AttentionWeights::k) == std::vector{2, 6});
    CHECK(rows(&AttentionWeights::v) == std::vector{3, 7});
  }

  TEST_CASE("a source of shapes states what a checkpoint's does, with no weights") {
    const Checkpoint stored(fixture("families/gemma3"));
    const auto outline = [](const WeightSource& source) {
      const Blueprint<World> model = read_model(source, families<World>());
      return outline_of(model.sizes, model.statement, DType::bf16, cpu::Device::weight_dtype);
    };
    const ModelOutline read = outline(WeightSource(stored));
    const ModelOutline planned =
        outline(WeightSource::shapes(Checkpoint(TensorMap{}, stored.config())));
    for (const ModelOutline& model : {read, planned}) {
      CHECK(model.pieces.at(0).per_token_id == 2 * 20);
      CHECK(model.pieces.at(1).per_head == 2 * 2 * 6 * 20);
      CHECK(model.pieces.at(1).per_feature == 2 * 3 * 20);
      CHECK(model.pieces.at(1).whole == 4 * (4 * 20 + 2 * 6));
    }
  }

  TEST_CASE("a hint that the family does not follow is refused") {
    const Checkpoint stored(fixture("families/qwen3"), {.hints = {{"qkv-order", "stacked"}}});
    CHECK_FAILS(InvalidArgument, "qkv-order means nothing to a model of the family qwen3",
                read_model(WeightSource(stored), families<World>()));
  }
}

}  // namespace tests
