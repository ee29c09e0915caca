#include "decoder/small_decoders.hpp"

namespace tests {
namespace {

Decoder<World> decoder_on(const Mesh<World>& mesh, const Checkpoint& weights,
                          const ModelOptions& options = {}) {
  return {mesh, weights, read_decoder(weights, decoder_families()), options};
}

/// One step on a fixed batch.
void train_a_step(const Decoder<World>& model, Trainer<World>& trainer) {
  const Tensor ids = Random(3).integers({3, 9}, {0, small_vocabulary});
  model.backward({ids}, ids);
  trainer.step();
}

/// Trains on the first ranks of a world, and runs on the last, which may be the same ones. The
/// running model must then give the logits of the trained one.
void check_move(const Checkpoint& weights, const char* training, const char* running, int ranks) {
  const MeshShape from = MeshShape::parse(training);
  const MeshShape to = MeshShape::parse(running);
  on_ranks(ranks, [&](const World& world) {
    INFO(training, " to ", running);
    const bool trains = world.rank() < from.ranks();
    const bool runs = world.rank() >= ranks - to.ranks();
    const World trainers = world.split(trains ? 0 : 1, 0);
    const World runners = world.split(runs ? 0 : 1, 0);
    std::optional<Decoder<World>> policy;
    std::optional<Decoder<World>> sampler;
    std::optional<Trainer<World>> trainer;
    if (trains) {
      policy.emplace(
          decoder_on({trainers, from, {.exact = true}}, weights, {.dtype = DType::bf16}));
      trainer.emplace(policy->mesh(), policy->parameters(), weights,
                      TrainerOptions{.adamw = {1e-2}});
    }
    if (runs)
      sampler.emplace(decoder_on({runners, to, {.exact = true}}, weights, {.dtype = DType::bf16}));
    const WeightMover mover(world, trains ? &*trainer : nullptr,
                            runs ? sampler->parameters() : Parameters());

    const Tensor ids = Random(4).integers({1, 7}, {0, small_vocabulary});
    const auto logits = [&](const std::optional<Decoder<World>>& model, int root) {
      return broadcast(world, model ? model->forward({ids}) : host_zeros({1, 7, small_vocabulary}),
                       root);
    };
    for (int step = 0; step < 2; ++step) {
      if (trains) train_a_step(*policy, *trainer);
      CHECK(!same_bytes(logits(sampler, ranks - 1), logits(policy, 0)));
      mover.move();
      CHECK(same_bytes(logits(sampler, ranks - 1), logits(policy, 0)));
    }
  });
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a loss of one's own that is the mean cross entropy has transformers' gradients") {
    const Path folder = fixture("llama_tied");
    const TensorMap want = read_safetensors(folder / "training_expected.safetensors").tensors;
    on_meshes(
        {"tp=1", "tp=3,sp=2", "ring=3,dp=2", "pp=2,fsdp=2,tp=2"}, [&](const Mesh<World>& mesh) {
          LlamaRun run(mesh, folder, "training_");
          const DecoderInputs inputs{run.batch["input_ids"], run.batch["attention_mask"]};
          const Tensor scores = run.model.log_probabilities(inputs, run.batch["labels"]);
          const std::vector<float> all = to_values<float>(scores);
          const auto labels = static_cast<float>(std::ssize(all) - std::ranges::count(all, 0.F));
          const auto mean = [&](const ScoredLabels& scored) {
            LossTerm term{0, std::vector(scored.columns.size(), -1 / labels)};
            for (std::size_t i = 0; i < scored.columns.size(); ++i) {
              term.value -= scored.log_probabilities[i] / labels;
              CHECK(scored.log_probabilities[i] ==
                    doctest::Approx(
                        detail::at(all, scored.row * scores.size(1) + scored.columns[i])));
            }
            return term;
          };
          const float loss = run.model.backward_with(mean, inputs, run.batch["labels"],
                                                     {.microbatches = 2, .recompute = true});
          CHECK(loss == doctest::Approx(to_values<float>(want.at("losses"))[0]));
          check_named(mesh.world(), run.trainer.gradients(), want, "grad.");
        });
  }

  TEST_CASE("each label's slope weights its own gradient") {
    const Checkpoint weights = small_decoder(with_full_attention);
    const Tensor ids = Random(1).integers({3, 8}, {0, small_vocabulary});
    on_meshes({"tp=2,ring=2", "dp=2,pp=2"}, [&](const Mesh<World>& mesh) {
      const Decoder model = decoder_on(mesh, weights);
      Trainer trainer(mesh, model.parameters(), weights);
      for (const Index column : {2, 7}) {
        const auto label = [&](Index i) {
          return i == 8 + column ? detail::at(to_values<Index>(ids), i) : -100;
        };
        model.backward({ids}, tabulate(ids.shape(), label, DType::i64),
                       {.scale = static_cast<float>(column)});
      }
      const TensorMap want = trainer.gradients();
      trainer.clear_gradients();
      const auto weighted = [](const ScoredLabels& scored) {
        LossTerm term;
        for (const Index column : scored.columns)
          term.slopes.push_back(scored.row == 1 && column % 5 == 2 ? -static_cast<float>(column)
                                                                   : 0);
        return term;
      };
      model.backward_with(weighted, {ids}, ids);
      check_named(mesh.world(), trainer.gradients(), want, "");
    });
  }

