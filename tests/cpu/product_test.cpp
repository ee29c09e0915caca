#include "tpkit/cpu/eigen.hpp"
#include "tpkit/ops/grouped_linear.hpp"

#include "ops/generic_device.hpp"
#include "support/float64.hpp"

namespace tests {
namespace {

std::vector<cpu::Device> every_product_kernel() {
  std::vector<cpu::Device> devices;
  for (const cpu::Isa isa :
       {cpu::Isa::portable, cpu::Isa::avx2, cpu::Isa::avx512, cpu::Isa::neon}) {
    if (std::ranges::count(cpu::usable_isas(), isa) == 0) {
      MESSAGE(detail::concat("skipped the ", isa, " kernels, which this processor cannot run"));
      continue;
    }
    devices.emplace_back(cpu::Options{1, isa, cpu::Products::automatic});
    devices.emplace_back(cpu::Options{3, isa, cpu::Products::built_in});
    devices.emplace_back(cpu::Options{
        .threads = 2, .isa = isa, .products = cpu::Products::built_in, .dot_instructions = false});
    const cpu::LibraryProduct found = cpu::Options{}.library;
    devices.emplace_back(
        cpu::Options{2, isa, cpu::Products::library, found ? found : cpu::eigen_product<>});
  }
  return devices;
}

void multiply(const Device auto& device, const Tensor& out, const Matrix& x, const Matrix& weight,
              const Tensor& bias, bool int8 = false) {
  const MatmulOutput only{out, weight, bias};
  device.matmul({x, {&only, 1}, DType::f32, int8});
}

constexpr int format_count = 12;

/// int8 or E4M3 with a scale for each row, or for blocks inside which the first column falls.
std::pair<Matrix, Tensor> random_scaled(Random& random, Index rows, Index columns, int kind) {
  const bool int8 = kind == 0 || kind == 4;
  const Index high = kind < 2 ? 1 : 5;
  const Index wide =
      detail::at(std::array<Index, 5>{columns + 21, columns + 21, 128, 24, 16}, kind);
  const Index first = kind == 4 ? 16 : 21;
  const Tensor scales = random.normal({(rows + high - 1) / high, (first + columns) / wide + 1});
  const Tensor codes = host_clone(random.integers({rows, columns}, {0, 256}), DType::u8);
  auto* code = codes.data<std::uint8_t>();
  std::replace_if(code, code + codes.count(), [&](int c) { return !int8 && c % 128 == 127; }, 1);
  return {Matrix::block_scaled(codes.reinterpret(int8 ? DType::i8 : DType::e4m3),
                               {scales, high, wide, first}),
          tabulate({rows, columns}, [&](Index i) {
            const double value = int8 ? (code[i] ^ 128) - 128 : float64::decode(code[i], 4, 3);
            return value * scales.data<float>()[i / columns / high * scales.size(1) +
                                                (first + i % columns) / wide];
          })};
}

/// Random codes in one of the formats, with the values that they stand for. Where the format allows
/// it, every other matrix has contiguous columns.
std::pair<Matrix, Tensor> random_matrix(Random& random, Index rows, Index columns, int format) {
  if (format >= 7) return random_scaled(random, rows, columns, format - 7);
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
    return {Matrix::fp8(maybe_turned(codes).reinterpret(format == 3 ? DType::e4m3 : DType::e5m2),
                        GlobalScale::of(0.01F)),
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

/// What `round_to_int8` should give, in float64.
Tensor in_8_bits(const Tensor& x) {
  const std::vector<float> values = to_values<float>(x);
  return tabulate(x.shape(), [&](Index i) {
    const Index column = i % x.size(1);
    const Index first = i - column % 16;
    float largest = 0;
    for (Index j = first; j < std::min(first + 16, i - column + x.size(1)); ++j)
      largest = std::max(largest, std::abs(detail::at(values, j)));
    const float scale = largest / 127;  // In f32, so that ties fall the same way.
    return scale == 0 ? 0 : std::nearbyint(detail::at(values, i) / scale) * double{scale};
  });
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
                                               {2, 9, 3100},
                                               {8, 70, 960},
                                               {16, 5, 1601},
                                               {23, 19, 6200},
                                               {0, 5, 5},
                                               {9, 0, 5},
                                               {9, 5, 0}}) {
      for (int format = 0; format < format_count; ++format) {
        const auto [weight, weight_values] = random_matrix(random, outputs, depth, format);
        const auto [x, x_values] =
            random_matrix(random, rows, depth, random.uniform() < 0.5 ? 0 : format);
        const Tensor bias = format % 2 == 0 ? random.normal({outputs}) : Tensor{};
        const Tensor want = float64::linear(x_values, weight_values, bias);
        for (const cpu::Device& device : devices) {
          INFO(rows, " x ", outputs, " x ", depth, ", format ", format, ", ", device.options().isa,
               ", ", device.options().threads, " threads");
          const Tensor out = filled({rows, outputs + 1}, NAN).slice(1, {0, outputs});
          multiply(device, out, x, weight, bias);
          CHECK(compare(out, want, {.of_largest = 2e-6}));
          const Tensor narrow = device.empty({rows, outputs}, DType::bf16);
          multiply(device, narrow, x, weight, bias);
          CHECK(same_bytes(narrow, host_clone(out, DType::bf16)));
        }
        if (rows * outputs * depth < 1000000) {
          const Tensor out = filled({rows, outputs + 1}, NAN).slice(1, {0, outputs});
          multiply(GenericDevice(), out, x, weight, bias);
          CHECK(compare(out, want, {.of_largest = 2e-6}));
        }
      }
    }
  }

