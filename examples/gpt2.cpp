// A family of one's own: GPT-2, as transformers stores it.
//   build/bin/gpt2 MODEL MESH IN.safetensors OUT.safetensors [COUNT]
// reads input_ids [batch, tokens], and writes logits and COUNT greedy ids for each row. MESH is
// such as tp=5 or tp=2,ring=3.

#include <iostream>
#include <string>

#include <tpkit/all.hpp>

namespace {

tpkit::DecoderSpec gpt2(const tpkit::Config& config) {
  if (config.flag("scale_attn_by_inverse_layer_idx") == true)
    config.refuse("scale_attn_by_inverse_layer_idx", "all blocks here scale alike");

  tpkit::DecoderSpec spec{.vocabulary = config.size("vocab_size").value_or(50257),
                          .hidden = config.size("n_embd").value_or(768),
                          .layers = config.size("n_layer").value_or(12)};
  spec.names = {.prefix = "transformer.",
                .embedding = "wte",
                .positions = "wpe",
                .blocks = "h.",
                .final_norm = "ln_f",
                .head = "lm_head",
                .before_attention = "ln_1",
                .before_mlp = "ln_2"};
  spec.positions = config.size("n_positions").value_or(1024);
  spec.tied = config.flag("tie_word_embeddings").value_or(true);
  spec.norm = {.kind = tpkit::NormKind::layer,
               .epsilon = static_cast<float>(config.positive("layer_norm_epsilon").value_or(1e-5)),
               .bias = true};

  const tpkit::Index heads = config.size("n_head").value_or(12);
  spec.attention = {.heads = heads,
                    .kv_heads = heads,
                    .head_dim = spec.hidden / heads,
                    .qkv = std::vector<std::string>{"attn.c_attn"},
                    .out = "attn.c_proj",
                    .qkv_bias = true,
                    .out_bias = true,
                    .transposed = true};
  if (config.flag("scale_attn_weights") == false) spec.attention.scale = 1;
  spec.mlp = {.features = config.size("n_inner").value_or(4 * spec.hidden),
              .up = "mlp.c_fc",
              .down = "mlp.c_proj",
              .bias = true,
              .activation = tpkit::read_activation(config, "activation_function", "gelu_new"),
              .transposed = true};
  return spec;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5 && argc != 6) throw tpkit::InvalidArgument("usage: gpt2 MODEL MESH IN OUT [COUNT]");
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);
  const tpkit::DecoderInputs prompt{tpkit::Checkpoint(argv[3]).tensor("input_ids")};
  const tpkit::Index count = argc == 6 ? std::stoi(argv[5]) : 0;

  const tpkit::Checkpoint checkpoint(argv[1]);
  const tpkit::DecoderSpec spec = read_decoder(checkpoint, {{"gpt2", "GPT-2", gpt2}});
  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Decoder model(tpkit::Mesh(world, shape), checkpoint, spec);
    const tpkit::Tensor logits = model.forward(prompt);
    const tpkit::Tensor greedy = generate(model, prompt, {.count = count});
    if (world.rank() == 0)
      tpkit::write_safetensors(argv[4], {{"logits", logits}, {"greedy", greedy}});
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
