#include "tpkit/compiled/models.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/models/convert.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

constexpr std::array reference_folders{"modelopt", "modelopt_tiled",   "compressed_tensors",
                                       "comfy",    "comfy_awq_padded", "comfy_unpadded_header"};
constexpr std::array every_dialect{Dialect::modelopt, Dialect::modelopt_tiled,
                                   Dialect::compressed_tensors, Dialect::comfy};

Path reference_layer(const std::string& folder, const std::string& file = "model.safetensors") {
  return reference_data("low_precision") / folder / file;
}

Tensor weight_values(const Linear& linear) { return dequantize(cpu::Device(), linear.weight); }

Checkpoint converted(const Checkpoint& from, const Path& path, ConvertOptions options) {
  options.overwrite = true;
  convert(cpu::Device(), from, path, options);
  return Checkpoint(path);
}

/// The column-parallel and the row-parallel layer both give `want`, to 1e-6 of its largest value.
void check_both_cuts(const Mesh<World>& mesh, const Linear& whole, const Tensor& x,
                     const Tensor& want) {
  const TokenShare tokens = mesh.tokens(x.size(0));
  // The input's own type decides how it is quantised; the sums are wanted in f32.
  const Linear columns = ColumnParallelLinear(mesh, whole).local_parts({})[0];
  const Tensor gathered = all_tokens(mesh, own_tokens(mesh, x, tokens), tokens);
  CHECK(
      compare(all_gather_along_dim(mesh.tp(), linear(mesh.tp(), gathered, columns, DType::f32), 1),
              want, {.of_largest = 1e-6}));
  const Range inputs = detail::at(
      mesh.plan().features(whole.in_features(), whole.input_alignment()), mesh.tp().rank());
  const auto [rows, bias] = slice_inputs(whole, inputs);
  const Tensor sum = all_reduce(
      mesh.tp(),
      linear(mesh.tp(), x.slice(1, inputs), upload(mesh.device(), rows, x.dtype()), DType::f32));
  CHECK(compare(bias ? float64::plus(sum, bias) : sum, want, {.of_largest = 1e-6}));
  if (x.dtype() != DType::f32) return;

  const Tensor part =
      ColumnParallelLinear(mesh, whole).forward(own_tokens(mesh, x, tokens), tokens)[0];
  CHECK(compare(all_gather_along_dim(mesh.tp(), part, 1), want, {.of_largest = 1e-6}));
  CHECK(compare(
      all_tokens(mesh, RowParallelLinear(mesh, whole).forward(x.slice(1, inputs), tokens), tokens),
      want, {.of_largest = 1e-6}));
}

/// One NVFP4 layer "a" in ModelOpt's and ComfyUI's naming, whose shapes fit every dialect.
TensorMap unmarked_layer() {
  Random random(1);
  return {{"a.weight", host_clone(random.integers({128, 32}, {0, 256}), DType::u8)},
          {"a.weight_scale",
           host_clone(random.integers({128, 4}, {1, 100}), DType::u8).reinterpret(DType::e4m3)},
          {"a.weight_scale_2", filled({}, 0.5F)}};
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("the reference layers give their outputs, cut either way" *
            doctest::skip(without_reference_data())) {
    for (int ranks = 1; ranks <= 5; ++ranks) {
      on_ranks(ranks, [](const World& world) {
        const Mesh mesh(world, MeshShape{{"tp", world.size()}});
        for (const std::string folder : reference_folders) {
          INFO(folder);
          const TensorMap want =
              read_safetensors(reference_layer(folder, "expected.safetensors")).tensors;
          const auto read = [&](ActivationPrecision activations) {
            return read_linear(Checkpoint(reference_layer(folder), {.activations = activations}),
                               "layers.0.proj");
          };
          const Tensor x = host_clone(want.at("input"), DType::f32);
          check_both_cuts(mesh, read(ActivationPrecision::full), x, want.at("output"));
          if (const Linear full = read(ActivationPrecision::full); !full.input.pre_quant_scale) {
            const bool rounds = full.weight.format == formats::nvfp4;
            const Tensor rounded = rounds ? round_to_int8(world.device(), x) : x;
            check_both_cuts(
                mesh, read(ActivationPrecision::int8), x,
                linear(world.device(), rounded, upload(world.device(), full, DType::f32)));
          }
          // With no stored scale, ComfyUI rounds the one that it computes to the input's type.
          const Linear stored = read(ActivationPrecision::as_stored);
          const bool computed = stored.input.rounding == InputRounding::per_tensor;
          check_both_cuts(mesh, stored, computed ? want.at("input") : x,
                          want.at(want.contains("output_w4a4") ? "output_w4a4" : "output"));
        }
      });
    }
  }
}

