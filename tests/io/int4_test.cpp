#include "tpkit/io/read_linear.hpp"
#include "tpkit/ops/linear.hpp"
#include "tpkit/runtime/weight_source.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

/// A layer that a library packed, with the values that the library decodes it to.
struct Int4Form {
  explicit Int4Form(const std::string& name) {
    const Safetensors file = read_safetensors(fixture("int4") / (name + ".safetensors"));
    tensors = file.tensors;
    values = tensors.extract("values").mapped();
    config = Config::parse(file.metadata.at("config"), "config.json").json();
  }

  Checkpoint checkpoint(const CheckpointOptions& options = {}) const {
    return Checkpoint(tensors, Config::parse(detail::to_text(config), "config.json"), options);
  }

  Int4Form with(const std::string& pointer, const detail::Json& value) const {
    Int4Form changed = *this;
    changed.config[detail::Json::json_pointer("/quantization_config/" + pointer)] = value;
    return changed;
  }

  Int4Form with_tensor(const std::string& suffix, const Tensor& tensor) const {
    Int4Form changed = *this;
    changed.tensors["layer." + suffix] = tensor;
    if (!tensor) changed.tensors.erase("layer." + suffix);
    return changed;
  }

  TensorMap tensors;
  Tensor values;
  detail::Json config;
};

}  // namespace

TEST_SUITE("int4") {
  TEST_CASE("each form of int4 has the values that its own library decodes") {
    const cpu::Device device;
    for (const char* name : {"compressed_symmetric", "compressed_asymmetric", "compressed_channel",
                             "awq", "gptq", "gptq_act_order"}) {
      INFO(name);
      const Int4Form form(name);
      const Shape shape = form.values.shape();
      CHECK(to_values<float>(form.checkpoint().floats("layer.weight", shape)) ==
            to_values<float>(form.values));

      const Linear whole = WeightSource(form.checkpoint()).linear("layer", shape);
      CHECK(whole.weight.format.name == "int4");
      CHECK(whole.input.rounding == InputRounding::none);
      const Tensor x = Random(1).normal({3, shape[1]});
      const auto through = [&](const Linear& part, const Tensor& input) {
        return linear(device, input, upload(device, part, DType::f32));
      };
      CHECK(compare(through(select_outputs(whole, {{1, 3}}), x),
                    float64::linear(x, form.values.slice(0, {1, 3})), near_float64));
      if (whole.input.order) continue;
      const Range later{whole.input_alignment(), shape[1]};
      CHECK(compare(through(slice_inputs(whole, later).linear, x.slice(1, later)),
                    float64::linear(x.slice(1, later), form.values.slice(1, later)), near_float64));
    }
  }

  TEST_CASE("GPTQ's second format has its zero points as they are") {
    const Int4Form first("gptq");
    const Int4Form second =
        first.with("checkpoint_format", "gptq_v2")
            .with_tensor(
                "qzeros",
                from_values(std::vector(8, static_cast<std::int32_t>(0x88888888)), {2, 4}));
    CHECK(compare(second.checkpoint().floats("layer.weight", {32, 64}), first.values));
  }

  TEST_CASE("int4 rounds its inputs to 8 bits only if asked to") {
    const Checkpoint checkpoint =
        Int4Form("awq").checkpoint({.activations = ActivationPrecision::int8});
    CHECK(read_linear(checkpoint, "layer").input.rounding == InputRounding::int8_blocks);
  }

  TEST_CASE("forms of int4 that tpkit does not follow are refused by name") {
    const Int4Form awq("awq");
    const Int4Form gptq("gptq_act_order");
    const Int4Form compressed("compressed_asymmetric");
    const std::string group = "config_groups/group_0/";
    const Int4Form rounding = compressed.with(group + "input_activations", {{"num_bits", 8}});
    const std::vector<std::pair<const char*, Int4Form>> cases{
        {"bits is 8", gptq.with("bits", 8)},
        {"version is \"gemv\"", awq.with("version", "gemv")},
        {"checkpoint_format is \"marlin\"", gptq.with("checkpoint_format", "marlin")},
        {"rotation is", gptq.with("rotation", "hadamard")},
        {"in groups of 32 needs", awq.with("group_size", 32)},
        {"qzeros is missing", awq.with_tensor("qzeros", {})},
        {"zero points do not fit", awq.with_tensor("qzeros", host_zeros({2, 3}, DType::i32))},
        {"desc_act, but it has no g_idx", gptq.with_tensor("g_idx", {})},
        {"does not put 32 inputs in each group",
         gptq.with_tensor("g_idx", host_zeros({96}, DType::i32))},
        {"num_bits is 8", compressed.with(group + "weights/num_bits", 8)},
        {"actorder is", compressed.with(group + "weights/actorder", "group")},
        {"says symmetric", compressed.with(group + "weights/symmetric", true)},
        {"weight_shape of 11, 99",
         compressed.with_tensor("weight_shape", from_values<Index>({11, 99}))},
        {"pass --activations full", rounding}};
    for (const auto& one : cases) CHECK_FAILS(FileError, one.first, one.second.checkpoint());
    CHECK_NOTHROW(rounding.checkpoint({.activations = ActivationPrecision::full}));
  }

  TEST_CASE("gpt-oss's MXFP4 experts are the blocks that llama.cpp's converter makes of them") {
    const Checkpoint published(fixture("gguf/gpt_oss_mxfp4"));
    const Checkpoint converted(fixture("gguf/gpt_oss.gguf"));
    CHECK(published.matrices().size() == 18);
    for (const auto& [name, matrix] : published.matrices()) {
      const std::string layer = name.substr(0, name.rfind('.'));
      const Linear ours = read_linear(published, layer);
      const Linear theirs = read_linear(converted, layer);
      CHECK(ours.weight.format == formats::mxfp4);
      CHECK(same_bytes(ours.weight.codes, theirs.weight.codes));
      CHECK(compare(ours.bias, theirs.bias));
    }
  }
}

}  // namespace tests
