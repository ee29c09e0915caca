#include "tpkit/cpu/run.hpp"

#include "support/float64.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// Each strategy alone on 2, 3 and 4 ranks, and mixtures on up to 8.
std::vector<std::string> training_meshes() {
  std::vector<std::string> meshes{"tp=1",
                                  "dp=2,tp=2",
                                  "fsdp=2,sp=2",
                                  "dp=2,fsdp=3",
                                  "tp=2,ring=3",
                                  "fsdp=2,tp=4",
                                  "dp=2,sp=2,ring=2",
                                  "fsdp=2,tp=2,ring=2",
                                  "tp=2,sp=2,ring=2",
                                  "dp=2,fsdp=2,sp=2",
                                  "dp=5",
                                  "tp=7",
                                  "pp=2,tp=2",
                                  "pp=2,dp=2",
                                  "pp=2,fsdp=2,tp=2",
                                  "pp=3,fsdp=2",
                                  "pp=2,ring=2,sp=2"};
  for (const char* axis : {"dp=", "fsdp=", "tp=", "sp=", "ring=", "pp="}) {
    for (const char* size : {"2", "3", "4"}) meshes.push_back(std::string(axis) + size);
  }
  return meshes;
}

void check_training(const Mesh<World>& mesh, const Path& folder, const std::string& case_name,
                    const char* losses, const BackwardOptions& options, int stages_per_rank = 1) {
  INFO(folder.native());
  const TensorMap want = read_safetensors(folder / (case_name + "expected.safetensors")).tensors;
  LlamaRun run(mesh, folder, case_name, {.bucket_bytes = 30000},
               {.stages_per_rank = stages_per_rank});
  run.backward(options);
  check_named(mesh.world(), run.trainer.gradients(), want, "grad.");
  run.trainer.clear_gradients();
  CHECK(compare(run.train(want.at(losses).count(), options), want.at(losses), training_tolerance));
}

/// Three rows make these uneven on a pipeline, and some of them empty on a replica.
BackwardOptions microbatches_for(const Mesh<World>& mesh) {
  return {.microbatches = mesh.pp().size() == 1 ? 1 : 2};
}

H3Loss distance_from(const Mesh<World>& mesh, const H3Inputs& inputs) {
  return [device = mesh.device(), inputs](const H3Outputs& got, Range rows) {
    const H3Inputs want = inputs.slice(rows);
    const auto error = [&](const Tensor& x, const Tensor& target) {
      return squared_error(device, x, upload(device, target, DType::f32)).reshape({1});
    };
    return add(device, error(got.video, want.hidden_states),
               error(got.audio, want.audio_hidden_states));
  };
}

