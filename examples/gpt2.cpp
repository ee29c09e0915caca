// A model of one's own: GPT-2 from the public layers, as transformers stores it.
//   build/bin/gpt2 MODEL MESH IN.safetensors OUT.safetensors
// reads input_ids [batch, tokens] and writes logits. MESH is such as tp=5 or tp=2,ring=3.

#include <iostream>
#include <string>
#include <vector>

#include <tpkit/io/checkpoint.hpp>
#include <tpkit/tpkit.hpp>

namespace {

using tpkit::Index;
using tpkit::Tensor;

/// Picks whole weights out of the checkpoint, copying nothing.
struct Gpt2Weights {
  Tensor tensor(const std::string& name, const tpkit::Shape& shape) const {
    return file.floats(prefix + name, shape);
  }

  /// GPT-2 stores a weight as [inputs, outputs].
  tpkit::Linear linear(const std::string& name, Index inputs, Index outputs) const {
    return {tensor(name + ".weight", {inputs, outputs}).transpose(0, 1),
            tensor(name + ".bias", {outputs})};
  }

  tpkit::NormWeights norm(const std::string& name) const {
    return {tensor(name + ".weight", {width}), tensor(name + ".bias", {width}),
            static_cast<float>(config.number("layer_norm_epsilon").value_or(1e-5)),
            tpkit::NormKind::layer};
  }

  tpkit::BlockWeights block(Index index) const {
    const std::string name = "h." + std::to_string(index) + '.';
    const Index inner = config.size("n_inner").value_or(4 * width);
    const auto qkv = unfuse(linear(name + "attn.c_attn", width, 3 * width), {width, width, width});
    return {norm(name + "ln_1"),
            tpkit::AttentionWeights{.q = qkv[0],
                                    .k = qkv[1],
                                    .v = qkv[2],
                                    .out = linear(name + "attn.c_proj", width, width),
                                    .head_dim = width / config.size("n_head").value_or(12),
                                    .causal = true},
            norm(name + "ln_2"),
            tpkit::MlpWeights{.up = linear(name + "mlp.c_fc", width, inner),
                              .down = linear(name + "mlp.c_proj", inner, width),
                              .activation = tpkit::Activation::gelu_tanh}};
  }

  tpkit::Checkpoint file;
  tpkit::Config config = file.config();
  std::string prefix = file.contains("wte.weight") ? "" : "transformer.";
  Index width = config.size("n_embd").value_or(768);
  Index layers = config.size("n_layer").value_or(12);
  Tensor words = tensor("wte.weight", {config.size("vocab_size").value_or(50257), width});
  Tensor positions = tensor("wpe.weight", {config.size("n_positions").value_or(1024), width});
};

/// Each layer takes its own share of the weights, so nothing here depends on the mesh.
template <tpkit::Communicator Comm>
class Gpt2 {
 public:
  Gpt2(const tpkit::Mesh<Comm>& mesh, const Gpt2Weights& weights)
      : mesh_(mesh),
        words_(mesh, weights.words),
        positions_(upload(mesh.device(), weights.positions, tpkit::DType::f32)),
        norm_(mesh, weights.norm("ln_f")),
        head_(mesh, words_) {
    for (Index index = 0; index < weights.layers; ++index) {
      blocks_.emplace_back(mesh, weights.block(index));
    }
  }

  /// Host ids [batch, tokens] -> logits [batch, tokens, vocabulary]. All ranks must call it.
  Tensor forward(const Tensor& ids) const {
    const tpkit::TokenShare tokens = mesh_.tokens(ids.size(-1), tpkit::TokenOrder::zigzag);
    Tensor x = words_.forward(ids, tokens);
    x = add(mesh_.device(), x, positions(tokens, x.size(0)));
    for (const auto& block : blocks_) x = block.forward(x, tokens);
    return head_.all_logits(head_.forward(norm_.forward(x), tokens), tokens);
  }

 private:
  /// [batch, own tokens, width]
  Tensor positions(const tpkit::TokenShare& tokens, Index batch) const {
    if (tokens.total > positions_.size(0)) {
      throw tpkit::InvalidArgument("the model has " + std::to_string(positions_.size(0)) +
                                   " positions, got " + std::to_string(tokens.total) + " tokens");
    }
    const Tensor own = own_tokens(mesh_, positions_.slice(0, {0, tokens.total}), tokens);
    return concatenate(mesh_.device(),
                       tpkit::Tensors(static_cast<std::size_t>(batch), own.with_batch()), 0);
  }

  tpkit::Mesh<Comm> mesh_;
  tpkit::VocabParallelEmbedding<Comm> words_;
  Tensor positions_;
  std::vector<tpkit::TransformerBlock<Comm>> blocks_;
  tpkit::Norm<Comm> norm_;
  tpkit::VocabParallelHead<Comm> head_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw tpkit::InvalidArgument("usage: gpt2 MODEL MESH IN OUT");
  const Gpt2Weights weights{tpkit::Checkpoint(argv[1])};
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);
  const Tensor ids = tpkit::Checkpoint(argv[3]).tensor("input_ids");

  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const Tensor logits = Gpt2(tpkit::Mesh(world, shape), weights).forward(ids);
    if (world.rank() == 0) tpkit::write_safetensors(argv[4], {{"logits", logits}});
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
