#include "tpkit/cpu/run.hpp"

#include "support/training.hpp"

namespace tests {

TEST_SUITE("ranks") {
  TEST_CASE("resuming on the same mesh gives the same losses to the bit, in every precision") {
    on_meshes({"tp=1", "dp=3", "fsdp=2,tp=2", "pp=2,ring=2"}, [](const Mesh<World>& mesh) {
      const SharedFolder folder(mesh.world());
      for (const int precision : {0, 1, 2}) {
        INFO("precision ", precision);
        const TrainerOptions options{
            .max_gradient_norm = 1,
            .fp8 = precision == 2 ? std::optional(Fp8Options{{.history = 3}}) : std::nullopt,
            .overwrite = true};
        const ModelOptions building{.dtype = precision == 0 ? DType::f32 : DType::bf16};
        LlamaRun straight(mesh, fixture("llama_tied"), "training_", options, building);
        straight.train(2);
        straight.trainer.save(folder.path);
        LlamaRun resumed(mesh, fixture("llama_tied"), "training_", options, building);
        resumed.trainer.resume(Snapshot(folder.path));
        CHECK(resumed.trainer.steps() == 2);
        const Tensor want = straight.train(3);
        CHECK(same_bytes(resumed.train(3), want));
      }
      folder.close();
    });
  }

  TEST_CASE("a snapshot resumes on another mesh and rank count") {
    on_ranks(6, [](const World& world) {
      const Path model = fixture("llama_tied");
      const Tensor want =
          read_safetensors(model / "training_expected.safetensors").tensors.at("losses");
      const SharedFolder folder(world);
      Index step = 0;
      for (const char* text : {"fsdp=3,tp=2", "pp=2,sp=2", "tp=1", "dp=5"}) {
        const MeshShape shape = MeshShape::parse(text);
        const World some = world.split(world.rank() < shape.ranks() ? 0 : 1, 0);
        if (world.rank() < shape.ranks()) {
          LlamaRun run(Mesh(some, shape), model, "training_");
          if (step > 0) run.trainer.resume(Snapshot(folder.path));
          CHECK(compare(run.train(1), want.slice(0, {step, step + 1}), training_tolerance));
          run.trainer.save(folder.path);
        }
        ++step;
        barrier(world);
      }
    });
  }

  TEST_CASE("exported weights give the trained model's loss") {
    on_meshes({"fsdp=2,pp=2"}, [](const Mesh<World>& mesh) {
      const SharedFolder folder(mesh.world());
      LlamaRun run(mesh, fixture("llama_tied"), "training_");
      run.train(3);
      run.trainer.export_weights(folder.path / "new", run.checkpoint);
      const Checkpoint exported(folder.path / "new");
      CHECK(exported.config().text("torch_dtype") == "float32");
      const float loss =
          Decoder(mesh, exported)
              .loss({run.batch["input_ids"], run.batch["attention_mask"]}, run.batch["labels"]);
      const Tensor want = read_safetensors(fixture("llama_tied/training_expected.safetensors"))
                              .tensors.at("losses");
      CHECK(compare(filled({}, loss), want.select(0, 3), training_tolerance));
      CHECK_FAILS(FileError, "would overwrite an input",
                  run.trainer.export_weights(folder.path / "new", exported));
      folder.close();
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a tied head that a file holds twice is trained and exported as one") {
    cpu::run_threads(1, [](const World& world) {
      const Checkpoint once(fixture("llama_tied"));
      TensorMap tensors = once.tensors();
      tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
      const TemporaryFolder folder;
      write_safetensors(folder / "model.safetensors", tensors);
      once.config().write(folder / "config.json");
      copy_file(fixture("llama_tied/training_case.safetensors"), folder / "case.safetensors");
      LlamaRun run(Mesh(world, MeshShape()), folder.path(), "");
      const TensorMap want =
          read_safetensors(fixture("llama_tied/training_expected.safetensors")).tensors;
      CHECK(compare(run.train(4), want.at("losses"), training_tolerance));
      run.trainer.export_weights(folder / "out", run.checkpoint);
      CHECK(!Checkpoint(folder / "out").contains("lm_head.weight"));
    });
  }

  TEST_CASE("a tied head is exported once whatever a family calls it") {
    cpu::run_threads(1, [](const World& world) {
      const Checkpoint llama(fixture("llama_tied"));
      TensorMap tensors = llama.tensors();
      tensors["output.weight"] = tensors["model.embed_tokens.weight"];
      const Checkpoint twice(tensors, llama.config());
      DecoderSpec spec = llama_spec(llama.config());
      spec.names.head = "output";
      const Mesh mesh(world, Plan());
      const Decoder model(mesh, twice, spec.fitted_to(twice));
      const TemporaryFolder folder;
      Trainer(mesh, model.parameters(), twice).export_weights(folder.path(), twice);
      CHECK(Checkpoint(folder.path()).tensors().size() == llama.tensors().size());
    });
  }

  TEST_CASE("exported_files lists what an export writes, and spares other inputs") {
    cpu::run_threads(1, [](const World& world) {
      const TemporaryFolder folder;
      std::filesystem::copy(fixture("llama_biased"), folder / "model");
      Config().write(folder / "model/tokenizer.json");
      LlamaRun run(Mesh(world, MeshShape()), folder / "model", "training_");
      const std::vector<Path> listed = exported_files(folder / "out", run.checkpoint);
      run.trainer.export_weights(folder / "out", run.checkpoint);
      const std::vector<Path> written(std::filesystem::directory_iterator(folder / "out"), {});
      CHECK(listed.size() == 3);
      CHECK(std::ranges::is_permutation(listed, written));
      Config().write(folder / "out/config.json");
      CHECK_FAILS(FileError, "would overwrite an input",
                  exported_files(folder / "out", run.checkpoint, {folder / "out/config.json"}));
    });
  }

  TEST_CASE("a snapshot that does not fit is refused, and changes nothing") {
    cpu::run_threads(1, [](const World& world) {
      const Mesh mesh(world, MeshShape());
      const TemporaryFolder folder;
      LlamaRun run(mesh, fixture("llama_tied"), "training_",
                   {.fp8 = Fp8Options{}, .overwrite = true});
      const float loss = run.backward();
      const auto resume = [&] { run.trainer.resume(Snapshot(folder.path())); };
      CHECK_FAILS(FileError, "snapshot.safetensors: cannot open it", resume());

      LlamaRun(mesh, fixture("llama_biased"), "training_").trainer.save(folder.path());
      CHECK_FAILS(FileError, "is f32 [31, 48], but the model needs f32 [53, 72]", resume());
      LlamaRun(mesh, fixture("llama_tied"), "training_",
               {.fp8 = Fp8Options{{.history = 5}}, .overwrite = true})
          .trainer.save(folder.path());
      CHECK_FAILS(FileError, "history 5, margin 0, but this run's is", resume());

      run.trainer.save(folder.path());
      TensorMap more = Snapshot(folder.path()).tensors();
      more["weight.model.layers.2.mlp.up_proj.weight"] = filled({1}, 0);
      detail::ChecksumWriter writer(folder / Snapshot::file_name, detail::specs_of(more),
                                    detail::metadata_of({}));
      for (const auto& [name, tensor] : more) writer.write(name, tensor);
      writer.commit();
      CHECK_FAILS(FileError, "no use for its tensor weight.model.layers.2", resume());
      write_safetensors(folder / Snapshot::file_name, {},
                        {{"tpkit.snapshot", R"({"version": 3})"}});
      CHECK_FAILS(FileError, "its format version is 3, and this release of tpkit reads 1 to 2",
                  resume());
      write_safetensors(folder / Snapshot::file_name, {});
      CHECK_FAILS(FileError, "it is not a tpkit snapshot", resume());
      CHECK(run.backward() == loss);
    });
  }
}

}  // namespace tests