TEST_SUITE("dialects") {
  TEST_CASE("the reference layers decode exactly, and quantise to the same bytes" *
            doctest::skip(without_reference_data())) {
    const cpu::Device device;
    const TemporaryFolder scratch;
    for (const std::string folder : reference_folders) {
      INFO(folder);
      const TensorMap want =
          read_safetensors(reference_layer(folder, "expected.safetensors")).tensors;
      const Checkpoint checkpoint(reference_layer(folder));
      const auto view = read_linear(checkpoint, "layers.0.proj").weight.as_nvfp4();
      CHECK(compare(dequantize(device, view), want.at("weight_dequant")));

      const Checkpoint plain =
          converted(checkpoint, scratch / "f32.safetensors", {.to = WeightFormat::f32});
      CHECK(compare(plain.tensor("layers.0.proj.weight"), want.at("weight_dequant")));
      for (const char* name : {"layers.0.proj.bias", "layers.0.proj.pre_quant_scale"})
        CHECK(plain.contains(name) == checkpoint.contains(name));

      const Tensor original = upload(device, want.at("weight_original"));
      const Dialect dialect = detail::dialect_of(view);
      const Nvfp4View ours = quantize_nvfp4(
          device, original,
          nvfp4_global_scale(device, amax(device, original), dialect, DType::bf16), dialect);
      CHECK(same_bytes(ours.global_scale.value, view.global_scale.value));
      CHECK(same_bytes(ours.scales, view.scales));
      CHECK(same_bytes(ours.codes, view.codes));
    }
  }

  TEST_CASE("the reference casts match code for code" * doctest::skip(without_reference_data())) {
    const Config casts = Config::read(reference_data("low_precision/casts.json"));
    const detail::Json& rows = casts.json().at("rows");
    CHECK(rows.size() > 100);
    for (const detail::Json& row : rows) {
      const auto value = std::bit_cast<float>(
          static_cast<std::uint32_t>(std::stoul(row[0].get<std::string>(), nullptr, 16)));
      INFO(value);
      CHECK(E2M1(value).bits == row[2].get<int>());
      CHECK(E4M3(value).bits == row[3].get<int>());
      CHECK(E5M2(value).bits == row[4].get<int>());
    }
  }

  TEST_CASE(
      "a dialect comes from markers, then from configs, then from the caller, and is never "
      "guessed") {
    const TemporaryFolder folder;
    const auto dialect = [&](const TensorMap& tensors, const Metadata& metadata = {},
                             std::optional<Dialect> given = {}) {
      write_safetensors(folder / "model.safetensors", tensors, metadata);
      return detail::dialect_of(read_linear(Checkpoint(folder.path(), {given}), "a").weight);
    };
    const TensorMap layer = unmarked_layer();
    CHECK_FAILS(FileError, "opposite orders", dialect(layer));
    CHECK_FAILS(FileError, "--from-dialect", dialect(layer));
    for (const Dialect given : {Dialect::modelopt, Dialect::modelopt_tiled, Dialect::comfy})
      CHECK(dialect(layer, {}, given) == given);

    Metadata header{{"_quantization_metadata", R"({"layers": {"a": {"format": "nvfp4"}}})"}};
    CHECK(dialect(layer, header) == Dialect::comfy);
    CHECK_FAILS(FileError, "says that ComfyUI wrote it", dialect(layer, header, Dialect::modelopt));
    header["quantization_config"] = R"({"quant_method": "modelopt"})";
    CHECK_FAILS(FileError, "fits both; pass --from-dialect", dialect(layer, header));
    CHECK(dialect(layer, header, Dialect::modelopt_tiled) == Dialect::modelopt_tiled);

    const auto beside = [&](const std::string& algorithm) {
      folder.write("hf_quant_config.json",
                   R"({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": ")" +
                       algorithm + "\"}}");
    };
    beside("NVFP4");
    CHECK(dialect(layer) == Dialect::modelopt);
    TensorMap marked = layer;
    const std::string marker = R"({"format": "nvfp4"})";
    marked["a.comfy_quant"] = from_values(std::vector<std::uint8_t>(marker.begin(), marker.end()));
    CHECK(dialect(marked) == Dialect::comfy);
    beside("NVFP4_SVD");
    CHECK_FAILS(FileError, "quant_algo is \"NVFP4_SVD\"", dialect(layer));
  }

  TEST_CASE("quantised layers that tpkit cannot follow are refused by name") {
    const auto read = [](TensorMap tensors, const TensorMap& changes) {
      for (const auto& [name, tensor] : changes) tensors[name] = tensor;
      return read_linear(Checkpoint(tensors, {}, {Dialect::modelopt}), "a");
    };
    CHECK_FAILS(FileError, "its scales have shape [128, 2]",
                read(unmarked_layer(), {{"a.weight_scale", host_zeros({128, 2}, DType::e4m3)}}));
    CHECK_FAILS(FileError, "its weight_scale_2 is nan",
                read(unmarked_layer(), {{"a.weight_scale_2", filled({}, NAN)}}));
    CHECK_FAILS(FileError, "other than NVFP4",
                read({}, {{"a.weight_packed", host_zeros({4, 4}, DType::i32)}}));
    CHECK_FAILS(FileError, "quantised or mistyped (i8)",
                read({}, {{"a.weight", host_zeros({4, 4}, DType::i8)}}));
    const TensorMap fp8{{"a.weight", filled({4, 4}, 2, DType::e4m3)}};
    CHECK(compare(weight_values(read(fp8, {{"a.weight_scale", filled({1}, 3, DType::bf16)}})),
                  filled({4, 4}, 6)));
    CHECK(
        compare(weight_values(read(fp8, {{"a.scale_weight", filled({}, 4)}})), filled({4, 4}, 8)));
    CHECK_FAILS(FileError, "no config gives a size of blocks",
                read(fp8, {{"a.weight_scale", filled({2, 2}, 1)}}));
    CHECK_FAILS(FileError, "block-scaled", read(fp8, {{"a.weight_scale_inv", filled({1, 1}, 1)}}));
  }

  TEST_CASE("a scale is applied or refused, never dropped") {
    const TemporaryFolder folder;
    for (const char* scale : {"a.weight_scale", "a.scale_weight", "a.weight_scale_inv"}) {
      for (const Tensor& weight :
           {filled({4, 4}, 1, DType::e5m2), filled({2, 4, 4}, 1, DType::e4m3)}) {
        const Checkpoint source(TensorMap{{"a.weight", weight}, {scale, filled({}, 2)}});
        CHECK_FAILS(FileError, "is quantised", source.floats("a.weight", weight.shape()));
        CHECK_FAILS(FileError, "is quantised",
                    converted(source, folder / "out", {.to = WeightFormat::f32}));
      }
    }
  }

  TEST_CASE("layers that are kept stay as they were stored") {
    const TemporaryFolder folder;
    TensorMap tensors = unmarked_layer();
    tensors["embed_tokens.weight"] = filled({5, 16}, 3, DType::e4m3);
    tensors["rope.inv_freq"] = filled({1}, 0.1F);
    const Checkpoint source(tensors, {}, {Dialect::comfy});
    const Checkpoint kept =
        converted(source, folder / "kept", {.to = WeightFormat::fp8, .keep = {"a"}});
    CHECK(same_bytes(kept.tensor("a.weight"), tensors["a.weight"]));
    CHECK(same_bytes(kept.floats("embed_tokens.weight", {5, 16}), tensors["embed_tokens.weight"]));
    CHECK(same_bytes(
        converted(source, folder / "narrow", {.to = WeightFormat::bf16}).tensor("rope.inv_freq"),
        tensors["rope.inv_freq"]));
    CHECK_FAILS(InvalidArgument, "no layer to keep has \"typo\"",
                converted(source, folder / "out", {.keep = {"typo"}}));

    bool told = false;
    const auto note = [&](const ConvertedLayer& layer) { told = told || layer.became_weight_only; };
    converted(source, folder / "out", {.dialect = Dialect::modelopt, .on_layer = note});
    CHECK(told);
  }

  TEST_CASE("small f16 weights keep their precision in every dialect") {
    const TemporaryFolder folder;
    const Checkpoint source(
        TensorMap{{"a.weight", host_clone(Random(1).normal({32, 64}, 0.002), DType::f16)}});
    for (const Dialect dialect : every_dialect) {
      converted(source, folder / "out",
                {.dialect = dialect, .on_layer = [](const ConvertedLayer& layer) {
                   CHECK(layer.error.value_or(1) < 0.11);
                 }});
    }
  }

  TEST_CASE("dead neurons are not mistaken for padding") {
    const TemporaryFolder folder;
    TensorMap tensors = Checkpoint(fixture("h3_curve_table")).tensors();
    for (const auto& [name, dim] : {std::pair{"fc1", 0}, {"fc2", 1}}) {
      Tensor& weight =
          tensors.at(std::string("model.diffusion_model.blocks.0.mlp.") + name + ".weight");
      weight = host_clone(weight, DType::f32);
      const Tensor last = weight.slice(dim, {weight.size(dim) - 2, weight.size(dim)});
      host_copy(last, host_zeros(last.shape()));
    }
    const Checkpoint padded(
        converted(Checkpoint(tensors), folder / "out", {}).tensors());  // Without tpkit's notes.
    CHECK(H3Config::read(padded).ffn == 45);
  }

  TEST_CASE("converting between dialects never requantises") {
    const TemporaryFolder folder;
    TensorMap layer = unmarked_layer();
    layer["a.input_scale"] = filled({}, 0.25F);
    const Checkpoint source(layer, {}, {Dialect::modelopt});
    const Tensor want = weight_values(read_linear(source, "a"));
    for (const Dialect first : every_dialect) {
      const Checkpoint middle = converted(source, folder / "1.safetensors", {.dialect = first});
      for (const Dialect second : every_dialect) {
        const Linear got =
            read_linear(converted(middle, folder / "2.safetensors", {.dialect = second}), "a");
        CHECK(detail::dialect_of(got.weight) == second);
        CHECK(compare(weight_values(got), want));
        CHECK(compare(got.input.scale.value,
                      filled({}, second == Dialect::compressed_tensors ? 4 : 0.25F)));
        CHECK(got.input.quantizes());
      }
    }
    CHECK_FAILS(FileError, "would overwrite an input",
                converted(Checkpoint(folder / "1.safetensors"), folder / "1.safetensors", {}));
  }

  TEST_CASE("a quantised model keeps its sensitive layers, and runs as its decoded weights do") {
    const TemporaryFolder folder;
    for (const char* name : {"llama_biased", "llama_tied", "h3_curve_table", "h3_diffusers"}) {
      const Checkpoint source(fixture(name));
      const auto run = [&](const Checkpoint& checkpoint, const MeshShape& shape) {
        Tensor out;
        on_ranks(shape.ranks(), [&](const World& world) {
          const Mesh mesh(world, shape);
          const Tensor y =
              H3Config::describes(source)
                  ? H3(mesh, checkpoint)
                        .forward(H3Inputs::random(H3Config::read(source), 20, 1))
                        .video
                  : Decoder(mesh, checkpoint).forward({Random(1).integers({2, 9}, {0, 31})});
          if (world.rank() == 0) out = y;
        });
        return out;
      };
      for (const Dialect dialect : every_dialect) {
        for (const WeightFormat format : {WeightFormat::nvfp4, WeightFormat::fp8}) {
          INFO(name, " in ", dialect, ", format ", static_cast<int>(format));
          const auto report = [&](const ConvertedLayer& layer) {
            const bool in_block = layer.name.find("attn.") != std::string::npos ||
                                  layer.name.find("mlp.") != std::string::npos ||
                                  layer.name.find("ff.") != std::string::npos;
            CHECK((layer.kept_because == "sensitive") ==
                  (!in_block || layer.name.find("refiner") != std::string::npos));
            if (layer.error)
              CHECK(*layer.error == doctest::Approx(format == WeightFormat::fp8 ? 0.026 : 0.095)
                                        .epsilon(0.2)
                                        .scale(0));
          };
          const Checkpoint small =
              converted(source, folder / "q.safetensors",
                        {.to = format, .dialect = dialect, .on_layer = report});
          const Checkpoint plain =
              converted(small, folder / "f32.safetensors", {.to = WeightFormat::f32});
          CHECK(compare(run(small, {{"tp", 3}, {"sp", 2}}), run(plain, {}), {.of_largest = 1e-5}));
        }
      }
    }
  }
}

}  // namespace tests
