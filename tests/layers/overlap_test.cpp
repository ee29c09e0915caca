#include "tpkit/layers/block.hpp"

#include "layers/attention_trial.hpp"
#include "support/counting_world.hpp"
#include "support/differences.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// A block with no norms but those of q and k, and its answer in float64.
struct OverlapTrial {
  struct Sizes {
    Index batch = 3;
    Index tokens = 13;
    Index kv_heads = 5;
    Index heads_per_kv = 2;
    Index head_dim = 4;
    Index width = 6;
    bool causal = true;
    bool norms_span_heads = false;
  };

  explicit OverlapTrial(const Sizes& given) : sizes(given) {
    Random random(7);
    const Index kv = sizes.kv_heads * sizes.head_dim;
    const Index inner = kv * sizes.heads_per_kv;
    x = random.normal({sizes.batch, sizes.tokens, sizes.width});
    seed = random.normal(x.shape());
    const auto add_linear = [&](const std::string& name, Index outputs, Index inputs) {
      tensors[name + ".weight"] = random.normal({outputs, inputs}, 1 / std::sqrt(inputs));
      tensors[name + ".bias"] = random.normal({outputs}, 0.2);
    };
    add_linear("q", inner, sizes.width);
    add_linear("kv", 2 * kv, sizes.width);
    add_linear("out", sizes.width, inner);
    add_linear("gate", 7, sizes.width);
    add_linear("up", 7, sizes.width);
    add_linear("down", sizes.width, 7);
    tensors["q_norm.weight"] = random.normal({sizes.norms_span_heads ? inner : sizes.head_dim});
    tensors["k_norm.weight"] = random.normal({sizes.norms_span_heads ? kv : sizes.head_dim});
  }

  Linear linear(const std::string& name) const {
    return {
        .weight = tensors.at(name + ".weight"), .bias = tensors.at(name + ".bias"), .name = name};
  }

  TransformerBlock<World> block(const Mesh<World>& mesh,
                                const std::map<std::string, Linear>& replaced = {}) const {
    const auto layer = [&](const std::string& name) {
      return replaced.contains(name) ? replaced.at(name) : linear(name);
    };
    const auto norm = [&](const std::string& name) {
      return NormWeights{.weight = tensors.at(name + ".weight"), .name = name};
    };
    const Index kv = sizes.kv_heads * sizes.head_dim;
    const std::vector<LinearPart> parts = unfuse(layer("kv"), {kv, kv});
    return {mesh, BlockNorms{},
            Attention(mesh, {layer("q"), parts[0], parts[1], layer("out"), sizes.head_dim,
                             sizes.causal, norm("q_norm"), norm("k_norm")}),
            Mlp(mesh, {layer("gate"), layer("up"), layer("down")})};
  }

  TokenShare tokens_on(const Mesh<World>& mesh) const {
    return mesh.tokens(sizes.tokens, sizes.causal ? TokenOrder::zigzag : TokenOrder::consecutive);
  }

  /// This rank's part of `whole`, which is shaped like `x`.
  Tensor own(const Mesh<World>& mesh, const Tensor& whole) const {
    return contiguous(mesh.device(),
                      own_tokens(mesh, whole.slice(0, mesh.rows(sizes.batch)), tokens_on(mesh)));
  }

  Tensor forward(const Mesh<World>& mesh, const TransformerBlock<World>& layer,
                 const Tensor& rows) const {
    const TokenShare tokens = tokens_on(mesh);
    const std::vector<Index> positions = indices_of(tokens.gathered);
    return layer.forward(
        rows, tokens,
        {make_rotation(mesh.device(), from_values(positions, {std::ssize(positions), 1}),
                       frequencies)});
  }

  /// The output in float64, with other values for the tensors.
  Tensor reference(const TensorMap& with) const {
    const auto apply = [&](const std::string& name, const Tensor& input) {
      return float64::linear(input, with.at(name + ".weight"), with.at(name + ".bias"));
    };
    const auto heads = [&](const Tensor& y) {
      return y.unflatten(-1, {y.size(-1) / sizes.head_dim, sizes.head_dim});
    };
    const auto prepared = [&](const Tensor& y, const Tensor& gain) {
      return float64::rotate(
          heads(float64::times(float64::normalize(y, gain.count(), 1e-5F), gain)), frequencies);
    };
    const Tensor both = apply("kv", x);
    const Range keys{0, both.size(-1) / 2};
    const Tensor mixed = float64::attention(
        prepared(apply("q", x), with.at("q_norm.weight")),
        prepared(both.slice(-1, keys), with.at("k_norm.weight")),
        heads(both.slice(-1, keys.shifted(keys.stop))),
        [&](Index, Index query, Index key) { return !sizes.causal || key <= query; });
    const Tensor y = float64::plus(x, apply("out", mixed.flatten(-2, -1)));
    return float64::plus(y, apply("down", float64::swiglu(apply("gate", y), apply("up", y))));
  }

