// A model of one's own, held to its one-rank answer: mpirun -n 5 build/bin/parity [--wrong]

#include <string_view>

#include <tpkit/mpi/communicator.hpp>
#include <tpkit/tpkit.hpp>

namespace {

using Comm = tpkit::mpi::Communicator;

struct TwoLayers {
  struct Weights {
    tpkit::Linear up;
    tpkit::Linear down;
  };

  struct Shard {
    tpkit::Mesh<Comm> mesh;
    tpkit::ColumnParallelLinear<Comm> up;
    tpkit::RowParallelLinear<Comm> down;
  };

  static Weights weights() {
    tpkit::Random random(1);
    return {{random.normal({101, 13})}, {random.normal({13, 101}), random.normal({13})}};
  }

  static tpkit::Tensor inputs() { return tpkit::Random(2).normal({2, 19, 13}); }

  Shard build(const tpkit::Mesh<Comm>& mesh, const Weights& whole) const {
    tpkit::Range features =
        mesh.plan().features(101).at(static_cast<std::size_t>(mesh.tp().rank()));
    if (wrong && features.start > 0) features = features.shifted(-1);
    return {mesh, {mesh, whole.up}, {mesh, whole.down, features}};
  }

  static tpkit::TensorMap run(const Shard& shard, const tpkit::Tensor& x) {
    const tpkit::Mesh<Comm>& mesh = shard.mesh;
    const tpkit::TokenShare tokens = mesh.tokens(x.size(1));
    const tpkit::Tensor mine = own_tokens(mesh, upload(mesh.device(), x), tokens);
    const tpkit::Tensor inner =
        activate(mesh.device(), shard.up.forward(mine, tokens)[0], tpkit::Activation::gelu);
    return {{"y", all_tokens(mesh, shard.down.forward(inner, tokens), tokens)}};
  }

  bool wrong;  // Cuts the second layer one feature early, to show a failure.
};

}  // namespace

int main(int argc, char** argv) {
  return tpkit::mpi::run(argc, argv, [&](const Comm& world) {
    const bool wrong = argc > 1 && std::string_view(argv[1]) == "--wrong";
    check_parity(world, tpkit::Plan({{"tp", world.size()}}), TwoLayers{wrong});
  });
}
