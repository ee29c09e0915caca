#include <algorithm>
#include <cmath>

#include "tpkit/cpu/run.hpp"
#include "tpkit/layers/mlp.hpp"

#include "ops/generic_device.hpp"
#include "support/float64.hpp"
#include "support/meshes.hpp"

namespace tests {
namespace {

using detail::at;
using detail::ceil_div;

struct ScaledForm {
  DType codes;
  Index rows;  ///< In a block; 0 for all.
  Index columns;
  Index rotation = 0;
};

constexpr std::array scaled_forms{ScaledForm{DType::i8, 0, 0}, ScaledForm{DType::i8, 1, 0},
                                  ScaledForm{DType::i8, 1, 0, 16}, ScaledForm{DType::e4m3, 1, 0},
                                  ScaledForm{DType::e4m3, 24, 40}};

double nearest_code(double value, DType codes) {
  if (codes == DType::i8) return std::nearbyint(value);
  const double step = std::ldexp(1, std::max(std::ilogb(value), -6) - 3);
  return std::nearbyint(value / step) * step;
}

Linear scaled_linear(Random& random, const Shape& shape, const ScaledForm& form) {
  const Tensor codes = tabulate(
      shape, [&](Index) { return nearest_code(250 * random.uniform() - 125, form.codes); },
      form.codes);
  const Index rows = form.rows > 0 ? form.rows : shape[0];
  const Index columns = form.columns > 0 ? form.columns : shape[1];
  const Tensor scales = tabulate({ceil_div(shape[0], rows), ceil_div(shape[1], columns)},
                                 [&](Index) { return (1 + random.uniform()) / 1000; });
  return {.weight = Matrix::block_scaled(codes, {scales, rows, columns}),
          .bias = random.normal({shape[0]}),
          .input = {.rotation = form.rotation}};
}

Tensor rotated64(const Tensor& x, Index group) {
  if (group == 0) return x;
  const Tensor matrix = tabulate({group, group}, [&](Index i) {
    double element = 1;
    for (Index place = 1; place < group; place *= 4)
      element *= i / group / place % 4 + i / place % 4 == 3 ? -0.5 : 0.5;
    return element;
  });
  return float64::linear(x.reshape({x.count() / group, group}), matrix).reshape(x.shape());
}

/// Each token's `columns` at a time, with the scale that takes the largest to the largest code.
Tensor rounded64(const Tensor& x, DType codes, Index columns) {
  const std::vector<double> values = to_values<double>(x);
  const Index width = x.size(-1);
  const auto round = [&](Index i) {
    const Index start = i % width / columns * columns;
    double largest = 0;
    for (Index k = start; k < std::min(start + columns, width); ++k)
      largest = std::max(largest, std::abs(at(values, i / width * width + k)));
    const double scale = largest / (codes == DType::i8 ? 127 : 448);
    return nearest_code(at(values, i) / scale, codes) * scale;
  };
  return tabulate(x.shape(), round, DType::f64);
}

/// A scaled linear with an adapter, and its output and input's gradient in float64.
struct ScaledTrial {
  ScaledTrial(Random& random, const ScaledForm& form, bool quantized_inputs)
      : layer(scaled_linear(random, {70, 112}, form)),
        x(random.normal({2, 9, 112})),
        d_out(random.normal({2, 9, 70})) {
    if (quantized_inputs) layer.quantize_input();
    const Tensor down = random.normal({3, 112}, 0.1);
    const Tensor up = random.normal({70, 3});
    layer.adapters.push_back({down, up, 0.5F, {{0, 70}}, {{0, 70}}});

    const BlockScales& scales = layer.weight.scales;
    const std::vector<double> codes = to_values<double>(layer.weight.codes);
    const std::vector<double> factors = to_values<double>(scales.values);
    const Tensor weight = tabulate({70, 112}, [&](Index i) {
      return at(codes, i) *
             at(factors, i / 112 / scales.rows * scales.values.size(1) + i % 112 / scales.columns);
    });
    const Tensor update =
        float64::times(float64::linear(up, down.transpose(0, 1)), filled({1}, 0.5F));
    Tensor input = rotated64(x, form.rotation);
    if (quantized_inputs) input = rounded64(input, form.codes, scales.columns);
    y = float64::plus(float64::linear(input, weight, layer.bias), float64::linear(x, update));
    d_x = float64::plus(rotated64(float64::linear(d_out, weight.transpose(0, 1)), form.rotation),
                        float64::linear(d_out, update.transpose(0, 1)));
  }

