#include "tpkit/layers/mlp.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

constexpr std::array all_dialects{Dialect::modelopt, Dialect::modelopt_tiled,
                                  Dialect::compressed_tensors, Dialect::comfy};

Nvfp4View quantized(const Tensor& x, Dialect dialect) {
  const cpu::Device device({.threads = 1});
  return quantize_nvfp4(device, x, nvfp4_global_scale(device, amax(device, x), dialect), dialect);
}

Tensor decoded(const Nvfp4View& view) { return dequantize(cpu::Device({.threads = 1}), view); }

/// Every block has a scale of its own.
Tensor uneven_values(Random& random, Index rows, Index columns) {
  const Tensor sizes = tabulate({rows, columns}, [](Index i) { return 1 + i / 16 % 29; });
  return host_clone(float64::times(random.normal({rows, columns}), sizes), DType::f32);
}

Nvfp4Linear contract_linear() {
  Random random(1);
  const auto bytes = [&](const Shape& shape) {
    return host_clone(random.integers(shape, {0, 127}), DType::u8);
  };
  return {{bytes({96, 32}), bytes({96, 4}).reinterpret(DType::e4m3), GlobalScale::of(0.5F), 64},
          random.normal({96}),
          random.normal({64}),
          {},
          false};
}

}  // namespace

