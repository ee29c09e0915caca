#include "tpkit/compiled/models.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/planning/cost_model.hpp"

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

Checkpoint planned_llama() {
  return seeded_llama(R"({"vocab_size": 601, "hidden_size": 192, "intermediate_size": 656,
      "num_hidden_layers": 5, "num_attention_heads": 6, "num_key_value_heads": 2})");
}

Checkpoint planned_h3() {
  const H3Config config{.hidden = 160,
                        .heads = 7,
                        .head_dim = 32,
                        .ffn = 432,
                        .layers = 5,
                        .refiner_layers = 1,
                        .text_width = 64,
                        .time_frequencies = 32,
                        .time_hidden = 64,
                        .time_width = 48};
  return Checkpoint(random_weights(config.schema(), 1),
                    Config::parse(R"({"rope_freq_dim": 4})", "the config"));
}

const DecoderSpec& config_of(const Decoder<World>& model) { return model.spec(); }
const H3Config& config_of(const H3<World>& model) { return model.config(); }

DecoderInputs planned_inputs(const DecoderSpec& spec, Index tokens) {
  return {Random(1).integers({1, tokens}, {0, spec.vocabulary})};
}

H3Inputs planned_inputs(const H3Config& config, Index tokens) {
  return H3Inputs::random(config, tokens, 1);
}

RankShare share_of(const DecoderBlock<World>& block) {
  RankShare share;
  block.mixer().describe(share);
  block.feed_forward().describe(share);
  return share;
}

RankShare share_of(const TransformerBlock<World>& block) {
  return {.heads = block.attention().heads(), .features = block.mlp().features()};
}

double relative_error(Index estimated, Index measured) {
  return std::abs(static_cast<double>(estimated) / static_cast<double>(measured) - 1);
}

/// Runs the model, and holds each rank to its estimate. Memory is only compared if `large`: in a
/// tiny model it is mostly the device's scratch.
template <class Model>
void check_estimate(const Checkpoint& checkpoint, const Plan& plan, Index tokens, DType dtype,
                    bool large = true, bool exact = false) {
  on_ranks(plan.mesh().ranks(), [&](const World& world) {
    INFO("mesh ", plan.mesh(), ", ", tokens, " tokens in ", dtype);
    const CountingWorld counting{world};
    const Model model(Mesh<World>(counting, plan, {.exact = exact}), checkpoint, {.dtype = dtype});
    const Index weights = counting.own.memory_stats().in_use;
    std::vector<Index> after_blocks;
    model.forward(planned_inputs(config_of(model), tokens),
                  [&](Index, Index) { after_blocks.push_back(*counting.sent); });

    const ModelOutline outline =
        planned_outline(config_of(model), WeightSource::shapes(checkpoint), dtype);
    const RankCost want =
        detail::at(estimate(outline, plan, {.tokens = tokens, .exact = exact}).ranks, world.rank());
    CHECK(want.tokens == total_length(model.token_share(tokens).own));
    CHECK(want.blocks.size() == std::ssize(model.blocks()));
    for (const auto& [index, block] : model.blocks()) {
      CHECK(want.blocks.contains(index));
      CHECK(want.heads == share_of(block).heads);
      CHECK(want.features == share_of(block).features);
    }
    if (plan.mesh().size("pp") <= 2) CHECK(after_blocks.size() >= 2);
    for (std::size_t i = 1; i < after_blocks.size(); ++i) {
      CHECK(want.sent_per_block == after_blocks[i] - after_blocks[i - 1]);
    }
    if (!large) return;
    const Index peak = counting.own.memory_stats().peak_in_use;
    CHECK(relative_error(want.weight_bytes, weights) < 0.15);
    CHECK(relative_error(want.weight_bytes + want.activation_bytes, peak) < 0.15);
  });
}

/// A small H3 in bf16 with the released one's proportions, unless `ffn` is far larger.
Checkpoint clip_model(Index hidden, Index ffn, Index layers) {
  const H3Config config{.hidden = hidden,
                        .heads = hidden / 24,
                        .head_dim = 32,
                        .ffn = ffn,
                        .layers = layers,
                        .text_width = 64,
                        .time_frequencies = 32,
                        .time_hidden = 64,
                        .time_width = hidden / 2};
  TensorMap weights = random_weights(config.schema(), 1);
  for (auto& [name, tensor] : weights) tensor = host_clone(tensor, DType::bf16);
  return Checkpoint(weights, Config::parse(R"({"rope_freq_dim": 4})", "the config"));
}

