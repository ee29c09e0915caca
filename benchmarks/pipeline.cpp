#include "tpkit/pipeline/pipeline.hpp"

#include "../examples/pipeline_model.hpp"
#include "cases.hpp"

namespace bench {
namespace {

Checkpoint seeded_weights() {
  Random random(1);
  TensorMap tensors;
  const auto layer = [&](const std::string& name, const Shape& shape) {
    tensors[name + ".weight"] = uniform(random, shape, 0.1);
    tensors[name + ".bias"] = uniform(random, {shape[0]}, 0.1);
  };
  for (const std::string block : {"layers.0.", "layers.1."}) {
    layer(block + "attention_norm", {64});
    layer(block + "attention", {64, 64});
    layer(block + "ffn_norm", {64});
    layer(block + "feed_forward.0", {128, 64});
    layer(block + "feed_forward.2", {64, 128});
  }
  layer("norm", {64});
  layer("output", {64, 64});
  return Checkpoint(
      tensors, Config::parse(R"({"dim": 64, "ffn_dim": 128, "n_layers": 2})", "the benchmark"));
}

/// One 1F1B step of 32 rows in 4 microbatches, after 5 to warm up.
void time_pipeline(benchmark::State& state, const World& world,
                   const std::vector<std::string>& atomic) {
  if (world.size() > 2) return state.SkipWithError("the model is cut into two stages");
  const Checkpoint weights = seeded_weights();
  const Mesh mesh(world, MeshShape{{"pp", world.size()}});
  Random random(2);
  const std::vector<Microbatch> microbatches =
      split_batch({uniform(random, {32, 64}), {}}, {uniform(random, {32, 64})}, 4);
  const Unit model = PipelineModel(mesh, weights).unit();
  const Pipeline pipeline(
      mesh, split(trace(model, microbatches[0].inputs, atomic), {Cut::before("layers.1")}));
  const PipelineOptions options{
      .loss = [&](const Tensors& got,
                  const Tensors& want) { return squared_error(world.device(), got[0], want[0]); },
      .scale_gradients = false,
      .keep_outputs = true};
  const auto step = [&] {
    for (const Parameter& parameter : pipeline.parameters()) parameter.clear_gradient();
    return pipeline.step(microbatches, options);
  };
  for (int warm_up = 0; warm_up < 4; ++warm_up) step();
  if (const PipelineResult result = step(); !result.outputs.empty()) {
    expect(compare(result.outputs[3][0], model(microbatches[3].inputs[0], Value()).tensor()));
  }
  measure(state, world, step);
}

}  // namespace

void add_pipeline_cases(const World& world) {
  add_case("pipeline_1f1b/traced",
           [=](benchmark::State& state) { time_pipeline(state, world, {}); });
  add_case("pipeline_1f1b/atomic",
           [=](benchmark::State& state) { time_pipeline(state, world, {"layers.0"}); });
}

}  // namespace bench
