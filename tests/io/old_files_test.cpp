// Checkpoints and adapters that earlier releases wrote must keep opening.

#include "tpkit/models/convert.hpp"

#include "support/training.hpp"

namespace tests {

TEST_CASE("checkpoints that release 0.2 converted to 8 bits give the same logits") {
  const TensorMap want = fixture_tensors("converted_0_2/expected");
  const Tensor ids = fixture_tensors("snapshot_v1/case").at("input_ids");
  CHECK(want.size() == 6);
  on_ranks(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"tp", 2}});
    for (const auto& named : want) {
      const std::string& name = named.first;
      INFO(name);
      const Path file = fixture("converted_0_2/" + name + ".safetensors");
      const Checkpoint checkpoint(file, {.activations = ActivationPrecision::full});
      CHECK(compare(Decoder(mesh, checkpoint).forward({ids}), named.second, training_tolerance));
      CHECK(
          unused_tensors(checkpoint,
                         read_model(WeightSource(checkpoint), families<World>()).statement.schema())
              .empty());
      const Linear layer = read_linear(Checkpoint(file), "model.layers.0.self_attn.q_proj");
      CHECK(layer.input.quantizes() != (name == "int8_modelopt" || name == "fp8_experts"));
    }
  });
}

TEST_CASE("an H3 and an adapter from release 0.2 keep their recorded order of q, k and v") {
  on_ranks(1, [](const World& world) {
    const Checkpoint checkpoint(
        fixture("h3_0_2/model.safetensors"),
        CheckpointOptions{.hints = Metadata{{"qkv-order", "stacked"}},
                          .adapters = std::vector{AdapterFile{fixture("h3_0_2/adapter")}}});
    CHECK(checkpoint.adapters().at(0).interleaved_qkv);
    const H3Outputs got = H3(Mesh(world, MeshShape()), checkpoint)
                              .forward(inputs_from<H3Inputs>(fixture_tensors("h3_0_2/case")));
    CHECK(compare(got.video, fixture_tensors("h3_0_2/expected").at("sample"), training_tolerance));
    CHECK(compare(got.audio, fixture_tensors("h3_0_2/expected").at("audio_sample"),
                  training_tolerance));
  });
}

TEST_CASE("an adapter from release 0.2 is merged by a conversion") {
  const TemporaryFolder scratch;
  const Checkpoint adapted =
      Checkpoint(fixture("snapshot_v1")).with(read_adapter({fixture("adapter_0_2")}));
  const Statement statement = read_model(WeightSource(adapted), families<World>()).statement;
  ConvertOptions options{.to = WeightFormat::f32,
                         .roles = statement.roles(),
                         .updates = statement.updates,
                         .on_warning = [](const std::string& warning) { FAIL(warning); }};
  convert(cpu::Device(), adapted, scratch / "merged", options);
  on_ranks(1, [&](const World& world) {
    CHECK(compare(Decoder(Mesh(world, MeshShape()), Checkpoint(scratch / "merged"))
                      .forward({fixture_tensors("snapshot_v1/case").at("input_ids")}),
                  fixture_tensors("adapter_0_2/expected").at("logits"), training_tolerance));
  });

  options.to = WeightFormat::int8;
  options.roles["model.layers.0.mlp.up_proj.weight"] = WeightRole::exact;
  Index quantized = 0;
  options.on_layer = [&](const ConvertedLayer& layer) {
    if (layer.error.value_or(1) < 0.01 && !layer.became_weight_only) ++quantized;
  };
  const Config config = convert(cpu::Device(), adapted, scratch / "int8", options);
  CHECK((quantized == 13 && same_model(config, adapted.config())));
  CHECK(!same_model(config, config.with_defaults(R"({"sliding_window": 3})")));
}

}  // namespace tests