/// Plans for `dense` with its blocks stored as `weights`, samples from `actual`, and holds each
/// rank to its estimate: to 10%, or on a mesh to the 15% of `check_estimate`. Returns the first
/// rank's peak.
Index check_clip_estimate(const Checkpoint& dense, DType weights, const Checkpoint& actual,
                          const ClipSize& size, Offload offload, const Plan& plan = {}) {
  constexpr Index prompt = 40;
  const auto blueprint = read_model(WeightSource::shapes(dense), families<World>());
  const ModelOutline outline =
      outline_of(blueprint.sizes, with_bulk_weights(blueprint.statement, weights), DType::bf16,
                 cpu::Device::weight_dtype);
  const PlanCost cost = estimate(outline, plan,
                                 {.tokens = H3Clip(size, prompt).tokens(),
                                  .steps = 20,
                                  .offload = offload == Offload::blocks});
  Index first_peak = 0;
  on_ranks(plan.mesh().ranks(), [&](const World& world) {
    const CountingWorld counting{world};
    const Mesh<World> mesh(counting, plan);
    const H3 model(mesh, actual, {.dtype = DType::bf16, .offload = offload});
    const Denoiser denoiser =
        model.denoiser({{"prompt_embeds", Random(1).normal({1, prompt, 64})}}, {size, 20});
    // The second step is the first that holds latents beside the noise.
    denoise(mesh.world(), denoiser, [](Index done, Index) { return done < 2; });
    const RankCost& want = detail::at(cost.ranks, world.rank());
    const Index peak = counting.own.memory_stats().peak_in_use;
    INFO("mesh ", plan.mesh(), ", weights ", weights, ": ", want.weight_bytes, " + ",
         want.modulation_bytes, " + ", want.activation_bytes, " bytes planned, ", peak,
         " measured");
    CHECK(relative_error(want.weight_bytes + want.modulation_bytes + want.activation_bytes, peak) <
          0.1);
    if (world.rank() == 0) first_peak = peak;
  });
  return first_peak;
}

ModelOutline released_h3() {
  return planned_outline(H3Config{}, WeightSource::shapes(), DType::bf16);
}

}  // namespace