  void check_output(const Mesh<World>& mesh, const Tensor& y, const TensorMap& with) const {
    CHECK(compare(all_tokens(mesh, y.detached(), tokens_on(mesh)),
                  reference(with).slice(0, mesh.rows(sizes.batch)), near_float64));
  }

  /// Holds the output, off a tape and on one, and the gradients of all that is not `frozen`.
  void check(const Mesh<World>& mesh, bool recomputes = false,
             const NameFilter& frozen = {}) const {
    const TransformerBlock<World> layer = block(mesh);
    check_output(mesh, forward(mesh, layer, own(mesh, x)), tensors);

    Trainer trainer(mesh, layer.parameters(), Checkpoint(tensors), {.frozen = frozen});
    const Tape tape(mesh.device());
    const auto pass = [&](const Tensors& inputs) { return forward(mesh, layer, inputs[0]); };
    const Tensors inputs{tape.constant(own(mesh, x))};
    const Tensor y = recomputes ? recompute(mesh.device(), inputs, pass) : pass(inputs);
    check_output(mesh, y, tensors);
    tape.backward({y}, {own(mesh, seed)});
    const TensorMap got = trainer.gradients();
    if (mesh.world().rank() != 0) return;

    Tensors values;
    Tensors gradients;
    std::vector<std::string> names;
    for (const auto& [name, value] : tensors) {
      if (frozen && frozen(name)) continue;
      names.push_back(name);
      values.push_back(value);
      gradients.push_back(got.at(name));
    }
    check_differences(values, seed, gradients, [&](const Tensors& moved) {
      TensorMap with = tensors;
      for (std::size_t i = 0; i < names.size(); ++i) with[names[i]] = moved[i];
      return reference(with);
    });
  }

  Sizes sizes;
  std::vector<float> frequencies = rotary_frequencies(2, 50);
  Tensor x;
  Tensor seed;  // The output's gradient.
  TensorMap tensors;
};

void in_portions(const std::vector<Plan>& plans, Index overlap_rows,
                 const std::function<void(const Mesh<World>&)>& check) {
  for (const Plan& plan : plans) {
    on_ranks(plan.mesh().ranks(), [&](const World& world) {
      INFO("mesh ", plan.mesh(), ", overlap_rows ", overlap_rows);
      check(Mesh(world, plan, {.overlap_rows = overlap_rows}));
    });
  }
}

