// mpirun -n STAGES pipeline_1f1b DIR OUT.safetensors
//
// Traces the model of pipeline_model.hpp, cuts it at the beginning of a block for each further
// rank, and runs 1F1B. DIR holds config.json, model.safetensors, and case.safetensors with `inputs`
// and `targets` of [steps, batch, dim]. OUT gets `losses`, `outputs` and `grad.STEP.NAME`.

#include <iostream>
#include <string>
#include <vector>

#include "tpkit/mpi/communicator.hpp"
#include "tpkit/pipeline/pipeline.hpp"
#include "tpkit/train/trainer.hpp"

#include "pipeline_model.hpp"

namespace {

using namespace tpkit;

PipelinePlan split_between_blocks(const Trace& traced, Index blocks, int stages) {
  if (stages > blocks) return split_by_cost(traced, stages);
  std::vector<Cut> cuts;
  for (const Range own : balanced_ranges(blocks, stages)) {
    if (own.start > 0) cuts.push_back(Cut::before("layers." + std::to_string(own.start)));
  }
  return split(traced, cuts);
}

void run(const mpi::Communicator& world, const Path& folder, const Path& output) {
  const cpu::Device& device = world.device();
  const Checkpoint weights(folder);
  const Checkpoint data(folder / "case.safetensors");
  refuse_to_overwrite(output, weights.files());
  refuse_to_overwrite(output, data.files());
  const Tensor inputs = upload(device, data.tensor("inputs"), DType::f32);
  const Tensor targets = upload(device, data.floats("targets", inputs.shape()), DType::f32);
  const Index chunks = weights.config().size("chunks").value_or(4);
  const auto microbatches = [&](Index step) {
    return split_batch({inputs.select(0, step), Tensor{}}, {targets.select(0, step)}, chunks);
  };

  const Mesh mesh(world, MeshShape{{"pp", world.size()}});
  const PipelineModel model(mesh, weights);
  const PipelinePlan stages = split_between_blocks(trace(model.unit(), microbatches(0)[0].inputs),
                                                   model.layers(), world.size());
  const Pipeline pipeline(mesh, stages);
  const PipelineOptions options{
      .loss = [&](const Tensors& got,
                  const Tensors& want) { return squared_error(device, got[0], want[0]); },
      .scale_gradients = weights.config().flag("scale_grads").value_or(false),
      .keep_outputs = true};
  if (world.rank() == 0)
    std::cout << stages << make_schedule(options.schedule, world.size(), world.size(), chunks);

  Trainer trainer(mesh, pipeline.parameters(), weights);
  TensorMap results;
  Tensors losses;
  Tensors outputs;
  for (Index step = 0; step < inputs.size(0); ++step) {
    const PipelineResult result = pipeline.step(microbatches(step), options);
    for (const Tensor& loss : result.losses) losses.push_back(loss.reshape({1}));
    for (const Tensors& kept : result.outputs) outputs.push_back(kept[0]);
    for (const auto& [name, gradient] : trainer.gradients()) {
      results["grad." + std::to_string(step) + '.' + name] = gradient;
    }
    trainer.clear_gradients();
  }

  const auto from_last_stage = [&](const Tensors& parts, const Shape& shape) {
    const Tensor all =
        parts.empty() ? device.empty(shape) : concatenate(device, parts, 0).reshape(shape);
    return broadcast(world, all, world.size() - 1);
  };
  results["losses"] = from_last_stage(losses, {inputs.size(0), chunks});
  results["outputs"] = from_last_stage(outputs, inputs.shape());
  if (world.rank() == 0) write_safetensors(output, results);
}

}  // namespace

int main(int argc, char** argv) {
  return tpkit::mpi::run(argc, argv, [&](const tpkit::mpi::Communicator& world) {
    if (argc != 3)
      throw tpkit::InvalidArgument("usage: mpirun -n STAGES pipeline_1f1b DIR OUT.safetensors");
    run(world, argv[1], argv[2]);
  });
}
