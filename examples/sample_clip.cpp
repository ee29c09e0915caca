// The latents of a MiniMax-H3 clip:
//   build/bin/sample_clip MODEL MESH REQUEST.safetensors OUT.safetensors WIDTH HEIGHT FRAMES STEPS

#include <iostream>
#include <optional>
#include <string>

#include <tpkit/all.hpp>

int main(int argc, char** argv) try {
  if (argc != 9)
    throw tpkit::Error("usage: sample_clip MODEL MESH REQUEST OUT WIDTH HEIGHT FRAMES STEPS");
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);
  const tpkit::Index width = std::stoll(argv[5]);
  const tpkit::Index height = std::stoll(argv[6]);
  const tpkit::Index frames = std::stoll(argv[7]);
  const tpkit::Index steps = std::stoll(argv[8]);

  const tpkit::Checkpoint checkpoint(argv[1]);
  const tpkit::TensorMap request = tpkit::read_safetensors(argv[3]).tensors;
  const tpkit::ClipOptions options{.size = {width, height, frames}, .steps = steps, .seed = 1};

  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Mesh mesh(world, shape);
    const tpkit::H3 model(mesh, checkpoint, {.offload = tpkit::Offload::used_once});
    const tpkit::Denoiser denoiser = model.denoiser(request, options);

    const auto on_step = [&](tpkit::Index done, tpkit::Index total) {
      if (world.rank() == 0) std::cout << "step " << done << " of " << total << '\n';
      return true;
    };
    const std::optional<tpkit::TensorMap> clip = tpkit::denoise(world, denoiser, on_step);
    if (clip && world.rank() == 0) tpkit::write_safetensors(argv[4], *clip);
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
