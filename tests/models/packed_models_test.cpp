// Whole models whose weights have inline scales: from GGUF, in int4 and in MXFP4.

#include "tpkit/all.hpp"

#include "support/packed.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

const CheckpointOptions unrounded{.activations = ActivationPrecision::full};

/// A model's file, its input, and the logits that transformers has for the original.
struct PackedCase {
  Path path;
  DecoderInputs inputs;
  Tensor logits;
};

PackedCase gguf_case(const std::string& name, const std::string& file = "") {
  const TensorMap expected = read_safetensors(fixture("gguf/expected.safetensors")).tensors;
  return {fixture("gguf") / (file.empty() ? name + ".gguf" : file),
          {expected.at("input_ids")},
          expected.at(name)};
}

PackedCase gptq_case() {
  const TensorMap expected = read_safetensors(fixture("int4/llama/expected.safetensors")).tensors;
  return {fixture("int4/llama"), {expected.at("input_ids")}, expected.at("logits")};
}

std::vector<PackedCase> packed_cases() {
  std::vector<PackedCase> all{gptq_case(), gguf_case("mistral", "mistral-00001-of-00003.gguf"),
                              gguf_case("gpt_oss", "gpt_oss_mxfp4")};
  for (const char* name : {"llama", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "qwen3_5",
                           "qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss", "deepseek_v3"})
    all.push_back(gguf_case(name));
  return all;
}

/// `checkpoint` with its packed weights decoded.
Checkpoint decoded_twin(const Checkpoint& checkpoint) {
  TensorMap tensors = checkpoint.tensors();
  for (const auto& [name, matrix] : checkpoint.matrices())
    tensors[name] = checkpoint.floats(name, matrix.shape());
  std::erase_if(tensors, [](const auto& named) {
    return named.first.ends_with(".bias") &&
           std::ranges::none_of(to_values<float>(named.second), std::identity{});
  });
  return Checkpoint(tensors, checkpoint.config());
}

/// A seeded Llama with heads of 32, whose weights are in the formats with blocks of 256.
Checkpoint k_quant_llama(const CheckpointOptions& options) {
  const Checkpoint dense =
      seeded_llama(R"({"vocab_size": 29, "hidden_size": 256, "intermediate_size": 256,
      "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 2})");
  const std::array kinds{formats::q2_k, formats::q3_k, formats::q4_k,
                         formats::q5_k, formats::q6_k, formats::iq4_xs};
  Random random(1);
  MatrixMap matrices;
  for (const auto& [name, tensor] : dense.tensors()) {
    if (tensor.dims() == 2)
      matrices.emplace(
          name, random_packed(random, kinds[matrices.size() % kinds.size()], tensor.shape()));
  }
  return Checkpoint(dense.tensors(), dense.config(), options).with_matrices(matrices);
}

double largest_of(const Tensor& x) { return to_values<double>(amax(cpu::Device(), x))[0]; }

/// A fresh adapter for the blocks' linears, whose `up` is not zero.
Adapter busy_adapter(const Checkpoint& checkpoint) {
  const WeightSource source = WeightSource::shapes(checkpoint);
  read_decoder(checkpoint, decoder_families()).weights(source);
  Adapter adapter = new_adapter(source.statement(), {.rank = 2});
  Random random(2);
  for (auto& [key, layer] : adapter.layers) layer.up = random.normal(layer.up.shape(), 0.1);
  return adapter;
}

