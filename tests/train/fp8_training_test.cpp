#include <bit>

#include "support/float64.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// The scale after steps with these largest magnitudes.
float scale_after(const std::vector<float>& amaxes, const Fp8Recipe& recipe) {
  const cpu::Device device;
  const DelayedScales scales(device, 1, DType::e4m3, recipe);
  for (const float amax : amaxes) {
    *scales.history().data<float>() = amax;
    scales.update(device);
  }
  return *scales.scales().data<float>();
}

/// One linear of ones in FP8, whose input's rows are `amax` on this rank. Returns the state after a
/// step.
TensorMap state_after_step(const Mesh<World>& mesh, Index rows, float amax,
                           const Fp8Options& options) {
  const Checkpoint weights(TensorMap{{"0.weight", filled({2, 3}, 1)}});
  const ReplicatedLinear layer(mesh, read_linear(weights, "0"));
  Trainer trainer(mesh, layer.parameters(), weights, {.fp8 = options});
  const Tape tape(mesh.device());
  tape.backward(sum(mesh.device(), layer.forward(tape.constant(filled({rows, 3}, amax)))));
  trainer.step();
  return trainer.fp8_state();
}

bool same_on_all_ranks(const World& world, const TensorMap& state) {
  bool same = true;
  for (const auto& [name, tensor] : state)
    same = same_bytes(broadcast(world, tensor, 0), tensor) && same;
  return to_values<int>(all_reduce(world, from_values<std::int32_t>({same ? 0 : 1})))[0] == 0;
}

}  // namespace

