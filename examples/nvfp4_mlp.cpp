// An MLP whose weights stay in NVFP4, split over 3 ranks: build/bin/nvfp4_mlp

#include <iostream>

#include <tpkit/core/random.hpp>
#include <tpkit/cpu/run.hpp>
#include <tpkit/layers/mlp.hpp>
#include <tpkit/testing/compare.hpp>

namespace {

/// A seeded layer. `tpkit::read_linear` gives the same kind from a checkpoint.
tpkit::Nvfp4Linear quantized(tpkit::Random& random, const tpkit::Shape& shape) {
  const tpkit::cpu::Device host;
  const tpkit::Dialect dialect = tpkit::Dialect::modelopt;
  const tpkit::Tensor weight = random.normal(shape, 0.1);
  const tpkit::GlobalScale scale = nvfp4_global_scale(host, amax(host, weight), dialect);
  return {quantize_nvfp4(host, weight, scale, dialect)};
}

}  // namespace

int main() try {
  tpkit::Random random(1);
  const tpkit::Linear gate = quantized(random, {208, 64});
  const tpkit::Linear up = quantized(random, {208, 64});
  const tpkit::Linear down = quantized(random, {64, 208});
  const tpkit::Tensor x = random.normal({1, 17, 64});

  const tpkit::cpu::Device host;
  const tpkit::Tensor inner =
      activate(host, linear(host, x, gate), tpkit::Activation::silu, linear(host, x, up));
  const tpkit::Tensor unsplit = linear(host, inner, down);

  tpkit::cpu::run_threads(3, [&](const tpkit::cpu::Communicator& world) {
    // The 208 features are cut between blocks of 16, so no weight is quantised again.
    const tpkit::Mesh mesh(world, tpkit::MeshShape{{"tp", world.size()}});
    const tpkit::Mlp mlp(mesh, {.gate = gate, .up = up, .down = down});

    const tpkit::TokenShare tokens = mesh.tokens(x.size(1));
    const tpkit::Tensor mine = mlp.forward(own_tokens(mesh, x, tokens), tokens);
    const tpkit::Tensor y = all_tokens(mesh, mine, tokens);

    const tpkit::Comparison result = compare(y, unsplit, {.of_largest = 1e-5});
    if (!result) throw tpkit::Error("the ranks do not give the one-rank answer");
    if (world.rank() == 0) std::cout << "features " << mlp.features() << ": " << result << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
