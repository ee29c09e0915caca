#include <numeric>

#include "tpkit/layers/block.hpp"
#include "tpkit/ops/tape.hpp"

#include "cases.hpp"

namespace bench {
namespace {

struct BlockCase {
  std::string axis;
  std::string format = "f32";
  Index tokens = 1024;
  Index narrowing = 1;  ///< Divides the widths and the number of heads.
  MeshOptions options{};
  bool trains = false;  ///< Whether a pass goes backward too.

  Index width() const { return hidden / narrowing; }
  DType dtype() const { return format == "bf16" ? DType::bf16 : DType::f32; }
};

BlockWeights block_weights(const BlockCase& sizes) {
  Random random(1);
  const auto weight = [&](Index outputs, Index inputs) {
    return Linear{random_weight(random, outputs, inputs, sizes.format)};
  };
  const auto norm = [&](Index width) { return NormWeights{random.normal({width}, 0.1, 1)}; };
  const Index width = sizes.width();
  const Index mixed = inner / sizes.narrowing;
  const Index wide = ffn / sizes.narrowing;
  const std::vector<LinearPart> qkv = unfuse(weight(3 * mixed, width), {mixed, mixed, mixed});
  const std::vector<LinearPart> halves = unfuse(weight(2 * wide, width), {wide, wide});
  return {norm(width),
          AttentionWeights{qkv[0], qkv[1], qkv[2], weight(width, mixed), head_dim, false,
                           norm(head_dim), norm(head_dim)},
          norm(width), MlpWeights{halves[0], halves[1], weight(width, wide)}};
}

/// A block's inputs for one rank.
struct BlockInputs {
  BlockInputs(const Mesh<World>& mesh, Index count, const BlockCase& sizes)
      : tokens(mesh.tokens(count)) {
    Random random(2);
    x = upload(mesh.device(), own_tokens(mesh, uniform(random, {1, count, sizes.width()}), tokens),
               sizes.dtype());
    const Tensor positions =
        take_ranges(mesh.device(), uniform(random, {count, 3}, 10), 0, tokens.gathered);
    inputs.rotation = make_rotation(mesh.device(), positions, rotary_frequencies(16, 10000));
    modulation = BlockModulation::from_table(uniform(random, {1, 6, sizes.width()}, 0.3),
                                             host_zeros({x.size(1)}, DType::i64));
  }

  Tensor through(const TransformerBlock<World>& block) const {
    return block.forward(x, tokens, inputs, modulation);
  }

  /// Goes forward on a tape and back, and returns the gradient of the input.
  Tensor there_and_back(const cpu::Device& device, const TransformerBlock<World>& block) const {
    for (const Parameter& parameter : block.parameters()) parameter.clear_gradient();
    const Tape tape(device);
    const Tensor watched = tape.watch(contiguous(device, x));
    tape.backward({block.forward(watched, tokens, inputs, modulation)}, {x});
    return tape.gradient(watched);
  }

  TokenShare tokens;
  Tensor x;
  AttentionInputs inputs;
  BlockModulation modulation;
};

double seconds_waited(const std::vector<detail::Profile::Event>& events) {
  Seconds total{};
  for (const detail::Profile::Event& event : events) {
    if (event.activity == detail::Activity::waiting) total += event.length;
  }
  return total.count();
}

void time_block(benchmark::State& state, const World& world, const BlockCase& sizes) {
  const MeshShape shape{{sizes.axis, world.size()}};
  const BlockWeights weights = block_weights(sizes);
  const auto run = [&](const BlockInputs& pass, const TransformerBlock<World>& block) {
    return sizes.trains ? pass.there_and_back(world.device(), block) : pass.through(block);
  };
  {
    // Few tokens, which go in portions if the timed ones will.
    MeshOptions options = sizes.options;
    options.overlap_rows = std::min<Index>(options.overlap_rows, 1);
    const Mesh eager(world, shape, options);
    const Mesh alone(eager.alone(), Plan());
    const BlockInputs few(eager, 33, sizes);
    const Tensor got = all_tokens(eager, run(few, {eager, weights, sizes.dtype()}), few.tokens);
    expect(compare(got, run({alone, 33, sizes}, {alone, weights, sizes.dtype()}),
                   Tolerance::for_type(sizes.dtype())));
  }
  const Mesh mesh(world, shape, sizes.options);
  const TransformerBlock block(mesh, weights, sizes.dtype());
  const BlockInputs pass(mesh, sizes.tokens, sizes);
  run(pass, block);
  const Index per_token =
      (2 * sizes.width() * (4 * inner + 3 * ffn) + 4 * sizes.tokens * inner) / sizes.narrowing;
  std::vector<double> waits;  // Negated, so that the maximum over ranks is the shortest.
  const auto work = [&] {
    world.device().profile().start();
    run(pass, block);
    waits.push_back(-seconds_waited(world.device().profile().stop()));
  };
  measure(state, world, work,
          static_cast<double>(sizes.tokens * per_token * (sizes.trains ? 3 : 1)));
  // The slowest rank waits least, and for the link rather than for the others.
  waits = to_values<double>(all_reduce(world, from_values(waits), Reduction::max));
  state.counters["waiting_ms"] =
      -1000 * std::reduce(waits.begin(), waits.end()) / static_cast<double>(waits.size());
}

}  // namespace

void add_block_cases(const World& world) {
  const auto add = [&](const std::string& name, const BlockCase& sizes) {
    add_case(name, [=](benchmark::State& state) {
      time_block(state, world, sizes);
    })->Iterations(3);
  };
  for (const std::string axis : {"tp", "sp", "ring"}) {
    add("h3_block/" + axis + "/f32/1024", {axis});
    add("exact/" + axis + "/f32/1024", {.axis = axis, .options = {.exact = true}});
    add("blocking/" + axis + "/f32/1024", {.axis = axis, .options = {.overlap_rows = 0}});
    // At a quarter of the width, attention has the share of the work that it has in a real clip of
    // four times the tokens.
    add("long/overlapped/" + axis, {axis, "f32", 8192, 4});
    add("long/blocking/" + axis, {axis, "f32", 8192, 4, {.overlap_rows = 0}});
    // With overlap_rows narrowed too, the projections are cut as at the full width.
    add("training/overlapped/" + axis, {axis, "f32", 4096, 4, {.overlap_rows = 64}, true});
    add("training/blocking/" + axis, {axis, "f32", 4096, 4, {.overlap_rows = 0}, true});
  }
  for (const std::string format : {"bf16", "nvfp4"})
    add("h3_block/tp/" + format + "/1024", {"tp", format});
}

}  // namespace bench