TEST_SUITE("quant") {
  TEST_CASE("selecting NVFP4 outputs keeps the matching bytes") {
    const Nvfp4Linear whole = contract_linear();
    const Nvfp4Linear part = select_nvfp4_outputs(whole, {{0, 16}, {32, 48}});
    CHECK(part.weight.codes.shape() == Shape{32, 32});
    CHECK(part.weight.scales.shape() == Shape{32, 4});
    CHECK(part.out_features() == 32);
    CHECK(part.in_features() == 64);
    for (const auto& [local, original] :
         {std::pair<Range, Range>{{0, 16}, {0, 16}}, {{16, 32}, {32, 48}}}) {
      CHECK(same_bytes(part.weight.codes.slice(0, local), whole.weight.codes.slice(0, original)));
      CHECK(same_bytes(part.weight.scales.slice(0, local), whole.weight.scales.slice(0, original)));
      CHECK(same_bytes(part.bias.slice(0, local), whole.bias.slice(0, original)));
    }
    CHECK(same_bytes(part.pre_quant_scale, whole.pre_quant_scale));
    CHECK(compare(part.weight.global_scale.value, filled({}, 0.5F)));
    CHECK_FALSE(part.full_precision_matrix_mult);
  }

  TEST_CASE("slicing NVFP4 inputs keeps the matching bytes, copies none and hands the bias back") {
    const Nvfp4Linear whole = contract_linear();
    const auto [part, bias] = slice_nvfp4_inputs(whole, 32, 64);
    CHECK(part.weight.codes.shape() == Shape{96, 16});
    CHECK(part.weight.scales.shape() == Shape{96, 2});
    CHECK(part.in_features() == 32);
    CHECK(same_bytes(part.weight.codes, whole.weight.codes.slice(1, {16, 32})));
    CHECK(same_bytes(part.weight.scales, whole.weight.scales.slice(1, {2, 4})));
    CHECK(same_bytes(part.pre_quant_scale, whole.pre_quant_scale.slice(0, {32, 64})));
    CHECK(part.weight.codes.address() == whole.weight.codes.address() + 16);
    CHECK_FALSE(part.bias);
    CHECK(same_bytes(bias, whole.bias));
    CHECK(compare(part.weight.global_scale.value, filled({}, 0.5F)));
    CHECK_FALSE(part.full_precision_matrix_mult);
    CHECK_FAILS(
        InvalidArgument,
        "a cut at input 40 would split one of NVFP4's blocks of 16; the nearest valid cuts are "
        "32 and 48",
        slice_nvfp4_inputs(whole, 0, 40));
  }

  TEST_CASE("tiled scales follow cuBLASLt's layout, with zeroed padding") {
    const Tensor scales = tabulate({130, 29}, [](Index i) { return 1 + i % 113; }, DType::u8);
    const Tensor tiled = tile_scales(scales);
    CHECK(tiled.shape() == Shape{256, 32});
    std::vector<int> want(std::size_t{256} * 32);
    for (Index r = 0; r < 130; ++r) {
      for (Index b = 0; b < 29; ++b) {
        detail::at(want, (r / 128 * 8 + b / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + b % 4) =
            static_cast<int>(1 + (r * 29 + b) % 113);
      }
    }
    CHECK(to_values<int>(tiled) == want);
    CHECK(same_bytes(untile_scales(tiled, 130, 29), scales));
    CHECK(detail::ScaleIndex{ScaleLayout::tiled, 8}(133, 5) == 1617);

    Random random(2);
    const Nvfp4View shard{host_clone(random.integers({130, 232}, {0, 256}), DType::u8),
                          tiled.reinterpret(DType::e4m3),
                          GlobalScale::of(1),
                          464,
                          NibbleOrder::low_first,
                          ScaleLayout::tiled};
    const Tensor x = random.normal({9, 464});
    CHECK(compare(linear(cpu::Device(), x, Linear{shard}), float64::linear(x, decoded(shard)),
                  near_float64));
  }

  TEST_CASE("shards joined together decode to the whole, bit for bit") {
    Random random(3);
    const cpu::Device device;
    for (int trial = 0; trial < 120; ++trial) {
      const bool field_case = trial < 8;
      const Index rows = field_case ? 32 : random.integer({1, 400});
      const Index columns = field_case ? 1856 : random.integer({1, 200});
      const Index ranks = field_case ? 8 : random.integer({1, 9});
      INFO("trial ", trial, ": ", rows, " x ", columns, " on ", ranks);
      const Nvfp4Linear whole{
          quantized(uneven_values(random, rows, columns), detail::at(all_dialects, trial % 4))};
      const bool coarse = trial / 4 % 2 == 0;
      std::vector<Tensor> by_input;
      for (const Range range :
           aligned_balanced_ranges(columns, ranks, coarse ? 32 : 16, EmptyShares::allow)) {
        by_input.push_back(
            decoded(slice_nvfp4_inputs(whole, range.start, range.stop).linear.weight));
      }
      std::vector<Tensor> by_output;
      for (const Range range :
           aligned_balanced_ranges(rows, ranks, coarse ? 128 : 1, EmptyShares::allow)) {
        by_output.push_back(decoded(select_nvfp4_outputs(whole, {range}).weight));
      }
      CHECK(same_bytes(concatenate(device, by_input, 1), decoded(whole.weight)));
      CHECK(same_bytes(concatenate(device, by_output, 0), decoded(whole.weight)));
    }
  }

  TEST_CASE("quantising picks the nearest code, and copes with zeros and NaN") {
    Random random(4);
    const cpu::Device device;
    const Tensor x = uneven_values(random, 9, 75);
    const std::vector<double> values = to_values<double>(x);
    for (const Dialect dialect : all_dialects) {
      const std::vector<double> got = to_values<double>(decoded(quantized(x, dialect)));
      for (Index i = 0; i < x.count(); ++i) {
        double largest = 0;
        for (Index j = i % 75 / 16 * 16; j < std::min<Index>(i % 75 / 16 * 16 + 16, 75); ++j) {
          largest = std::max(largest, std::abs(detail::at(values, i / 75 * 75 + j)));
        }
        // The widest gap between codes is 2 steps of largest / 6, and a scale is off by 1/16 at
        // most.
        CHECK(std::abs(detail::at(got, i) - detail::at(values, i)) <= largest / 6 * 17 / 16);
      }
      CHECK(compare(decoded(quantized(filled({2, 16}, 0), dialect)), filled({2, 16}, 0)));
      CHECK(std::isnan(to_values<float>(decoded(quantized(floats({1, NAN}, {1, 2}), dialect)))[1]));
    }
    CHECK(compare(dequantize(device, quantize_fp8(device, x, fp8_scale(device, amax(device, x)))),
                  x, {.relative = 0x1p-4, .of_largest = 1e-5}));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("gate and up keep their own global scales") {
    on_ranks(2, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      const auto ones = [](const GlobalScale& scale) {
        return Linear{Nvfp4View{filled({16, 8}, 0x22, DType::u8), filled({16, 1}, 1, DType::e4m3),
                                scale, 16}};
      };
      const Range mine = detail::at(balanced_ranges(16, 2), world.rank());
      for (const GlobalScale& half :
           {GlobalScale::of(0.5F), GlobalScale::of(2, ScaleRule::divides)}) {
        const ColumnParallelLinear<World> fused(
            mesh, {{ones(half), mine}, {ones(GlobalScale::of(1, half.rule)), mine}});
        const std::vector<Tensor> outputs = fused.forward(filled({1, 16}, 1), mesh.tokens(2));
        CHECK(compare(outputs[0], filled({2, 8}, 8)));
        CHECK(compare(outputs[1], filled({2, 8}, 16)));
      }
    });
  }

  TEST_CASE("one layer mixes dense, FP8 and NVFP4 weights") {
    for (const int ranks : {1, 2, 5}) {
      on_ranks(ranks, [](const World& world) {
        Random random(5);
        const Mesh mesh(world, MeshShape{{"tp", world.size()}});
        const Tensor x = random.normal({2, 7, 24});
        const Tensor gate = host_clone(random.normal({72, 24}), DType::bf16);
        const Matrix up =
            quantize_fp8(world.device(), random.normal({72, 24}), GlobalScale::of(0.01F));
        const Nvfp4View down = quantized(random.normal({24, 72}), Dialect::comfy);
        const Mlp layer(mesh, {Linear{gate}, Linear{up}, Linear{down}});
        const TokenShare tokens = mesh.tokens(7);
        const Tensor inner = float64::swiglu(float64::linear(x, gate),
                                             float64::linear(x, dequantize(world.device(), up)));
        CHECK(compare(all_tokens(mesh, layer.forward(own_tokens(mesh, x, tokens), tokens), tokens),
                      float64::linear(inner, decoded(down)), near_float64));
      });
    }
  }

  TEST_CASE("quantised activations get one global scale, however tokens and inputs are cut") {
    for (const MeshShape& shape : {MeshShape{}, MeshShape{{"tp", 3}}, MeshShape{{"sp", 2}},
                                   MeshShape{{"tp", 2}, {"ring", 4}}}) {
      on_ranks(shape.ranks(), [&](const World& world) {
        Random random(6);
        const Mesh mesh(world, shape);
        const cpu::Device& device = world.device();
        const Tensor x = uneven_values(random, 3, 96);
        const Tensor weight = random.normal({10, 96});
        const TokenShare tokens = mesh.tokens(3);
        const auto run = [&](const Matrix& matrix) {
          const RowParallelLinear layer(
              mesh, Linear{.weight = matrix, .input = {.rounding = InputRounding::per_tensor}});
          return all_tokens(
              mesh,
              layer.forward(take_ranges(device, x, 0, tokens.gathered).slice(1, layer.inputs()),
                            tokens),
              tokens);
        };
        for (const Dialect dialect : all_dialects) {
          const Nvfp4View view = quantized(weight, dialect);
          CHECK(compare(run(view), float64::linear(decoded(quantized(x, dialect)), decoded(view)),
                        {.of_largest = 1e-6}));
        }
        const Matrix view = quantize_fp8(device, weight, GlobalScale::of(0.01F));
        const Tensor rounded =
            dequantize(device, quantize_fp8(device, x, fp8_scale(device, amax(device, x))));
        CHECK(compare(run(view), float64::linear(rounded, dequantize(device, view)),
                      {.of_largest = 1e-6}));
      });
    }
  }
}

}  // namespace tests
