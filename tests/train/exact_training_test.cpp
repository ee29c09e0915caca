#include "support/exact_trial.hpp"

namespace tests {
namespace {

/// How one leg of a run is spread out. None of it may change a bit.
struct Leg {
  Plan plan{};
  ModelOptions building{};
  BackwardOptions backward{};
  int threads = 1;
  Index overlap_rows = 256;
  Index bucket_bytes = Index{8} << 20;
};

/// A seeded model, batch and optimiser, which can be trained in legs on different meshes.
class TrainingTrial {
 public:
  using Draw = std::function<std::string(ExactTrial&)>;

  TrainingTrial(std::uint64_t seed, const Draw& draw)
      : trial_(seed),
        seed_(seed),
        checkpoint_(drawn_checkpoint(draw)),
        blueprint_(read_model(WeightSource(checkpoint_), families<World>())),
        experts_(blueprint_.sizes.experts.count) {
    blueprint_.sizes.vocabulary > 0 ? draw_text() : draw_clips();
    dtype_ = trial_.one_of<DType>({DType::f32, DType::bf16});
    options_.adamw.learning_rate = 1e-2;
    if (trial_.between(0, 1) == 0) options_.max_gradient_norm = 0.1;
    if (checkpoint_.adapters().empty() && trial_.between(0, 2) == 0) options_.fp8.emplace();
    if (experts_ > 0) backward_.balance_loss = trial_.one_of<float>({0, 0.5});
    backward_.microbatch_tokens = trial_.one_of<Index>({8, 40, 512});
  }

  /// A leg on one rank, with one thread.
  Leg plain_leg() const { return {.building = {.dtype = dtype_}, .backward = backward_}; }

  Leg drawn_leg(int ranks) {
    Leg leg = plain_leg();
    leg.plan = trial_.drawn_plan(ranks, {"dp", "fsdp", "tp", "sp", "ring", "pp"});
    if (experts_ > 0 && trial_.between(0, 1) == 0) leg.building.experts.over = {"tp", "sp", "ring"};
    leg.backward.microbatches = trial_.between(1, 4);
    leg.backward.schedule =
        trial_.one_of<ScheduleKind>({ScheduleKind::one_f_one_b, ScheduleKind::gpipe});
    leg.backward.recompute = trial_.between(0, 1) == 0;
    leg.threads = static_cast<int>(trial_.between(1, 2));
    leg.overlap_rows = trial_.one_of<Index>({0, 2, 256});
    leg.bucket_bytes = trial_.one_of<Index>({1, 5000, Index{8} << 20});
    return leg;
  }

  /// Takes two steps on `mesh`, after any that are saved in `folder`, and saves there. Rank 0 gets
  /// each step's loss, norm and gradients, and what it saved.
  TensorMap train(const World& world, const Leg& leg, const Path& folder) const {
    INFO(story_of(leg));
    const Mesh<World> mesh(CountingWorld{world, cpu::Device({.threads = leg.threads})}, leg.plan,
                           {.overlap_rows = leg.overlap_rows, .exact = true});
    if (inputs_.contains("labels")) {
      const Decoder model(mesh, checkpoint_, read_decoder(checkpoint_, decoder_families()),
                          leg.building);
      return take_steps(mesh, model.parameters(), leg, folder, [&] {
        return model.backward({inputs_.at("ids"), inputs_.at("mask")}, inputs_.at("labels"),
                              leg.backward);
      });
    }
    const auto squares = [&](const Tensor& x) {
      return squared_error(mesh.device(), x, host_zeros(x.shape())).reshape({1});
    };
    if (inputs_.contains("audio_hidden_states")) {
      const H3 model(mesh, checkpoint_, leg.building);
      const auto loss = [&](const H3Outputs& got, Range) {
        return add(mesh.device(), squares(got.video), squares(got.audio));
      };
      return take_steps(mesh, model.parameters(), leg, folder, [&] {
        return model.backward(inputs_from<H3Inputs>(inputs_), loss, leg.backward);
      });
    }
    const Wan model(mesh, checkpoint_, leg.building);
    const auto loss = [&](const Tensor& got, Range) { return squares(got); };
    return take_steps(mesh, model.parameters(), leg, folder, [&] {
      return model.backward(inputs_from<WanInputs>(inputs_), loss, leg.backward);
    });
  }

