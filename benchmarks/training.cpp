#include "cases.hpp"

// A training step by default and on an exact mesh, and the move of its weights to another mesh. The
// decoder has SmolLM2-135M's widths, but four blocks and a smaller vocabulary.

namespace bench {
namespace {

Mesh<World> mesh_along(const World& world, const std::string& axis, bool exact) {
  return {world, MeshShape{{axis, world.size()}}, {.exact = exact}};
}

void time_step(benchmark::State& state, const World& world, const std::string& axis, bool exact) {
  const Checkpoint weights = small_llama(4);
  const Mesh mesh = mesh_along(world, axis, exact);
  const Decoder model(mesh, weights);
  Trainer trainer(mesh, model.parameters(), weights, {.max_gradient_norm = 1});
  const Tensor ids = Random(1).integers({8, 256}, {0, small_llama_vocabulary});
  const auto step = [&] {
    model.backward({ids}, ids, {.microbatches = mesh.pp().size() == 1 ? 1 : 4});
    trainer.step();
  };
  step();
  measure(state, world, step);
  // The pool's peak never falls, so it is this case's only if the program runs no other.
  state.counters["peak_mb"] = static_cast<double>(world.device().memory_stats().peak_in_use) / 1e6;
}

void time_move(benchmark::State& state, const World& world, const std::string& axis) {
  const Checkpoint weights = small_llama(4);
  const Decoder policy(mesh_along(world, axis, true), weights, {.dtype = DType::bf16});
  const Decoder sampler(mesh_along(world, "tp", true), weights, {.dtype = DType::bf16});
  const Trainer trainer(policy.mesh(), policy.parameters(), weights);
  const WeightMover mover(world, &trainer, sampler.parameters());
  measure(state, world, [&] { mover.move(); });
}

/// What a move is measured against: a copy of the rank's share of the running model.
void time_copy(benchmark::State& state, const World& world) {
  const Decoder sampler(mesh_along(world, "tp", true), small_llama(4), {.dtype = DType::bf16});
  Index count = 0;
  for (const Parameter& parameter : sampler.parameters()) count += parameter.value().count();
  const Tensor from = zeros(world.device(), {count}, DType::bf16);
  const Tensor to = zeros(world.device(), {count}, DType::bf16);
  measure(state, world, [&] { copy(world.device(), to, from); });
}

}  // namespace

void add_training_cases(const World& world) {
  for (const std::string axis : {"dp", "fsdp", "tp", "sp", "ring", "pp"}) {
    for (const bool exact : {false, true}) {
      add_case("step/" + axis + (exact ? "/exact" : "/default"), [=](benchmark::State& state) {
        time_step(state, world, axis, exact);
      })->Iterations(2);
    }
    add_case("move/" + axis, [=](benchmark::State& state) { time_move(state, world, axis); });
  }
  add_case("move/copy", [=](benchmark::State& state) { time_copy(state, world); });
}

}  // namespace bench
