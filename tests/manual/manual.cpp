// The code that docs/ shows, so that it is compiled. command_test.py holds the two together.

#include <iostream>

#include "tpkit/all.hpp"

namespace manual {

using World = tpkit::AnyCommunicator<tpkit::cpu::Device>;
using Mesh = tpkit::Mesh<World>;
using Llama = tpkit::Llama<World>;

void layers(const World& world, const tpkit::Tensor& x) {
  const tpkit::Mesh mesh(world, tpkit::MeshShape::parse("tp=2,sp=3"));
  const tpkit::Checkpoint file("model.safetensors");
  const tpkit::Mlp mlp(mesh, {.gate = read_linear(file, "mlp.gate_proj"),
                              .up = read_linear(file, "mlp.up_proj"),
                              .down = read_linear(file, "mlp.down_proj")});

  const tpkit::TokenShare tokens = mesh.tokens(x.size(1));
  const tpkit::Tensor y =
      all_tokens(mesh, mlp.forward(own_tokens(mesh, x, tokens), tokens), tokens);
}

void generating(const World& world) {
  const tpkit::Llama model(tpkit::Mesh(world, tpkit::MeshShape::parse("tp=4")),
                           tpkit::Checkpoint("path/to/llama"));
  const tpkit::Tensor prompt = tpkit::from_values<tpkit::Index>({504, 3575, 282}, {1, 3});
  const tpkit::Tensor next = model.generate({.input_ids = prompt}, 32);
  for (const tpkit::Index id : tpkit::to_values<tpkit::Index>(next)) std::cout << id << ' ';
}

void profile(const World& world, const Llama& model, const tpkit::LlamaInputs& inputs) {
  tpkit::start_profile(world);
  model.forward(inputs);
  tpkit::write_profile(world, "trace.json");
}

void same_facts(const World& world, const tpkit::Checkpoint& checkpoint, int seed) {
  tpkit::Facts facts = tpkit::facts_of(checkpoint);
  facts["the seed"] = std::to_string(seed);
  tpkit::require_same(world, facts);
}

void training(const World& world) {
  const tpkit::Mesh mesh(world, tpkit::MeshShape::parse("fsdp=2,tp=2"));
  const tpkit::Checkpoint weights("path/to/llama");
  const tpkit::Llama model(mesh, weights, {.dtype = tpkit::DType::bf16});
  tpkit::Trainer trainer(mesh, model.parameters(), weights,
                         {.adamw = {.learning_rate = 1e-4}, .max_gradient_norm = 1});
  if (std::filesystem::exists("run")) trainer.resume(tpkit::Snapshot("run"));

  const tpkit::TensorMap batch = tpkit::read_safetensors("batch.safetensors").tensors;
  while (trainer.steps() < 100) {
    const float loss = model.backward({.input_ids = batch.at("input_ids")}, batch.at("labels"));
    trainer.step();
    if (world.rank() == 0) std::cout << loss << '\n';
  }
  trainer.save("run");
  trainer.export_weights("run", weights);
}

void taped(const Mesh& mesh, const tpkit::Mlp<World>& mlp, const tpkit::TokenShare& tokens,
           const tpkit::Tensor& x, const tpkit::Tensor& target) {
  const tpkit::Tape tape(mesh.device());
  const tpkit::Tensor y = mlp.forward(tape.constant(x), tokens);
  tape.backward(squared_error(mesh.device(), y, target));
}

tpkit::Tensor own_operation(const tpkit::cpu::Device& device, const tpkit::Tensor& x) {
  const tpkit::Tensor doubled = add(device, x.detached(), x.detached());
  return record(doubled, {x}, [device](const tpkit::Tensor& gradient) {
    return tpkit::Tensors{add(device, gradient, gradient)};
  });
}

void in_fp8(const Mesh& mesh, const Llama& model, const tpkit::Checkpoint& weights) {
  const tpkit::Fp8Options fp8{.recipe = {.history = 16},
                              .layers = [](std::string_view name) { return name != "lm_head"; }};
  tpkit::Trainer trainer(mesh, model.parameters(), weights, {.fp8 = fp8});
}

void pipelined(const Mesh& mesh, const tpkit::Checkpoint& weights, const tpkit::Tensor& input,
               const tpkit::Tensor& target) {
  using namespace tpkit;
  const cpu::Device& device = mesh.device();
  const auto linear = [&](const std::string& name) {
    return Unit::leaf(name,
                      [&, name] { return ReplicatedLinear(mesh, read_linear(weights, name)); });
  };
  const Unit first = linear("first");
  const Unit second = linear("second");
  const Unit plus =
      Unit::function("plus", [&](const Tensor& a, const Tensor& b) { return add(device, a, b); });
  const Unit model = Unit::composite("model", {first, second, plus},
                                     [=](const Value& x) { return plus(x, second(first(x))); });

  const Pipeline pipeline(mesh, split(trace(model, {input}), {Cut::before("second")}));
  const auto loss = [&](const Tensors& got, const Tensors& want) {
    return squared_error(device, got[0], want[0], 1 / static_cast<float>(got[0].count()));
  };
  pipeline.step(split_batch({input}, {target}, 4), {.loss = loss});
}

}  // namespace manual
