// The formats whose scales lie inside their blocks: GGUF's, and int4.

#include "tpkit/io/packed_weights.hpp"
#include "tpkit/layers/linear.hpp"

#include "ops/generic_device.hpp"
#include "support/float64.hpp"
#include "support/packed.hpp"

namespace tests {
namespace {

std::vector<cpu::Device> every_run_kernel() {
  std::vector<cpu::Device> devices;
  for (const cpu::Isa isa : cpu::usable_isas()) {
    devices.emplace_back(cpu::Options{.threads = 1, .isa = isa});
    devices.emplace_back(cpu::Options{.threads = 3, .isa = isa, .dot_instructions = false});
  }
  return devices;
}

Tensor times_packed(const Device auto& device, const Tensor& x, const Matrix& weight, bool int8,
                    const Tensor& bias = {}) {
  const Index outputs = weight.shape()[0];
  const MatmulOutput only{filled({x.size(0), outputs + 1}, NAN).slice(1, {0, outputs}),
                          detail::upload_matrix(device, weight, DType::f32), bias};
  device.matmul({x, {&only, 1}, DType::f32, int8});
  return only.out;
}

/// Each block of 32 in whole multiples of 1/127 of its largest magnitude.
Tensor in_blocks_of_32(const Tensor& x) {
  const std::vector<float> values = to_values<float>(x);
  return tabulate(x.shape(), [&](Index i) {
    const Index column = i % x.size(1);
    float largest = 0;
    for (Index j = column / 32 * 32; j < std::min(column / 32 * 32 + 32, x.size(1)); ++j)
      largest = std::max(largest, std::abs(detail::at(values, i - column + j)));
    const float scale = largest / 127;  // In f32, so that ties fall the same way.
    return scale == 0 ? 0 : std::nearbyint(detail::at(values, i) / scale) * double{scale};
  });
}

}  // namespace

TEST_SUITE("inline scales") {
  TEST_CASE("each of GGUF's blocks decodes to the values that the gguf package gives") {
    const TensorMap blocks = read_safetensors(fixture("gguf/blocks.safetensors")).tensors;
    const Tensor identity = tabulate({512, 512}, [](Index i) { return i % 513 == 0; });
    for (const Format& format : gguf_formats) {
      INFO(format.name);
      const Matrix matrix(format, 512, blocks.at(detail::concat(format.name, ".codes")));
      const Tensor want = blocks.at(detail::concat(format.name, ".values"));
      CHECK(same_bytes(dequantize(cpu::Device(), matrix), want));
      CHECK(same_bytes(
          dequantize(cpu::Device(), upload(cpu::Device(), Linear{matrix}, DType::f32).weight),
          want));
      CHECK(same_bytes(dequantize(GenericDevice(), matrix, DType::bf16),
                       host_clone(want, DType::bf16)));
      for (const cpu::Device& device : every_run_kernel())
        CHECK(to_values<float>(times_packed(device, identity, matrix, false).transpose(0, 1)) ==
              to_values<float>(want));
    }
  }

  TEST_CASE("every kernel multiplies them as float64 does, with inputs in f32 or in 8 bits") {
    Random random(1);
    const std::vector<cpu::Device> devices = every_run_kernel();
    for (const auto& [tokens, outputs, depth] : {std::array<Index, 3>{1, 1, 1},
                                                 {1, 131, 768},
                                                 {3, 37, 1280},
                                                 {5, 33, 1111},
                                                 {19, 70, 96},
                                                 {1030, 3, 40},
                                                 {0, 5, 32},
                                                 {9, 0, 32},
                                                 {9, 5, 0}}) {
      const Tensor x =
          host_clone(random.normal({tokens, depth}), tokens == 5 ? DType::bf16 : DType::f32);
      if (tokens > 1) host_copy(x.slice(0, {1, 2}), filled({1, depth}, 0));
      const Tensor rounded = in_blocks_of_32(x);
      for (const Format& format : formats_with_inline_scales()) {
        const Matrix weight = random_packed(random, format, {outputs, depth});
        const Tensor values = dequantize(devices[0], weight);
        const Tensor bias = outputs == 33 ? random.normal({outputs}) : Tensor{};
        for (const bool int8 : {false, true}) {
          INFO(tokens, " x ", outputs, " x ", depth, " in ", format.name, ", int8 ", int8);
          const Tensor want = float64::linear(int8 ? rounded : x, values, bias);
          for (const cpu::Device& device : devices)
            CHECK(compare(times_packed(device, x, weight, int8, bias), want, {.of_largest = 4e-6}));
          if (tokens == 19)
            CHECK(compare(times_packed(GenericDevice(), x, weight, int8), want,
                          {.of_largest = 4e-6}));
        }
      }
    }
  }

  TEST_CASE("a sum has the same bits whatever the tokens and outputs beside it") {
    Random random(2);
    const Tensor x = random.normal({29, 768});
    for (const Format& format : {formats::q4_k, formats::q6_k, formats::q8_0}) {
      const Matrix weight = random_packed(random, format, {53, 768});
      const Matrix part = detail::select_rows(weight, Ranges{{5, 50}});
      for (const cpu::Device& device : every_run_kernel()) {
        for (const bool int8 : {false, true}) {
          const Tensor whole = times_packed(device, x, weight, int8).slice(1, {5, 50});
          for (const Range tokens : {Range{28, 29}, {3, 5}, {1, 4}, {9, 15}, {7, 14}})
            CHECK(same_bytes(times_packed(device, x.slice(0, tokens), part, int8),
                             whole.slice(0, tokens)));
        }
      }
    }
  }

  TEST_CASE("a weight can be multiplied without being uploaded, and not cut once it is") {
    Random random(5);
    const cpu::Device device;
    const Linear host{random_packed(random, formats::mxfp4, {21, 96})};
    const Tensor x = random.normal({3, 96});
    CHECK(compare(linear(device, x, host), float64::linear(x, dequantize(device, host.weight)),
                  {.of_largest = 4e-6}));
    CHECK_FAILS(InvalidArgument, "must be cut before it is uploaded",
                select_outputs(upload(device, host, DType::f32), {{1, 2}}));
  }

  TEST_CASE("a weight that its file arranges otherwise can be cut twice, and then uploaded") {
    Random random(6);
    const Matrix plain = random_packed(random, formats::q5_0, {300, 160});
    const Index bytes = plain.format.block_bytes;
    const Matrix lazy = detail::rearranging(
        plain.format, plain.shape(), plain.codes, [&](std::uint8_t* to, Index row, Index block) {
          std::copy_n(Rows<const std::uint8_t>(plain.codes)[row] + block * bytes, bytes, to);
        });
    const auto cut = [](const Matrix& whole) {
      const Matrix rows = detail::select_rows(whole, Ranges{{200, 290}, {7, 7}, {3, 110}});
      return detail::select_rows(detail::slice_columns(rows, {32, 128}), Ranges{{11, 190}});
    };
    const cpu::Device device({.threads = 3});
    const Tensor want = dequantize(device, cut(plain));
    CHECK(same_bytes(dequantize(device, cut(lazy)), want));
    CHECK(
        same_bytes(dequantize(device, detail::upload_matrix(device, cut(lazy), DType::f32)), want));
  }

  TEST_CASE("a NaN among inputs in 8 bits reaches the result") {
    Random random(3);
    const Tensor x = filled({2, 64}, 1);
    x.data<float>()[100] = NAN;
    for (const cpu::Device& device : every_run_kernel()) {
      const auto out = to_values<float>(
          times_packed(device, x, random_packed(random, formats::q4_0, {1, 64}), true));
      CHECK(std::isfinite(out[0]));
      CHECK(std::isnan(out[1]));
    }
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("a row-parallel linear with inline scales takes any shares of its inputs") {
    on_ranks(3, [](const World& world) {
      Random random(4);
      const Mesh mesh(world, MeshShape{{"tp", 3}});
      const TokenShare tokens = mesh.tokens(5);
      const Tensor x = random.normal({1, 5, 256});
      for (const Format& format : {formats::q5_0, formats::q3_k, formats::int4(64)}) {
        const Linear whole{random_packed(random, format, {22, 256}), random.normal({22})};
        const Tensor want =
            float64::linear(x, dequantize(world.device(), whole.weight), whole.bias);
        for (const Ranges& inputs :
             {Ranges{{0, 64}, {64, 64}, {64, 256}}, Ranges{{0, 80}, {80, 168}, {168, 256}}}) {
          const RowParallelLinear row(mesh, whole, inputs);
          CHECK(compare(all_tokens(mesh, row.forward(x.slice(2, row.inputs()), tokens), tokens),
                        want, near_float64));
        }
      }
    });
  }
}

}  // namespace tests
