#include "tpkit/cpu/run.hpp"
#include "tpkit/pipeline/pipeline.hpp"

#include "../../examples/pipeline_model.hpp"
#include "support/float64.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

Checkpoint example_weights(Index layers) {
  Schema schema;
  const auto layer = [&](const std::string& name, const Shape& shape) {
    schema[name + ".weight"] = shape;
    schema[name + ".bias"] = {shape[0]};
  };
  for (Index i = 0; i < layers; ++i) {
    const std::string block = detail::concat("layers.", i, '.');
    layer(block + "attention_norm", {64});
    layer(block + "attention", {64, 64});
    layer(block + "ffn_norm", {64});
    layer(block + "feed_forward.0", {128, 64});
    layer(block + "feed_forward.2", {64, 128});
  }
  layer("norm", {64});
  layer("output", {64, 64});
  return Checkpoint(
      random_weights(schema, 1),
      Config::parse(detail::concat(R"({"dim": 64, "ffn_dim": 128, "n_layers": )", layers, '}'),
                    "a test"));
}

/// The example's model in plain float64.
Tensor example_in_float64(const Checkpoint& weights, Tensor x) {
  const auto apply = [&](const std::string& name, const Tensor& y) {
    return float64::linear(y, weights.tensor(name + ".weight"), weights.tensor(name + ".bias"));
  };
  const auto norm = [&](const std::string& name, const Tensor& y) {
    return float64::plus(
        float64::times(float64::normalize(y, 64, 1e-5, true), weights.tensor(name + ".weight")),
        weights.tensor(name + ".bias"));
  };
  for (const std::string block : {"layers.0.", "layers.1."}) {
    x = float64::plus(x, apply(block + "attention", norm(block + "attention_norm", x)));
    const Tensor up = apply(block + "feed_forward.0", norm(block + "ffn_norm", x));
    const Tensor bent =
        float64::zip(up, up, [](double z, double) { return float64::activations()[1].second(z); });
    x = float64::plus(x, apply(block + "feed_forward.2", bent));
  }
  return apply("output", norm("norm", x));
}

PipelineOptions squared_loss(const cpu::Device& device, bool mean) {
  const auto loss = [device, mean](const Tensors& got, const Tensors& want) {
    return squared_error(device, got[0], want[0],
                         mean ? 1 / static_cast<float>(got[0].count()) : 1);
  };
  return {.loss = loss, .scale_gradients = mean, .keep_outputs = true};
}

/// Linears of width 4 in a row. The first also makes `aux`, which skips to the last, as do the mask
/// and some row numbers. The last uses `aux` only if there is a mask, and shares the first one's
/// weight.
struct SkippingModel {
  SkippingModel(const Mesh<World>& mesh, int depth) : unit(build(mesh, depth)) {}

  Unit build(const Mesh<World>& mesh, int depth) {
    Random random(1);
    TensorMap tensors{{"aux.weight", random.normal({4, 4})}};
    for (int i = 0; i + 1 < depth; ++i)
      tensors[detail::concat(i, ".weight")] = random.normal({4, 4}, 0.5);
    weights = Checkpoint(tensors);
    const auto layer = [&](const std::string& name, const std::string& weight) {
      return Unit::leaf(name, [mesh, linear = read_linear(weights, weight)] {
        return ReplicatedLinear(mesh, linear);
      });
    };
    std::vector<Unit> units;
    for (int i = 0; i < depth; ++i)
      units.push_back(layer(std::to_string(i), std::to_string(i % (depth - 1))));
    const std::vector<Unit> line = units;
    const Unit aux = units.emplace_back(layer("aux", "aux"));
    const Unit mix = units.emplace_back(Unit::function(
        "mix", [this, device = mesh.device()](const Tensor& x, const Tensor& extra,
                                              const Tensor& mask, const Tensor& order) {
          seen.push_back({x.size(0), mask ? 1 : 0});
          const Tensor mixed =
              mask ? add(device, x, activate(device, extra, Activation::silu, mask)) : x;
          return order ? take_rows(device, mixed, order) : mixed;
        }));
    return Unit::composite("model", units, [=](Value x, const Value& mask, const Value& order) {
      const Value extra = aux(x);
      for (const Unit& next : line) x = next(x);
      return mix(x, extra, mask, order);
    });
  }

  Checkpoint weights{TensorMap{}};
  std::vector<std::array<Index, 2>> seen;  // The rows, and whether there was a mask.
  Unit unit;
};

