#include "tpkit/compiled/models.hpp"
#include "tpkit/planning/cost_model.hpp"

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

constexpr const char* narrow_decoder =
    R"({"model_type": "mistral", "vocab_size": 11, "hidden_size": 24,
    "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 12,
    "num_key_value_heads": 6, "sliding_window": 4})";
constexpr const char* decoder_of_many_heads =
    R"({"model_type": "mistral", "vocab_size": 11, "hidden_size": 50, "intermediate_size": 10,
    "num_hidden_layers": 2, "num_attention_heads": 25, "num_key_value_heads": 25,
    "sliding_window": 4})";
constexpr const char* narrow_wan = R"({"_class_name": "WanTransformer3DModel", "ffn_dim": 10,
    "num_attention_heads": 3, "attention_head_dim": 6, "num_layers": 2, "text_dim": 4,
    "freq_dim": 4})";

/// Runs a model of two blocks, and holds each rank to the messages planned for the second.
void check_messages(const Checkpoint& checkpoint, const Plan& plan, Index tokens,
                    bool exact = false) {
  const Blueprint<World> blueprint = read_model(WeightSource(checkpoint), families<World>());
  const PlanCost cost = estimate(
      outline_of(blueprint.sizes, blueprint.statement, DType::f32, cpu::Device::weight_dtype), plan,
      {.tokens = tokens, .context = 16, .exact = exact});
  on_ranks(plan.mesh().ranks(), [&](const World& world) {
    INFO(blueprint.title, " on ", plan.mesh(), ", ", tokens, " tokens, exact: ", exact);
    const CountingWorld counting{.inner = world, .checks = true};
    std::vector<Index> sent;
    blueprint.build(Mesh<World>(counting, plan, {.exact = exact}), {})
        .forward(blueprint.seeded_inputs(tokens, 1),
                 [&](Index, Index) { sent.push_back(*counting.messages); });
    CHECK(detail::at(cost.ranks, world.rank()).messages_per_block == sent.at(1) - sent.at(0));
  });
}

Checkpoint with_random_weights(const char* json) {
  const Checkpoint bare(TensorMap{}, Config::parse(json, "the config"));
  const Schema schema =
      read_model(WeightSource::shapes(bare), families<World>()).statement.schema();
  return Checkpoint(random_weights(schema, 1), bare.config());
}

}  // namespace

TEST_SUITE("models") {
  TEST_CASE("an estimate has the messages that a block sends") {
    const Checkpoint decoder = with_random_weights(narrow_decoder);
    const Checkpoint wan = with_random_weights(narrow_wan);
    for (const bool exact : {false, true}) {
      for (const Plan& plan :
           {Plan(), Plan({{"tp", 13}}), Plan({{"sp", 13}}), Plan({{"ring", 11}}),
            Plan({{"tp", 2}, {"sp", 2}, {"ring", 2}}, {5, 1, 2, 1, 1, 0, 3, 0})}) {
        for (const Checkpoint& model : {decoder, wan, Checkpoint(fixture("h3_diffusers"))})
          check_messages(model, plan, 9, exact);
      }
      // Long enough for exchanges to go in portions.
      for (const char* mesh : {"tp=2", "ring=2", "sp=2,ring=2"})
        check_messages(decoder, MeshShape::parse(mesh), 1030, exact);
    }
    const Checkpoint many_heads = with_random_weights(decoder_of_many_heads);
    for (const char* mesh : {"ring=2", "sp=2,ring=2"})  // Their portions differ in size.
      check_messages(many_heads, MeshShape::parse(mesh), 1030);
    check_messages(wan, MeshShape{{"tp", 9}}, 1900);      // Its norms' sums are relayed.
    check_messages(decoder, MeshShape{{"tp", 2}}, 8200);  // Its MLP goes in chunks.
  }

  TEST_CASE("an estimate prices the bytes that leave a host at the network's speed") {
    const ModelOutline model = planned_outline(H3Config{}, WeightSource::shapes(), DType::bf16);
    const auto planned = [&](const char* mesh, int ranks_per_host) {
      return estimate(
          model, MeshShape::parse(mesh),
          {.tokens = 1000, .link = 1e10, .ranks_per_host = ranks_per_host, .network = 1e8});
    };
    const double keys = 500 * 2 * 14 * 128 * 2;
    CHECK(planned("tp=4,ring=2", 4).ranks[5].sent_to_other_hosts == keys);
    CHECK(planned("tp=4,ring=2", 4).total.seconds - planned("tp=4,ring=2", 0).total.seconds ==
          doctest::Approx(50 * keys * (1e-8 - 1e-10)));
    CHECK(planned("tp=4,ring=2", 8).total.seconds == planned("tp=4,ring=2", 0).total.seconds);

    const RankCost of_eight = planned("sp=8", 4).ranks[2];
    CHECK(of_eight.sent_to_other_hosts == doctest::Approx(4.0 * 125 * 4 * 7 * 128 * 2));
    const std::vector<RankCost> ring = planned("ring=4", 2).ranks;
    CHECK(ring[2].sent_to_other_hosts == 0);
    CHECK(ring[3].sent_to_other_hosts == ring[3].sent_per_block);
    CHECK(planned("pp=2", 1).total.seconds - planned("pp=2", 2).total.seconds ==
          doctest::Approx(1000 * 5376 * 2 * (1e-8 - 1e-10)));
    CHECK_FAILS(InvalidArgument, "a network speed of 0", estimate(model, {}, {.network = 0}));
  }
}

}  // namespace tests
