#include "tpkit/cpu/eigen.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

std::vector<cpu::Device> every_product_kernel() {
  std::vector<cpu::Device> devices;
  for (const cpu::Isa isa : {cpu::Isa::portable, cpu::Isa::avx2, cpu::Isa::avx512}) {
    if (isa > cpu::best_isa()) {
      MESSAGE("skipped the ", isa, " kernels, which this processor cannot run");
      continue;
    }
    devices.emplace_back(cpu::Options{1, isa, cpu::Products::automatic});
    devices.emplace_back(cpu::Options{3, isa, cpu::Products::built_in});
    const cpu::LibraryProduct found = cpu::Options{}.library;
    devices.emplace_back(
        cpu::Options{2, isa, cpu::Products::library, found ? found : cpu::eigen_product<>});
  }
  return devices;
}

/// Random codes in one of the formats, with the values that they stand for. Where the format allows
/// it, every other matrix has contiguous columns.
std::pair<Matrix, Tensor> random_matrix(Random& random, Index rows, Index columns, int format) {
  const auto maybe_turned = [turn = random.uniform() < 0.5](const Tensor& matrix) {
    return turn ? host_clone(matrix.transpose(0, 1), matrix.dtype()).transpose(0, 1) : matrix;
  };
  if (format < 3) {
    const Tensor wide = maybe_turned(
        host_clone(random.normal({rows + 2, columns + 3}),
                   std::array{DType::f32, DType::bf16, DType::f16}[detail::to_size(format)]));
    const Tensor part = wide.slice(0, {0, rows}).slice(1, {0, columns});
    return {part, part};
  }
  const auto bytes = [&](const Shape& shape, Index limit) {
    return host_clone(random.integers(shape, {0, limit}), DType::u8);
  };
  if (format == 3 || format == 6) {
    const int exponent_bits = format == 3 ? 4 : 5;
    const Tensor codes = bytes({rows, columns}, 256);
    auto* code = codes.data<std::uint8_t>();
    const auto not_finite = [&](int value) { return value % 128 >= (format == 3 ? 127 : 124); };
    std::replace_if(code, code + codes.count(), not_finite, 1);
    return {Fp8View{maybe_turned(codes).reinterpret(format == 3 ? DType::e4m3 : DType::e5m2),
                    GlobalScale::of(0.01F)},
            tabulate({rows, columns}, [&](Index i) {
              return float64::decode(code[i], exponent_bits, 7 - exponent_bits) * 0.01F;
            })};
  }
  const Index blocks = (columns + 15) / 16;
  const Tensor codes = bytes({rows, blocks * 8}, 256);
  const Tensor scales = bytes({rows, blocks}, 100);
  const bool other = format == 5;
  const Tensor values = tabulate({rows, columns}, [&](Index i) {
    const Index row = i / columns;
    const Index column = i % columns;
    const int pair = codes.data<std::uint8_t>()[row * blocks * 8 + column / 2];
    const double scale =
        float64::decode(scales.data<std::uint8_t>()[row * blocks + column / 16], 4, 3);
    return float64::decode((column % 2 == 1) != other ? pair / 16 : pair % 16, 2, 1) *
           (other ? scale / 3 : scale * 3);
  });
  return {Nvfp4View{codes, (other ? tile_scales(scales) : scales).reinterpret(DType::e4m3),
                    GlobalScale::of(3, other ? ScaleRule::divides : ScaleRule::multiplies), columns,
                    other ? NibbleOrder::high_first : NibbleOrder::low_first,
                    other ? ScaleLayout::tiled : ScaleLayout::row_major},
          values};
}

}  // namespace

TEST_SUITE("product") {
  TEST_CASE("every kernel multiplies every format as float64 does") {
    const std::vector<cpu::Device> devices = every_product_kernel();
    Random random(1);
    for (const auto& [rows, outputs, depth] : {std::array<Index, 3>{1, 1, 1},
                                               {1, 131, 500},
                                               {4, 37, 16},
                                               {5, 13, 7},
                                               {17, 50, 385},
                                               {33, 500, 90},
                                               {530, 29, 800},
                                               {256, 257, 258},
                                               {0, 5, 5},
                                               {9, 0, 5},
                                               {9, 5, 0}}) {
      for (int format = 0; format < 7; ++format) {
        const auto [weight, weight_values] = random_matrix(random, outputs, depth, format);
        const auto [x, x_values] =
            random_matrix(random, rows, depth, random.uniform() < 0.5 ? 0 : format);
        const Tensor bias = format % 2 == 0 ? random.normal({outputs}) : Tensor{};
        const Tensor want = float64::linear(x_values, weight_values, bias);
        for (const cpu::Device& device : devices) {
          INFO(rows, " x ", outputs, " x ", depth, ", format ", format, ", ", device.options().isa,
               ", ", device.options().threads, " threads");
          const Tensor out = filled({rows, outputs + 1}, NAN).slice(1, {0, outputs});
          device.matmul(out, x, weight, bias);
          CHECK(compare(out, want, {.of_largest = 2e-6}));
          const Tensor narrow = device.empty({rows, outputs}, DType::bf16);
          device.matmul(narrow, x, weight, bias);
          CHECK(same_bytes(narrow, host_clone(out, DType::bf16)));
        }
      }
    }
  }

  TEST_CASE("an FP8 NaN reaches the result") {
    for (const cpu::Device& device : every_product_kernel()) {
      const Tensor codes = filled({1, 64}, 1, DType::e4m3);
      codes.data<E4M3>()[20] = E4M3(NAN);
      const Tensor out = device.empty({1, 1});
      device.matmul(out, filled({1, 64}, 1), Fp8View{codes, GlobalScale::of(1)});
      CHECK(std::isnan(*out.data<float>()));
    }
  }

  TEST_CASE("no whole decoded copy of a packed weight is made") {
    const Index size = 4096;
    const Nvfp4View weight{host_zeros({size, size / 2}, DType::u8),
                           host_zeros({size, size / 16}, DType::e4m3), GlobalScale::of(1), size};
    for (const cpu::Device& device : every_product_kernel()) {
      for (const Index rows : {1, 8})
        device.matmul(host_tensor({rows, size}), host_zeros({rows, size}), weight);
      CHECK(device.memory_stats().peak_in_use < size * size * 4 / 8);
    }
  }

  TEST_CASE("a library gets the products that the options give it, and no others") {
    const auto sevens = [](const Tensor& out, const Tensor&, const Tensor&) {
      host_copy(out, filled(out.shape(), 7));
    };
    const auto result = [](const cpu::Options& options) {
      const Tensor out = host_tensor({8, 2});
      cpu::Device(options).matmul(out, filled({8, 3}, 1), filled({2, 3}, 1));
      return *out.data<float>();
    };
    CHECK(result({.products = cpu::Products::library, .library = sevens}) == 7);
    CHECK(result({.products = cpu::Products::built_in, .library = sevens}) == 3);
    CHECK(result({.isa = cpu::Isa::portable, .library = sevens}) == 7);
    CHECK(result({.isa = cpu::Isa::portable, .library = nullptr}) == 3);
    CHECK_FAILS(InvalidArgument, "needs Options::library",
                result({.products = cpu::Products::library, .library = nullptr}));
  }

  TEST_CASE("sizes that do not fit are refused") {
    CHECK_FAILS(InvalidArgument, "cannot multiply 3 inputs by a weight of shape [2, 4]",
                cpu::Device().matmul(host_tensor({1, 2}), filled({1, 3}, 0), filled({2, 4}, 0)));
  }
}

}  // namespace tests
