#include "tpkit/compiled/models.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/runtime/weight_source.hpp"

#include "published.hpp"

namespace tests::published {
namespace {

constexpr const char* fp8_rows = R"({"type": "float", "strategy": "channel"})";
constexpr const char* fp8_tokens = R"({"type": "float", "strategy": "token", "dynamic": true})";

/// One way to store the layer "a" of [12, 32].
struct Form {
  DType codes;
  Shape block;
  std::string settings;  // A marker if it starts with {"format", and otherwise a config.
  InputRounding rounding{};
  const char* scale = "weight_scale";
  std::optional<Shape> scale_shape{};
  TensorMap more{};
  Index rotation = 1;

  Layer stored() const { return layer({12, 32}, codes, block, rotation); }

  Checkpoint checkpoint(const CheckpointOptions& options = {}) const {
    const Layer a = stored();
    TensorMap tensors = more;
    tensors["a.weight"] = a.codes;
    tensors[std::string("a.") + scale] = a.scales.reshape(scale_shape.value_or(a.scales.shape()));
    if (!settings.starts_with(R"({"format")"))
      return Checkpoint(tensors, config_with(settings), options);
    tensors["a.comfy_quant"] = marker(settings);
    return Checkpoint(tensors, {}, options);
  }
};

std::vector<Form> known_forms() {
  const DType fp8 = DType::e4m3;
  const Shape whole{12, 32};
  const Shape rows{1, 32};
  const TensorMap input_scale{{"a.input_scale", filled({}, 0.5F)}};
  const auto by_modelopt = [](const std::string& algorithm) {
    return R"({"quant_method": "modelopt", "group_size": 8, "quant_algo": ")" + algorithm + "\"}";
  };
  return {
      {DType::i8, whole, R"({"format": "int8_tensorwise"})", InputRounding::per_token,
       "weight_scale", Shape{}, input_scale},
      {DType::i8, rows, R"({"format": "int8_tensorwise", "full_precision_matrix_mult": true})",
       InputRounding::none},
      {.codes = DType::i8,
       .block = rows,
       .settings = R"({"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 16})",
       .rounding = InputRounding::per_token,
       .rotation = 16},
      {.codes = fp8,
       .block = whole,
       .settings =
           R"({"format": "float8_e4m3fn", "params": {"convrot": true, "convrot_groupsize": 4}})",
       .rounding = InputRounding::none,
       .rotation = 4},
      {fp8, rows, "null", InputRounding::none},
      {fp8, rows, one_group(fp8_rows), InputRounding::none},
      {fp8, rows, one_group(fp8_rows, fp8_tokens), InputRounding::per_token},
      {fp8, whole, one_group(R"({"type": "float"})", fp8_tokens), InputRounding::per_token},
      {fp8,
       {5, 8},
       one_group(R"({"type": "float", "strategy": "block", "block_structure": [5, 8]})",
                 R"({"type": "float", "strategy": "group", "group_size": 8, "dynamic": true})"),
       InputRounding::per_token},
      {DType::i8, {1, 16}, one_group(R"({"group_size": 16})"), InputRounding::none},
      {DType::i8, rows, one_group(R"({"strategy": "channel"})", "{}"), InputRounding::stored_scale,
       "weight_scale", std::nullopt,
       TensorMap{{"a.input_scale", filled({1}, 0.5F)},
                 {"a.weight_zero_point", host_zeros({12, 1}, DType::i8)}}},
      {fp8,
       {7, 10},
       R"({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [7, 10]})",
       InputRounding::per_token,
       "weight_scale_inv"},
      {fp8, whole, R"({"quant_method": "fp8", "activation_scheme": "static"})",
       InputRounding::stored_scale, "weight_scale_inv", Shape{},
       TensorMap{{"a.activation_scale", filled({}, 0.5F)}}},
      {fp8, whole, R"({"quant_method": "fp8"})", InputRounding::per_tensor},
      {fp8, rows, by_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), InputRounding::per_token,
       "weight_scale", Shape{12}},
      {fp8,
       {8, 8},
       by_modelopt("fp8_pb_wo"),
       InputRounding::none,
       "weight_scale",
       Shape{2, 1, 4, 1}},
      {DType::i8, rows, by_modelopt("W8A8_SQ_PER_CHANNEL"), InputRounding::stored_scale,
       "weight_scale", Shape{12}, input_scale},
      {fp8, whole, "null", InputRounding::none, "scale_weight", Shape{},
       TensorMap{{"a.scale_input", filled({}, 1)}, {"scaled_fp8", host_zeros({2}, fp8)}}},
  };
}

