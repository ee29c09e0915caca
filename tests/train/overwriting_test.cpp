#include "tpkit/train/log.hpp"

#include "support/training.hpp"

namespace tests {

TEST_SUITE("ranks") {
  TEST_CASE("a trainer replaces only what it wrote or resumed, and all ranks hear of a refusal") {
    on_meshes({"tp=2"}, [](const Mesh<World>& mesh) {
      const SharedFolder folder(mesh.world());
      const auto new_run = [&](bool overwrite = false) {
        return LlamaRun(mesh, fixture("llama_biased"), "", {.overwrite = overwrite});
      };
      const auto save_all = [&](LlamaRun& run) {
        run.trainer.save(folder.path);
        run.trainer.export_weights(folder.path, run.checkpoint);
      };
      LlamaRun first = new_run();
      save_all(first);
      first.train(1);
      save_all(first);

      LlamaRun second = new_run();
      CHECK_FAILS(FileError, "it is a snapshot",
                  second.trainer.claim(folder.path, second.checkpoint));
      CHECK_FAILS(FileError, "it is a snapshot", second.trainer.save(folder.path));
      CHECK_FAILS(FileError, "would be lost",
                  second.trainer.export_weights(folder.path, second.checkpoint));
      second.trainer.resume(Snapshot(folder.path));
      CHECK(second.trainer.steps() == 1);
      save_all(second);

      LlamaRun third = new_run(/*overwrite=*/true);
      third.trainer.export_weights(folder.path, third.checkpoint);
      CHECK(!exists(folder.path / Snapshot::file_name));
      folder.close();
    });
  }
}

TEST_CASE("an export is refused if the original's file has changed since it was opened") {
  on_meshes({"tp=1"}, [](const Mesh<World>& mesh) {
    const TemporaryFolder folder;
    std::filesystem::copy(fixture("llama_biased"), folder / "model");
    LlamaRun run(mesh, folder / "model", "");
    std::filesystem::resize_file(folder / "model/model.safetensors", 0);
    CHECK_FAILS(FileError, "model.safetensors: it was changed",
                run.trainer.export_weights(folder / "out", run.checkpoint));
  });
}

TEST_CASE("a log is replaced only by its own run") {
  const TemporaryFolder folder;
  const Path log = folder / "log";
  TrainingLog(log).write({.step = 1, .loss = 2.5});
  CHECK_FAILS(FileError, "it is a training log", TrainingLog(log));
  CHECK_FAILS(FileError, "it is a training log", TrainingLog(log, 1, 2.0));
  TrainingLog(log, 1, 2.5).write({.step = 2});
  CHECK(TrainingLog::bytes_to_keep(log, 2, 0.0, false) == static_cast<Index>(file_size(log)));
  const TrainingLog afresh(log, 0, {}, /*overwrite=*/true);
  CHECK(file_size(log) == 0);
}

}  // namespace tests
