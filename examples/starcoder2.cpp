// A family of one's own, held to transformers: build/bin/starcoder2 MODEL MESH
// MODEL is a folder as transformers saves it, with a case.safetensors of input_ids and logits.
// MESH is such as tp=5 or sp=2,ring=3.

#include <iostream>
#include <string>

#include <tpkit/all.hpp>

namespace {

tpkit::DecoderSpec starcoder2(const tpkit::Config& file) {
  const tpkit::Config config = file.with_defaults(R"({"vocab_size": 49152, "hidden_size": 3072,
      "intermediate_size": 12288, "num_hidden_layers": 30, "num_attention_heads": 24,
      "num_key_value_heads": 2, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true,
      "max_position_embeddings": 4096})");
  tpkit::DecoderSpec spec = tpkit::llama_like(config, {"norm_epsilon", "use_bias"});
  spec.span.rope = tpkit::read_rope(config, spec.attention.head_dim);
  spec.span.window = config.size("sliding_window").value_or(0);

  spec.norm = {.kind = tpkit::NormKind::layer,
               .epsilon = static_cast<float>(config.positive("norm_epsilon").value_or(1e-5)),
               .bias = true};
  spec.mlp.gate = "";
  spec.mlp.up = "mlp.c_fc";
  spec.mlp.down = "mlp.c_proj";
  const bool bias = config.flag("use_bias").value_or(true);
  spec.attention.qkv_bias = spec.attention.out_bias = spec.mlp.bias = bias;
  return spec;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw tpkit::Error("usage: starcoder2 MODEL MESH");
  const std::string folder = argv[1];
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);

  const tpkit::Checkpoint checkpoint(folder);
  const tpkit::DecoderSpec spec =
      tpkit::read_decoder(checkpoint, {{"starcoder2", "StarCoder2", starcoder2}});

  const tpkit::WeightSource source(checkpoint);
  spec.weights(source);
  for (const std::string& name : tpkit::unused_tensors(checkpoint, source.statement().schema()))
    std::cerr << "unread: " << name << '\n';
  for (const std::string& warning : spec.warnings) std::cerr << warning << '\n';

  const tpkit::TensorMap known = tpkit::read_safetensors(folder + "/case.safetensors").tensors;
  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Decoder model(tpkit::Mesh(world, shape), checkpoint, spec);
    const tpkit::Tensor logits = model.forward({.input_ids = known.at("input_ids")});
    const tpkit::Comparison result =
        tpkit::compare(world.device().download(logits), known.at("logits"), {.of_largest = 1e-4});
    if (world.rank() != 0) return;
    std::cout << result << '\n';
    if (!result) throw tpkit::Error("the logits are not transformers'");
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
