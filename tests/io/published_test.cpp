#include "tpkit/compiled/models.hpp"
#include "tpkit/models/convert.hpp"

#include "published.hpp"
#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests::published {
namespace {

constexpr Tolerance whole_model{.of_largest = 1e-4};
const CheckpointOptions weight_only{.activations = ActivationPrecision::full};

/// The outputs of an H3 or a Llama for the case in `folder`.
TensorMap outputs_of(const Mesh<World>& mesh, const Checkpoint& checkpoint, const Path& folder) {
  if (H3Config::describes(checkpoint)) {
    const H3Outputs outputs = H3(mesh, checkpoint).forward(h3_inputs(folder));
    return {{"sample", outputs.video}, {"audio_sample", outputs.audio}};
  }
  const Tensor ids = read_safetensors(folder / "case.safetensors").tensors.at("input_ids");
  return {{"logits", Decoder(mesh, checkpoint).forward({ids})}};
}

void check_outputs(const TensorMap& got, const TensorMap& want, Tolerance tolerance = whole_model) {
  for (const auto& [name, tensor] : got) CHECK(compare(tensor, want.at(name), tolerance));
}

TensorMap outputs_alone(const Checkpoint& checkpoint, const Path& folder) {
  TensorMap outputs;
  on_ranks(1, [&](const World& world) {
    outputs = outputs_of(Mesh(world, MeshShape{}), checkpoint, folder);
  });
  return outputs;
}

/// A fixture whose blocks have 8-bit weights, and the same model with plain ones.
struct Twins {
  Path folder;
  TensorMap quantized = Checkpoint(folder).tensors();
  TensorMap plain = quantized;

  void replace(const std::function<Layer(const std::string&, const Shape&)>& make,
               const char* scale) {
    for (auto& [name, tensor] : plain) {
      const auto in_name = [&whole = name](const char* part) {
        return whole.find(part) != std::string::npos;
      };
      if (tensor.dims() != 2 || !(in_name("attn.") || in_name("mlp."))) continue;
      const std::string at = name.substr(0, name.rfind('.') + 1);
      const Layer stored = make(at, tensor.shape());
      quantized[name] = stored.codes;
      quantized[at + scale] = stored.scales;
      tensor = stored.values;
    }
  }
};

const Config& original_h3_config() {
  static const Config config = Config::parse(R"({"_class_name": "MiniMaxH3DiTModel"})", "config");
  return config;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("the published forms of the reference match on every mesh" *
            doctest::skip(without_reference_data())) {
    on_every_mesh([](const Mesh<World>& mesh) {
      const auto check = [&](const std::string& name, const CheckpointOptions& options,
                             const char* expected) {
        INFO(name, ", ", expected);
        const Path folder = reference_data("field") / name;
        check_outputs(outputs_of(mesh, Checkpoint(folder, options), folder),
                      read_safetensors(folder / expected).tensors);
      };
      for (const char* name : {"h3_int8_convrot", "h3_original_folder", "llama_fp8_channel",
                               "llama_fp8_block", "llama_fp8_kv_scales"}) {
        check(name, weight_only, "expected.safetensors");
      }
      check("llama_fp8_channel", {}, "expected_w8a8.safetensors");
    });
  }

  TEST_CASE("models of rotated int8 and of FP8 in blocks run as their decoded weights do") {
    Twins h3{fixture("h3_curve_table")};
    h3.replace(
        [&](const std::string& at, const Shape& shape) {
          const bool rotated = shape[1] % 4 == 0;
          h3.quantized[at + "comfy_quant"] =
              marker(detail::concat(R"({"format": "int8_tensorwise", "convrot_groupsize": 4, )",
                                    R"("convrot": )", rotated ? "true}" : "false}"));
          return layer(shape, DType::i8, {1, shape[1]}, rotated ? 4 : 1);
        },
        "weight_scale");
    Twins llama{fixture("llama_biased")};
    llama.replace(
        [](const std::string&, const Shape& shape) { return layer(shape, DType::e4m3, {20, 14}); },
        "weight_scale_inv");
    const Config config = config_with(R"({"quant_method": "fp8", "weight_block_size": [20, 14]})")
                              .with_defaults(Checkpoint(llama.folder).config());

    for (const int ranks : {1, 3, 8}) {
      on_ranks(ranks, [&](const World& world) {
        const Mesh mesh(world, MeshShape{{"tp", world.size()}});
        for (const auto& [twins, settings] : {std::pair{&h3, Config{}}, {&llama, config}}) {
          check_outputs(
              outputs_of(mesh, Checkpoint(twins->quantized, settings, weight_only), twins->folder),
              outputs_of(mesh, Checkpoint(twins->plain, settings), twins->folder));
        }
      });
    }
  }
}

TEST_SUITE("qkv order") {
  TEST_CASE("the original release's config tells the order of its own weights only") {
    const TemporaryFolder folder;
    const auto order = [&](const char* name, const Metadata& hints = {}) {
      return detail::qkv_evidence(Checkpoint(folder / name, {.hints = hints})).order;
    };
    const Path original = fixture("h3_original");
    for (const char* name : {"model.safetensors", "download.safetensors"})
      std::filesystem::copy(original / "model.safetensors", folder / name);
    CHECK_FALSE(order("model.safetensors"));
    original_h3_config().write(folder / "config.json");
    check_outputs(outputs_alone(Checkpoint(folder.path()), original),
                  read_safetensors(original / "expected.safetensors").tensors);
    CHECK(order("model.safetensors", {{"qkv-order", "stacked"}}) == QkvOrder::stacked);
    CHECK_FALSE(order("download.safetensors"));

    CHECK_FAILS(FileError, "nothing tells the row order",
                convert(cpu::Device(), Checkpoint(folder / "download.safetensors"),
                        folder / "converted", {}));
    const Checkpoint of_comfy(Checkpoint(fixture("h3_curve_table")).tensors(),
                              original_h3_config());
    CHECK(detail::qkv_evidence(of_comfy).order == QkvOrder::stacked);
  }

  TEST_CASE("a converted H3 has the order that the tools for its format expect") {
    const TemporaryFolder folder;
    const Path original = fixture("h3_original");
    const Checkpoint source(Checkpoint(original).tensors(), original_h3_config());
    convert(cpu::Device(), source, folder / "int8", {.to = WeightFormat::int8});
    const Checkpoint int8(folder / "int8", {.hints = {{"qkv-order", "interleaved"}}});
    const TensorMap got = outputs_alone(int8, original);
    check_outputs(got, read_safetensors(original / "expected.safetensors").tensors,
                  {.of_largest = 0.03});
    // ComfyUI sees only the tensors, and takes them as stacked.
    check_outputs(outputs_alone(Checkpoint(int8.tensors()), original), got);

    convert(cpu::Device(), int8, folder / "f32", {.to = WeightFormat::f32});
    const Checkpoint plain(Checkpoint(folder / "f32").tensors(), original_h3_config());
    check_outputs(outputs_alone(plain, original), got);
  }
}

}  // namespace tests::published
