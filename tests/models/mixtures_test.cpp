#include <ranges>

#include "tpkit/models/convert.hpp"
#include "tpkit/planning/cost_model.hpp"

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// A mesh, and the axes that its experts are spread over.
using Spread = std::pair<std::string, std::vector<std::string>>;

std::vector<Path> own_mixtures() {
  return {fixture("experts/qwen3_moe"), fixture("experts/mixtral_fused")};
}

std::vector<Path> reference_mixtures() {
  return {reference_data("qwen3_moe_tiny"), reference_data("mixtral_tiny")};
}

/// A mixture with its stored inputs and answers.
struct Mixture {
  Mixture(const Mesh<World>& mesh, const Path& folder, const ModelOptions& options,
          const std::string& variant = "")
      : Mixture(mesh, Checkpoint(folder), folder, options, variant) {}

  Mixture(const Mesh<World>& mesh, const Checkpoint& weights, const Path& folder,
          const ModelOptions& options, const std::string& variant = "")
      : checkpoint(weights),
        batch(read_safetensors(folder / (variant + "case.safetensors")).tensors),
        want(read_safetensors(folder / (variant + "expected.safetensors")).tensors),
        inputs(inputs_from<DecoderInputs>(batch)),
        model(mesh, checkpoint, read_decoder(checkpoint, decoder_families()), options) {}

  float backward(const BackwardOptions& options = {}) const {
    return model.backward(inputs, batch.at("labels"), options);
  }

  Checkpoint checkpoint;
  TensorMap batch;
  TensorMap want;
  DecoderInputs inputs;
  Decoder<World> model;
};

void on_spreads(const std::vector<Spread>& spreads, const std::vector<Path>& folders,
                const std::function<void(const Mesh<World>&, const Path&, ModelOptions)>& check) {
  for (const Spread& spread : spreads) {
    on_meshes({spread.first}, [&](const Mesh<World>& mesh) {
      ModelOptions options;
      options.experts.over = spread.second;
      for (const Path& folder : folders) {
        INFO(folder.native(), ", experts over ", detail::join(spread.second));
        check(mesh, folder, options);
      }
    });
  }
}

void check_mixture_answers(const Mesh<World>& mesh, const Path& folder,
                           const ModelOptions& options) {
  const Mixture run(mesh, folder, options);
  const Tensor& greedy = run.want.at("greedy");
  CHECK(compare(run.model.forward(run.inputs), run.want.at("logits"), training_tolerance));
  CHECK(compare(generate(run.model, run.inputs, {.count = greedy.size(1)}), greedy));
}

void check_mixture_training(const Mesh<World>& mesh, const Path& folder,
                            const ModelOptions& options) {
  const Mixture run(mesh, folder, options);
  Trainer trainer(mesh, run.model.parameters(), run.checkpoint, {.bucket_bytes = 4000});
  const bool in_parts = mesh.pp().size() * mesh.axis("fsdp").size() > 2;
  std::vector<float> losses;
  while (losses.size() < 3) {
    losses.push_back(run.backward({.microbatches = in_parts ? 2 : 1, .recompute = in_parts}));
    if (losses.size() == 1) check_named(mesh.world(), trainer.gradients(), run.want, "grad.");
    trainer.step();
  }
  CHECK(compare(from_values(losses), run.want.at("adamw_losses"), training_tolerance));
}

std::vector<Spread> training_spreads() {
  return {{"tp=1", {}},
          {"tp=3", {}},
          {"sp=8", {"sp"}},
          {"dp=2,sp=2", {"dp", "sp"}},
          {"dp=4", {"dp"}},
          {"tp=2,dp=2,ring=2", {"dp", "tp"}},
          {"tp=2,sp=2", {"sp"}},
          {"fsdp=2,tp=2", {}},
          {"fsdp=4,dp=2", {"dp"}},
          {"pp=3,dp=2", {"dp"}},
          {"pp=2,fsdp=2,tp=2", {}}};
}

