#pragma once

// The code that docs/ shows. manual_test.cpp runs it, and command_test.py holds the two together.

#include <iostream>

#include "tpkit/all.hpp"

namespace manual {

using World = tpkit::AnyCommunicator<tpkit::cpu::Device>;
using Mesh = tpkit::Mesh<World>;

inline tpkit::Tensor layers(const World& world, const tpkit::Tensor& x) {
  const tpkit::Mesh mesh(world, tpkit::MeshShape::parse("tp=2,sp=3"));
  const tpkit::Checkpoint file("model.safetensors");
  const tpkit::Mlp mlp(mesh, {.gate = read_linear(file, "mlp.gate_proj"),
                              .up = read_linear(file, "mlp.up_proj"),
                              .down = read_linear(file, "mlp.down_proj")});

  const tpkit::TokenShare tokens = mesh.tokens(x.size(1));
  const tpkit::Tensor y =
      all_tokens(mesh, mlp.forward(own_tokens(mesh, x, tokens), tokens), tokens);
  return y;
}

inline tpkit::TensorMap any_family(const Mesh& mesh) {
  const tpkit::Checkpoint checkpoint("path/to/model");
  const auto blueprint = read_model(tpkit::WeightSource(checkpoint), tpkit::families<World>());
  const tpkit::AnyModel model = blueprint.build(mesh, {.dtype = tpkit::DType::bf16});
  const tpkit::TensorMap outputs = model.forward(tpkit::read_safetensors("in.safetensors").tensors);
  return outputs;
}

inline tpkit::Decoder<World> mixtures(const Mesh& mesh, const tpkit::Checkpoint& checkpoint) {
  tpkit::ModelOptions options;
  options.experts.over = {"dp", "sp"};
  options.experts.placement = tpkit::ExpertPlacement{{0, 0, 0, 1, 2, 3, 3, 1}};
  const tpkit::Decoder model(mesh, checkpoint, options);
  return model;
}

inline tpkit::Tensor routed(const World& world, const tpkit::Tensor& x, const tpkit::Tensor& scores,
                            tpkit::Tensor (*run_experts)(const tpkit::Tensor&,
                                                         const tpkit::Ranges&)) {
  const auto placement = tpkit::ExpertPlacement::balanced(/*experts=*/7, world.size());
  const tpkit::TopK chosen = top_k(world.device(), softmax(world.device(), scores), 2);
  const tpkit::Dispatched work = dispatch(world, placement, x, chosen);
  const tpkit::Tensor y = combine(work, run_experts(work.rows, work.rows_of_experts));
  return y;
}

inline tpkit::TensorMap clips(const Mesh& mesh, const tpkit::Denoiser& denoiser) {
  tpkit::Tensors latents = denoiser.noise;
  for (tpkit::Index step = 0; step < denoiser.steps(); ++step)
    latents = euler_step(mesh.device(), denoiser, latents, step);
  const tpkit::TensorMap result = denoiser.gather(latents);
  return result;
}

inline tpkit::Tensor generating(const tpkit::Decoder<World>& model,
                                const tpkit::Checkpoint& checkpoint, const tpkit::Tensor& prompt) {
  const tpkit::Tensor reply = generate(model, {.input_ids = prompt},
                                       {.count = 200,
                                        .sampling = {.temperature = 0.7, .top_p = 0.9, .seed = 1},
                                        .end = tpkit::EndIds::read(checkpoint)});
  return reply;
}

inline void profile(const World& world, const tpkit::Decoder<World>& model,
                    const tpkit::DecoderInputs& inputs) {
  tpkit::start_profile(world);
  model.forward(inputs);
  tpkit::write_profile(world, "trace.json");
}

inline void same_facts(const World& world, const tpkit::Checkpoint& checkpoint, int seed) {
  tpkit::Facts facts = tpkit::facts_of(checkpoint);
  facts["the seed"] = std::to_string(seed);
  tpkit::require_same(world, facts);
}

inline void training(const World& world) {
  const tpkit::Mesh mesh(world, tpkit::MeshShape::parse("fsdp=2,tp=2"));
  const tpkit::Checkpoint weights("path/to/llama");
  const tpkit::Decoder model(mesh, weights, {.dtype = tpkit::DType::bf16});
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

inline std::vector<float> ready_made_loop(const Mesh& mesh, const tpkit::Decoder<World>& model,
                                          const tpkit::Checkpoint& weights,
                                          const tpkit::Examples& data) {
  tpkit::Trainer trainer(mesh, model.parameters(), weights, {.adamw = {.learning_rate = 2e-5}});
  tpkit::FineTuning loop(model, trainer, weights, data,
                         {.last_step = 20, .batch = 8, .shuffle = 1, .save = "run"});
  loop.run();
  return loop.losses();
}

inline void fine_tuning(const Mesh& mesh, const tpkit::Decoder<World>& model,
                        const tpkit::Checkpoint& weights, const tpkit::Path& input) {
  const tpkit::Examples data = tpkit::Examples::from(tpkit::read_safetensors(input).tensors);
  tpkit::Trainer trainer(
      mesh, model.parameters(), weights,
      {.adamw = {.learning_rate = 1e-4},
       .rates = {.warmup = 20, .decay = tpkit::RateDecay::cosine, .total_steps = 500},
       .decay_vectors = false,
       .frozen = tpkit::names_matching({"*.embed_tokens.*"})});
  tpkit::DataPosition start;
  if (std::filesystem::exists("run/snapshot.safetensors")) {
    const tpkit::Snapshot snapshot("run");
    trainer.resume(snapshot);
    start = snapshot.header().position.value_or(start);
  }

  tpkit::RowOrder order(data.rows(), /*shuffle=*/1, start);
  while (trainer.steps() < 500) {
    const tpkit::Examples batch = data.select(order.next(8));
    model.backward({batch.input_ids, batch.attention_mask, batch.position_ids, batch.sequence_ids},
                   batch.labels);
    trainer.step();
    if (trainer.steps() % 100 == 0) trainer.save("run", {}, order.position());
  }
}

inline void taped(const Mesh& mesh, const tpkit::Mlp<World>& mlp, const tpkit::TokenShare& tokens,
                  const tpkit::Tensor& x, const tpkit::Tensor& target) {
  const tpkit::Tape tape(mesh.device());
  const tpkit::Tensor y = mlp.forward(tape.constant(x), tokens);
  tape.backward(squared_error(mesh.device(), y, target));
}

inline std::vector<tpkit::NextToken> sequences(const tpkit::Decoder<World>& model,
                                               const std::vector<tpkit::Index>& system_prompt,
                                               const std::vector<tpkit::Index>& question,
                                               tpkit::Index id) {
  tpkit::SequenceCache cache = model.sequence_cache({.tokens = 32768});
  const tpkit::Sequence chat = cache.add();
  model.next({{chat, system_prompt}}, cache);  // No sampling, so no logits.
  const tpkit::Sequence twin = cache.fork(chat);
  const std::vector<tpkit::NextToken> next =
      model.next({{chat, question, tpkit::Sampling{.temperature = 0.7, .seed = 1}},
                  {twin, {id}, tpkit::Sampling{}}},
                 cache);
  cache.free(twin);
  return {next.begin(), next.end()};
}

inline tpkit::KvCache cached(const Mesh& mesh, const tpkit::Attention<World>& layer,
                             const tpkit::Tensor& x, const tpkit::TokenShare& tokens,
                             const tpkit::AttentionInputs& inputs) {
  tpkit::KvCache cache(/*rewind=*/4);
  layer.forward(own_tokens(mesh, x, tokens), tokens, inputs, &cache);
  cache.truncate(cache.length() - 1);  // On all ranks alike.
  return cache;
}

inline tpkit::Tensor own_operation(const tpkit::cpu::Device& device, const tpkit::Tensor& x) {
  const tpkit::Tensor doubled = add(device, x.detached(), x.detached());
  return record(doubled, {x}, [device](const tpkit::Tensor& gradient) {
    return tpkit::Tensors{add(device, gradient, gradient)};
  });
}

inline tpkit::TensorMap in_fp8(const Mesh& mesh, const tpkit::Decoder<World>& model,
                               const tpkit::Checkpoint& weights) {
  const tpkit::Fp8Options fp8{.recipe = {.history = 16},
                              .layers = [](std::string_view name) { return name != "lm_head"; }};
  tpkit::Trainer trainer(mesh, model.parameters(), weights, {.fp8 = fp8});
  return trainer.fp8_state();
}

inline tpkit::Parameters pipelined(const Mesh& mesh, const tpkit::Checkpoint& weights,
                                   const tpkit::Tensor& input, const tpkit::Tensor& target) {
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
  return pipeline.parameters();
}

inline tpkit::Tensor own_mixer(const Mesh& mesh, const tpkit::Tensor& q, const tpkit::Tensor& k,
                               const tpkit::Tensor& v, tpkit::HeadShare heads,
                               const tpkit::TokenShare& tokens) {
  const tpkit::AttentionRoute route = attention_route(mesh, heads, q.size(0) * tokens.total);
  const tpkit::Tensor y =
      parallel_attention(mesh, route, q, k, v, tokens, {.mask = {.causal = true}});
  return y;
}

}  // namespace manual
