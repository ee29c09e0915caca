#include <sstream>

#include "tpkit/models/families.hpp"
#include "tpkit/testing/parity.hpp"

#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

constexpr Tolerance model_tolerance{.of_largest = 1e-4};

void check_h3(const Mesh<World>& mesh, const Path& folder, const ModelOptions& options = {},
              Tolerance tolerance = model_tolerance, const CheckpointOptions& reading = {}) {
  INFO(folder.native(), " in ", options.dtype);
  const H3Outputs got = H3(mesh, Checkpoint(folder, reading), options).forward(h3_inputs(folder));
  const TensorMap want = read_safetensors(folder / "expected.safetensors").tensors;
  CHECK(compare(got.video, want.at("sample"), tolerance));
  CHECK(compare(got.audio, want.at("audio_sample"), tolerance));
}

void check_llama(const Mesh<World>& mesh, const Path& folder,
                 const std::vector<std::string>& cases) {
  const Decoder model(mesh, Checkpoint(folder));
  for (const std::string& name : cases) {
    INFO(folder.native(), ", ", name, "case");
    TensorMap in = read_safetensors(folder / (name + "case.safetensors")).tensors;
    const TensorMap want = read_safetensors(folder / (name + "expected.safetensors")).tensors;
    const DecoderInputs inputs{in["input_ids"], in["attention_mask"], in["position_ids"]};
    if (want.contains("logits"))
      CHECK(compare(model.forward(inputs), want.at("logits"), model_tolerance));
    CHECK(compare(filled({}, model.loss(inputs, in["labels"])), want.at("loss"), model_tolerance));
    CHECK(
        compare(generate(model, inputs, {.count = want.at("greedy").size(1)}), want.at("greedy")));
  }
}

/// A small H3 as the parity harness takes it.
struct SeededH3 {
  H3Config config{.hidden = 24,
                  .heads = 7,
                  .head_dim = 8,
                  .ffn = 50,
                  .layers = 2,
                  .refiner_layers = 1,
                  .video_width = 6,
                  .audio_width = 4,
                  .text_width = 10,
                  .time_frequencies = 8,
                  .time_hidden = 9,
                  .time_width = 5,
                  .rope_frequencies = {1}};
  DType dtype = DType::f32;

  Checkpoint weights() const { return Checkpoint(random_weights(config.schema(), 1)); }
  H3Inputs inputs() const { return H3Inputs::random(config, 23, 2); }
  H3<World> build(const Mesh<World>& mesh, const Checkpoint& checkpoint) const {
    return {mesh, checkpoint, config, {dtype}};
  }
  static TensorMap run(const H3<World>& model, const H3Inputs& given) {
    return {{"sample", model.forward(given).video}};
  }
};

/// A row-parallel linear in which the last rank makes the given mistake.
struct FaultyLinear {
  enum class Fault : std::uint8_t { none, wrong_shard, not_finite, wrong_shape };
  Fault fault;

  static Tensor weights() { return Random(1).normal({5, 12}); }
  static Tensor inputs() { return Random(2).normal({7, 12}); }
  static std::pair<Mesh<World>, Tensor> build(const Mesh<World>& mesh, const Tensor& weight) {
    return {mesh, weight};
  }

  TensorMap run(const std::pair<Mesh<World>, Tensor>& model, const Tensor& x) const {
    const auto& [mesh, weight] = model;
    const bool at_fault = mesh.world().rank() > 0 && mesh.world().rank() == mesh.world().size() - 1;
    const Range mine = detail::at(mesh.plan().features(12), mesh.tp().rank());
    const RowParallelLinear layer(mesh, Linear{weight},
                                  mine.shifted(at_fault && fault == Fault::wrong_shard ? -1 : 0));
    Tensor y = all_tokens(mesh, layer.forward(x.slice(1, mine), mesh.tokens(7)), mesh.tokens(7));
    if (at_fault && fault == Fault::not_finite) *y.data<float>() = NAN;
    return {{"y", at_fault && fault == Fault::wrong_shape ? y.slice(0, {0, 6}) : y}};
  }
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("H3 matches diffusers on every mesh, in both namings and with a curve table") {
    on_every_mesh([](const Mesh<World>& mesh) {
      check_h3(mesh, fixture("h3_diffusers"));
      check_h3(mesh, fixture("h3_original"), {}, model_tolerance, with_qkv_order("interleaved"));
      check_h3(mesh, fixture("h3_curve_table"));
    });
  }

  TEST_CASE("Llama matches transformers on every mesh") {
    on_every_mesh([](const Mesh<World>& mesh) {
      check_llama(mesh, fixture("llama_tied"), {"", "padded_"});
      check_llama(mesh, fixture("llama_biased"), {"positioned_"});
    });
  }