/// The fixture `name` with some settings in place of its own.
Blueprint<World> altered_mixture(const std::string& name, const std::string& settings,
                                 const TensorMap& more = {}) {
  const Checkpoint stored(fixture("experts") / name);
  TensorMap tensors = stored.tensors();
  tensors.insert(more.begin(), more.end());
  const Config config = Config::parse('{' + settings + '}', "config.json");
  return read_model(WeightSource(Checkpoint(tensors, config.with_defaults(stored.config()))),
                    families<World>());
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("mixtures of experts match transformers over any axes") {
    on_spreads({{"tp=1", {}},
                {"tp=2", {}},
                {"tp=9", {}},
                {"ring=3", {}},
                {"sp=5", {"sp"}},
                {"tp=2,sp=2,ring=2", {"ring", "tp"}},
                {"tp=3,ring=2", {"tp", "ring"}},
                {"pp=3,tp=2", {}},
                {"dp=2,sp=2", {"dp", "sp"}}},
               own_mixtures(), check_mixture_answers);
  }

  TEST_CASE("mixtures of experts have transformers' gradients, and train like PyTorch") {
    on_spreads(training_spreads(), own_mixtures(), check_mixture_training);
  }

  TEST_CASE("experts may be placed anywhere, and offloaded") {
    on_spreads({{"tp=3", {}}}, own_mixtures(),
               [](const Mesh<World>& mesh, const Path& folder, ModelOptions options) {
                 const Index count =
                     read_decoder(Checkpoint(folder), decoder_families()).experts.count;
                 const Tensor ranks =
                     tabulate({count}, [](Index expert) { return expert % 2 == 0 ? 2 : 0; });
                 options.experts.placement = {to_values<int>(ranks)};
                 check_mixture_training(mesh, folder, options);
                 options.offload = Offload::blocks;
                 check_mixture_answers(mesh, folder, options);
               });
  }

  TEST_CASE("the load-balancing loss and its gradients are transformers', however a batch is cut") {
    on_spreads(
        {{"tp=1", {}}, {"tp=2,ring=2", {}}, {"dp=2,sp=2", {"dp", "sp"}}, {"pp=2,fsdp=2", {}}},
        own_mixtures(),
        [](const Mesh<World>& mesh, const Path& folder, const ModelOptions& options) {
          const Mixture run(mesh, folder, options, "balanced_");
          Trainer trainer(mesh, run.model.parameters(), run.checkpoint);
          for (const Index parts : {1, 2}) {
            const float loss = run.backward(
                {.microbatches = parts, .recompute = mesh.tp().size() > 1, .balance_loss = 0.5});
            CHECK(compare(filled({1}, loss), run.want.at("losses"), training_tolerance));
            check_named(mesh.world(), trainer.gradients(), run.want, "grad.");
            trainer.clear_gradients();
          }
        });
  }

  TEST_CASE(
      "a mixture's snapshot resumes with its experts elsewhere, and exports as it was stored") {
    for (const Path& model : own_mixtures()) {
      on_ranks(4, [&](const World& world) {
        const SharedFolder folder(world);
        const Mixture first(Mesh(world, MeshShape::parse("dp=2,sp=2")), model,
                            {.experts = {.over = {"dp", "sp"}}});
        Trainer before(first.model.mesh(), first.model.parameters(), first.checkpoint);
        first.backward();
        before.step();
        before.save(folder.path);

        const Mesh mesh(world, MeshShape::parse("fsdp=2,tp=2"));
        const Mixture second(mesh, model, {});
        Trainer after(mesh, second.model.parameters(), second.checkpoint);
        after.resume(Snapshot(folder.path));
        std::vector losses{second.backward()};
        after.step();
        after.export_weights(folder.path / "new", second.checkpoint);
        const Mixture exported(mesh, Checkpoint(folder.path / "new"), model, {});
        losses.push_back(exported.backward({.schedule = ScheduleKind::forward_only}));
        CHECK(compare(from_values(losses), first.want.at("adamw_losses").slice(0, {1, 3}),
                      training_tolerance));
        CHECK(std::ranges::equal(std::views::keys(exported.checkpoint.tensors()),
                                 std::views::keys(first.checkpoint.tensors())));
        folder.close();
      });
    }
  }

  TEST_CASE("ranks whose experts get no token stay in step, also if only adapters train") {
    const Path folder = fixture("experts/qwen3_moe");
    TensorMap tensors = Checkpoint(folder).tensors();
    for (auto& [name, tensor] : tensors) {  // Every token then chooses the first expert.
      if (name.ends_with("mlp.gate.weight")) tensor = host_zeros(tensor.shape());
    }
    const Config config = Config::parse(R"({"num_experts_per_tok": 1})", "config.json");
    const Checkpoint plain(tensors, config.with_defaults(Checkpoint(folder).config()));
    const Statement statement = read_model(WeightSource(plain), families<World>()).statement;
    const Checkpoint adapted =
        plain.with(new_adapter(statement, {.rank = 2, .targets = {"0.down_proj", "5.up_proj"}}));
    const auto trained = [&](const Mesh<World>& mesh, const Checkpoint& checkpoint,
                             const ModelOptions& options) {
      const Mixture run(mesh, checkpoint, folder, options);
      Trainer trainer(mesh, run.model.parameters(), checkpoint);
      run.backward();
      trainer.step();
      run.backward();
      return trainer.gradients();
    };
    on_spreads({{"tp=4", {}}, {"fsdp=2,dp=3", {"dp"}}}, {folder},
               [&](const Mesh<World>& mesh, const Path&, const ModelOptions& options) {
                 for (const Checkpoint& checkpoint : {plain, adapted}) {
                   const TensorMap got = trained(mesh, checkpoint, options);
                   if (mesh.world().rank() == 0)
                     check_named(mesh.world(), got, trained({mesh.alone(), Plan()}, checkpoint, {}),
                                 "");
                 }
               });
  }

  TEST_CASE(
      "quantised experts, fused ones too, give one rank's answer and stay near the original") {
    for (const Path& model : own_mixtures()) {
      const TemporaryFolder folder;
      const Checkpoint stored(model);
      Index quantized = 0;
      const auto on_layer = [&](const ConvertedLayer& layer) {
        CHECK(!(layer.name.ends_with(".gate") && layer.error));
        quantized += layer.error && layer.name.find(".experts.") != std::string::npos ? 1 : 0;
      };
      convert(cpu::Device(), stored, folder / "int8",
              {.to = WeightFormat::int8, .dialect = Dialect::comfy, .on_layer = on_layer});
      CHECK(quantized == read_decoder(stored, decoder_families()).experts.count * 2 * 3);
      convert(cpu::Device(), stored, folder / "fp8", {.to = WeightFormat::fp8});
      on_meshes({"tp=3,sp=2"}, [&](const Mesh<World>& mesh) {
        const Mixture run(mesh, Checkpoint(folder / "int8"), model, {});
        const float loss = run.backward({.schedule = ScheduleKind::forward_only});
        CHECK(compare(filled({}, loss), run.want.at("loss"), {.of_largest = 1e-2}));

        // The two copies of each expert see different tokens, and must agree on their scale.
        const Checkpoint rounding(folder / "fp8", {.activations = ActivationPrecision::quantized});
        CHECK(
            compare(Mixture(mesh, rounding, model, {}).model.forward(run.inputs),
                    Mixture({mesh.alone(), Plan()}, rounding, model, {}).model.forward(run.inputs),
                    training_tolerance));
      });
    }
  }

  TEST_CASE("a mixture's plan is near what its ranks hold and send") {
    const Config config = Config::parse(R"({"model_type": "qwen3_moe", "vocab_size": 200,
        "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_experts": 12,
        "num_experts_per_tok": 4, "moe_intermediate_size": 64})",
                                        "the config");
    const Schema schema =
        read_model(WeightSource::shapes(Checkpoint(TensorMap{}, config)), families<World>())
            .statement.schema();
    TensorMap tensors = random_weights(schema, 1);
    for (auto& [name, tensor] : tensors) {  // So that the tokens differ, and choose at random.
      if (name.ends_with("o_proj.weight")) tensor = host_zeros(tensor.shape());
    }
    const Blueprint<World> blueprint =
        read_model(WeightSource(Checkpoint(tensors, config)), families<World>());
    const ModelOutline outline =
        outline_of(blueprint.sizes, blueprint.statement, DType::f32, cpu::Device::weight_dtype);
    const auto near = [](Index planned, Index measured) {
      return std::abs(static_cast<double>(planned) / static_cast<double>(measured) - 1) < 0.2;
    };
    on_spreads({{"tp=2", {}}, {"sp=2,ring=2", {"sp", "ring"}}}, {Path()},
               [&](const Mesh<World>& shaped, const Path&, const ModelOptions& options) {
                 for (const bool exact : {false, true}) {
                   const CountingWorld counting{shaped.world()};
                   const AnyModel model = blueprint.build(
                       Mesh<World>(counting, shaped.plan(), {.exact = exact}), options);
                   const Index weights = counting.own.memory_stats().in_use;
                   std::vector<Index> sent;
                   model.forward(blueprint.seeded_inputs(900, 1),
                                 [&](Index, Index) { sent.push_back(*counting.sent); });
                   const RankCost want = detail::at(
                       estimate(outline, shaped.plan(),
                                {.tokens = 900, .exact = exact, .experts = options.experts})
                           .ranks,
                       counting.rank());
                   const Index peak = counting.own.memory_stats().peak_in_use;
                   INFO(exact, ": ", want.weight_bytes, " of ", weights, ", ",
                        want.activation_bytes, " of ", peak - weights, ", ", want.sent_per_block,
                        " of ", sent.at(1) - sent.at(0));
                   CHECK(want.experts == total_length(model.share(900).experts));
                   CHECK(near(want.weight_bytes, weights));
                   CHECK(near(want.weight_bytes + want.activation_bytes, peak));
                   CHECK(near(want.sent_per_block, sent.at(1) - sent.at(0)));
                 }
               });
  }

  TEST_CASE("the reference mixtures match, and train alike" *
            doctest::skip(without_reference_data())) {
    std::vector<Spread> spreads = training_spreads();
    for (int ranks = 2; ranks <= 9; ++ranks) spreads.push_back({detail::concat("tp=", ranks), {}});
    on_spreads(spreads, reference_mixtures(), check_mixture_answers);
    on_spreads(spreads, reference_mixtures(), check_mixture_training);
  }
}

