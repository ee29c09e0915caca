#include "tpkit/cpu/run.hpp"

#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

TensorMap stored(const Path& folder, const std::string& name) {
  return read_safetensors(folder / (name + ".safetensors")).tensors;
}

Checkpoint adapted(const Path& model, const std::vector<AdapterFile>& adapters) {
  const Metadata stacked{{"qkv-order", "stacked"}};
  const bool is_fused_h3 = model.filename() == "original_model.safetensors";
  return Checkpoint(model, {.hints = is_fused_h3 ? stacked : Metadata{}, .adapters = adapters});
}

Statement statement_of(const Checkpoint& checkpoint) {
  return read_model(WeightSource(checkpoint), families<World>()).statement;
}

/// A decoder whose last adapter is trained on the case in `folder`.
struct AdapterRun {
  AdapterRun(const Mesh<World>& mesh, const Checkpoint& weights, const Path& folder,
             const TrainerOptions& options = {})
      : checkpoint(weights),
        batch(stored(folder, "case")),
        model(mesh, weights, read_decoder(weights, decoder_families())),
        trainer(mesh, model.parameters(), weights, options),
        passes{.microbatches = mesh.pp().size(), .recompute = mesh.world().size() % 2 == 0} {}

  Tensor logits() const { return model.forward({batch.at("input_ids")}); }
  float backward() { return model.backward({batch.at("input_ids")}, batch.at("labels"), passes); }

  Tensor train(Index steps) {
    return tabulate({steps}, [&](Index) {
      const float loss = backward();
      trainer.step();
      return loss;
    });
  }

  Checkpoint checkpoint;
  TensorMap batch;
  Decoder<World> model;
  Trainer<World> trainer;
  BackwardOptions passes;
};

void on_adapter_meshes(const std::function<void(const Mesh<World>&)>& check) {
  on_meshes({"tp=1", "fsdp=2", "pp=3", "tp=3", "dp=2,ring=2", "sp=5", "pp=2,fsdp=3", "tp=7",
             "fsdp=2,tp=2,sp=2", "pp=2,dp=2,tp=2"},
            check);
}

Tensor sum_of_squares(const Mesh<World>& mesh, const Tensor& x) {
  return squared_error(mesh.device(), x, host_zeros(x.shape())).reshape({1});
}

/// What is thrown when `tensors` and a PEFT config with `settings` are the adapter of a Llama.
std::string complaint_about(const TensorMap& tensors, const std::string& settings = "") {
  const TemporaryFolder folder;
  write_safetensors(folder / "adapter_model.safetensors", tensors);
  folder.write("adapter_config.json", '{' + settings + '}');
  return message_of<FileError>(
      [&] { statement_of(adapted(fixture("llama_tied"), {{folder.path()}})); });
}