TEST_SUITE("models") {
  TEST_CASE("an estimate has the bytes that a block sends, and the memory within 15%") {
    const Checkpoint llama = planned_llama();
    const Checkpoint h3 = planned_h3();
    DType dtype = DType::f32;
    for (const char* mesh : {"tp=1", "tp=4", "sp=3", "ring=3", "pp=2", "tp=2,sp=2", "tp=2,pp=2",
                             "sp=2,ring=2", "tp=2,ring=4"}) {
      check_estimate<Decoder<World>>(llama, MeshShape::parse(mesh), 1501, dtype);
      dtype = dtype == DType::f32 ? DType::bf16 : DType::f32;
      check_estimate<H3<World>>(h3, MeshShape::parse(mesh), 1501, dtype);
    }
  }

  TEST_CASE("an estimate for an exact mesh has its traffic and memory") {
    const Checkpoint llama = planned_llama();
    const Checkpoint h3 = planned_h3();
    for (const char* mesh : {"tp=3", "ring=3", "tp=2,sp=2,ring=2"}) {
      check_estimate<Decoder<World>>(llama, MeshShape::parse(mesh), 1501, DType::bf16, true, true);
      check_estimate<H3<World>>(h3, MeshShape::parse(mesh), 1501, DType::f32, true, true);
    }
    check_estimate<Decoder<World>>(llama, Plan({{"tp", 4}, {"ring", 2}}, {5, 1, 2, 0, 1, 1, 3, 0}),
                                   23, DType::f32, false, true);
  }

  TEST_CASE("an estimate for an exact mesh has a decoder's traffic in training") {
    const Tensor ids = Random(1).integers({1, 203}, {0, 50});
    const auto with_blocks = [](int count) {
      return seeded_llama(
          detail::concat(R"({"vocab_size": 50, "hidden_size": 192, "intermediate_size": 656,
          "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": )",
                         count, '}')
              .c_str());
    };
    on_meshes({"tp=2", "tp=3", "sp=4", "ring=3", "tp=2,sp=2,ring=2", "tp=5,ring=2"},
              [&](const Mesh<World>& mesh) {
                for (const DType dtype : {DType::f32, DType::bf16}) {
                  const auto sent = [&](const Checkpoint& weights) {
                    const CountingWorld counting{mesh.world()};
                    const Decoder<World> model({counting, mesh.plan(), {.exact = true}}, weights,
                                               {.dtype = dtype});
                    const Index before = *counting.sent;
                    model.backward({ids}, ids);
                    return *counting.sent - before;
                  };
                  const Checkpoint two = with_blocks(2);
                  const ModelOutline outline =
                      planned_outline(llama_spec(two.config()), WeightSource::shapes(two), dtype);
                  const PlanCost cost =
                      estimate(outline, mesh.plan(), {.tokens = ids.size(1), .exact = true});
                  const Index planned =
                      detail::at(cost.ranks, mesh.world().rank()).sent_in_training.value_or(0);
                  CHECK(relative_error(planned, sent(two) - sent(with_blocks(1))) < 0.01);
                }
              });
  }

  TEST_CASE("an estimate follows from any family's statement of its weights") {
    for (const char* json :
         {R"({"_class_name": "WanTransformer3DModel", "num_attention_heads": 5, "ffn_dim": 400,
              "attention_head_dim": 32, "num_layers": 3, "text_dim": 40, "freq_dim": 16})",
          R"({"model_type": "gemma3_text", "vocab_size": 601, "hidden_size": 192, "head_dim": 48,
              "intermediate_size": 656, "num_hidden_layers": 3, "sliding_window": 4000})"}) {
      const Checkpoint bare(TensorMap{}, Config::parse(json, "the config"));
      const Schema schema =
          read_model(WeightSource::shapes(bare), families<World>()).statement.schema();
      const Blueprint<World> blueprint = read_model(
          WeightSource(Checkpoint(random_weights(schema, 1), bare.config())), families<World>());
      const ModelOutline outline =
          outline_of(blueprint.sizes, blueprint.statement, DType::f32, cpu::Device::weight_dtype);
      for (const std::string mesh : {"tp=3", "tp=2,sp=2", "ring=2", "tp=2"}) {
        const Plan plan(MeshShape::parse(mesh));
        const bool exact = mesh == "tp=2";
        // A product over whole rows has more scratch, which a plan leaves out.
        const Index tokens = exact ? 1801 : 901;
        on_ranks(plan.mesh().ranks(), [&](const World& world) {
          INFO(blueprint.title, " on ", plan.mesh());
          const RankCost want = detail::at(
              estimate(outline, plan, {.tokens = tokens, .context = 16, .exact = exact}).ranks,
              world.rank());
          const CountingWorld counting{world};
          const AnyModel<World> model =
              blueprint.build(Mesh<World>(counting, plan, {.exact = exact}), {});
          CHECK(relative_error(want.weight_bytes, counting.own.memory_stats().in_use) < 0.15);
          std::vector<Index> sent;
          model.forward(blueprint.seeded_inputs(tokens, 1),
                        [&](Index, Index) { sent.push_back(*counting.sent); });
          CHECK(want.sent_per_block == sent.at(2) - sent.at(1));
          CHECK(want.heads == model.share(tokens).heads);
          CHECK(relative_error(want.weight_bytes + want.activation_bytes,
                               counting.own.memory_stats().peak_in_use) < 0.15);
        });
      }
    }
  }

  TEST_CASE("an estimate follows quantised weights") {
    const TemporaryFolder folder;
    for (const WeightFormat format : {WeightFormat::nvfp4, WeightFormat::fp8}) {
      const Path path = folder / detail::concat(static_cast<int>(format), ".safetensors");
      convert(cpu::Device(), planned_llama(), path, {.to = format, .dialect = Dialect::comfy});
      check_estimate<Decoder<World>>(Checkpoint(path, {.activations = ActivationPrecision::full}),
                                     MeshShape{{"tp", 3}}, 1501, DType::f32);
    }
  }

  TEST_CASE("a clip's estimate has the memory within 10%, in bf16, in NVFP4 and offloaded") {
    const Checkpoint dense = clip_model(384, 1024, 6);
    const TemporaryFolder folder;
    convert(cpu::Device(), dense, folder / "packed.safetensors", {.to = WeightFormat::nvfp4});
    const Checkpoint packed(folder / "packed.safetensors");
    const ClipSize size{256, 192, 56};
    const Index whole = check_clip_estimate(dense, DType::bf16, dense, size, Offload::used_once);
    CHECK(check_clip_estimate(dense, DType::u8, packed, size, Offload::used_once) < whole * 2 / 3);
    CHECK(check_clip_estimate(dense, DType::bf16, dense, size, Offload::blocks) < whole * 2 / 3);
    check_clip_estimate(dense, DType::bf16, dense, size, Offload::used_once,
                        MeshShape{{"tp", 2}, {"pp", 2}});
  }

  TEST_CASE("the MLP's activations of a long clip never exist at once") {
    constexpr Index ffn = 1024;
    const Checkpoint model = clip_model(24, ffn, 1);
    const ClipSize size{512, 512, 124};
    // The gate's, the up projection's and their product. Each of three chunks has a third.
    const Index at_once = 3 * H3Clip(size, 0).tokens() * ffn * size_of(DType::bf16);
    CHECK(check_clip_estimate(model, DType::bf16, model, size, Offload::used_once) <
          at_once * 2 / 3);
  }

  TEST_CASE("an estimate has the bytes sent with empty and unequal shares") {
    const Checkpoint llama = planned_llama();
    const Checkpoint h3 = planned_h3();
    for (const Plan& plan :
         {Plan(MeshShape{{"tp", 8}}), Plan(MeshShape{{"sp", 8}}), Plan(MeshShape{{"pp", 7}}),
          Plan({{"tp", 2}, {"sp", 2}, {"ring", 2}}, {5, 1, 2, 1, 1, 1, 3, 1}),
          Plan({{"sp", 2}, {"ring", 2}, {"pp", 2}}), Plan({{"ring", 3}}, {1, 0, 2})}) {
      for (const Index tokens : {1, 23}) {
        check_estimate<Decoder<World>>(llama, plan, tokens, DType::bf16, false);
        check_estimate<H3<World>>(h3, plan, tokens, DType::f32, false);
      }
    }
  }

  TEST_CASE("meshes are ranked by time, after those that do not fit") {
    const ModelOutline model = released_h3();
    const std::vector<MeshCost> free = rank_meshes(model, 12, {.link = 1e9});
    CHECK(free.size() == 40);
    CHECK(std::ranges::is_sorted(free, {}, &MeshCost::seconds));
    CHECK(free[0].mesh.size("tp") == 1);

    const std::vector<MeshCost> tight = rank_meshes(model, 12, {.link = 1e9, .memory = 24e9});
    CHECK(tight[0].memory <= 24e9);
    CHECK(tight[0].seconds > free[0].seconds);
    CHECK(!tight.back().fits);
    CHECK(std::ranges::is_partitioned(tight, &MeshCost::fits));
  }

  TEST_CASE("an estimate's time and imbalance are those of the stated model") {
    const ModelOutline model = released_h3();
    const double products = 2.0 * 1000 * 5376 * (4 * 56 * 128 + 3 * 14336);
    const double attention = 4.0 * 1000 * 1000 * 56 * 128;
    const Workload work{.tokens = 1000, .flops = 1e12, .link = 1e9, .latency = 1e-3};
    const MeshCost two = estimate(model, MeshShape{{"sp", 2}}, work).total;
    const double sent = 4.0 * 500 * 28 * 128 * 2;
    CHECK(two.seconds == doctest::Approx(50 * ((products + attention) / 2e12 + sent / 1e9 + 2e-3)));
    CHECK(two.imbalance == doctest::Approx(1));
    // One of five ranks attends with 12 of the 56 heads.
    CHECK(estimate(model, MeshShape{{"sp", 5}}, work).total.imbalance ==
          doctest::Approx((products + attention * 12 * 5 / 56) / (products + attention)));

    CHECK_FAILS(InvalidArgument, "an axis dp", estimate(model, MeshShape{{"dp", 2}}));
    CHECK(estimate(model, MeshShape{{"pp", 53}}).ranks.at(51).blocks.empty());
    CHECK_FAILS(InvalidArgument, "must be positive", estimate(model, {}, {.link = 0}));
  }
}

}  // namespace tests