/// Runs the model with one linear on each stage, and holds it to the whole model on one tape.
void check_against_unsplit(const Mesh<World>& mesh, int stages,
                           const std::vector<Microbatch>& microbatches,
                           ScheduleKind schedule = ScheduleKind::one_f_one_b) {
  PipelineOptions options = squared_loss(mesh.device(), true);
  options.schedule = schedule;
  SkippingModel model(mesh, stages);
  std::vector<Cut> cuts;
  for (int stage = 1; stage < stages; ++stage) cuts.push_back(Cut::before(std::to_string(stage)));
  const Pipeline pipeline(mesh, split(trace(model.unit, microbatches[0].inputs), cuts));
  Trainer trainer(mesh, pipeline.parameters(), model.weights);
  const PipelineResult result = pipeline.step(microbatches, options);

  const Mesh alone(mesh.world().split(mesh.world().rank(), 0), MeshShape());
  SkippingModel whole(alone, stages);
  Trainer expected(alone, whole.unit.parameters(), whole.weights);
  const bool last = mesh.pp().rank() + 1 == mesh.pp().size();
  REQUIRE(result.losses.size() == (last ? microbatches.size() : 0));
  for (std::size_t i = 0; i < microbatches.size(); ++i) {
    const Tape tape(alone.device());
    const Tensors& in = microbatches[i].inputs;
    const Tensor loss = options.loss({whole.unit(tape.constant(in[0]), in[1], in[2]).tensor()},
                                     microbatches[i].targets);
    tape.backward(sum(alone.device(), loss, microbatches[i].share));
    if (last && !in[0].empty()) CHECK(compare(result.losses[i], loss));
  }
  if (last) CHECK(model.seen == whole.seen);
  check_named(mesh.world(), trainer.gradients(), expected.gradients(), "", {.of_largest = 1e-6});
}