  Linear layer;
  Tensor x;
  Tensor d_out;
  Tensor y;
  Tensor d_x;
};

std::vector<ScaledTrial> scaled_trials() {
  Random random(1);
  std::vector<ScaledTrial> trials;
  for (const ScaledForm& form : scaled_forms) {
    for (const bool quantized_inputs : {false, true})
      trials.emplace_back(random, form, quantized_inputs);
  }
  return trials;
}

}  // namespace

TEST_SUITE("models") {
  TEST_CASE("a scaled linear and its input's gradient match float64, also on the generic kernels") {
    const auto check = [](const auto& device) {
      for (const ScaledTrial& trial : scaled_trials()) {
        const Tape tape(device);
        const Tensor x = tape.watch(trial.x);
        const Tensor y = linear(device, x, upload(device, trial.layer, DType::f32));
        CHECK(compare(y.detached(), trial.y, near_float64));
        // The gradient of this is d_out.
        const Tensor target =
            float64::zip(trial.y, trial.d_out, [](double a, double b) { return a - b / 2; });
        tape.backward(squared_error(device, y, host_clone(target, DType::f32)));
        CHECK(compare(tape.gradient(x), trial.d_x, near_float64));
      }
    };
    check(cpu::Device());
    check(GenericDevice());
  }

  TEST_CASE("a rank holds little more than its share of a scaled weight") {
    for (const ScaledForm& form : {ScaledForm{DType::i8, 1, 0, 256}, ScaledForm{DType::e4m3, 1, 0},
                                   ScaledForm{DType::e4m3, 128, 128}}) {
      Random random(2);
      const Linear up = scaled_linear(random, {1536, 256}, form);
      const Linear down = scaled_linear(random, {256, 1536}, form);
      cpu::run_threads(3, [&](const World& world) {
        const Mlp mlp(Mesh(world, MeshShape{{"tp", 3}}), MlpWeights{up, up, down});
        const Index share = Index{3} * 256 * 1536 / 3;
        CHECK(world.device().memory_stats().in_use >= share);
        CHECK(world.device().memory_stats().in_use <= share * 11 / 10);
      });
    }
  }

  TEST_CASE("linears quantise a shared input once, unless their stored scales differ") {
    cpu::run_threads(1, [](const World& world) {
      Random random(4);
      const Tensor x = random.normal({1, 5, 32});
      const auto layer = [&](float input_scale) {
        return Linear{.weight = quantize_nvfp4(world.device(), random.normal({8, 32}),
                                               GlobalScale::of(0.01F), Dialect::modelopt),
                      .input = input_scale > 0
                                   ? InputTransform{.rounding = InputRounding::stored_scale,
                                                    .scale = GlobalScale::of(input_scale)}
                                   : InputTransform{.rounding = InputRounding::per_tensor}};
      };
      for (const auto& [a, b] : {std::pair{0.F, 0.F}, {0.5F, 0.5F}, {0.5F, 0.3F}, {0.F, 0.3F}}) {
        const std::array whole{layer(a), layer(b)};
        const ColumnParallelLinear<World> both(Mesh(world, MeshShape()),
                                               {{whole[0], {0, 8}}, {whole[1], {0, 8}}});
        CHECK(detail::share_input(x, both.local_parts(x)) == (a == b));
        CHECK(same_bytes(both.forward_gathered(x)[1], linear(world.device(), x, whole[1])));
      }
    });
  }

  TEST_CASE("inputs beyond a stored int8 scale saturate at -128 and 127") {
    const Linear layer{
        .weight = Matrix::block_scaled(filled({1, 1}, 1, DType::i8), {filled({1, 1}, 1)}),
        .input = {.rounding = InputRounding::stored_scale, .scale = GlobalScale::of(1)}};
    CHECK(compare(linear(cpu::Device(), floats({-300, 300}, {2, 1}), layer),
                  floats({-128, 127}, {2, 1})));
  }

  TEST_CASE("scales and rotations that do not fit a linear are refused") {
    Random random(3);
    Linear layer = scaled_linear(random, {8, 32}, {DType::i8, 1, 0, 16});
    CHECK_FAILS(InvalidArgument, "would split a group of 16", slice_inputs(layer, {0, 8}));
    layer.input.rotation = 8;
    CHECK_FAILS(InvalidArgument, "a power of 4 that divides its 32 inputs, got 8",
                select_outputs(layer, {{0, 1}}));
    layer.weight.scales.rows = 2;
    CHECK_FAILS(InvalidArgument, "has shape [8, 1], expected [4, 1]",
                select_outputs(layer, {{0, 1}}));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("scaled linears match float64 on every mesh, with cuts inside their blocks") {
    const std::vector<ScaledTrial> trials = scaled_trials();
    on_every_mesh([&](const Mesh<World>& mesh) {
      const TokenShare tokens = mesh.tokens(9);
      for (const ScaledTrial& trial : trials) {
        INFO("trial ", &trial - trials.data());
        const Range outputs = at(balanced_ranges(70, mesh.tp().size()), mesh.tp().rank());
        const ColumnParallelLinear<World> column(mesh, {{trial.layer, outputs}, {trial.layer, {}}});
        const Tensor own = column.forward(own_tokens(mesh, trial.x, tokens), tokens)[0];
        const auto gathered = [&](const Tensor& all) {
          return detail::select_rows(host_clone(all.transpose(0, 1), DType::f32), tokens.gathered)
              .transpose(0, 1);
        };
        CHECK(compare(own, gathered(trial.y).slice(2, outputs), near_float64));

        const RowParallelLinear row(mesh, trial.layer);
        const Tensor y = row.forward(gathered(trial.x).slice(2, row.inputs()), tokens);
        CHECK(compare(all_tokens(mesh, y, tokens), trial.y, near_float64));
      }
    });
  }
}

}  // namespace tests
