// As api_0_2.cpp, for checkpoints, adapters and training, and for the files that release 0.2 wrote:
// the fixtures named *_0_2. Never edit it, or them.

#include <fstream>
#include <sstream>

#include "tpkit/io/adapter.hpp"
#include "tpkit/io/checksums.hpp"
#include "tpkit/io/companions.hpp"
#include "tpkit/io/convert_options.hpp"
#include "tpkit/io/converted_config.hpp"
#include "tpkit/io/folder_lock.hpp"
#include "tpkit/io/read_adapter.hpp"
#include "tpkit/io/write_scheme.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/train/examples.hpp"
#include "tpkit/train/export.hpp"
#include "tpkit/train/log.hpp"
#include "tpkit/train/name_filter.hpp"
#include "tpkit/train/rate_schedule.hpp"
#include "tpkit/train/row_order.hpp"
#include "tpkit/train/shard_files.hpp"
#include "tpkit/train/snapshot_header.hpp"
#include "tpkit/train/trainer_options.hpp"

#include "api_0_2.hpp"

namespace released_0_2 {

/// The input of all the fixtures of decoders.
inline Examples examples() { return Examples::from(stored("snapshot_v1/case")); }

inline Statement statement_of(const Checkpoint& checkpoint) {
  return read_model(WeightSource(checkpoint), families<Comm>()).statement;
}

/// Resumes `snapshot` with the settings in its header, and returns the losses of three more steps.
inline Tensor losses_after(const Snapshot& snapshot, const Mesh<Comm>& mesh,
                           const Checkpoint& checkpoint, const NameFilter& frozen, Index batch) {
  const SnapshotHeader& header = snapshot.header();
  const TrainerOptions options{.adamw = header.adamw,
                               .max_gradient_norm = header.max_gradient_norm,
                               .rates = header.rates,
                               .decay_vectors = header.decay_vectors,
                               .frozen = frozen};
  options.check();
  const Decoder<Comm> model = decoder_of(mesh, checkpoint);
  Trainer trainer(mesh, model.parameters(), checkpoint, options);
  trainer.resume(snapshot);
  CHECK(snapshot.tensors().size() == 3 * trainer.names().size());
  RowOrder order(examples().rows(), /*shuffle*/ {}, header.position.value_or(DataPosition{}));
  Floats losses;
  while (losses.size() < 3) {
    const Examples some = examples().select(order.next(batch));
    losses.push_back(model.backward({some.input_ids}, some.labels));
    trainer.step();
  }
  return from_values(losses);
}

TEST_SUITE("released") {
  TEST_CASE("0.2: converted checkpoints in 8 bits") {
    const TensorMap want = stored("converted_0_2/expected");
    CHECK(want.size() == 6);
    cpu::run_threads(2, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      for (const auto& named : want) {
        const std::string& name = named.first;
        INFO(name);
        const Path file = fixture("converted_0_2/" + name + ".safetensors");
        const Checkpoint checkpoint(file, {.activations = ActivationPrecision::full});
        CHECK(near(decoder_of(mesh, checkpoint).forward({examples().input_ids}), named.second));
        CHECK(unused_tensors(checkpoint, statement_of(checkpoint).schema()).empty());
        const Linear layer = read_linear(Checkpoint(file), "model.layers.0.self_attn.q_proj");
        CHECK(layer.full_precision_matrix_mult ==
              (name == "int8_modelopt" || name == "fp8_experts"));
      }
    });
  }

  TEST_CASE("0.2: an H3 and its adapter that record the order of q, k and v") {
    cpu::run_threads(1, [](const Comm& world) {
      const Checkpoint checkpoint(
          fixture("h3_0_2/model.safetensors"),
          CheckpointOptions{.hints = Metadata{{"qkv-order", "stacked"}},
                            .adapters = std::vector{AdapterFile{fixture("h3_0_2/adapter")}}});
      CHECK(checkpoint.adapters().at(0).interleaved_qkv);
      const H3Outputs got = H3(Mesh(world, MeshShape()), checkpoint)
                                .forward(inputs_from<H3Inputs>(stored("h3_0_2/case")));
      CHECK(near(got.video, stored("h3_0_2/expected").at("sample")));
      CHECK(near(got.audio, stored("h3_0_2/expected").at("audio_sample")));
    });
  }