std::vector<Plan> uneven_plans() {
  return {Plan({{"tp", 3}}, {3, 0, 1}),      Plan(MeshShape{{"sp", 2}}),
          Plan({{"sp", 3}}, {3, 0, 2}),      Plan(MeshShape{{"ring", 2}}),
          Plan({{"ring", 4}}, {2, 0, 1, 3}), Plan({{"sp", 2}, {"ring", 2}}, {3, 1, 2, 1}),
          Plan({{"tp", 2}, {"sp", 3}}),      Plan({{"tp", 2}, {"ring", 3}})};
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a block in portions has float64's output and gradients on uneven meshes") {
    const OverlapTrial trial({});
    in_portions(uneven_plans(), 1, [&](const Mesh<World>& mesh) { trial.check(mesh); });
    // Enough heads for portions of several sizes.
    const OverlapTrial many({.batch = 1, .tokens = 7, .kv_heads = 27, .heads_per_kv = 1});
    in_portions({MeshShape{{"sp", 2}}, MeshShape{{"ring", 3}}}, 1,
                [&](const Mesh<World>& mesh) { many.check(mesh); });
    // Too narrow for its projections to be cut by heads.
    const OverlapTrial narrow({.batch = 1, .tokens = 37, .heads_per_kv = 1, .causal = false});
    in_portions(uneven_plans(), 6, [&](const Mesh<World>& mesh) { narrow.check(mesh); });
  }

  TEST_CASE("portions work with norms across heads, recomputation and frozen keys") {
    const OverlapTrial trial({.batch = 1});
    const OverlapTrial spanning({.batch = 1, .norms_span_heads = true});
    in_portions({MeshShape{{"tp", 2}}, MeshShape{{"sp", 3}}, MeshShape{{"ring", 3}}}, 1,
                [&](const Mesh<World>& mesh) {
                  spanning.check(mesh, true);
                  trial.check(mesh, false,
                              [](std::string_view name) { return name.starts_with("k"); });
                });
  }

  TEST_CASE("replicas train together though only some have the rows for portions") {
    const OverlapTrial trial({.tokens = 3, .head_dim = 8});
    std::vector<Plan> plans;
    for (const char* batch : {"dp", "fsdp"}) {
      for (const char* axis : {"tp", "sp", "ring"})
        plans.emplace_back(MeshShape{{batch, 2}, {axis, 2}});
    }
    in_portions(plans, 2, [&](const Mesh<World>& mesh) { trial.check(mesh); });
  }

  TEST_CASE("packed weights are projected a portion of the heads at a time") {
    const OverlapTrial trial({.batch = 1, .heads_per_kv = 1, .head_dim = 16, .width = 32});
    const cpu::Device device({.threads = 1});
    const std::vector<std::function<void(Linear&, const Tensor&)>> formats{
        [&](Linear& layer, const Tensor& dense) {
          layer.weight = quantize_nvfp4(
              device, dense, nvfp4_global_scale(device, amax(device, dense), Dialect::comfy),
              Dialect::comfy);
        },
        [&](Linear& layer, const Tensor& dense) {
          layer.weight = quantize_fp8(device, dense, fp8_scale(device, amax(device, dense)));
        },
        [](Linear& layer, const Tensor& dense) {
          const Shape blocks{detail::ceil_div(dense.size(0), 24),
                             detail::ceil_div(dense.size(1), 24)};
          layer.weight = Matrix::block_scaled(host_clone(dense, DType::e4m3),
                                              {Random(1).normal(blocks, 0.1, 1), 24, 24});
        }};
    for (const auto& pack : formats) {
      std::map<std::string, Linear> packed;
      TensorMap decoded = trial.tensors;
      for (const std::string name : {"q", "kv", "out"}) {
        Tensor& weight = decoded.at(name + ".weight");
        pack(packed[name] = trial.linear(name), weight);
        weight = dequantize(device, packed[name].weight, DType::f32);
      }
      in_portions({MeshShape{{"sp", 2}}, MeshShape{{"ring", 2}}}, 1, [&](const Mesh<World>& mesh) {
        trial.check_output(mesh,
                           trial.forward(mesh, trial.block(mesh, packed), trial.own(mesh, trial.x)),
                           decoded);
      });
    }
  }

  TEST_CASE("a gradient in transit leaves before the backward of the work that it overlapped") {
    on_ranks(2, [](const World& world) {
      const CountingWorld counting{world};
      const Tape tape(counting.own);
      const Tensor x = tape.watch(filled({1, 2}, 1));
      const Layout whole(Shape{2, 2});
      const Move move{x, Layout(whole).split(0, balanced_ranges(2, 2)), whole};
      detail::Transit<World> transit(counting, {move}, "a gather", true, true);
      Index sent_by_then = 0;
      record(
          Tensors{}, {x},
          [&](const Tensors&) {
            sent_by_then = *counting.messages;
            return Tensors(1);
          },
          IfUnused::run);
      tape.backward(transit.wait(), {floats({1, 2, 3, 4}, {2, 2})});
      CHECK(sent_by_then == 2);
      CHECK(compare(tape.gradient(x),
                    floats({2, 4, 6, 8}, {2, 2}).slice(0, {world.rank(), world.rank() + 1})));
    });
  }

  TEST_CASE("projecting a portion at a time takes less memory than projecting all heads") {
    for (const char* axis : {"sp", "ring"}) {
      on_ranks(2, [&](const World& world) {
        const auto peak = [&](const Tensor& input_scale) {
          const CountingWorld counting{world};
          const Mesh<World> mesh(counting, MeshShape{{axis, 2}}, {.overlap_rows = 16});
          const Linear in{.weight = filled({1024, 2}, 0.1F),
                          .input = {.pre_quant_scale = input_scale}};
          const Attention layer(mesh, {in, in, in, Linear{filled({2, 1024}, 1)}, 16});
          layer.forward(filled({4, 32, 2}, 1), mesh.tokens(64));
          return counting.own.memory_stats().peak_in_use;
        };
        const Index whole = peak(filled({2}, 1));  // A linear that scales its input is not cut.
        CHECK(peak({}) < whole);
      });
    }
  }
}

}  // namespace tests