/// The loss and, on rank 0, the gradients of the checkpoint's adapter.
TensorMap adapter_gradients(const Mesh<World>& mesh, const Checkpoint& checkpoint,
                            const DecoderInputs& inputs) {
  const Decoder<World> model(mesh, checkpoint);
  Trainer trainer(mesh, model.parameters(), checkpoint);
  const float loss = model.backward(inputs, inputs.input_ids);
  TensorMap all = trainer.gradients();
  all["loss"] = filled({}, loss);
  return all;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a packed model of each family matches the folder that it was made from") {
    const std::vector<PackedCase> cases = packed_cases();
    on_meshes({"tp=1", "tp=3", "sp=2,ring=2", "tp=2,pp=2", "tp=7"}, [&](const Mesh<World>& mesh) {
      for (const PackedCase& one : cases) {
        INFO(one.path.native());
        const Decoder<World> model(mesh, Checkpoint(one.path, unrounded));
        CHECK(compare(model.forward(one.inputs), one.logits, {.of_largest = 1e-4}));
      }
    });
  }

  TEST_CASE("with rounded inputs it stays close, and every mesh has the bits of one rank") {
    std::vector<Checkpoint> models{k_quant_llama({.activations = ActivationPrecision::int8})};
    for (const PackedCase& one : packed_cases())
      models.emplace_back(one.path, CheckpointOptions{.activations = ActivationPrecision::int8});
    const DecoderInputs inputs = gguf_case("llama").inputs;
    for (const Checkpoint& checkpoint : models) {
      INFO(checkpoint.config().file());
      Tensor logits;
      Tensor ids;
      cpu::run_threads(1, [&](const World& world) {
        const Mesh mesh(world, MeshShape{});
        const Decoder<World> model(mesh, checkpoint);
        logits = model.forward(inputs);
        ids = generate(model, inputs, {.count = 6});
        const Tensor exact = Decoder<World>(mesh, decoded_twin(checkpoint)).forward(inputs);
        Index strays = 0;  // Rounding can send a token to another expert.
        for (Index token = 0; token < logits.size(1); ++token)
          strays += !compare(logits.select(1, token), exact.select(1, token),
                             {.absolute = 0.1 * largest_of(exact)});
        CHECK(strays <= (model.spec().experts.count > 0 ? 1 : 0));
        CHECK(!compare(logits, exact, {.of_largest = 1e-4}));
      });
      on_meshes({"tp=3", "tp=2,ring=2"}, [&](const Mesh<World>& mesh) {
        const Decoder<World> model(mesh, checkpoint);
        CHECK(same_bytes(model.forward(inputs), logits));
        CHECK(same_bytes(generate(model, inputs, {.count = 6}), ids));
      });
    }
  }

  TEST_CASE(
      "a model in bf16 stays close when it is fast, and every mesh has the bits of one rank") {
    const Checkpoint seeded = seeded_llama(R"({"vocab_size": 64, "hidden_size": 96,
        "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3})");
    TensorMap tensors = seeded.tensors();
    for (auto& [name, tensor] : tensors) tensor = host_clone(tensor, DType::bf16);
    const Checkpoint fast(tensors, seeded.config(), {.activations = ActivationPrecision::fast});
    const DecoderInputs inputs{Random(3).integers({2, 21}, {0, 64})};
    Tensor logits;
    cpu::run_threads(1, [&](const World& world) {
      const Mesh mesh(world, MeshShape{});
      logits = Decoder<World>(mesh, fast).forward(inputs);
      const Tensor full =
          Decoder<World>(mesh, Checkpoint(tensors, seeded.config())).forward(inputs);
      CHECK(compare(logits, full, {.of_largest = 2e-2}));
      CHECK(!compare(logits, full, {.of_largest = 1e-4}));
    });
    on_meshes({"tp=2", "sp=3"}, [&](const Mesh<World>& mesh) {
      CHECK(same_bytes(Decoder<World>(mesh, fast).forward(inputs), logits));
    });
  }

  TEST_CASE("an adapter on packed weights has the gradients that it has on their values") {
    const DecoderInputs inputs = gguf_case("llama").inputs;
    std::vector<Checkpoint> models{k_quant_llama({})};
    for (const PackedCase& one : {gptq_case(), gguf_case("llama"), gguf_case("qwen3_moe")})
      models.emplace_back(one.path, unrounded);
    for (const Checkpoint& base : models) {
      INFO(base.config().file());
      const Adapter adapter = busy_adapter(base);
      TensorMap want;
      cpu::run_threads(1, [&](const World& world) {
        want =
            adapter_gradients(Mesh(world, MeshShape{}), decoded_twin(base).with(adapter), inputs);
      });
      on_meshes({"tp=3", "fsdp=2,pp=2"}, [&](const Mesh<World>& mesh) {
        const TensorMap got = adapter_gradients(mesh, base.with(adapter), inputs);
        if (mesh.world().rank() != 0) return;
        for (const auto& [name, tensor] : want)
          CHECK(compare(got.at(name), tensor, training_tolerance));
      });
    }
  }

  TEST_CASE("on an exact mesh, training through rounded inputs has the bits of one rank") {
    const DecoderInputs inputs = gguf_case("llama").inputs;
    for (const PackedCase& one :
         {gptq_case(), gguf_case("llama"), gguf_case("mistral", "mistral-00001-of-00003.gguf")}) {
      INFO(one.path.native());
      const Checkpoint base(one.path, {.activations = ActivationPrecision::int8});
      const Checkpoint adapted = base.with(busy_adapter(base));
      TensorMap want;
      cpu::run_threads(1, [&](const World& world) {
        want = adapter_gradients({world, MeshShape{}, {.exact = true}}, adapted, inputs);
      });
      on_meshes({"tp=3,sp=2"}, [&](const Mesh<World>& mesh) {
        const TensorMap got =
            adapter_gradients({mesh.world(), mesh.plan(), {.exact = true}}, adapted, inputs);
        if (mesh.world().rank() != 0) return;
        for (const auto& [name, tensor] : want) CHECK(same_bytes(got.at(name), tensor));
      });
    }
  }

  TEST_CASE("ranks hold even shares of weights whose blocks are wider than a head") {
    const Checkpoint checkpoint = k_quant_llama({});
    Index packed = 0;
    for (const auto& [name, tensor] : checkpoint.tensors()) packed += tensor.bytes();
    on_meshes({"tp=2"}, [&](const Mesh<World>& mesh) {
      const Index before = mesh.device().memory_stats().in_use;
      const Decoder<World> model(mesh, checkpoint);
      CHECK(mesh.device().memory_stats().in_use - before < packed / 2 * 11 / 10);
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a packed model converts to plain weights, and only its adapters are exported") {
    for (const PackedCase& one : {gptq_case(), gguf_case("llama")}) {
      const TemporaryFolder folder;
      const Checkpoint packed(one.path);
      convert(cpu::Device(), packed, folder / "plain.safetensors", {.to = WeightFormat::f32});
      cpu::run_threads(1, [&](const World& world) {
        const Decoder<World> model(Mesh(world, MeshShape{}),
                                   Checkpoint(folder / "plain.safetensors"));
        CHECK(compare(model.forward(one.inputs), one.logits, {.of_largest = 1e-4}));
      });
      CHECK_FAILS(FileError, "train an adapter", exported_files(folder / "trained", packed));
    }
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("the reference files that llama.cpp quantised match transformers" *
            doctest::skip(without_reference_data())) {
    on_meshes({"tp=1", "tp=5", "tp=2,sp=2,ring=2"}, [](const Mesh<World>& mesh) {
      for (const char* name : {"gguf_llama_q4_k_m", "gguf_qwen3_mixed"}) {
        const Path folder = reference_data("field") / name;
        const Decoder<World> model(mesh, Checkpoint(folder / "model.gguf", unrounded));
        const auto inputs =
            inputs_from<DecoderInputs>(read_safetensors(folder / "case.safetensors").tensors);
        const TensorMap want = read_safetensors(folder / "expected.safetensors").tensors;
        CHECK(compare(model.forward(inputs), want.at("logits"), {.of_largest = 1e-4}));
        CHECK(compare(generate(model, inputs, {.count = 16}), want.at("greedy")));
      }
    });
  }
}

}  // namespace tests