  TEST_CASE("0.2: a saved adapter, and its snapshot") {
    const TensorMap want = stored("adapter_0_2/expected");
    const Checkpoint base(fixture("snapshot_v1"));
    const Adapter saved = read_adapter(AdapterFile{.path = fixture("adapter_0_2"), .scale = 1});
    const AdapterLayer* layer = saved.find("model.layers.1.mlp.down_proj");
    CHECK((layer != nullptr && layer->scale == 1.5F && layer->down.shape() == Shape{2, 20} &&
           layer->up.shape() == Shape{12, 2}));
    const Snapshot snapshot(fixture("adapter_0_2"));
    std::ostringstream note;
    note << "3 rows with checksum " << std::hex << checksum(stored("snapshot_v1/case"));
    CHECK(snapshot.header().notes.at("input") == note.str());

    const NewAdapterOptions options{.rank = 2,
                                    .alpha = 3,
                                    .targets = std::vector<std::string>{"q_proj", "down_proj"},
                                    .seed = 5};
    const Checkpoint fresh = base.with(new_adapter(statement_of(base), options));
    cpu::run_threads(2, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      CHECK(near(decoder_of(mesh, base.with(saved)).forward({examples().input_ids}),
                 want.at("logits")));
      CHECK(near(losses_after(snapshot, mesh, fresh, {}, 3), want.at("losses")));
    });
  }

  TEST_CASE("0.2: a snapshot of experts, with frozen tensors and a schedule") {
    const Snapshot snapshot(fixture("experts_snapshot_0_2"));
    const SnapshotHeader& header = snapshot.header();
    CHECK((header.steps == 3 && header.position == DataPosition{.epoch = 1, .row = 2}));
    CHECK((header.rates.decay == RateDecay::cosine && header.frozen.contains("lm_head.weight")));
    cpu::run_threads(2, [&](const Comm& world) {
      const NameFilter frozen =
          names_matching({"*.layers.0.*", "*.self_attn.*", "*embed*", "lm_head.*"});
      CHECK(near(losses_after(snapshot, Mesh(world, MeshShape{{"tp", 2}}),
                              Checkpoint(fixture("experts_snapshot_0_2")), frozen, 2),
                 stored("experts_snapshot_0_2/expected").at("losses")));
    });
  }

  TEST_CASE("0.2: a training log") {
    const Scratch scratch;
    const Path file = scratch.path / "log.jsonl";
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

  TEST_CASE("0.2: converting, with an adapter merged") {
    const Scratch scratch;
    const Checkpoint adapted =
        Checkpoint(fixture("snapshot_v1")).with(read_adapter({fixture("adapter_0_2")}));
    const Statement statement = statement_of(adapted);
    ConvertOptions options{.to = WeightFormat::f32,
                           .roles = statement.roles(),
                           .updates = statement.updates,
                           .on_warning = [](const std::string& warning) { FAIL(warning); }};
    convert(cpu::Device(), adapted, scratch.path / "merged", options);
    cpu::run_threads(1, [&](const Comm& world) {
      CHECK(near(decoder_of(Mesh(world, MeshShape()), Checkpoint(scratch.path / "merged"))
                     .forward({examples().input_ids}),
                 stored("adapter_0_2/expected").at("logits")));
    });

    options.to = WeightFormat::int8;
    options.roles["model.layers.0.mlp.up_proj.weight"] = WeightRole::exact;
    Index quantized = 0;
    options.on_layer = [&](const ConvertedLayer& layer) {
      if (layer.error.value_or(1) < 0.01 && !layer.became_weight_only) ++quantized;
    };
    const Config config = convert(cpu::Device(), adapted, scratch.path / "int8", options);
    CHECK((quantized == 13 && same_model(config, adapted.config())));
    CHECK(!same_model(config, config.with_defaults(R"({"sliding_window": 3})")));
  }

  TEST_CASE("0.2: fine-tuning") {
    const RateSchedule rates{
        .warmup = 2, .decay = RateDecay::linear, .total_steps = 4, .final_fraction = 0.5};
    CHECK((rates.factor(1) == 0.5 && rates.factor(3) == 0.75 && rate_decay_names[1] == "linear"));
    // A snapshot's position means the same rows only while a seed gives the same order.
    CHECK(indices_of(RowOrder(7, /*shuffle*/ 1, DataPosition{1, 2}).next(5)) ==
          Indices{2, 6, 3, 1, 5});
    CHECK(printable("a\n") == "a\\x0a");

    const Scratch scratch;
    const Path original = scratch.path / "original";
    copy_companion(fixture("snapshot_v1"), original);
    Config().write(original / "tokenizer.json");
    const Checkpoint checkpoint(original);
    CHECK(same_place(companion_files(checkpoint).at(0), original / "../original/tokenizer.json"));
    const Path run = scratch.path / "run";
    const FolderLock lock(run);
    if (lock.held()) CHECK_THROWS_AS(FolderLock{run}, FileError);

    cpu::run_threads(1, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape());
      const Decoder<Comm> model = decoder_of(mesh, checkpoint);
      const Examples all = examples();
      CHECK((all.tokens() == 7 && all.counted_labels() == 18));
      const auto loss = [&](const Examples& some) {
        return model.loss(
            {some.input_ids, some.attention_mask, some.position_ids, some.sequence_ids},
            some.labels);
      };
      CHECK(mean_loss(all, 2, loss) == doctest::Approx(loss(all)));

      Trainer trainer(mesh, model.parameters(), checkpoint,
                      TrainerOptions{.rates = rates, .frozen = names_matching({"*.norm.*"})});
      CHECK(trainer.frozen_names() == std::vector<std::string>{"model.norm.weight"});
      model.backward({all.input_ids}, all.labels);
      const StepResult result = trainer.step();
      CHECK((result.learning_rate == 0 && result.gradient_norm > 0));
      model.backward({all.input_ids}, all.labels, {.scale = INFINITY});
      CHECK_THROWS_AS(trainer.step(), NotFiniteError);
      trainer.save(run, Metadata{}, DataPosition{1, 2});
      trainer.export_weights(run, checkpoint);
    });
    CHECK(Snapshot(run).header().position == DataPosition{1, 2});
    CHECK(exported_files(run, checkpoint).size() == 3);
    for (const Path& file : exported_files(run, checkpoint)) CHECK_NOTHROW(require_readable(file));
    CHECK(!checkpoint.with_tensors({}).contains("model.norm.weight"));
  }
}

}  // namespace released_0_2
