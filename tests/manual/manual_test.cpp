#include "manual/snippets.hpp"
#include "support/float64.hpp"
#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// An empty working folder, since the manual's code names its files by relative paths.
class WorkingFolder {
 public:
  WorkingFolder() { std::filesystem::current_path(folder_.path()); }
  WorkingFolder(const WorkingFolder&) = delete;
  WorkingFolder& operator=(const WorkingFolder&) = delete;
  ~WorkingFolder() {
    std::error_code ignored;
    std::filesystem::current_path(before_, ignored);
  }

  static void link(const Path& name, const Path& target) {
    std::filesystem::create_directories("." / name.parent_path());
    std::filesystem::create_symlink(target, name);
  }

 private:
  Path before_ = std::filesystem::current_path();
  TemporaryFolder folder_;
};

constexpr Tolerance manual_tolerance{.of_largest = 1e-4};

}  // namespace

TEST_CASE("the manual's layers give float64's answer, and its tape a gradient") {
  const WorkingFolder here;
  const TensorMap weights = random_weights({{"mlp.gate_proj.weight", {7, 5}},
                                            {"mlp.up_proj.weight", {7, 5}},
                                            {"mlp.down_proj.weight", {5, 7}}},
                                           1);
  write_safetensors("model.safetensors", weights);
  const auto times = [&](const Tensor& x, const std::string& name) {
    return float64::linear(x, weights.at("mlp." + name + "_proj.weight"), {});
  };
  const Tensor x = Random(1).normal({2, 11, 5});
  const auto gated = [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; };
  const Tensor want = times(float64::zip(times(x, "gate"), times(x, "up"), gated), "down");
  cpu::run_threads(
      6, [&](const World& world) { CHECK(compare(manual::layers(world, x), want, near_float64)); });

  cpu::run_threads(1, [&](const World& world) {
    const Mesh mesh(world, Plan());
    const Mlp mlp(mesh, {.up = Linear{filled({1, 1}, 2)},
                         .down = Linear{filled({1, 1}, 3)},
                         .activation = Activation::relu});
    manual::taped(mesh, mlp, mesh.tokens(1), filled({1, 1, 1}, 1), filled({1, 1, 1}, 5));
    CHECK(first_value(mlp.parameters().at(0).gradient()) == 2 * (6 - 5) * 3);

    const Tape tape(mesh.device());
    const Tensor y = manual::own_operation(mesh.device(), tape.constant(filled({1}, 4)));
    CHECK((first_value(y) == 8 && Tape::of(y)));
  });
}

TEST_CASE("the manual's attention, cache and experts run") {
  cpu::run_threads(3, [](const World& world) {
    const Mesh mesh(world, MeshShape{{"ring", 3}});
    const TokenShare tokens = mesh.tokens(8);
    const Tensor x = Random(1).normal({1, 8, 4});
    const Linear square{Random(2).normal({4, 4})};
    const Attention layer(mesh, AttentionWeights{square, square, square, square, 2, true});
    CHECK(manual::cached(mesh, layer, x, tokens, {}).length() == 7);

    const Tensor heads = x.unflatten(-1, {2, 2});
    const Tensor own = take_ranges(mesh.device(), heads, 1, tokens.gathered);
    const Tensor want = float64::attention(
        heads, heads, heads, [](Index, Index query, Index key) { return key <= query; });
    CHECK(compare(manual::own_mixer(mesh, own, own, own, all_heads(2, 2), tokens),
                  take_ranges(mesh.device(), host_clone(want, DType::f32), 1, tokens.gathered),
                  near_float64));

    const auto unchanged = [](const Tensor& rows, const Ranges&) { return rows; };
    CHECK(compare(manual::routed(world, filled({5, 4}, 7), filled({5, 7}, 0), unchanged),
                  filled({5, 4}, 2), near_float64));
  });

  const Checkpoint stored(fixture("experts/mixtral_fused"));
  const Config config =
      Config::parse(R"({"num_local_experts": 8})", "the config").with_defaults(stored.config());
  const WeightSource source = WeightSource::shapes();
  mixtral_spec(config).weights(source);
  const Checkpoint mixture(random_weights(source.statement().schema(), 1), config);
  cpu::run_threads(4, [&](const World& world) {
    const Decoder model = manual::mixtures(Mesh(world, MeshShape::parse("dp=2,sp=2")), mixture);
    CHECK(total_length(model.share(1).experts) ==
          std::array{3, 2, 1, 2}[detail::to_size(world.rank())]);
  });
}

