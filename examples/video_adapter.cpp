// Trains a new adapter for H3 or Wan, whose own weights may be in any format:
//
//   build/bin/video_adapter MODEL MESH INPUTS TARGETS STEPS FOLDER
//
// INPUTS are those of `tpkit run`, and TARGETS the outputs to learn, under the names that it
// gives them. FOLDER gets the adapter, for `--lora` or PEFT.

#include <iostream>
#include <string>

#include <tpkit/all.hpp>

namespace {

using World = tpkit::cpu::Communicator;

struct AdapterJob {
  tpkit::Checkpoint weights;
  tpkit::TensorMap inputs;
  tpkit::TensorMap targets;
  tpkit::Index steps;
  tpkit::Path folder;
};

/// The part of the mean squared error that comes from some `rows` of the batch.
tpkit::Tensor error_of(const tpkit::cpu::Device& device, const tpkit::Tensor& got,
                       const tpkit::Tensor& target, tpkit::Range rows) {
  const tpkit::Tensor own = upload(device, target.slice(0, rows), tpkit::DType::f32);
  const auto count = static_cast<float>(std::max<tpkit::Index>(target.count(), 1));
  return sum(device, squared_error(device, got, own), 1 / count).reshape({1});
}

void train_adapter(const tpkit::Mesh<World>& mesh, const AdapterJob& job, const auto& model,
                   const auto& inputs, const auto& loss) {
  tpkit::Trainer trainer(mesh, model.parameters(), job.weights, {.adamw = {.learning_rate = 1e-3}});
  while (trainer.steps() < job.steps) {
    const float before = model.backward(inputs, loss, {.recompute = true});
    trainer.step();
    if (mesh.world().rank() == 0) std::cout << "loss " << before << '\n';
  }
  trainer.export_weights(job.folder, job.weights);
}

void train_h3(const tpkit::Mesh<World>& mesh, const AdapterJob& job) {
  const tpkit::H3Loss loss = [&](const tpkit::H3Outputs& got, tpkit::Range rows) {
    return add(mesh.device(), error_of(mesh.device(), got.video, job.targets.at("sample"), rows),
               error_of(mesh.device(), got.audio, job.targets.at("audio_sample"), rows));
  };
  train_adapter(mesh, job, tpkit::H3(mesh, job.weights),
                tpkit::inputs_from<tpkit::H3Inputs>(job.inputs), loss);
}

void train_wan(const tpkit::Mesh<World>& mesh, const AdapterJob& job) {
  const tpkit::WanLoss loss = [&](const tpkit::Tensor& got, tpkit::Range rows) {
    return error_of(mesh.device(), got, job.targets.at("sample"), rows);
  };
  train_adapter(mesh, job, tpkit::Wan(mesh, job.weights),
                tpkit::inputs_from<tpkit::WanInputs>(job.inputs), loss);
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 7) throw tpkit::Error("usage: video_adapter MODEL MESH INPUTS TARGETS STEPS FOLDER");
  const tpkit::Checkpoint base(arguments[1]);
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(arguments[2]);
  const auto model = read_model(tpkit::WeightSource(base), tpkit::families<World>());
  const AdapterJob job{base.with(new_adapter(model.statement, {.rank = 4})),
                       tpkit::read_safetensors(arguments[3]).tensors,
                       tpkit::read_safetensors(arguments[4]).tensors, std::stoi(arguments[5]),
                       arguments[6]};
  tpkit::cpu::run_threads(shape.ranks(), [&](const World& world) {
    (model.title == "Wan" ? train_wan : train_h3)(tpkit::Mesh(world, shape), job);
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
