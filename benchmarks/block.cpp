#include "tpkit/layers/block.hpp"

#include "cases.hpp"

namespace bench {
namespace {

BlockWeights block_weights(const std::string& format) {
  Random random(1);
  const auto weight = [&](Index outputs, Index inputs) {
    return Linear{random_weight(random, outputs, inputs, format)};
  };
  const auto gain = [&](Index width) { return random.normal({width}, 0.1, 1); };
  const std::vector<LinearPart> qkv = unfuse(weight(3 * inner, hidden), {inner, inner, inner});
  const std::vector<LinearPart> halves = unfuse(weight(2 * ffn, hidden), {ffn, ffn});
  return {{gain(hidden)},
          {qkv[0], qkv[1], qkv[2], weight(hidden, inner), head_dim, false, gain(head_dim),
           gain(head_dim)},
          {gain(hidden)},
          {halves[0], halves[1], weight(hidden, ffn)}};
}

/// A block's inputs for one rank.
struct Pass {
  Pass(const Mesh<World>& mesh, Index count, DType dtype) : tokens(mesh.tokens(count)) {
    Random random(2);
    x = upload(mesh.device(), own_tokens(mesh, uniform(random, {1, count, hidden}), tokens), dtype);
    const Tensor positions =
        take_ranges(mesh.device(), uniform(random, {count, 3}, 10), 0, tokens.gathered);
    inputs.rotation = make_rotation(mesh.device(), positions, rotary_frequencies(16, 10000));
    modulation = BlockModulation::from_table(uniform(random, {1, 6, hidden}, 0.3),
                                             host_zeros({x.size(1)}, DType::i64));
  }

  Tensor through(const TransformerBlock<World>& block) const {
    return block.forward(x, tokens, inputs, modulation);
  }

  TokenShare tokens;
  Tensor x;
  AttentionInputs inputs;
  BlockModulation modulation;
};

void time_block(benchmark::State& state, const World& world, const std::string& axis,
                const std::string& format, Index tokens) {
  const DType dtype = format == "bf16" ? DType::bf16 : DType::f32;
  const Mesh mesh(world, MeshShape{{axis, world.size()}});
  const BlockWeights weights = block_weights(format);
  const TransformerBlock block(mesh, weights, dtype);
  {
    const Mesh alone(world.split(world.rank(), 0), Plan());
    const Pass few(mesh, 33, dtype);
    expect(compare(all_tokens(mesh, few.through(block), few.tokens),
                   Pass(alone, 33, dtype).through({alone, weights, dtype}),
                   Tolerance::for_type(dtype)));
  }
  const Pass pass(mesh, tokens, dtype);
  pass.through(block);
  const auto flop = static_cast<double>(2 * tokens * hidden * (4 * inner + 3 * ffn) +
                                        4 * tokens * tokens * inner);
  measure(state, world, [&] { pass.through(block); }, flop);
}

}  // namespace

void add_block_cases(const World& world) {
  for (const auto& [axis, format] :
       {std::pair{"tp", "f32"}, {"sp", "f32"}, {"ring", "f32"}, {"tp", "bf16"}, {"tp", "nvfp4"}}) {
    add_case(detail::concat("h3_block/", axis, '/', format, "/1024"), [=](benchmark::State& state) {
      time_block(state, world, axis, format, 1024);
    })->Iterations(3);
  }
}

}  // namespace bench