  TEST_CASE("both models give the same answers as pipelines") {
    on_meshes({"pp=2", "pp=3", "pp=4", "pp=2,tp=2", "pp=2,ring=2,sp=2", "pp=2,fsdp=2"},
              [](const Mesh<World>& mesh) {
                check_h3(mesh, fixture("h3_diffusers"));
                check_llama(mesh, fixture("llama_tied"), {"padded_"});
              });
  }

  TEST_CASE("the reference checkpoints match on every mesh" *
            doctest::skip(without_reference_data())) {
    on_every_mesh([](const Mesh<World>& mesh) {
      check_h3(mesh, reference_data("h3_tiny"));
      check_h3(mesh, reference_data("h3_nvfp4"));
      check_llama(mesh, reference_data("llama_tiny"), {"", "padded_"});
    });
  }

  TEST_CASE("16-bit activations stay near the float32 answer") {
    on_ranks(8, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}, {"sp", 2}, {"ring", 2}});
      const Path folder = fixture("llama_tied");
      const DecoderInputs inputs{
          read_safetensors(folder / "case.safetensors").tensors.at("input_ids")};
      const Tensor want = read_safetensors(folder / "expected.safetensors").tensors.at("logits");
      for (const auto& [dtype, allowed] : {std::pair{DType::bf16, 2e-2}, {DType::f16, 3e-3}}) {
        check_h3(mesh, fixture("h3_diffusers"), {dtype}, {.of_largest = allowed});
        CHECK(compare(Decoder(mesh, Checkpoint(folder), {dtype}).forward(inputs), want,
                      {.of_largest = allowed}));
      }
    });
  }

  TEST_CASE("packed sequences give what each gives alone") {
    on_ranks(4, [](const World& world) {
      const Decoder model(Mesh(world, MeshShape{{"sp", 2}, {"ring", 2}}),
                          Checkpoint(fixture("llama_tied")));
      const Tensor ids =
          read_safetensors(fixture("llama_tied/case.safetensors")).tensors.at("input_ids");
      const DecoderInputs packed{
          .input_ids = ids.reshape({1, 33}),
          .position_ids = tabulate(
              {1, 33}, [](Index i) { return i % 11; }, DType::i64),
          .sequence_ids = tabulate({1, 33}, [](Index i) -> Index { return i / 11; }, DType::i64)};
      const Tensor want =
          read_safetensors(fixture("llama_tied/expected.safetensors")).tensors.at("logits");
      CHECK(compare(model.forward(packed).reshape(want.shape()), want, model_tolerance));
    });
  }

  TEST_CASE("the parity harness passes a right model, and reports the differences") {
    on_ranks(6, [](const World& world) {
      for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
        std::ostringstream log;
        const auto results =
            check_parity(world, Plan({{"tp", 3}, {"ring", 2}}), SeededH3{.dtype = dtype},
                         {Tolerance::for_type(dtype), &log});
        CHECK(results.at("sample"));
        if (world.rank() == 0)
          CHECK(Text{log.str()} ==
                "sample on 6 ranks (tp=3,ring=2): shape [1, 19, 6], largest difference ");
      }
    });
  }

  TEST_CASE("the parity harness fails every rank when one is wrong") {
    on_ranks(3, [](const World& world) {
      using Fault = FaultyLinear::Fault;
      const auto check = [&](Fault fault) {
        check_parity(world, Plan({{"tp", 3}}), FaultyLinear{fault}, {.log = nullptr});
      };
      CHECK_NOTHROW(check(Fault::none));
      CHECK_FAILS(ParityError, "out of tolerance", check(Fault::wrong_shard));
      CHECK_FAILS(ParityError, "differs from one rank on rank 2", check(Fault::not_finite));
      CHECK_FAILS(ParityError, "differs from one rank on rank 2", check(Fault::wrong_shape));
    });
  }

  TEST_CASE("inputs that do not fit a model are refused, with the numbers") {
    on_ranks(2, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      const SeededH3 seeded;
      const H3 h3 = seeded.build(mesh, seeded.weights());
      const auto with = [&](Tensor H3Inputs::* member, const Tensor& value) {
        H3Inputs inputs = seeded.inputs();
        inputs.*member = value;
        return inputs;
      };
      CHECK_FAILS(InvalidArgument, "token_tags holds 3 at element 0, outside [0, 3)",
                  h3.forward(with(&H3Inputs::token_tags, filled({23}, 3, DType::i64))));
      CHECK_FAILS(InvalidArgument, "token 4 is named twice",
                  h3.forward(with(&H3Inputs::text_indices, from_values<int>({0, 4}))));
      CHECK_FAILS(InvalidArgument, "position_ids has shape [23, 2], expected [23, 3]",
                  h3.forward(with(&H3Inputs::position_ids, filled({23, 2}, 0))));
      CHECK_FAILS(InvalidArgument, "a timestep is nan",
                  h3.forward(with(&H3Inputs::timestep, filled({2}, NAN))));
      const Decoder llama(mesh, Checkpoint(fixture("llama_tied")));
      CHECK_FAILS(InvalidArgument, "must hold integers", llama.forward({filled({1, 3}, 1)}));
      CHECK_FAILS(InvalidArgument, "no token",
                  generate(llama, {filled({1, 0}, 1, DType::i64)}, {.count = 1}));
      CHECK_FAILS(InvalidArgument, "attention_mask has shape [1, 2]",
                  llama.forward({filled({1, 3}, 1, DType::i64), filled({1, 2}, 1)}));
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a Llama config is read in its old and new forms, and other maths is refused by name") {
    const Checkpoint stored(fixture("llama_biased"));
    const auto read = [&](const std::string& extra) {
      const std::string text =
          R"({"num_hidden_layers": 2, "num_attention_heads": 3, "head_dim": 4.0, "unknown": [null], )" +
          extra + "}";
      return read_decoder(Checkpoint(stored.tensors(), Config::parse(text, "config.json")),
                          decoder_families());
    };
    CHECK(read(R"("rope_theta": 100, "rope_scaling": null)").span.rope.frequencies ==
          std::vector{1.F, 0.1F});
    CHECK(read(R"("rope_parameters": {"rope_theta": 1e2, "rope_type": "default"})")
              .span.rope.frequencies == std::vector{1.F, 0.1F});
    CHECK(read(R"("num_key_value_heads": null)").attention.kv_heads == 3);
    CHECK_FAILS(FileError, R"(config.json: hidden_act is "mish")", read(R"("hidden_act": "mish")"));
    CHECK_FAILS(FileError, R"(rope_type is "spiral")",
                read(R"("rope_parameters": {"rope_type": "spiral"})"));
    CHECK_FAILS(
        FileError, "only if that equals long_factor",
        read(
            R"("rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [2]})"));
    CHECK(read(R"("rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2})")
              .span.rope.frequencies == std::vector{0.5F, 0.05F});
    CHECK_FAILS(FileError, "factor is missing", read(R"("rope_scaling": {"rope_type": "llama3"})"));
    CHECK_FAILS(FileError, "partial_rotary_factor is 0.5", read(R"("partial_rotary_factor": 0.5)"));
    CHECK_FAILS(FileError, "sliding_window is 8", read(R"("sliding_window": 8)"));
    CHECK_FAILS(FileError, R"(model_type is "gemma")", read(R"("model_type": "gemma")"));
    CHECK_FAILS(FileError, "num_key_value_heads is 2; it must divide the 3",
                read(R"("num_key_value_heads": 2)"));
  }

  TEST_CASE("H3 passes over another model's config") {
    const Checkpoint stored(fixture("h3_original"));
    const Config stray = Config::parse(
        R"({"_class_name": "AutoencoderKL", "num_layers": 1, "norm_eps": 0.5})", "config.json");
    const H3Config config = H3Config::read(Checkpoint(stored.tensors(), stray));
    CHECK(config.layers == 2);
    CHECK(config.norm_epsilon == 1e-5F);
    CHECK(unused_tensors(stored, config.schema()).empty());
  }

  TEST_CASE("whichever tensor is missing is named") {
    on_ranks(1, [](const World& world) {
      const Mesh mesh(world, Plan());
      for (const char* folder : {"h3_diffusers", "llama_biased"}) {
        const Checkpoint stored(fixture(folder));
        for (const auto& [name, tensor] : stored.tensors()) {
          TensorMap fewer = stored.tensors();
          fewer.erase(name);
          const Checkpoint damaged(fewer, stored.config());
          const std::string message = "tensor " + name + " is missing";
          CHECK_FAILS(
              FileError, message.c_str(),
              H3Config::describes(stored) ? void(H3(mesh, damaged)) : void(Decoder(mesh, damaged)));
        }
      }
    });
  }

  TEST_CASE("weights that disagree with the config are named") {
    on_ranks(1, [](const World& world) {
      const Mesh mesh(world, Plan());
      const Checkpoint stored(fixture("h3_diffusers"));
      const auto load = [&](const TensorMap& tensors, const std::string& config) {
        H3(mesh, Checkpoint(tensors, Config::parse(config, "config.json")));
      };
      CHECK_FAILS(FileError,
                  "ff.net.0.proj.weight has shape [90, 26], but the model needs [88, 26]",
                  load(stored.tensors(), R"({"rope_freq_dim": 2, "ffn_dim": 44})"));

      CHECK_FAILS(FileError, "need a config.json", load(stored.tensors(), "{}"));
    });
  }
}

}  // namespace tests