TEST_CASE("the manual's models run, generate, sample and are profiled") {
  const WorkingFolder here;
  WorkingFolder::link("path/to/model", fixture("llama_tied"));
  WorkingFolder::link("in.safetensors", fixture("llama_tied/case.safetensors"));
  const Checkpoint llama(fixture("llama_tied"));
  const Tensor ids = fixture_tensors("llama_tied/case").at("input_ids");
  cpu::run_threads(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"tp", 2}});
    CHECK(compare(manual::any_family(mesh).at("logits"),
                  fixture_tensors("llama_tied/expected").at("logits"), {.of_largest = 5e-2}));
    const Decoder model(mesh, llama);
    const Tensor reply = manual::generating(model, llama, ids);
    CHECK((reply.size(0) == ids.size(0) && reply.size(1) > 0));
    manual::profile(world, model, {ids});
    manual::same_facts(world, llama, 1);
    CHECK(manual::in_fp8(mesh, model, llama).contains("model.layers.0.mlp.up_proj.input.scale"));

    const H3 video(mesh, Checkpoint(fixture("h3_diffusers")));
    const Denoiser denoiser =
        video.denoiser(fixture_tensors("h3_clips/both"), {.size = {96, 64, 22}, .steps = 2});
    const TensorMap clip = manual::clips(mesh, denoiser);
    CHECK(clip.size() == 2);
    for (const auto& [name, got] : clip)
      CHECK(
          compare(got, fixture_tensors("h3_clips/expected").at("both." + name), manual_tolerance));
  });
  CHECK(std::filesystem::file_size("trace.json") > 1000);
}

TEST_CASE("the manual's training loops learn, save and resume") {
  const Path data = fixture("fine_tune/case.safetensors");
  const Checkpoint base(fixture("snapshot_v1"));
  const Tensor ids = read_safetensors(data).tensors.at("input_ids");
  {
    const WorkingFolder here;
    WorkingFolder::link("path/to/llama", fixture("snapshot_v1"));
    write_safetensors("batch.safetensors", {{"input_ids", ids}, {"labels", ids}});
    for (int run = 0; run < 2; ++run) cpu::run_threads(4, manual::training);
    CHECK(Snapshot("run").header().steps == 100);
    cpu::run_threads(1, [&](const World& world) {
      const Mesh mesh(world, Plan());
      CHECK(Decoder(mesh, Checkpoint("run")).loss({ids}, ids) <
            Decoder(mesh, base).loss({ids}, ids));
    });
  }
  const WorkingFolder here;
  for (int run = 0; run < 2; ++run) {
    cpu::run_threads(1, [&](const World& world) {
      const Mesh mesh(world, Plan());
      const Decoder model(mesh, base);
      const float before = model.loss({ids}, ids);
      manual::fine_tuning(mesh, model, base, data);
      CHECK(model.loss({ids}, ids) < before);
    });
  }
  CHECK(Snapshot("run").header().steps == 500);
}

TEST_CASE("the manual's ready-made loop learns, and keeps what it learnt") {
  const WorkingFolder here;
  const Checkpoint base(fixture("snapshot_v1"));
  const Examples data = Examples::from(fixture_tensors("fine_tune/case"));
  cpu::run_threads(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"fsdp", 2}});
    const Decoder model(mesh, base);
    const float before = model.loss(data.inputs(), data.labels);
    CHECK(manual::ready_made_loop(mesh, model, base, data).size() == 20);
    CHECK(Decoder(mesh, Checkpoint("run")).loss(data.inputs(), data.labels) < before);
  });
}

TEST_CASE("the manual's fork goes on from the system prompt") {
  cpu::run_threads(2, [](const World& world) {
    const Decoder model(Mesh(world, MeshShape{{"tp", 2}}), Checkpoint(fixture("llama_tied")));
    const Tensor prompt = fixture_tensors("llama_tied/case").at("input_ids").select(0, 0);
    const auto next = manual::sequences(model, to_values<Index>(prompt.slice(0, {0, 10})), {1, 2},
                                        to_values<Index>(prompt)[10]);
    CHECK(next.at(1).id ==
          to_values<Index>(fixture_tensors("llama_tied/expected").at("greedy"))[0]);
  });
}

TEST_CASE("the manual's pipeline gives each stage its gradient") {
  const Checkpoint weights(
      TensorMap{{"first.weight", filled({1, 1}, 2)}, {"second.weight", filled({1, 1}, 3)}});
  cpu::run_threads(2, [&](const World& world) {
    const Parameters own = manual::pipelined(Mesh(world, MeshShape{{"pp", 2}}), weights,
                                             filled({4, 1}, 1), filled({4, 1}, 6));
    // The output is 1 + 2 * 3, which misses the target by 1.
    CHECK(first_value(own.at(0).gradient()) == doctest::Approx(world.rank() == 0 ? 2 * 3 : 2 * 2));
  });
}

}  // namespace tests
