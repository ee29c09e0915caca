// Snapshots and logs that earlier releases wrote must keep opening.

#include <fstream>
#include <sstream>

#include "tpkit/decoder/examples.hpp"
#include "tpkit/io/checksums.hpp"
#include "tpkit/io/profile_file.hpp"
#include "tpkit/train/log.hpp"

#include "support/training.hpp"

namespace tests {
namespace {

/// The input of all the fixtures of decoders.
Examples old_examples() { return Examples::from(fixture_tensors("snapshot_v1/case")); }

/// Resumes `snapshot` with the settings in its header, and returns the losses of three more steps.
Tensor losses_after(const Snapshot& snapshot, const Mesh<World>& mesh, const Checkpoint& checkpoint,
                    const NameFilter& frozen, Index batch) {
  const SnapshotHeader& header = snapshot.header();
  const TrainerOptions options{.adamw = header.adamw,
                               .max_gradient_norm = header.max_gradient_norm,
                               .rates = header.rates,
                               .decay_vectors = header.decay_vectors,
                               .frozen = frozen};
  options.check();
  const Decoder<World> model = Decoder(mesh, checkpoint);
  Trainer trainer(mesh, model.parameters(), checkpoint, options);
  trainer.resume(snapshot);
  CHECK(snapshot.tensors().size() == 3 * trainer.names().size());
  RowOrder order(old_examples().rows(), /*shuffle*/ {}, header.position.value_or(DataPosition{}));
  std::vector<float> losses;
  while (losses.size() < 3) {
    const Examples some = old_examples().select(order.next(batch));
    losses.push_back(model.backward({some.input_ids}, some.labels));
    trainer.step();
  }
  return from_values(losses);
}

}  // namespace

TEST_CASE("a snapshot of format version 1 resumes, and is saved again unchanged") {
  const TemporaryFolder scratch;
  on_ranks(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"fsdp", 2}});
    const Checkpoint weights(fixture("snapshot_v1"));
    const Decoder<World> model = Decoder(mesh, weights, {.dtype = DType::bf16});
    const Snapshot snapshot(fixture("snapshot_v1/fp8"));
    const SnapshotHeader& header = snapshot.header();
    CHECK(header.fp8 == Fp8Recipe{.history = 1024, .rule = AmaxRule::max, .margin = 0});
    Trainer trainer(mesh, model.parameters(), weights,
                    TrainerOptions{.adamw = AdamW{.learning_rate = header.adamw.learning_rate},
                                   .max_gradient_norm = header.max_gradient_norm,
                                   .fp8 = Fp8Options{}});
    trainer.resume(snapshot);
    trainer.save(scratch.path());
    CHECK(Snapshot(scratch.path()).tensors().size() == snapshot.tensors().size());
    const Snapshot again(scratch.path());
    for (const auto& [name, tensor] : snapshot.tensors())
      CHECK(compare(again.tensors().at(name), tensor));

    const Tensor ids =
        read_safetensors(fixture("snapshot_v1/case.safetensors")).tensors.at("input_ids");
    start_profile(world);
    CHECK(model.backward({ids}, ids, BackwardOptions{.microbatches = 2, .recompute = true}) < 3);
    CHECK((trainer.gradient_norm() > 0 && trainer.gradients().size() == trainer.weights().size()));
    trainer.step(0.01);
    trainer.clear_gradients();
    write_profile(world, scratch / "trace.json");
    trainer.export_weights(scratch.path(), weights, DType::bf16);
    CHECK((trainer.steps() == 3 && !trainer.fp8_state().empty() &&
           Checkpoint(scratch.path()).contains(trainer.names().at(0))));
  });
}

TEST_CASE("an adapter that release 0.2 trained runs, and its training resumes") {
  const TensorMap want = fixture_tensors("adapter_0_2/expected");
  const Checkpoint base(fixture("snapshot_v1"));
  const Adapter saved = read_adapter(AdapterFile{.path = fixture("adapter_0_2"), .scale = 1});
  const AdapterLayer* layer = saved.find("model.layers.1.mlp.down_proj");
  CHECK((layer != nullptr && layer->scale == 1.5F && layer->down.shape() == Shape{2, 20} &&
         layer->up.shape() == Shape{12, 2}));
  const Snapshot snapshot(fixture("adapter_0_2"));
  std::ostringstream note;
  note << "3 rows with checksum " << std::hex << checksum(fixture_tensors("snapshot_v1/case"));
  CHECK(snapshot.header().notes.at("input") == note.str());

  const NewAdapterOptions options{
      .rank = 2, .alpha = 3, .targets = std::vector<std::string>{"q_proj", "down_proj"}, .seed = 5};
  const Checkpoint fresh =
      base.with(new_adapter(read_model(WeightSource(base), families<World>()).statement, options));
  on_ranks(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"tp", 2}});
    CHECK(compare(Decoder(mesh, base.with(saved)).forward({old_examples().input_ids}),
                  want.at("logits"), training_tolerance));
    CHECK(
        compare(losses_after(snapshot, mesh, fresh, {}, 3), want.at("losses"), training_tolerance));
  });
}

TEST_CASE("a snapshot of experts from release 0.2 resumes with its frozen tensors and schedule") {
  const Snapshot snapshot(fixture("experts_snapshot_0_2"));
  const SnapshotHeader& header = snapshot.header();
  CHECK((header.steps == 3 && header.position == DataPosition{.epoch = 1, .row = 2}));
  CHECK((header.rates.decay == RateDecay::cosine && header.frozen.contains("lm_head.weight")));
  on_ranks(2, [&](const World& world) {
    const NameFilter frozen =
        names_matching({"*.layers.0.*", "*.self_attn.*", "*embed*", "lm_head.*"});
    CHECK(compare(losses_after(snapshot, Mesh(world, MeshShape{{"tp", 2}}),
                               Checkpoint(fixture("experts_snapshot_0_2")), frozen, 2),
                  fixture_tensors("experts_snapshot_0_2/expected").at("losses"),
                  training_tolerance));
  });
}

TEST_CASE("a training log from release 0.2 is continued") {
  const TemporaryFolder scratch;
  const Path file = scratch / "log.jsonl";
  std::ofstream(file) << std::ifstream(fixture("adapter_0_2/log.jsonl")).rdbuf();
  TrainingLog(file, /*steps*/ 1)
      .write(LogEntry{.step = 2,
                      .loss = 3,
                      .learning_rate = 4,
                      .gradient_norm = 5,
                      .tokens_per_second = 6,
                      .validation_loss = 7});
  std::vector<Config> lines;
  std::ifstream log(file);
  for (std::string line; std::getline(log, line);) lines.push_back(Config::parse(line, "a line"));
  CHECK((lines.size() == 2 && lines.at(0).number("learning_rate") == 0.02));
  CHECK((lines.at(1).size("step") == 2 && lines.at(1).number("validation_loss") == 7));
}

TEST_CASE("a seed shuffles rows as in release 0.2, so a snapshot's position means the same rows") {
  CHECK(indices_of(RowOrder(7, /*shuffle*/ 1, DataPosition{1, 2}).next(5)) ==
        std::vector<Index>{2, 6, 3, 1, 5});
}

}  // namespace tests
