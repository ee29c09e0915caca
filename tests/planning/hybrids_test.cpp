#include "tpkit/planning/cost_model.hpp"

#include "decoder/small_decoders.hpp"
#include "support/counting_world.hpp"

namespace tests {
namespace {

/// Runs a model, and holds each rank to the bytes and messages planned for its blocks.
void check_hybrid_plan(const Checkpoint& weights, const Plan& plan, Index tokens, bool exact,
                       bool large) {
  const DecoderSpec spec = read_decoder(weights, decoder_families());
  const PlanCost cost = estimate(planned_outline(spec, WeightSource::shapes(weights), DType::f32),
                                 plan, {.tokens = tokens, .exact = exact});
  // What a block sends on average, the bytes of the weights, and the peak of a whole pass.
  const auto totals = [&](const World& world, bool checks) {
    const CountingWorld counting{.inner = world, .checks = checks};
    const Mesh<World> mesh(counting, plan, {.exact = exact});
    const Decoder model(mesh, weights, spec);
    const Index held = counting.own.memory_stats().in_use;
    const TokenShare share = model.token_share(tokens);
    const Tensor x = Random(1).normal({1, total_length(share.own), spec.hidden});
    SharedKeys keys[2];
    const Index before = checks ? *counting.messages : *counting.sent;
    for (const auto& [number, block] : model.blocks()) {
      SublayerInputs inputs{.tokens = share};
      inputs.attention.shared_keys = spec.per_layer.width > 0 ? &keys[number % 2] : nullptr;
      inputs.per_layer_input = x.slice(2, {0, spec.per_layer.width});
      block.forward(x, inputs);
    }
    const Index sent = (checks ? *counting.messages : *counting.sent) - before;
    if (large) model.forward({host_zeros({1, tokens}, DType::i64)});
    return std::array{detail::ceil_div(sent, spec.layers), held,
                      counting.own.memory_stats().peak_in_use};
  };
  on_ranks(plan.mesh().ranks(), [&](const World& world) {
    INFO(spec.layers, " blocks on ", plan.mesh(), ", ", tokens, " tokens, exact: ", exact);
    const RankCost& want = detail::at(cost.ranks, world.rank());
    const auto [bytes, held, peak] = totals(world, false);
    CHECK(want.sent_per_block == bytes);
    if (!large) return void(CHECK(want.messages_per_block == totals(world, true)[0]));
    const auto ratio = [](Index a, Index b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    CHECK(ratio(want.weight_bytes, held) == doctest::Approx(1).epsilon(0.075));
    CHECK(ratio(want.weight_bytes + want.activation_bytes, peak) ==
          doctest::Approx(1).epsilon(0.075));
  });
}

}  // namespace

TEST_SUITE("models") {
  TEST_CASE("an estimate has the bytes and messages of delta nets, latents and shared keys") {
    for (const char* family : {with_a_delta_net, with_latents, with_shared_keys}) {
      INFO(std::string(family));
      const Checkpoint weights = small_decoder(family);
      for (const bool exact : {false, true}) {
        for (const Plan& plan :
             {Plan({{"tp", 5}}), Plan({{"sp", 3}}), Plan({{"ring", 7}}),
              Plan({{"tp", 2}, {"sp", 2}, {"ring", 2}}, {5, 1, 2, 1, 1, 0, 3, 0})})
          check_hybrid_plan(weights, plan, 23, exact, false);
      }
    }
  }

  TEST_CASE("an estimate has the memory of delta nets, latents and shared keys") {
    const std::string wide = R"(, "hidden_size": 192, "intermediate_size": 256, "head_dim": 32, )";
    for (
        const std::string& family :
        {with_a_delta_net + wide + R"("linear_key_head_dim": 64, "linear_value_head_dim": 64)",
         with_latents + wide +
             R"("q_lora_rank": 96, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32)",
         with_shared_keys + wide + R"("global_head_dim": 64, "hidden_size_per_layer_input": 32)"}) {
      INFO(family);
      const Checkpoint weights = small_decoder(family);
      for (const char* mesh : {"tp=1", "tp=2", "sp=2", "ring=2"})
        check_hybrid_plan(weights, MeshShape::parse(mesh), 2001, false, true);
    }
  }
}

}  // namespace tests