TensorMap h3_gradients(const Mesh<World>& mesh, const Path& folder, const char* order,
                       const BackwardOptions& options = {}) {
  const Checkpoint checkpoint(folder, with_qkv_order(order));
  const H3Inputs inputs = h3_inputs(folder);
  const H3 model(mesh, checkpoint);
  Trainer trainer(mesh, model.parameters(), checkpoint);
  model.backward(inputs, distance_from(mesh, inputs), options);
  return trainer.gradients();
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("Llama's gradients and AdamW's losses match transformers on every kind of mesh") {
    on_meshes(training_meshes(), [](const Mesh<World>& mesh) {
      check_training(mesh, fixture("llama_tied"), "training_", "losses", microbatches_for(mesh));
      check_training(mesh, fixture("llama_biased"), "training_", "losses", microbatches_for(mesh));
      const Mesh<World> exact(mesh.world(), mesh.plan(), {.exact = true});
      check_training(exact, fixture("llama_biased"), "training_", "losses",
                     {.microbatch_tokens = 10});
    });
  }

  TEST_CASE("the reference Llama trains alike on every kind of mesh" *
            doctest::skip(without_reference_data())) {
    on_meshes(training_meshes(), [](const Mesh<World>& mesh) {
      check_training(mesh, reference_data("llama_tiny"), "", "adamw_losses",
                     microbatches_for(mesh));
    });
  }

  TEST_CASE("schedules, microbatches, recomputation and unequal shares change no gradient") {
    const auto check = [](const Mesh<World>& mesh, const BackwardOptions& options,
                          int stages_per_rank = 1) {
      check_training(mesh, fixture("llama_tied"), "training_", "losses", options, stages_per_rank);
    };
    on_meshes({"pp=1", "pp=2", "pp=2,fsdp=2", "pp=2,dp=2,tp=2"}, [&](const Mesh<World>& mesh) {
      check(mesh, {.microbatches = 5, .schedule = ScheduleKind::gpipe});
      check(mesh, {.microbatches = 3, .recompute = true}, 2);
    });
    on_ranks(4, [&](const World& world) {
      check(Mesh(world, Plan({{"fsdp", 2}, {"tp", 2}}, {5, 1, 1, 1})), {.recompute = true});
    });
  }

  TEST_CASE("gradients accumulate over backward passes, and are clipped by their global norm") {
    on_meshes({"tp=1", "dp=2,tp=3", "fsdp=2,pp=2,sp=2"}, [](const Mesh<World>& mesh) {
      const Path folder = fixture("llama_tied");
      const TensorMap want = read_safetensors(folder / "training_expected.safetensors").tensors;
      LlamaRun run(mesh, folder, "training_",
                   {.adamw = {3e-3, 0.8, 0.95, 1e-2, 5}, .max_gradient_norm = 0.5});
      run.backward({.scale = 0.25F, .pass = Pass::more_follow});
      run.backward({.scale = 0.25F});
      run.backward({.scale = 0.5F});
      CHECK(compare(filled({}, run.trainer.gradient_norm()), want.at("norm"), training_tolerance));
      run.trainer.step();
      CHECK(compare(run.train(3), want.at("clipped_losses").slice(0, {1, 4}), training_tolerance));
    });
  }

  TEST_CASE("masters keep updates that are too small for bf16, and decay can be chosen by name") {
    on_meshes({"fsdp=2"}, [](const Mesh<World>& mesh) {
      const TrainerOptions options{
          .adamw = {.learning_rate = 1e-5, .weight_decay = 1},
          .decayed = [](std::string_view name) { return name.ends_with("norm.weight"); }};
      LlamaRun run(mesh, fixture("llama_tied"), "training_", options, {.dtype = DType::bf16});
      for (int step = 0; step < 100; ++step) run.trainer.step();
      for (const auto& [name, weight] : run.trainer.weights()) {
        const float kept = name.ends_with("norm.weight") ? 0.9990005F : 1;
        CHECK(compare(weight, float64::times(run.checkpoint.tensor(name), filled({1}, kept)),
                      {.relative = 1e-5}));
      }
    });
  }

  TEST_CASE("H3's gradients match diffusers on every kind of mesh") {
    const Path folder = fixture("h3_diffusers");
    const TensorMap want = read_safetensors(folder / "training_expected.safetensors").tensors;
    on_meshes(
        {"tp=1", "tp=3", "sp=4", "ring=3", "dp=3", "fsdp=2,tp=2,sp=2", "pp=2,tp=2,ring=2", "pp=4"},
        [&](const Mesh<World>& mesh) {
          const BackwardOptions options{.microbatches = mesh.pp().size(),
                                        .recompute = mesh.tp().size() == 2};
          for (const Mesh<World>& on : {mesh, Mesh(mesh.world(), mesh.plan(), {.exact = true})})
            check_named(on.world(), h3_gradients(on, folder, "stacked", options), want, "grad.");
        });
  }

  TEST_CASE("H3's gradients in its original naming agree across meshes and with differences") {
    const Path folder = fixture("h3_original");
    on_meshes({"fsdp=2,tp=3"}, [&](const Mesh<World>& mesh) {
      const TensorMap got = h3_gradients(mesh, folder, "interleaved");
      const Mesh alone(mesh.world().split(mesh.world().rank(), 0), MeshShape());
      if (mesh.world().rank() != 0) return;
      check_named(alone.world(), got, h3_gradients(alone, folder, "interleaved"), "");

      const H3Inputs inputs = h3_inputs(folder);
      for (const auto& [name, gradient] : got) {
        // Along the gradient the slope is its length, and stands well clear of f32's rounding.
        const double length = std::sqrt(
            to_values<double>(detail::sum_all(alone.device(), gradient, {.square = true}))[0]);
        const double step = std::min(0.05, 0.5 / length);
        const auto loss_at = [&, &name = name, &gradient = gradient](double distance) {
          TensorMap moved = Checkpoint(folder).tensors();
          moved[name] = float64::zip(moved[name], gradient,
                                     [&](double w, double g) { return w + distance * g / length; });
          return H3(alone, Checkpoint(moved, {}, with_qkv_order("interleaved")))
              .backward(inputs, distance_from(alone, inputs),
                        {.schedule = ScheduleKind::forward_only});
        };
        INFO(name);
        CHECK((loss_at(step) - loss_at(-step)) / (2 * step) ==
              doctest::Approx(length).epsilon(5e-3));
      }
    });
  }

  TEST_CASE("a q/k norm across heads and a replicated KV head get their gradients summed") {
    Random random(1);
    const Checkpoint weights(TensorMap{{"q.weight", random.normal({12, 5})},
                                       {"k.weight", random.normal({4, 5})},
                                       {"v.weight", random.normal({4, 5})},
                                       {"o.weight", random.normal({5, 12})},
                                       {"qn.weight", random.normal({12})},
                                       {"kn.weight", random.normal({4})}});
    const Tensor x = random.normal({1, 7, 5});
    const auto gradients = [&](const Mesh<World>& mesh) {
      const auto norm = [&](const std::string& name) {
        return NormWeights{.weight = weights.tensor(name + ".weight"), .name = name};
      };
      const Attention layer(
          mesh, AttentionWeights{read_linear(weights, "q"), read_linear(weights, "k"),
                                 read_linear(weights, "v"), read_linear(weights, "o"), 2, true,
                                 norm("qn"), norm("kn")});
      Trainer trainer(mesh, layer.parameters(), weights);
      const Tape tape(mesh.device());
      const Tensor mine = own_tokens(mesh, x, mesh.tokens(7));
      tape.backward(
          squared_error(mesh.device(), layer.forward(tape.constant(mine), mesh.tokens(7)), mine));
      return trainer.gradients();
    };
    on_meshes({"tp=4", "tp=2,sp=2", "tp=8"}, [&](const Mesh<World>& mesh) {
      const Mesh alone(mesh.world().split(mesh.world().rank(), 0), MeshShape());
      check_named(mesh.world(), gradients(mesh), gradients(alone), "");
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("under fsdp a rank's state falls as 1 / ranks, and recomputation saves activations") {
    const Checkpoint weights = seeded_llama(R"({"vocab_size": 96, "hidden_size": 96,
        "intermediate_size": 192, "num_hidden_layers": 16, "num_attention_heads": 2})");
    const auto memory = [&](int ranks, Index tokens, bool recompute) {
      MemoryStats stats;
      cpu::run_threads(ranks, [&](const World& world) {
        const Mesh mesh(world, MeshShape{{"fsdp", ranks}});
        const Decoder model(mesh, weights);
        Trainer trainer(mesh, model.parameters(), weights, {.bucket_bytes = 100000});
        const Tensor ids = Random(1).integers({ranks, tokens}, {0, 96});
        for (int step = 0; step < 2; ++step) {
          model.backward({ids}, ids, {.recompute = recompute});
          trainer.step();
        }
        barrier(world);
        if (world.rank() == 0) stats = world.device().memory_stats();
      });
      return stats;
    };
    const MemoryStats one = memory(1, 2, false);
    for (const int ranks : {2, 3, 6}) {
      const MemoryStats each = memory(ranks, 2, false);
      CHECK(each.in_use * ranks <= one.in_use * 105 / 100);
      // Two gathered blocks of the sixteen, and gradients on their way.
      CHECK(each.peak_in_use <= one.peak_in_use / ranks + one.in_use / 3 * 5 / 16);
    }
    CHECK(memory(1, 512, true).peak_in_use < memory(1, 512, false).peak_in_use / 2);
  }

  TEST_CASE("a trainer refuses what it cannot train") {
    cpu::run_threads(1, [](const World& world) {
      const Mesh mesh(world, MeshShape());
      const Checkpoint weights(TensorMap{{"a.weight", filled({2, 3}, 1)}});
      const auto train = [&](const Linear& layer, const TrainerOptions& options = {}) {
        Trainer(mesh, ReplicatedLinear(mesh, layer).parameters(), weights, options).step();
      };
      CHECK_FAILS(InvalidArgument, "a parameter of shape [2, 3] has no name",
                  train({filled({2, 3}, 1)}));
      CHECK_FAILS(FileError, "tensor b.weight is missing",
                  train({.weight = filled({2, 3}, 1), .name = "b"}));
      CHECK_FAILS(InvalidArgument, "betas must be at least 0 and below 1, got 1 and",
                  train(read_linear(weights, "a"), {.adamw = {.beta1 = 1}}));
      CHECK_FAILS(InvalidArgument, "no linear was chosen",
                  train(read_linear(weights, "a"), {.fp8 = Fp8Options{}}));
      const ReplicatedLinear layer(mesh, read_linear(weights, "a"));
      const Trainer first(mesh, layer.parameters(), weights);
      CHECK_FAILS(InvalidArgument, "a.weight already has a trainer",
                  Trainer(mesh, layer.parameters(), weights));
    });
  }
}

}  // namespace tests