  TEST_CASE("a trainer's mesh recomputes the log-probabilities of another's samples to the bit") {
    for (const char* family : {with_full_attention, with_a_window, with_experts}) {
      const Checkpoint weights = small_decoder(family);
      on_ranks(6, [&](const World& world) {
        const auto on = [&](const char* mesh) {
          return decoder_on({world, MeshShape::parse(mesh), {.exact = true}}, weights,
                            {.dtype = DType::bf16});
        };
        const Decoder sampler = on("tp=3,ring=2");
        SequenceCache cache = sampler.sequence_cache();
        std::vector<SequenceStep> step{{cache.add(), {5}, Sampling{.temperature = 1.3, .seed = 2}}};
        std::vector<Index> ids{5};
        std::vector<float> sampled{0};
        while (ids.size() < 70) {
          const NextToken next = sampler.next(step, cache)[0];
          step[0].ids = {ids.emplace_back(next.id)};
          sampled.push_back(next.log_probability);
        }
        CHECK(to_values<float>(on("tp=2,sp=3").log_probabilities({one_row(ids)}, one_row(ids))) ==
              sampled);
      });
    }
  }

  TEST_CASE("live weights and adapters move to another mesh, on the same ranks or on others") {
    for (const char* family : {with_some_windows, with_experts}) {
      const Checkpoint weights = small_decoder(family);
      const Statement statement =
          read_model(WeightSource::shapes(weights), families<World>()).statement;
      for (const Checkpoint& trained :
           {weights, weights.with(new_adapter(statement, {.rank = 3}))}) {
        check_move(trained, "fsdp=2,tp=2", "tp=4", 4);
        check_move(trained, "pp=2,dp=2", "tp=3", 7);
        check_move(trained, "tp=5", "pp=2,fsdp=2", 6);
      }
    }
  }

  TEST_CASE("an engine drops its cached prefixes when weights move in") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_ranks(2, [&](const World& world) {
      const Decoder policy =
          decoder_on({world, MeshShape::parse("fsdp=2"), {.exact = true}}, weights);
      const Decoder sampler =
          decoder_on({world, MeshShape::parse("tp=2"), {.exact = true}}, weights);
      Trainer trainer(policy.mesh(), policy.parameters(), weights, {.adamw = {1e-2}});
      const WeightMover mover(world, &trainer, sampler.parameters());
      Engine engine(sampler, {.tokens = 256});
      for (int round = 0; round < 2; ++round) {
        std::vector<Index> ids{1, 2, 3, 4, 5, 6};
        ReplyEvent got{};
        if (world.rank() == 0)
          engine.submit({.prompt = ids, .count = 1, .on_event = [&](const ReplyEvent& event) {
                           got = event;
                         }});
        while (engine.step()) {
        }
        ids.push_back(to_values<Index>(broadcast(world, from_values(std::vector{got.id}), 0))[0]);
        const float want =
            to_values<float>(policy.log_probabilities({one_row(ids)}, one_row(ids))).back();
        CHECK((world.rank() != 0 || got.log_probability == want));
        train_a_step(policy, trainer);
        mover.move();
      }
      CHECK(engine.stats().reused == 0);
    });
  }

  TEST_CASE("a move between models that do not match is refused on every rank") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_meshes({"tp=2"}, [&](const Mesh<World>& mesh) {
      const Decoder policy = decoder_on(mesh, weights);
      const Trainer trainer(mesh, policy.parameters(), weights);
      CHECK_FAILS(InvalidArgument,
                  "the running model has no parameter model.layers.0.self_attn.k_norm.weight",
                  WeightMover(mesh.world(), &trainer,
                              decoder_on(mesh, small_decoder(with_a_window)).parameters()));
      CHECK_FAILS(InvalidArgument, "no rank has a trainer",
                  WeightMover(mesh.world(), nullptr, decoder_on(mesh, weights).parameters()));
      CHECK_FAILS(InvalidArgument, "1 ranks passed a trainer, but its mesh has 2",
                  WeightMover(mesh.world(), mesh.world().rank() == 0 ? &trainer : nullptr,
                              decoder_on(mesh, weights).parameters()));
      const Statement statement =
          read_model(WeightSource::shapes(weights), families<World>()).statement;
      const auto adapted = [&](double alpha) {
        return weights.with(new_adapter(statement, {.rank = 2, .alpha = alpha}));
      };
      const Decoder tuned = decoder_on(mesh, adapted(2));
      const Trainer tuner(mesh, tuned.parameters(), adapted(2));
      CHECK_FAILS(InvalidArgument, "has the scale 1 in the trainer, but 3 in",
                  WeightMover(mesh.world(), &tuner, decoder_on(mesh, adapted(6)).parameters()));
      CHECK_FAILS(InvalidArgument, "has a trainer of its own",
                  WeightMover(mesh.world(), &trainer, policy.parameters()));
    });
  }
}

}  // namespace tests