  /// Holds a run in two drawn legs to the bytes of one rank's.
  void check() {
    const std::array legs{drawn_leg(static_cast<int>(seed_ % 8 + 2)),
                          drawn_leg(static_cast<int>(trial_.between(1, 6)))};
    on_ranks(std::max(legs[0].plan.mesh().ranks(), legs[1].plan.mesh().ranks()),
             [&](const World& world) {
               const SharedFolder folder(world);
               const World alone = world.split(world.rank(), 0);
               for (const Leg& leg : legs) {
                 const bool takes_part = world.rank() < leg.plan.mesh().ranks();
                 const World ranks = world.split(takes_part ? 0 : 1, 0);
                 const TensorMap got =
                     takes_part ? train(ranks, leg, folder.path / "legs") : TensorMap{};
                 if (world.rank() != 0) continue;
                 std::string differing;
                 for (const auto& [name, want] : train(alone, plain_leg(), folder.path / "alone")) {
                   if (differing.size() < 300 && !same_bytes(got.at(name), want))
                     differing += name + "; ";
                 }
                 INFO(story_of(leg));
                 CHECK(differing == "");
               }
               folder.close();
             });
  }

 private:
  std::string story_of(const Leg& leg) const {
    return detail::concat("seed ", seed_, ", mesh ", leg.plan.mesh(), ", ", dtype_,
                          options_.fp8 ? " and FP8: " : ": ", trial_.story);
  }

  TensorMap take_steps(const Mesh<World>& mesh, const Parameters& parameters, const Leg& leg,
                       const Path& folder, const std::function<float()>& backward) const {
    TrainerOptions options = options_;
    options.bucket_bytes = leg.bucket_bytes;
    Trainer trainer(mesh, parameters, checkpoint_, options);
    if (std::filesystem::exists(folder)) trainer.resume(Snapshot(folder));
    TensorMap all;
    for (const std::string step : {"first ", "second "}) {
      const float loss = backward();
      for (const auto& [name, gradient] : trainer.gradients()) all[step + name] = gradient;
      all[step + "loss and norm"] = floats({loss, trainer.step().gradient_norm}, {2});
    }
    trainer.save(folder);
    if (mesh.world().rank() == 0) all.merge(read_safetensors(folder / Snapshot::file_name).tensors);
    return all;
  }

  /// Rows with gaps, of which some labels count.
  void draw_text() {
    const Shape shape{trial_.between(1, 7), trial_.between(2, seed_ % 3 == 0 ? 150 : 20)};
    inputs_["ids"] = trial_.random.integers(shape, {0, blueprint_.sizes.vocabulary});
    inputs_["mask"] =
        tabulate(shape, [&](Index i) { return i < 2 || trial_.between(0, 5) > 0; }, DType::i64);
    const std::vector<Index> ids = to_values<Index>(inputs_["ids"]);
    inputs_["labels"] = tabulate(
        shape,
        [&](Index i) { return i < 2 || trial_.between(0, 3) > 0 ? detail::at(ids, i) : -100; },
        DType::i64);
  }

  void draw_clips() {
    inputs_ = blueprint_.seeded_inputs(trial_.between(8, 90), seed_);
    const Index batch = trial_.between(1, 3);
    for (auto& [name, tensor] : inputs_) {
      if (name.ends_with("hidden_states"))
        tensor = trial_.random.normal(tensor.shape().with(0, batch));
    }
    // H3's rows need not be in the order of their tokens.
    if (inputs_.contains("video_indices")) {
      std::vector<Index> tokens = to_values<Index>(inputs_["video_indices"]);
      std::ranges::reverse(tokens);
      inputs_["video_indices"] = from_values(tokens);
    }
  }