TEST_CASE("the reference mixtures hold on 10 to 13 threads" *
          doctest::skip(without_reference_data())) {
  const std::vector<Spread> spreads{
      {"tp=10", {}}, {"ring=11", {"ring"}}, {"tp=2,sp=6", {"tp", "sp"}}, {"tp=13", {}}};
  on_spreads(spreads, reference_mixtures(), check_mixture_answers);
  on_spreads(spreads, reference_mixtures(), check_mixture_training);
}

TEST_CASE("a mixture refuses by name what does not fit") {
  CHECK_FAILS(FileError, "num_experts_per_tok is 8; a token cannot choose 8 of 7 experts",
              altered_mixture("qwen3_moe", R"("num_experts_per_tok": 8)"));
  CHECK_FAILS(FileError, "num_local_experts is 6; num_experts is 7",
              altered_mixture("qwen3_moe", R"("num_local_experts": 6)"));
  CHECK_FAILS(FileError, "gate_up_proj has shape [4, 22, 16], but the model needs [4, 20, 16]",
              altered_mixture("mixtral_fused", R"("intermediate_size": 10)"));
  CHECK_FAILS(FileError, "down_proj_bias lies beside fused experts",
              altered_mixture("mixtral_fused", "",
                              {{"model.layers.1.mlp.experts.down_proj_bias", filled({4, 16}, 1)}}));
  CHECK_FAILS(
      FileError, "e_score_correction_bias lies beside a weight",
      altered_mixture("qwen3_moe", "",
                      {{"model.layers.1.mlp.gate.e_score_correction_bias", filled({7}, 1)}}));
  const auto weight = [](const char* settings) {
    return altered_mixture("qwen3_moe", settings).decoder->experts.balance_loss;
  };
  CHECK(weight(R"("router_aux_loss_coef": 0.5)") == 0);
  CHECK(weight(R"("router_aux_loss_coef": 0.5, "output_router_logits": true)") == 0.5);
}

}  // namespace tests