  TEST_CASE("inputs in 8 bits times NVFP4 give what float64 does") {
    const std::vector<cpu::Device> devices = every_product_kernel();
    Random random(2);
    for (const auto& [rows, outputs, depth] : {std::array<Index, 3>{1, 1, 1},
                                               {1, 131, 500},
                                               {3, 37, 16},
                                               {8, 300, 960},
                                               {16, 9, 256},
                                               {17, 50, 385},
                                               {2, 7, 5300},
                                               {5, 11, 5300},
                                               {21, 270, 2600},
                                               {530, 29, 130},
                                               {0, 5, 5},
                                               {9, 0, 5},
                                               {19, 5, 0}}) {
      for (const int format : {4, 5}) {
        const auto [weight, weight_values] = random_matrix(random, outputs, depth, format);
        const Tensor x = random_matrix(random, rows, depth, format - 4).second;
        if (rows > 1) host_copy(x.slice(0, {1, 2}), filled({1, depth}, 0));
        const Tensor bias = format == 4 ? random.normal({outputs}) : Tensor{};
        const Tensor want = float64::linear(in_8_bits(x), weight_values, bias);
        for (const cpu::Device& device : devices) {
          INFO(rows, " x ", outputs, " x ", depth, ", format ", format, ", ", device.options().isa);
          const Tensor out = filled({rows, outputs + 1}, NAN).slice(1, {0, outputs});
          multiply(device, out, x, weight, bias, /*int8*/ true);
          CHECK(compare(out, want, {.of_largest = 2e-6}));
        }
        const Tensor rounded = round_to_int8(devices[0], host_clone(x, DType::f32));
        CHECK(compare(rounded, in_8_bits(x), {.of_largest = 2e-7}));
      }
    }
  }

  TEST_CASE("with inputs in 8 bits, every scale is read and a NaN reaches the result") {
    const Tensor scales = host_clone(tabulate({128, 1}, [](Index i) { return i; }), DType::u8);
    const Nvfp4View weight{filled({128, 8}, 0x22, DType::u8), scales.reinterpret(DType::e4m3),
                           GlobalScale::of(1), 16};
    const Tensor x = filled({2, 16}, 1);
    x.data<float>()[20] = NAN;
    for (const cpu::Device& device : every_product_kernel()) {
      const Tensor out = device.empty({2, 128});
      multiply(device, out, x, weight, {}, /*int8*/ true);
      CHECK(compare(
          out.select(0, 0).slice(0, {0, 127}),
          tabulate({127}, [](Index i) { return 16 * float64::decode(static_cast<int>(i), 4, 3); }),
          {.relative = 1e-6}));
      CHECK(std::isnan(out.data<float>()[127]));
      CHECK(std::isnan(out.data<float>()[128 + 60]));
    }
  }