  /// Dense weights, or any format with an adapter.
  Checkpoint drawn_checkpoint(const Draw& draw) {
    const std::string settings = draw(trial_);
    if (trial_.between(0, 2) > 0) return trial_.weights_of(settings, WeightFormat::f32);
    const Checkpoint weights = trial_.weights_of(settings, static_cast<WeightFormat>(seed_ % 5));
    const bool takes_dropout = settings.find("experts") == std::string::npos;
    return trial_.adapted(weights, takes_dropout ? trial_.one_of<float>({0, 0.2F}) : 0);
  }

  ExactTrial trial_;
  std::uint64_t seed_;
  Checkpoint checkpoint_;
  Blueprint<World> blueprint_;
  Index experts_;
  TensorMap inputs_;
  DType dtype_ = DType::f32;
  TrainerOptions options_;
  BackwardOptions backward_;
};

TrainingTrial::Draw decoder_of(std::string (*drawn_family)(ExactTrial&)) {
  return [=](ExactTrial& trial) {
    const std::string settings = drawn_decoder(trial, drawn_family(trial));
    return settings + R"(, "tie_word_embeddings": )" +
           (trial.between(0, 1) == 0 ? "true" : "false");
  };
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("exact training has the same bits on any mesh, and across a resume on another") {
    for (std::uint64_t seed = 0; seed < 40; ++seed)
      TrainingTrial(seed, decoder_of(drawn_dense_family)).check();
  }

  TEST_CASE("exact training of experts has the same bits too, with the balance loss") {
    for (std::uint64_t seed = 0; seed < 24; ++seed)
      TrainingTrial(seed, decoder_of(drawn_mixture)).check();
  }

  TEST_CASE("exact training of the hybrid families has the same bits too") {
    for (std::uint64_t seed = 0; seed < 32; ++seed)
      TrainingTrial(seed, decoder_of(drawn_hybrid)).check();
  }

  TEST_CASE("exact training of H3 has the same bits too") {
    for (std::uint64_t seed = 0; seed < 16; ++seed) TrainingTrial(seed, drawn_h3).check();
  }

  TEST_CASE("exact training of Wan has the same bits too") {
    for (std::uint64_t seed = 0; seed < 16; ++seed) TrainingTrial(seed, drawn_wan).check();
  }

  TEST_CASE("the exact sum of squares is float64's over a wide range, and infinite beyond it") {
    on_ranks(3, [](const World& world) {
      const auto squares = [&](const Tensor& all) {
        const Tensor own =
            all.slice(0, balanced_ranges(all.size(0), 3)[detail::to_size(world.rank())]);
        return detail::exact_sum_of_squares(world, {host_clone(own, DType::f64)});
      };
      for (const double deviation : {1e-7, 1e-3, 1.0, 1e6}) {
        const Tensor values = Random(1).normal({70001}, deviation);
        double want = 0;
        for (const double value : to_values<double>(values)) want += value * value;
        CHECK(squares(values) / want == doctest::Approx(1).epsilon(1e-6));
      }
      for (const float wild : {4e7F, INFINITY, NAN})
        CHECK(std::isinf(squares(floats({1, wild, 2}, {3}))));
    });
  }

  TEST_CASE("exact training refuses by name what it cannot make exact") {
    on_meshes({"tp=2,sp=2"}, [](const Mesh<World>& inexact) {
      const Mesh<World> mesh(inexact.world(), inexact.plan(), exactly);
      const Checkpoint mixture(fixture("experts/qwen3_moe"));
      const Decoder model(mesh, mixture, read_decoder(mixture, decoder_families()),
                          {.experts = {.over = {"sp"}}});
      CHECK_FAILS(
          InvalidArgument, "needs reduce_amax",
          Trainer(mesh, model.parameters(), mixture, {.fp8 = Fp8Options{.reduce_amax = false}}));
      const Trainer trainer(mesh, model.parameters(), mixture);
      const Tensor ids = filled({1, 8}, 1, DType::i64);
      CHECK_FAILS(InvalidArgument, "cannot train experts that are spread",
                  model.backward({ids}, ids));
    });
  }
}

}  // namespace tests