std::vector<Microbatch> plain_batch(Index rows, Index count) {
  return split_batch({Random(2).normal({rows, 4}), {}, {}}, {Random(3).normal({rows, 4})}, count);
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a traced model is split by name, and atomic units give the same steps") {
    on_meshes({"pp=2"}, [](const Mesh<World>& mesh) {
      const Checkpoint weights = example_weights(2);
      const int rank = mesh.pp().rank();
      const auto steps = [&](const std::vector<std::string>& atomic) {
        const Tensors example{filled({8, 64}, 0), {}};
        const Trace traced = trace(PipelineModel(mesh, weights).unit(), example, atomic);
        CHECK(traced.calls.size() == (atomic.empty() ? 18 : 11));
        const PipelinePlan stages = split(traced, {Cut::before("layers.1")});
        REQUIRE(stages.stages.size() == 2);
        for (const PipelinePlan::Stage& stage : stages.stages)
          CHECK(stage.inputs.size() == 1);  // Not the mask.

        const Pipeline pipeline(mesh, stages);
        CHECK(pipeline.parameters().size() == (rank == 0 ? 10 : 14));
        for (const Parameter& parameter : pipeline.parameters())
          CHECK(parameter.name().starts_with("layers.0.") == (rank == 0));
        Trainer trainer(mesh, pipeline.parameters(), weights);
        Random random(2);
        Tensors seen;
        for (int step = 0; step < 15; ++step) {
          const Tensor x = random.normal({32, 64});
          const PipelineResult result =
              pipeline.step(split_batch({x, {}}, {random.normal({32, 64})}, 4),
                            squared_loss(mesh.device(), false));
          trainer.step();
          if (step == 0 && rank == 1)
            CHECK(compare(result.outputs[1][0], example_in_float64(weights, x.slice(0, {8, 16})),
                          near_float64));
          seen.insert(seen.end(), result.losses.begin(), result.losses.end());
          for (const Tensors& outputs : result.outputs) seen.push_back(outputs[0]);
        }
        return seen;
      };
      const Tensors traced = steps({});
      const Tensors atomic = steps({"layers.0"});
      REQUIRE(atomic.size() == (rank == 1 ? 15 * 8 : 0));
      for (std::size_t i = 0; i < atomic.size(); ++i)
        CHECK(compare(atomic[i], traced[i], {1e-3, 1e-3}));
    });
  }

  TEST_CASE("absent values stay absent, integers pass, and missing gradients count as zero") {
    on_meshes({"pp=3"}, [](const Mesh<World>& mesh) {
      std::vector<Microbatch> microbatches = plain_batch(8, 4);
      for (const std::size_t even : {0U, 2U})
        microbatches[even].inputs[1] = Random(even).normal({2, 4});
      for (Microbatch& microbatch : microbatches) microbatch.inputs[2] = from_values<Index>({1, 0});
      check_against_unsplit(mesh, 3, microbatches);
      check_against_unsplit(mesh, 6, microbatches);
      check_against_unsplit(mesh, 3, microbatches, ScheduleKind::gpipe);
    });
  }

  TEST_CASE("uneven microbatches are weighted by their rows") {
    on_meshes({"pp=3"}, [](const Mesh<World>& mesh) {
      const std::vector<Microbatch> microbatches = plain_batch(8, 3);
      for (std::size_t i = 0; i < 3; ++i)
        CHECK(microbatches[i].share == (i < 2 ? 3.F / 8 : 2.F / 8));
      check_against_unsplit(mesh, 3, microbatches);
      check_against_unsplit(mesh, 3, plain_batch(2, 3));

      const auto gradients = [&](Index count) {
        SkippingModel model(mesh, 3);
        const Pipeline pipeline(mesh, split_by_cost(trace(model.unit, microbatches[0].inputs), 3));
        Trainer trainer(mesh, pipeline.parameters(), model.weights);
        pipeline.step(plain_batch(8, count), squared_loss(mesh.device(), true));
        return trainer.gradients();
      };
      const TensorMap whole = gradients(1);
      check_named(mesh.world(), gradients(3), whole, "", {.of_largest = 1e-6});
    });
  }

  TEST_CASE("fewer microbatches than stages do not hang") {
    on_meshes({"pp=4"}, [](const Mesh<World>& mesh) {
      for (const Index count : {1, 2, 3})
        check_against_unsplit(mesh, 4, plain_batch(2 * count, count));
    });
  }

  TEST_CASE("stages listed by hand may branch on their data, and run forward only") {
    on_meshes({"pp=2"}, [](const Mesh<World>& mesh) {
      const Unit twice = Unit::function(
          "twice", [device = mesh.device()](const Tensor& x) { return add(device, x, x); });
      const Unit grow = Unit::composite("grow", {twice},
                                        [=](Value x) {
                                          while (to_values<float>(x.tensor())[0] < 10) x = twice(x);
                                          return Values{x, twice(x)};
                                        },
                                        {.outputs = 2});
      const Unit join = Unit::function("join", [device = mesh.device()](const Tensors& all) {
        return concatenate(device, all, 0);
      });
      const Pipeline pipeline(mesh, split_by_hand({grow, join}, {filled({1}, 1)}));
      const PipelineResult result =
          pipeline.step(split_batch({floats({3, 7}, {2})}, {}, 2), {ScheduleKind::forward_only});
      if (mesh.pp().rank() == 0) return;
      CHECK(compare(result.outputs[0][0], floats({12, 24}, {2})));
      CHECK(compare(result.outputs[1][0], floats({14, 28}, {2})));
      CHECK_FAILS(InvalidArgument, "name it as atomic", trace(grow, {filled({1}, 1)}));
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a split that cannot be made is refused with the valid names") {
    cpu::run_threads(1, [](const World& world) {
      const Mesh mesh(world, MeshShape());
      const Checkpoint weights = example_weights(2);
      const Unit model = PipelineModel(mesh, weights).unit();
      const Tensors example{filled({8, 64}, 0), {}};
      const Trace traced = trace(model, example, {"layers.0"});
      const char* names = "the units are model, layers.0, layers.1, layers.1.attention_norm";
      CHECK_FAILS(InvalidArgument, names, split(traced, {Cut::before("layer.1")}));
      CHECK_FAILS(InvalidArgument, "it is inside the atomic unit layers.0; the units are",
                  split(traced, {Cut::after("layers.0.attention")}));
      CHECK_FAILS(InvalidArgument, "leaves a stage empty; the units are",
                  split(traced, {Cut::before("layers.0")}));
      CHECK_FAILS(InvalidArgument, "leaves a stage empty",
                  split(traced, {Cut::after("layers.0"), Cut::before("layers.1")}));
      CHECK_FAILS(InvalidArgument, "cannot cut 11 calls into 12 stages", split_by_cost(traced, 12));
      CHECK_FAILS(InvalidArgument, "there is no unit layers.2 to keep atomic",
                  trace(model, example, {"layers.2"}));
      CHECK(split(traced, {Cut::after("layers.1.attention")}).stages[1].inputs.size() ==
            2);  // And the residual.
      CHECK(detail::concat(split_by_cost(traced, 2)) ==
            "stage 0: layers.0 to layers.1.attention, cost 24581, 1 in\n"
            "stage 1: layers.1.residual to output, cost 20485, 2 in\n");
      CHECK_FAILS(InvalidArgument, "input 1 was absent when the model was traced",
                  Pipeline(mesh, split(traced, {}))
                      .step({{{example[0], example[0]}}}, {ScheduleKind::forward_only}));
    });
  }

  TEST_CASE("ranks that disagree on a pipeline step are told") {
    CHECK_FAILS(MismatchError,
                "rank 0 called a pipeline step of 2 microbatches on 2 stages but rank 1 called a "
                "pipeline step of 3",
                cpu::run_threads(2, [](const World& world) {
                  run_schedule(
                      world, make_schedule(ScheduleKind::forward_only, 2, 2, 2 + world.rank()),
                      [](int, Index, const Tensors& inputs, const Tape&) { return inputs; });
                }));
  }
}

}  // namespace tests