  TEST_CASE("experts give the same bits side by side, and in turn if one has most of the rows") {
    Random random(8);
    const cpu::Device device({.threads = 2, .products = cpu::Products::built_in});
    for (const std::vector<Index>& counts : {std::vector<Index>{1, 3, 0, 2, 1, 1, 5}, {1, 60, 2}}) {
      const Tensor x =
          random.normal({std::accumulate(counts.begin(), counts.end(), Index{0}), 300});
      std::vector<detail::LinearGroup> groups;
      for (const Index count : counts) {
        groups.push_back({Range{0, count}.shifted(groups.empty() ? 0 : groups.back().rows.stop),
                          Linear{random.normal({130, 300})}});
      }
      const Tensor all = detail::grouped_linear(device, x, groups, 130);
      for (const detail::LinearGroup& group : groups)
        CHECK(same_bytes(all.slice(0, group.rows),
                         linear(device, x.slice(0, group.rows), group.layer)));
    }
  }

  TEST_CASE("a sum has the same bits whatever the tokens, outputs and threads beside it") {
    Random random(3);
    for (const cpu::Device& device : every_product_kernel()) {
      if (device.options().products != cpu::Products::built_in) continue;
      cpu::Options alone = device.options();
      alone.threads = 1;
      for (const Index depth : {77, 960, 3333}) {
        for (int format = 0; format <= format_count; ++format) {
          const bool int8 = format == format_count;
          const Matrix weight = random_matrix(random, 53, depth, int8 ? 4 : format).first;
          const Tensor x =
              host_clone(random.normal({41, depth}), format == 1 ? DType::bf16 : DType::f32);
          const auto part_of = [&](const cpu::Device& on, Range tokens, Range outputs) {
            const Tensor out = on.empty({tokens.size(), outputs.size()});
            const Ranges chosen{outputs};
            multiply(on, out, x.slice(0, tokens), detail::select_rows(weight, chosen), {}, int8);
            return out;
          };
          const Tensor whole = part_of(device, {0, 41}, {0, 53});
          for (const Range tokens : {Range{40, 41}, {3, 5}, {7, 14}, {20, 36}, {1, 19}}) {
            INFO(tokens, " of depth ", depth, ", format ", format, ", ", alone.isa);
            CHECK(same_bytes(part_of(cpu::Device(alone), tokens, {5, 50}),
                             host_clone(whole.slice(0, tokens).slice(1, {5, 50}), DType::f32)));
          }
        }
      }
    }
  }

  TEST_CASE("several weights of one input give what each gives alone") {
    Random random(4);
    for (const cpu::Device& device : every_product_kernel()) {
      for (const Index rows : {1, 40}) {
        for (const auto& [kinds, int8] : {std::pair{std::array{4, 4, 4, 4}, true},
                                          {{4, 5, 4, 5}, true},
                                          {{5, 5, 5, 5}, false},
                                          {{8, 9, 10, 3}, false},
                                          {{0, 1, 3, 4}, false}}) {
          const Tensor x = random.normal({rows, 300});
          std::vector<MatmulOutput> outputs;
          std::vector<Tensor> wanted;
          for (const Index width : {131, 0, 7, 290}) {
            const auto [weight, values] = random_matrix(random, width, 300, kinds[outputs.size()]);
            outputs.push_back({filled({rows, width}, NAN), weight, random.normal({width})});
            wanted.push_back(float64::linear(int8 ? in_8_bits(x) : x, values, outputs.back().bias));
          }
          device.matmul({x, outputs, DType::f32, int8});
          for (std::size_t i = 0; i < outputs.size(); ++i)
            CHECK(compare(outputs[i].out, wanted[i], {.of_largest = 2e-6}));
        }
      }
    }
  }

  TEST_CASE("a product over no inputs is its bias, in every type") {
    for (const cpu::Device& device : every_product_kernel()) {
      for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
        for (const Index rows : {1, 600}) {
          const Tensor out = filled({rows, 5}, NAN);
          matmul(device, out, host_tensor({rows, 0}, dtype), host_tensor({5, 0}, dtype),
                 filled({5}, 3));
          CHECK(same_bytes(out, filled({rows, 5}, 3)));
        }
      }
    }
  }