Linear read_rows(DType codes, const std::string& settings, const TensorMap& more = {},
                 const CheckpointOptions& options = {}) {
  return read_linear(
      Form{.codes = codes, .block = {1, 32}, .settings = settings, .more = more}.checkpoint(
          options),
      "a");
}

Checkpoint written(const Checkpoint& from, const Path& path, ConvertOptions options) {
  options.overwrite = true;
  convert(cpu::Device(), from, path, options);
  return Checkpoint(path);
}

}  // namespace

TEST_SUITE("schemes") {
  TEST_CASE("each form of 8-bit weights decodes as its writer means, and rounds as it asks") {
    for (const Form& form : known_forms()) {
      INFO(form.settings);
      const Linear got = read_linear(form.checkpoint(), "a", Shape{12, 32});
      CHECK(got.input.rounding == form.rounding);
      CHECK(compare(applied_weight(got), form.stored().values, near_float64));
      CHECK(unused_tensors(form.checkpoint(), {{"a.weight", {12, 32}}}).empty());
      CHECK(read_linear(form.checkpoint({.activations = ActivationPrecision::full}), "a")
                .input.rounding == InputRounding::none);
    }
  }

  TEST_CASE("each form converts to every dialect, and says so if it changes") {
    const TemporaryFolder folder;
    for (const Form& form : known_forms()) {
      const Tensor want = form.stored().values;
      const Checkpoint plain = written(form.checkpoint(), folder / "a", {.to = WeightFormat::f32});
      CHECK(compare(plain.tensor("a.weight"), want, near_float64));
      CHECK(plain.tensors().size() == 1);
      for (const Dialect dialect :
           {Dialect::comfy, Dialect::compressed_tensors, Dialect::modelopt}) {
        for (const WeightFormat format : {WeightFormat::fp8, WeightFormat::int8}) {
          INFO(form.settings, " to ", dialect, ", format ", static_cast<int>(format));
          ConvertedLayer report;
          const auto note = [&](const ConvertedLayer& layer) { report = layer; };
          const Linear got =
              read_linear(written(form.checkpoint(), folder / "b",
                                  {.to = format, .dialect = dialect, .on_layer = note}),
                          "a");
          CHECK(detail::format_of(got) == format);
          const double allowed = report.error == 0             ? 1e-5
                                 : format == WeightFormat::fp8 ? 0.07
                                                               : 0.02;
          CHECK(compare(applied_weight(got), want, {.of_largest = allowed}));
          CHECK(got.input.rounding ==
                (report.became_weight_only ? InputRounding::none : form.rounding));
          const bool same_codes = (format == WeightFormat::fp8) == (form.codes == DType::e4m3);
          if (same_codes && dialect == Dialect::compressed_tensors && form.rotation == 1)
            CHECK((report.error == 0 && !report.became_weight_only));
        }
      }
    }
  }

  TEST_CASE("int8 is rotated for ComfyUI alone, in the largest groups that fit") {
    const TemporaryFolder folder;
    for (const auto& [width, group] : {std::pair{1024, 256}, {192, 64}, {20, 4}, {30, 0}}) {
      const Checkpoint source(TensorMap{{"a.weight", Random(1).normal({3, width})}}, {},
                              {.activations = ActivationPrecision::quantized});
      const auto read = [&](Dialect dialect) {
        return read_linear(
            written(source, folder / "a", {.to = WeightFormat::int8, .dialect = dialect}), "a");
      };
      CHECK(read(Dialect::comfy).input.rotation == group);
      CHECK(read(Dialect::comfy).input.rounding == InputRounding::per_token);
      CHECK(read(Dialect::compressed_tensors).input.rotation == 0);
    }
  }

  TEST_CASE("a layer follows the closest of the groups of compressed-tensors") {
    const auto rounding = [](const std::string& target) {
      return read_rows(
                 DType::e4m3,
                 detail::concat(R"({"quant_method": "compressed-tensors", "config_groups": {)",
                                R"("0": {"targets": ["Linear"], "weights": )", fp8_rows, "},",
                                R"("1": {"targets": [")", target, R"("], "weights": )", fp8_rows,
                                R"(, "input_activations": )", fp8_tokens, "}}}"))
          .input.rounding;
    };
    CHECK(rounding("a") == InputRounding::per_token);
    CHECK(rounding("re:.*(a|b)$") == InputRounding::per_token);
    CHECK(rounding("re:b") == InputRounding::none);
    for (const char* python : {R"(re:^(?:a|b)\\Z)", R"(re:\\A(?!b)\\w{1,2}\\d*?$)", "re:[^.]+",
                               R"(re:(?s:.*a)\\Z)", R"(re:a\\z)"})
      CHECK(rounding(python) == InputRounding::per_token);
    CHECK(rounding(R"(re:a\\\\Z)") == InputRounding::none);
    for (const char* unread : {"re:(", "re:(?<!b)a", "re:(?i)A", "re:[^]]a"})
      CHECK_FAILS(FileError, "cannot read the regular expression", rounding(unread));
  }

  TEST_CASE("settings that could change a weight's meaning are refused by name") {
    const std::string modelopt = R"({"quant_method": "modelopt", "quant_algo": )";
    const std::vector<std::pair<const char*, std::string>> cases{
        {"twist is 1", R"({"format": "int8_tensorwise", "twist": 1})"},
        {"twist is 1", R"({"format": "int8_tensorwise", "params": {"twist": 1}})"},
        {"format is \"convrot_w4a4\"", R"({"format": "convrot_w4a4"})"},
        {"marker or config says FP8", R"({"format": "float8_e4m3fn"})"},
        {"of 256 does not divide its 32", R"({"format": "int8_tensorwise", "convrot": true})"},
        {"power of 4", R"({"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 8})"},
        {"whether it is rotated", R"({"format": null, "per_row": true})"},
        {"whether it is rotated", "null"},
        {"twist is 1", one_group("{}", "null", R"("twist": 1,)")},
        {"twist is 1", one_group(R"({"twist": 1})")},
        {"twist is 1", one_group("{}", R"({"twist": 1})")},
        {"transform_config is", one_group("{}", "null", R"("transform_config": {"a": 1},)")},
        {"sparsity_config is",
         one_group("{}", "null", R"("sparsity_config": {"format": "sparse-bitmask"},)")},
        {"format is \"marlin-24\"", one_group("{}", "null", R"("format": "marlin-24",)")},
        {"symmetric is false", one_group(R"({"symmetric": false})")},
        {"num_bits is 4", one_group(R"({"num_bits": 4})")},
        {"actorder is \"group\"", one_group(R"({"actorder": "group"})")},
        {"in blocks of [1, 8] needs [12, 4]", one_group(R"({"group_size": 8})")},
        {"twist is 1", modelopt + R"("W8A16", "twist": 1})"},
        {"has_zero_point is true", modelopt + R"("W8A16", "has_zero_point": true})"},
        {"quant_algo is \"W4A8_AWQ\"", modelopt + R"("W4A8_AWQ"})"},
        {"twist is 1", R"({"quant_method": "fp8", "twist": 1})"},
        {"quant_method is \"quark\"", R"({"quant_method": "quark"})"}};
    for (const auto& [message, settings] : cases) {
      const std::string got =
          message_of<FileError>([&text = settings] { read_rows(DType::i8, text); });
      CHECK(Text{got} == message);
    }
    CHECK(read_rows(DType::i8, "null", {}, {Dialect::modelopt}).input.rotation == 0);
    CHECK_FAILS(FileError, "its weight_scale is missing",
                read_linear(Checkpoint(TensorMap{{"a.weight", filled({4, 4}, 1, DType::e4m3)}},
                                       config_with(one_group(fp8_rows))),
                            "a"));
  }

  TEST_CASE("ComfyUI's header marks layers as their own tensors do") {
    const TemporaryFolder folder;
    const Layer a = layer({12, 32}, DType::i8, {1, 32});
    const auto read = [&](const std::string& header) {
      const std::string name = "model.diffusion_model.a";
      write_safetensors(folder / "a",
                        {{name + ".weight", a.codes}, {name + ".weight_scale", a.scales}},
                        {{"_quantization_metadata", header}});
      return read_linear(Checkpoint(folder / "a"), name);
    };
    CHECK(read(R"({"layers": {"a": "int8_tensorwise"}})").input.rounding ==
          InputRounding::per_token);
    const Linear rotated = read(R"({"format_version": "1.0", "layers": {"a":
        {"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 4}}})");
    CHECK(rotated.input.rotation == 4);
    CHECK_FAILS(FileError, "twist is 1",
                read(R"({"twist": 1, "layers": {"a": "int8_tensorwise"}})"));
  }

  TEST_CASE("FP8 with one scale rounds its dynamic inputs, unless asked not to") {
    const auto read = [](ActivationPrecision activations) {
      const std::string config =
          R"({"quantization_config": )" +
          one_group(R"({"type": "float", "strategy": "tensor"})", fp8_tokens) + '}';
      const TensorMap tensors{{"a.weight", filled({2, 4}, 1, DType::e4m3)},
                              {"a.weight_scale", filled({}, 2)}};
      return read_linear(
          Checkpoint(tensors, Config::parse(config, "config.json"), {.activations = activations}),
          "a");
    };
    CHECK(read(ActivationPrecision::full).weight.format == formats::fp8);
    CHECK(read(ActivationPrecision::full).input.rounding == InputRounding::none);
    CHECK(read(ActivationPrecision::as_stored).input.rounding == InputRounding::per_token);
    CHECK(read(ActivationPrecision::quantized).input.rounding == InputRounding::per_token);
  }

  TEST_CASE("a rounding of activations that tpkit lacks is refused, unless none is wanted") {
    for (const std::string& settings :
         {one_group(fp8_rows, R"({"type": "float", "symmetric": false})"),
          one_group(fp8_rows, R"({"type": "int"})"),
          one_group(fp8_rows, R"({"type": "float", "dynamic": true})"),
          one_group(fp8_rows, R"({"type": "float", "dynamic": true, "group_size": 8})"),
          std::string(R"({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200})")}) {
      CHECK_FAILS(FileError, "pass --activations full", read_rows(DType::e4m3, settings));
      CHECK(compare(applied_weight(read_rows(DType::e4m3, settings, {},
                                             {.activations = ActivationPrecision::full})),
                    layer({12, 32}, DType::e4m3, {1, 32}).values, near_float64));
    }
  }

  TEST_CASE("a tensor beside a weight is applied, harmless or refused") {
    const Tensor one = filled({}, 1);
    for (const char* suffix : {"weight_g_idx", "weight_zero_point", "weight_global_scale",
                               "weight_scale_inv", "svdquant_lora_a", "v_input.weight"}) {
      CHECK_FAILS(FileError, suffix,
                  read_rows(DType::e4m3, "null", {{std::string("a.") + suffix, one}}));
    }
    CHECK_NOTHROW(read_rows(DType::e4m3, "null", {{"a.k_scale", one}, {"ab.weight", one}}));
    const Tensor smooth = filled({32}, 2);
    CHECK(compare(read_rows(DType::e4m3, "null", {{"a.input_quantizer._pre_quant_scale", smooth}})
                      .input.pre_quant_scale,
                  smooth));

    const WeightSource dense(
        Checkpoint(TensorMap{{"a.weight", filled({2, 2}, 1)}, {"a.twist", one}}));
    dense.linear("a", {2, 2});
    CHECK_FAILS(FileError, "a.twist lies beside a weight", dense.require_nothing_left());
  }

  TEST_CASE("a tensor of a type that tpkit lacks refuses only itself") {
    const TemporaryFolder folder;
    const auto file = [&](const std::string& name, const std::string& type) {
      const std::string header =
          R"({"a.weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]}, ")" + name +
          R"(": {"dtype": ")" + type + R"(", "shape": [2, 2], "data_offsets": [4, 6]}})";
      const std::uint64_t length = header.size();
      return folder.write("in", std::string(reinterpret_cast<const char*>(&length), 8) + header +
                                    std::string(4, '\0') + "xy");
    };
    const Checkpoint checkpoint(file("b", "F4"));
    CHECK(compare(applied_weight(read_linear(checkpoint, "a")), filled({1, 1}, 0)));
    CHECK_FAILS(FileError, "tensor b is F4", checkpoint.tensor("b"));
    CHECK(unused_tensors(checkpoint, {{"a.weight", {1, 1}}}) == std::vector<std::string>{"b"});
    const Checkpoint copy = written(checkpoint, folder / "out", {.to = WeightFormat::bf16});
    CHECK(same_bytes(copy.opaque().at("b").bytes, marker("xy")));
    CHECK(copy.opaque().at("b").shape == Shape{2, 2});

    CHECK_FAILS(FileError, "takes 32 bits", Checkpoint(file("b", "F8_E8M0")));
    CHECK_FAILS(FileError, "tensor b.weight is F4",
                written(Checkpoint(file("b.weight", "F4")), folder / "out", {}));
    CHECK_FAILS(FileError, "is quantised",
                read_linear(Checkpoint(file("a.weight_scale", "F4")), "a"));
  }

  TEST_CASE("other kinds of file are named for what they are") {
    const TemporaryFolder folder;
    CHECK_FAILS(FileError, "a GGUF file", read_safetensors(folder.write("a.gguf", "GGUF\3")));
    const Tensor packed = host_zeros({4, 4}, DType::i32);
    const Tensor bytes = host_zeros({8, 1}, DType::u8);
    const std::vector<std::pair<const char*, Checkpoint>> cases{
        {"AWQ or GPTQ, but has no quantization_config",
         Checkpoint(TensorMap{{"a.qweight", packed}})},
        {"quantised with bitsandbytes",
         Checkpoint(TensorMap{{"a.weight", bytes}, {"a.weight.absmax", bytes}})},
        {"pack-quantized", Checkpoint(TensorMap{{"a.weight_packed", packed}})},
        {"add the adapter with --lora",
         Checkpoint(TensorMap{{"a.lora_A.weight", filled({1, 16}, 1)}})}};
    for (const auto& named : cases) {
      CHECK_FAILS(FileError, named.first, WeightSource(named.second).linear("a", {4, 4}));
      CHECK_FAILS(FileError, named.first, written(named.second, folder / "out", {}));
    }
  }

  TEST_CASE("adapters merge into weights of any format, and are never dropped") {
    const TemporaryFolder folder;
    Random random(1);
    const AdapterLayer update{"a", random.normal({3, 32}), random.normal({12, 3}), 0.01F};
    const Tensor smooth = random.normal({32}, 0.1, 1);
    for (Form form : known_forms()) {
      INFO(form.settings);
      form.more["a.pre_quant_scale"] = smooth;
      const Checkpoint adapted = form.checkpoint().with({.layers = {{"a", update}}});
      CHECK_FAILS(InvalidArgument, "ConvertOptions::updates", written(adapted, folder / "a", {}));

      const std::vector<double> weight = to_values<double>(form.stored().values);
      const auto element = [](const Tensor& tensor, Index i) {
        return static_cast<double>(tensor.data<float>()[i]);
      };
      const Tensor want = tabulate({12, 32}, [&](Index i) {
        double sum = detail::at(weight, i) * element(smooth, i % 32);
        for (Index k = 0; k < 3; ++k)
          sum += 0.01 * element(update.up, i / 32 * 3 + k) * element(update.down, k * 32 + i % 32);
        return sum;
      });
      const WeightSource source = WeightSource::shapes(adapted);
      source.linear("a", {12, 32});
      for (const auto& [format, allowed] :
           {std::pair{WeightFormat::f32, 1e-5}, {WeightFormat::int8, 0.02}}) {
        const Checkpoint merged =
            written(adapted, folder / "a", {.to = format, .updates = source.statement().updates});
        CHECK(compare(applied_weight(read_linear(merged, "a")), want, {.of_largest = allowed}));
      }
    }
    CHECK_FAILS(InvalidArgument, "no such linear",
                written(known_forms()[0].checkpoint(), folder / "a",
                        {.updates = {.low_rank = {{"b", {}}}}}));
  }
}

}  // namespace tests::published