TensorMap pair_for(const std::string& layer, Index outputs = 72, Index inputs = 72) {
  return {{layer + ".lora_A.weight", filled({2, inputs}, 1)},
          {layer + ".lora_B.weight", filled({outputs, 2}, 1)}};
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("an adapter gives PEFT's logits, gradients and losses, and the base stays frozen") {
    const Path folder = fixture("adapters/llama");
    const TensorMap want = stored(folder, "expected");
    on_adapter_meshes([&](const Mesh<World>& mesh) {
      const Path base = fixture("llama_biased");
      AdapterRun run(mesh, adapted(base, {{folder / "peft"}}), base);
      CHECK(compare(run.logits(), want.at("logits"), training_tolerance));
      run.backward();
      for (const Parameter& parameter : run.model.parameters())
        CHECK((parameter.name().find(".lora_") != std::string::npos || !parameter.gradient()));
      check_named(mesh.world(), run.trainer.gradients(), want, "grad.");
      run.trainer.clear_gradients();
      CHECK(compare(run.train(4), want.at("losses"), training_tolerance));
    });
  }

  TEST_CASE("the reference adapter gives PEFT's logits and losses" *
            doctest::skip(without_reference_data())) {
    const Path base = reference_data("qwen3_tiny");
    const TensorMap want = stored(base / "lora", "expected");
    const auto check = [&](const Mesh<World>& mesh) {
      AdapterRun run(mesh, adapted(base, {{base / "lora"}}), base);
      CHECK(compare(run.logits(), want.at("logits"), training_tolerance));
      CHECK(compare(run.train(3), want.at("adamw_losses"), training_tolerance));
    };
    on_every_mesh(check);
    on_adapter_meshes(check);
  }

  TEST_CASE("the hybrid families' adapters give PEFT's logits and losses") {
    const auto check = [](const Mesh<World>& mesh) {
      for (const char* name : {"qwen3_5", "gemma4", "gpt_oss", "deepseek_v3"}) {
        const Path base = fixture("hybrids") / name;
        INFO(base.native());
        const TensorMap want = stored(base / "lora", "expected");
        AdapterRun run(mesh, adapted(base, {{base / "lora"}}), base);
        CHECK(compare(run.logits(), want.at("logits"), training_tolerance));
        DecoderCache cache = run.model.cache({.chunk = 3});
        CHECK(compare(run.model.forward({run.batch.at("input_ids")}, cache), want.at("logits"),
                      training_tolerance));
        CHECK(compare(run.train(3), want.at("adamw_losses"), training_tolerance));
      }
    };
    on_meshes({"tp=1", "tp=5", "sp=2,ring=2", "fsdp=2,pp=2"}, check);
    on_meshes({"fsdp=2,tp=2,sp=2"}, [&](const Mesh<World>& mesh) {
      check({mesh.world(), mesh.plan(), {.exact = true}});
    });
  }

  TEST_CASE("adapters add up by their scales, and only the last is trained") {
    const Path folder = fixture("adapters/llama");
    const Path base = fixture("llama_biased");
    on_meshes({"tp=1", "fsdp=2,tp=3"}, [&](const Mesh<World>& mesh) {
      AdapterRun run(mesh, adapted(base, {{folder / "peft", 1.5F}, {folder / "peft", -0.5F}}),
                     base);
      CHECK(compare(run.logits(), stored(folder, "expected").at("logits"), training_tolerance));
      CHECK(run.trainer.names().size() == 2 * (2 * 7 + 1));
      const std::vector<float> losses = to_values<float>(run.train(2));
      CHECK(losses[1] < losses[0]);
    });
  }

  TEST_CASE("a new adapter changes nothing at first, and is resumed and exported on any mesh") {
    const Path base = fixture("llama_tied");
    const Checkpoint plain(base);
    // On a pipeline, one stage has nothing to train.
    const Checkpoint fresh = plain.with(
        new_adapter(statement_of(plain), {3, 6, {"1.self_attn.v_proj", "layers.1.mlp.down_proj"}}));
    on_ranks(4, [&](const World& world) {
      const SharedFolder folder(world);
      AdapterRun first(Mesh(world, MeshShape::parse("pp=2,fsdp=2")), fresh, base);
      CHECK(compare(first.logits(), stored(base, "expected").at("logits"), training_tolerance));
      first.train(2);
      first.trainer.save(folder.path);
      first.trainer.export_weights(folder.path, fresh);
      CHECK(Snapshot(folder.path).tensors().size() == 3 * 4);

      const Mesh other(world, MeshShape::parse("tp=4"));
      CHECK(compare(AdapterRun(other, adapted(base, {{folder.path}}), base).logits(),
                    first.logits(), near_float64));
      AdapterRun resumed(other, fresh, base);
      resumed.trainer.resume(Snapshot(folder.path));
      CHECK(compare(resumed.train(2), first.train(2), near_float64));
      folder.close();
    });
  }

  TEST_CASE("H3 takes each writer's adapter, in whichever naming its own weights are") {
    const Path folder = fixture("adapters/h3");
    const TensorMap want = stored(folder, "expected");
    on_meshes({"tp=1", "tp=2,sp=2", "pp=2,tp=4"}, [&](const Mesh<World>& mesh) {
      for (const char* model : {"diffusers_model", "original_model.safetensors"}) {
        for (const char* adapter : {"peft", "diffusers.safetensors", "comfy.safetensors",
                                    "kohya.safetensors", "diffsynth.safetensors"}) {
          INFO(Path(model), " with ", Path(adapter));
          const H3Outputs got =
              H3(mesh, adapted(folder / model, {{folder / adapter}})).forward(h3_inputs(folder));
          CHECK(compare(got.video, want.at("sample"), training_tolerance));
          CHECK(compare(got.audio, want.at("audio_sample"), training_tolerance));
        }
      }
    });
  }

  TEST_CASE("H3's adapters have PEFT's gradients, and fused ones are exported as they are read") {
    const Path folder = fixture("adapters/h3");
    const H3Inputs inputs = h3_inputs(folder);
    on_meshes({"tp=1", "fsdp=2,tp=2", "pp=2,sp=3"}, [&](const Mesh<World>& mesh) {
      const H3Loss loss = [&](const H3Outputs& got, Range) {
        return add(mesh.device(), sum_of_squares(mesh, got.video), sum_of_squares(mesh, got.audio));
      };
      for (const char* model : {"diffusers_model", "original_model.safetensors"}) {
        for (const std::string adapter : {"peft", "kohya.safetensors", "diffsynth.safetensors"}) {
          INFO(Path(model), " with ", adapter);
          const Checkpoint checkpoint = adapted(folder / model, {{folder / adapter}});
          const H3 h3(mesh, checkpoint);
          Trainer trainer(mesh, h3.parameters(), checkpoint);
          const float before = h3.backward(inputs, loss);
          if (adapter == "peft")
            check_named(mesh.world(), trainer.gradients(), stored(folder, "expected"), "grad.");
          trainer.step();
          CHECK(h3.backward(inputs, loss) < before);

          const SharedFolder saved(mesh.world());
          trainer.export_weights(saved.path, checkpoint);
          CHECK(compare(H3(mesh, adapted(folder / model, {{saved.path}})).forward(inputs).video,
                        h3.forward(inputs).video, near_float64));
          saved.close();
        }
      }
    });
  }

  TEST_CASE("Wan takes adapters in both namings, with PEFT's gradients") {
    const Path folder = fixture("adapters/wan");
    const Path base = fixture("families/wan");
    const TensorMap want = stored(folder, "expected");
    const auto inputs = inputs_from<WanInputs>(stored(base, "case"));
    on_meshes({"tp=1", "fsdp=2,tp=2", "pp=2,ring=3"}, [&](const Mesh<World>& mesh) {
      CHECK(compare(Wan(mesh, adapted(base, {{folder / "comfy.safetensors"}})).forward(inputs),
                    want.at("sample"), training_tolerance));
      const Checkpoint checkpoint = adapted(base, {{folder / "peft"}});
      const Wan model(mesh, checkpoint);
      Trainer trainer(mesh, model.parameters(), checkpoint);
      model.backward(inputs, [&](const Tensor& got, Range) { return sum_of_squares(mesh, got); });
      check_named(mesh.world(), trainer.gradients(), want, "grad.");
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("an adapter's tensors that would be left out are refused by name") {
    const std::string layer = "base_model.model.model.layers.0.self_attn.q_proj";
    const auto with = [&](const std::string& name, const Tensor& tensor) {
      TensorMap tensors = pair_for(layer);
      tensors[name] = tensor;
      return Text{complaint_about(tensors)};
    };
    CHECK(complaint_about(pair_for(layer)) == "nothing was thrown");
    CHECK(with(layer + ".lora_magnitude_vector", filled({72}, 1)) == "belongs to DoRA");
    CHECK(with(layer + ".lora_C.weight", filled({72}, 1)) == "lora_C.weight is no part of a LoRA");
    CHECK(with("model.norm.weight", filled({1}, 1)) == "[1], but the model's is [72]");
    CHECK(with("model.gain.weight", filled({1}, 1)) == "model.gain matches no");
    CHECK(with("other.lora_A.weight", filled({2, 2}, 1)) == "other lacks its B (up) matrix");
    CHECK(with(layer + ".lora_B.weight", filled({72, 3}, 1)) == "[2, 72] and f32 [72, 3]");
    CHECK(with(layer + ".lora_down.weight", filled({2, 72}, 1)) == "that it already has");
    CHECK(with(layer + ".alpha", filled({}, NAN)) == "its scale is nan");
    CHECK(with(layer + ".diff_b", filled({7}, 1)) == "[7], but the model's is [72]");
    CHECK(Text{complaint_about({})} == "holds no tensors");
    CHECK(Text{complaint_about(pair_for(layer, 72, 64))} ==
          "[72, 64], but the model's is [72, 72]");
    CHECK(Text{complaint_about(pair_for("model.layers.2.self_attn.q_proj"))} ==
          "layers.2.self_attn.q_proj matches no linear layer");
  }

  TEST_CASE("an adapter's settings that change the result are refused by name") {
    const auto with = [](const std::string& settings) {
      return Text{complaint_about(pair_for("model.layers.0.self_attn.q_proj"), settings)};
    };
    CHECK(with(R"("use_dora": false, "modules_to_save": null, "loftq_config": {})") ==
          "nothing was thrown");
    CHECK(with(R"("use_dora": true)") == "use_dora");
    CHECK(with(R"("peft_type": "IA3")") == "peft_type");
    CHECK(with(R"("lora_dropout": 1)") == "must be below 1");
    CHECK(with(R"("init_lora_weights": "pissa")") == "changes the base model too");
    CHECK(with(R"("alora_invocation_tokens": [3])") == "alora_invocation_tokens");
    CHECK(with(R"("alpha_pattern": {"(q": 3})") == "regular expression");
  }

  TEST_CASE("a snapshot of an adapter resumes only over the same base") {
    cpu::run_threads(1, [](const World& world) {
      const Path base = fixture("llama_biased");
      const Mesh mesh(world, MeshShape());
      const TemporaryFolder folder;
      const AdapterFile adapter{fixture("adapters/llama/peft")};
      AdapterRun(mesh, adapted(base, {adapter}), base).trainer.save(folder.path());
      const auto resume = [&](const std::vector<AdapterFile>& adapters) {
        AdapterRun(mesh, adapted(base, adapters), base).trainer.resume(Snapshot(folder.path()));
      };
      CHECK_NOTHROW(resume({adapter}));
      CHECK_FAILS(Error, "adapter1", resume({adapter, adapter}));
      CHECK_FAILS(Error, "lora_scale", resume({{adapter.path, 2}}));
    });
  }

  TEST_CASE("a new adapter's targets must name some layer") {
    const Statement statement = statement_of(Checkpoint(fixture("llama_biased")));
    CHECK(new_adapter(statement).layers.size() == 2 * 7);
    CHECK_FAILS(InvalidArgument, "ends in _proj", new_adapter(statement, {.targets = {"_proj"}}));
    CHECK_FAILS(InvalidArgument, "positive rank", new_adapter(statement, {.rank = 0}));
  }
}

}  // namespace tests