  TEST_CASE("bf16 times bf16 gives what float64 does") {
    Random random(5);
    for (const auto& [rows, outputs, depth] :
         {std::array<Index, 3>{1, 9, 1}, {7, 50, 333}, {45, 70, 96}, {19, 33, 4231}}) {
      const Tensor x = host_clone(random.normal({rows, depth}), DType::bf16);
      const Tensor weight = host_clone(random.normal({outputs, depth}), DType::bf16);
      for (const cpu::Device& device : every_product_kernel()) {
        const Tensor out = device.empty({rows, outputs});
        matmul(device, out, x, weight);
        CHECK(compare(out, float64::linear(x, weight, {}), {.of_largest = 2e-6}));
      }
    }
  }

  TEST_CASE("an FP8 NaN reaches the result") {
    for (const cpu::Device& device : every_product_kernel()) {
      const Tensor codes = filled({1, 64}, 1, DType::e4m3);
      codes.data<E4M3>()[20] = E4M3(NAN);
      const Tensor out = device.empty({1, 1});
      matmul(device, out, filled({1, 64}, 1), Matrix::fp8(codes, GlobalScale::of(1)));
      CHECK(std::isnan(*out.data<float>()));
    }
  }

  TEST_CASE("no whole decoded copy of a packed weight is made") {
    const Index size = 4096;
    const Nvfp4View weight{host_zeros({size, size / 2}, DType::u8),
                           host_zeros({size, size / 16}, DType::e4m3), GlobalScale::of(1), size};
    for (const cpu::Device& device : every_product_kernel()) {
      for (const Index rows : {1, 8})
        matmul(device, host_tensor({rows, size}), host_zeros({rows, size}), weight);
      CHECK(device.memory_stats().peak_in_use < size * size * 4 / 8);
    }
  }

  TEST_CASE("a library gets the products that the options give it, and no others") {
    const auto sevens = [](const Tensor& out, const Tensor&, const Tensor&) {
      host_copy(out, filled(out.shape(), 7));
    };
    const auto result = [](const cpu::Options& options) {
      const Tensor out = host_tensor({8, 2});
      matmul(cpu::Device(options), out, filled({8, 3}, 1), filled({2, 3}, 1));
      return *out.data<float>();
    };
    CHECK(result({.products = cpu::Products::library, .library = sevens}) == 7);
    CHECK(result({.products = cpu::Products::built_in, .library = sevens}) == 3);
    CHECK(result({.isa = cpu::Isa::portable, .library = sevens}) == 7);
    CHECK(result({.isa = cpu::Isa::portable, .library = nullptr}) == 3);
    CHECK_FAILS(InvalidArgument, "needs Options::library",
                result({.products = cpu::Products::library, .library = nullptr}));
  }

#ifdef TPKIT_HAS_OPENBLAS
  TEST_CASE("a product leaves OpenBLAS with the program's number of threads") {
    const int before = openblas_get_num_threads();
    openblas_set_num_threads(3);
    const int chosen = openblas_get_num_threads();
    const Tensor out = host_tensor({300, 200});
    matmul(cpu::Device({.threads = 2, .products = cpu::Products::library}), out,
           filled({300, 400}, 1), filled({200, 400}, 2));
    CHECK(same_bytes(out, filled({300, 200}, 800)));
    CHECK(openblas_get_num_threads() == chosen);
    openblas_set_num_threads(before);
  }
#endif

  TEST_CASE("an instruction set of another kind of processor is refused") {
    const cpu::Isa foreign = cpu::best_isa() == cpu::Isa::neon ? cpu::Isa::avx2 : cpu::Isa::neon;
    CHECK_FAILS(InvalidArgument, "this processor cannot run the", cpu::Device({.isa = foreign}));
  }

  TEST_CASE("sizes that do not fit are refused") {
    CHECK_FAILS(InvalidArgument, "cannot multiply 3 inputs by a weight of shape [2, 4]",
                matmul(cpu::Device(), host_tensor({1, 2}), filled({1, 3}, 0), filled({2, 4}, 0)));
  }
}

}  // namespace tests
