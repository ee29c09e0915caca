#include "tpkit/cpu/run.hpp"
#include "tpkit/decoder/examples.hpp"
#include "tpkit/io/folder_lock.hpp"
#include "tpkit/train/log.hpp"

#include "support/training.hpp"

namespace tests {
namespace {

std::string content_of(const Path& path) { return std::string(detail::MappedFile(path).bytes); }

bool same_tensors(const TensorMap& a, const TensorMap& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
    return x.first == y.first && same_bytes(x.second, y.second);
  });
}

/// Two linears of ones, whose gradients are the inputs that `backward` is given.
struct TwoLinears {
  TwoLinears(const Mesh<World>& mesh, const TrainerOptions& options)
      : device(mesh.device()),
        first(mesh, read_linear(weights, "0")),
        second(mesh, read_linear(weights, "1")),
        trainer(mesh, parameters_of(first, second), weights, options) {}

  void backward(float to_first, float to_second) {
    for (const auto& [layer, input] : {std::pair{&first, to_first}, {&second, to_second}}) {
      const Tape tape(device);
      tape.backward(sum(device, layer->forward(tape.constant(filled({1, 3}, input)))));
    }
  }

  Checkpoint weights{TensorMap{{"0.weight", filled({2, 3}, 1)}, {"1.weight", filled({2, 3}, 1)}}};
  cpu::Device device;
  ReplicatedLinear<World> first;
  ReplicatedLinear<World> second;
  Trainer<World> trainer;
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a gradient that is not finite on one rank is refused by all, and leaves no trace") {
    on_meshes({"dp=3", "fsdp=2,dp=2"}, [](const Mesh<World>& mesh) {
      // The last is finite, but its square would make AdamW's second moment infinite.
      for (const auto& [bad, in_fp8] :
           {std::pair{NAN, true}, {NAN, false}, {INFINITY, false}, {1e30F, false}}) {
        const TrainerOptions options{.max_gradient_norm = 1,
                                     .fp8 = in_fp8 ? std::optional(Fp8Options{}) : std::nullopt};
        TwoLinears spoilt(mesh, options);
        TwoLinears clean(mesh, options);
        spoilt.backward(8, mesh.world().rank() == 2 ? bad : 1);
        CHECK_FAILS(
            NotFiniteError,
            "step 1 was not taken: the norm of its gradients is not finite; that of 1.weight",
            spoilt.trainer.step());
        for (TwoLinears* run : {&spoilt, &clean}) {
          run->backward(1, -2);
          run->trainer.step();
        }
        CHECK(spoilt.trainer.steps() == 1);
        CHECK(same_tensors(spoilt.trainer.weights(), clean.trainer.weights()));
        CHECK(same_tensors(spoilt.trainer.fp8_state(), clean.trainer.fp8_state()));
      }
    });
  }

  TEST_CASE("frozen weights have no gradient or state, and are exported as they were") {
    on_meshes({"tp=1", "pp=2,fsdp=2", "tp=2,ring=2", "dp=2,sp=2"}, [](const Mesh<World>& mesh) {
      for (const char* model : {"llama_tied", "llama_biased"}) {
        const SharedFolder folder(mesh.world());
        const NameFilter frozen = names_matching({"*.embed_tokens.*", "model.layers.[0].*"});
        LlamaRun run(mesh, fixture(model), "training_", {.frozen = frozen});
        TensorMap want = read_safetensors(fixture(model) / "training_expected.safetensors").tensors;
        std::erase_if(want, [&](const auto& entry) {
          return entry.first.starts_with("grad.") && frozen(entry.first.substr(5));
        });
        run.backward({.microbatches = 2});
        for (const Parameter& parameter : run.model.parameters())
          CHECK(!(frozen(parameter.name()) && parameter.gradient()));
        check_named(mesh.world(), run.trainer.gradients(), want, "grad.");

        run.trainer.step();
        run.trainer.save(folder.path);
        run.trainer.export_weights(folder.path, run.checkpoint);
        CHECK(Snapshot(folder.path).tensors().size() == 3 * run.trainer.names().size());
        const Checkpoint exported(folder.path);
        for (const auto& [name, tensor] : run.checkpoint.tensors())
          CHECK(same_bytes(exported.tensor(name), tensor) == frozen(name));
        folder.close();
      }
    });
  }

  TEST_CASE("ranks that resume from different snapshots of one step are told") {
    on_meshes({"dp=3"}, [](const Mesh<World>& mesh) {
      const SharedFolder folder(mesh.world());
      for (const char* name : {"fresh", "stale"}) {
        TwoLinears run(mesh, {});
        run.backward(1, name[0] == 'f' ? 1 : 2);
        run.trainer.step();
        run.trainer.save(folder.path / name);
      }
      const Snapshot own(folder.path / (mesh.world().rank() == 2 ? "stale" : "fresh"));
      TwoLinears run(mesh, {});
      CHECK_FAILS(MismatchError, "but rank 2 has step 1 with checksum", run.trainer.resume(own));
      CHECK(run.trainer.steps() == 0);
      folder.close();
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("no flipped bit in a snapshot is resumed from") {
    const TemporaryFolder folder;
    cpu::run_threads(1, [&](const World& world) {
      TwoLinears run(Mesh(world, MeshShape()), {.frozen = names_matching({"0.*"})});
      run.trainer.save(folder.path(), {{"note", "\xff"}}, DataPosition{1, 2});
    });
    const Facts whole = facts_of(Snapshot(folder.path()));
    const std::string bytes = content_of(folder / Snapshot::file_name);
    const auto flipped = [&](std::size_t bit) {
      std::string damaged = bytes;
      damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
      folder.write(Snapshot::file_name, damaged);
      return Snapshot(folder.path());
    };
    for (std::size_t bit = 0; bit < 8 * bytes.size(); bit += 7) {  // Reaches every byte.
      INFO("bit ", bit);
      try {
        // Only the header's padding has no meaning.
        CHECK((facts_of(flipped(bit)) == whole && bytes[bit / 8] == ' '));
      } catch (const FileError& error) {
        CHECK(Text{error.what()} == "snapshot.safetensors: ");
      }
    }
    CHECK_FAILS(FileError, "tensor weight.1.weight does not match", flipped(8 * bytes.size() - 1));
    CHECK_FAILS(FileError, "its header does not match", flipped(8 * (bytes.find("0.999") + 4)));
  }

  TEST_CASE("weights that are not finite replace no file") {
    cpu::run_threads(1, [](const World& world) {
      const TemporaryFolder folder;
      TwoLinears run(Mesh(world, MeshShape()), {.adamw = {.learning_rate = 1e5, .epsilon = 0}});
      run.backward(1, 1);
      run.trainer.step();
      run.trainer.save(folder.path());
      CHECK_FAILS(NotFiniteError, "0.weight is not finite in f16",
                  run.trainer.export_weights(folder.path(), run.weights, DType::f16));
      TwoLinears other(Mesh(world, MeshShape()), {.adamw = {.epsilon = 0}, .overwrite = true});
      other.trainer.step();  // Divides zero by zero.
      CHECK_FAILS(NotFiniteError, "weight.0.weight is not finite",
                  other.trainer.save(folder.path()));
      CHECK(Snapshot(folder.path()).header().adamw.learning_rate == 1e5);
    });
  }

  TEST_CASE("a snapshot resumes only with the frozen weights that it was trained with") {
    cpu::run_threads(1, [](const World& world) {
      const Mesh mesh(world, MeshShape());
      const TemporaryFolder folder;
      const TrainerOptions freezing{.frozen = names_matching({"0.weight"}), .overwrite = true};
      const auto resume = [&](const TrainerOptions& options) {
        TwoLinears(mesh, options).trainer.resume(Snapshot(folder.path()));
      };
      TwoLinears(mesh, {}).trainer.save(folder.path());
      CHECK_FAILS(FileError, "0.weight was not frozen, but is in this run", resume(freezing));
      TwoLinears(mesh, freezing).trainer.save(folder.path());
      CHECK_FAILS(FileError, "0.weight was frozen, but is not in this run", resume({}));

      const Checkpoint other(
          TensorMap{{"0.weight", filled({2, 3}, 2)}, {"1.weight", filled({2, 3}, 1)}});
      const ReplicatedLinear first(mesh, read_linear(other, "0"));
      const ReplicatedLinear second(mesh, read_linear(other, "1"));
      Trainer(mesh, parameters_of(first, second), other, freezing).save(folder.path());
      CHECK_FAILS(FileError, "the frozen tensor 0.weight was f32 [2, 3] with", resume(freezing));
    });
  }

  TEST_CASE("the learning rate follows transformers' schedules, and stays where its decay ends") {
    const TensorMap want = read_safetensors(fixture("fine_tune/expected.safetensors")).tensors;
    for (const auto& [name, decay] : {std::pair{"constant_with_warmup", RateDecay::constant},
                                      {"linear", RateDecay::linear},
                                      {"cosine", RateDecay::cosine}}) {
      const RateSchedule rates{.warmup = 3, .decay = decay, .total_steps = 11};
      CHECK(compare(tabulate({12}, [&](Index done) { return rates.factor(done); }), want.at(name),
                    near_float64));
      CHECK(rates.factor(19) == rates.factor(11));
    }
  }

  TEST_CASE("a shuffle takes each row once in an epoch, in an order that no batch size changes") {
    const auto take = [](RowOrder order, Index batch, Index epochs) {
      std::vector<Index> rows;
      while (order.position().epoch < epochs)
        std::ranges::copy(indices_of(order.next(batch)), std::back_inserter(rows));
      return rows;
    };
    const std::vector<Index> in_turn = take(RowOrder(13), 5, 1);
    const std::vector<Index> both = take(RowOrder(13, 1), 5, 2);
    const std::vector<Index> first(both.begin(), both.begin() + 13);
    const std::vector<Index> second(both.begin() + 13, both.end());
    CHECK(in_turn == indices_of(Ranges{{0, 13}}));
    CHECK((std::ranges::is_permutation(first, in_turn) && first != in_turn));
    CHECK((std::ranges::is_permutation(second, in_turn) && second != first));
    CHECK(take(RowOrder(13, 2), 5, 1) != first);
    CHECK(take(RowOrder(13, 1, {0, 6}), 4, 2) == std::vector(both.begin() + 6, both.end()));
    CHECK_FAILS(InvalidArgument, "cannot start at row 13", RowOrder(13, 1, {0, 13}));
  }

  TEST_CASE("labels default to the unmasked ids, and shared positions serve any rows") {
    const Tensor ids = from_values<std::uint8_t>({1, 2, 3, 4, 5, 6}, {3, 2});
    const Tensor mask = from_values<std::uint8_t>({1, 1, 1, 0, 0, 1}, {3, 2});
    const Tensor positions = from_values<Index>({4, 5}, {1, 2});
    const Examples some =
        Examples::from({{"input_ids", ids}, {"attention_mask", mask}, {"position_ids", positions}})
            .select({{2, 3}, {1, 2}});
    CHECK(to_values<Index>(some.labels) == std::vector<Index>{-100, 6, 3, -100});
    CHECK(some.counted_labels() == 0);  // No token comes before either.
    CHECK(Examples::from({{"input_ids", ids}, {"attention_mask", mask}}).counted_labels() == 1);
    CHECK(same_bytes(some.position_ids, positions));
    CHECK_FAILS(InvalidArgument, "labels has shape [1, 2]",
                Examples::from({{"input_ids", ids}, {"labels", positions}}));
  }

  TEST_CASE("a resumed log drops the steps that will be taken again, and a line that was cut") {
    const TemporaryFolder folder;
    const std::string kept = "{\"step\": 1}\n{\"step\": 2}\n";
    for (const char* rest : {"{\"step\": 3}\n{\"step\": 4}\n", "{\"step\": 3, \"lo"}) {
      TrainingLog(folder.write("log", kept + rest), 2).write({3, 0.5, 1e-5, 2, 100, NAN});
      CHECK(content_of(folder / "log") ==
            kept + R"({"step": 3, "loss": 0.5, "learning_rate": 1e-05, "gradient_norm": 2.0, )" +
                R"("tokens_per_second": 100.0, "validation_loss": null})" + '\n');
    }
  }

  TEST_CASE("a folder has one lock at a time") {
    const TemporaryFolder folder;
    std::optional<FolderLock> first(std::in_place, folder / "new");
    CHECK_FAILS(FileError, "another job is saving", FolderLock(folder / "new"));
    CHECK_FAILS(FileError, "another job is saving", FolderLock(folder / "new"));
    first.reset();
    CHECK(FolderLock(folder / "new").held());
    CHECK(std::filesystem::is_empty(folder / "new"));
  }
}

}  // namespace tests