TEST_SUITE("quant") {
  TEST_CASE("the reference scales and histories are met bit for bit" *
            doctest::skip(without_reference_data())) {
    const cpu::Device device;
    const auto bits = [](const detail::Json& text) {
      return std::bit_cast<float>(
          static_cast<std::uint32_t>(std::stoul(text.get<std::string>(), nullptr, 16)));
    };
    const Config file = Config::read(reference_data("low_precision/delayed_scaling_fused.json"));
    REQUIRE(!file.json()["cases"].empty());
    for (const detail::Json& one : file.json()["cases"]) {
      const Fp8Recipe recipe{
          one["history_len"],
          one["amax_compute_algo"] == "max" ? AmaxRule::max : AmaxRule::most_recent, one["margin"]};
      const DelayedScales scales(device, 1, one["fp8_max"] == 448 ? DType::e4m3 : DType::e5m2,
                                 recipe);
      INFO(one["sequence"].dump(), ", ", recipe);
      for (const detail::Json& step : one["steps"]) {
        *scales.history().data<float>() = bits(step["amax_bits"]);
        scales.update(device);
        std::vector<float> history;
        for (const detail::Json& entry : step["history_bits"]) history.push_back(bits(entry));
        CHECK(same_bytes(scales.history().select(0, 0), from_values(history)));
        CHECK(same_bytes(scales.scales(), floats({bits(step["scale_bits"])}, {1})));
      }
    }
  }

  TEST_CASE("delayed scales follow the recipe, and survive a degenerate amax") {
    CHECK(scale_after({8, 2, 1}, {.history = 3}) == 56);
    CHECK(scale_after({8, 2, 1, 1}, {.history = 3}) == 224);
    CHECK(scale_after({8, 2}, {.history = 3, .rule = AmaxRule::most_recent, .margin = 2}) == 56);
    CHECK(scale_after({224, 1e-38F}, {.history = 1}) == std::numeric_limits<float>::max());
    for (const float amax : {0.F, INFINITY, NAN})
      CHECK(scale_after({224, amax}, {.history = 1}) == 2);
    CHECK_FAILS(InvalidArgument, "a history of at least 1", scale_after({}, {.history = 0}));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("an FP8 linear really rounds its three products' operands") {
    on_meshes({"tp=1"}, [](const Mesh<World>& mesh) {
      Random random(1);
      const Checkpoint weights(TensorMap{{"0.weight", random.normal({9, 21})}});
      const Tensor x = random.normal({13, 21}, 3);
      const Tensor seed = random.normal({13, 9}, 1e-3);
      const ReplicatedLinear layer(mesh, read_linear(weights, "0"));
      Trainer trainer(mesh, layer.parameters(), weights,
                      {.adamw = {.learning_rate = 0}, .fp8 = Fp8Options{}});
      for (int step = 0; step < 2; ++step) {
        const auto rounded = [&](const Tensor& tensor, DType format, float range) {
          const float scale = step == 0 ? 1 : range / *amax(mesh.device(), tensor).data<float>();
          const Tensor scaled = host_clone(float64::times(tensor, filled({1}, scale)), DType::f32);
          return float64::zip(host_clone(scaled, format), filled({1}, scale), std::divides{});
        };
        const Tensor x8 = rounded(x, DType::e4m3, 448);
        const Tensor w8 = rounded(weights.tensor("0.weight"), DType::e4m3, 448);
        const Tensor seed8 = rounded(seed, DType::e5m2, 57344);
        const Tape tape(mesh.device());
        const Tensor watched = tape.watch(x);
        const Tensor y = layer.forward(watched);
        tape.backward({y}, {seed});
        CHECK(compare(y, float64::linear(x8, w8), near_float64));
        CHECK(compare(tape.gradient(watched), float64::linear(seed8, w8.transpose(0, 1)),
                      near_float64));
        CHECK(compare(trainer.gradients().at("0.weight"),
                      float64::linear(seed8.transpose(0, 1), x8.transpose(0, 1)), near_float64));
        trainer.step();
      }
    });
  }

  TEST_CASE("amax is reduced over every rank, and an empty share adds nothing") {
    on_meshes({"dp=2,tp=2"}, [](const Mesh<World>& mesh) {
      const auto amax = static_cast<float>(1 << mesh.world().rank());
      const TensorMap state = state_after_step(mesh, 2, amax, {.recipe = {.history = 4}});
      CHECK(compare(state.at("0.input.history"), floats({0, 0, 0, 8}, {4})));
      CHECK(compare(state.at("0.input.scale"), filled({}, 56)));
      CHECK(same_on_all_ranks(mesh.world(), state));
    });
    on_meshes({"dp=3"}, [](const Mesh<World>& mesh) {
      const bool idle = mesh.world().rank() == 1;
      CHECK(compare(state_after_step(mesh, idle ? 0 : 1, idle ? 99 : 2, {}).at("0.input.scale"),
                    filled({}, 224)));
    });
  }

  TEST_CASE("FP8 state stays in step under dp and fsdp, unless the reduction is off") {
    const Checkpoint weights = seeded_llama(R"({"vocab_size": 100, "hidden_size": 256,
        "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8,
        "num_key_value_heads": 4})");
    const Fp8Recipe recipe{.history = 10, .rule = AmaxRule::max};
    const auto in_step = [&](const Mesh<World>& mesh, bool reduce_amax) {
      const Decoder model(mesh, weights, {.dtype = DType::bf16});
      Trainer trainer(mesh, model.parameters(), weights,
                      {.fp8 = Fp8Options{.recipe = recipe, .reduce_amax = reduce_amax}});
      Random random(2);
      for (int step = 0; step < 3; ++step) {
        const Tensor ids =
            random.integers({mesh.world().size() / mesh.replica().size(), 32}, {0, 100});
        CHECK(std::isfinite(model.backward({ids, filled(ids.shape(), 1, DType::i64)}, ids)));
        trainer.step();
      }
      const TensorMap state = trainer.fp8_state();
      CHECK(state.size() == 6 * 7 * 6);
      CHECK(!state.contains("lm_head.weight.scale"));
      for (const auto& [name, tensor] : state) {
        const std::vector<float> values = to_values<float>(tensor);
        CHECK(std::ranges::count(values, 0) == (name.ends_with("history") ? 7 : 0));
      }
      if (mesh.world().size() == 1) {
        const TemporaryFolder folder;
        trainer.save(folder.path());
        trainer.export_weights(folder.path(), weights, DType::bf16);
        CHECK(Snapshot(folder.path()).header().fp8 == recipe);
        CHECK(Snapshot(folder.path()).tensors().size() ==
              3 * weights.tensors().size() + state.size());
        CHECK(Checkpoint(folder.path()).tensors().size() == weights.tensors().size());
      }
      return same_on_all_ranks(mesh.world(), state);
    };
    on_meshes({"dp=1,tp=1", "dp=2,tp=1", "fsdp=2,tp=1", "dp=1,tp=2"},
              [&](const Mesh<World>& mesh) { CHECK(in_step(mesh, true)); });
    on_meshes({"dp=2,tp=1"}, [&](const Mesh<World>& mesh) { CHECK(!in_step(mesh, false)); });
  }

  TEST_CASE("a ring rounds as one rank does, so FP8 has no difference to magnify") {
    on_meshes({"ring=2"}, [](const Mesh<World>& mesh) {
      const auto gradients = [](const Mesh<World>& on) {
        LlamaRun run(on, fixture("llama_tied"), "training_", {.fp8 = Fp8Options{}},
                     {.dtype = DType::bf16});
        run.backward();
        return run.trainer.gradients();
      };
      const Mesh alone(mesh.world().split(mesh.world().rank(), 0), MeshShape());
      // Room for a sum that falls on the other side of an FP8 code on another processor.
      check_named(mesh.world(), gradients(mesh), gradients(alone), "", {.of_largest = 5e-2});
    });
  }

  TEST_CASE("FP8 and bf16 train as f32 does, on pipelines too") {
    on_meshes({"pp=2,fsdp=2,tp=2", "dp=4"}, [](const Mesh<World>& mesh) {
      const Path folder = fixture("llama_tied");
      const Tensor want =
          read_safetensors(folder / "training_expected.safetensors").tensors.at("losses");
      for (const std::optional<Fp8Options>& fp8 :
           {std::optional<Fp8Options>(), std::optional(Fp8Options{})}) {
        LlamaRun run(mesh, folder, "training_", {.fp8 = fp8}, {.dtype = DType::bf16});
        CHECK(compare(run.train(4, {.microbatches = 2}), want, {.of_largest = fp8 ? 5e-2 : 1e-2}));
        CHECK(same_on_all_ranks(mesh.world(), run.trainer.fp8_state()));
      }
    });
  }
}

}  // namespace tests
