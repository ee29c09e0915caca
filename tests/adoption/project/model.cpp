#include <tpkit/core/random.hpp>
#include <tpkit/layers/mlp.hpp>

#include "model.hpp"

tpkit::Tensor run_model(const Comm& world) {
  const tpkit::Mesh mesh(world, tpkit::MeshShape{{"tp", world.size()}});
  tpkit::Random random(1);
  const tpkit::Linear up{random.normal({101, 13})};
  const tpkit::Linear down{random.normal({13, 101})};
  const tpkit::Mlp mlp(mesh, {.up = up, .down = down});
  const tpkit::TokenShare tokens = mesh.tokens(7);
  const tpkit::Tensor mine = own_tokens(mesh, random.normal({1, 7, 13}), tokens);
  return all_tokens(mesh, mlp.forward(mine, tokens), tokens);
}
