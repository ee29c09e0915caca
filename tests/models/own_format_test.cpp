// Formats that the library does not know, added as a user would add them.

#include <cmath>
#include <cstring>

#include "tpkit/all.hpp"

#include "ops/generic_device.hpp"
#include "support/float64.hpp"

namespace tests {
namespace {

/// Laid out as GGUF's Q4_0: an f16 scale, then 16 bytes whose low halves are the first 16 columns.
struct DecodeQ4 {
  static constexpr Index block_columns = 32;

  TPKIT_HOST_DEVICE void operator()(float* values, const std::uint8_t* block) const {
    const float scale = Float16::from_bits(static_cast<std::uint16_t>(block[0] | block[1] << 8));
    for (int i = 0; i < 16; ++i) {
      values[i] = scale * static_cast<float>((block[2 + i] & 15) - 8);
      values[i + 16] = scale * static_cast<float>((block[2 + i] >> 4) - 8);
    }
  }
};

constexpr Format q4{
    .name = "Q4", .block_columns = 32, .block_bytes = 18, .decode = decoder<DecodeQ4, cpu::Device>};

/// Four 2-bit integers in a byte, with their scales in a grid beside them.
struct DecodeInt2 {
  static constexpr Index block_columns = 4;

  TPKIT_HOST_DEVICE void operator()(float* values, const std::uint8_t* block) const {
    for (int i = 0; i < 4; ++i) values[i] = static_cast<float>((*block >> 2 * i & 3) - 2);
  }
};

constexpr Format int2{.name = "int2",
                      .block_columns = 4,
                      .scales = ScaleKind::grid,
                      .decode = decoder<DecodeInt2, cpu::Device, GenericDevice>};

/// A matrix, and the values that it was made to stand for.
struct Packed {
  Matrix matrix;
  Tensor values;
};

Packed random_q4(Random& random, const Shape& shape) {
  const Index blocks = (shape[1] + 31) / 32;
  const Tensor codes = host_zeros({shape[0], blocks * 18}, DType::u8);
  const Tensor levels = random.integers(shape, {0, 16});
  const Tensor values = tabulate(shape, [&](Index i) {
    const Index column = i % shape[1];
    const Index number = i / shape[1] * blocks + column / 32;
    std::uint8_t* block = codes.data<std::uint8_t>() + number * 18;
    const Float16 scale(static_cast<float>(1 + number % 7) / 128);
    std::memcpy(block, &scale, 2);
    const Index level = levels.data<Index>()[i];
    block[2 + column % 16] |= static_cast<std::uint8_t>(column % 32 < 16 ? level : 16 * level);
    return static_cast<double>(level - 8) * static_cast<float>(scale);
  });
  return {Matrix(q4, shape[1], codes), values};
}

/// With a scale for each 3 rows and 20 columns.
Packed random_int2(Random& random, const Shape& shape) {
  const Tensor codes =
      host_clone(random.integers({shape[0], (shape[1] + 3) / 4}, {0, 256}), DType::u8);
  const Tensor scales = random.normal({(shape[0] + 2) / 3, (shape[1] + 19) / 20});
  const Tensor values = tabulate(shape, [&](Index i) {
    const Index row = i / shape[1];
    const Index column = i % shape[1];
    const int byte = codes.data<std::uint8_t>()[row * codes.size(1) + column / 4];
    return (byte / (1 << column % 4 * 2) % 4 - 2) *
           double{scales.data<float>()[row / 3 * scales.size(1) + column / 20]};
  });
  return {Matrix(int2, shape[1], codes, {scales, 3, 20}), values};
}

/// A seeded Llama whose blocks have weights in Q4, and its twin with their values as floats.
struct Q4Llama {
  Q4Llama() {
    const WeightSource shapes = WeightSource::shapes();
    spec.weights(shapes);
    TensorMap tensors = random_weights(shapes.statement().schema(), 1);
    Random random(2);
    MatrixMap matrices;
    for (const StatedWeight& weight : shapes.statement().weights) {
      if (weight.role != WeightRole::bulk || weight.shape.dims() != 2) continue;
      const Packed one = random_q4(random, weight.shape);
      matrices[weight.name] = one.matrix;
      tensors[weight.name] = one.values;
    }
    dense = Checkpoint(tensors);
    packed = dense.with_matrices(matrices);
  }

  DecoderSpec spec = llama_spec(Config::parse(R"({"vocab_size": 53, "hidden_size": 72,
      "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 7, "head_dim": 32,
      "num_key_value_heads": 1})",
                                              "config.json"));
  Checkpoint dense{TensorMap{}};
  Checkpoint packed{TensorMap{}};
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a decoder with weights in a format of one's own runs and generates on 5 ranks") {
    const Q4Llama llama;
    REQUIRE(llama.packed.matrices().size() == 14);
    const DecoderInputs prompt{Random(3).integers({2, 9}, {0, 53})};
    Tensor logits;
    Tensor ids;
    cpu::run_threads(1, [&](const World& world) {
      const Decoder model(Mesh(world, MeshShape{}), llama.dense, llama.spec);
      logits = model.forward(prompt);
      ids = generate(model, prompt, {.count = 8});
    });
    on_ranks(5, [&](const World& world) {
      for (const char* shape : {"tp=5", "sp=5", "ring=5"}) {
        INFO(shape);
        const Decoder model(Mesh(world, MeshShape::parse(shape)), llama.packed, llama.spec);
        CHECK(compare(model.forward(prompt), logits, near_float64));
        CHECK(same_bytes(generate(model, prompt, {.count = 8}), ids));
      }
    });
  }

  TEST_CASE("linears in formats of one's own match float64, cut either way") {
    on_ranks(3, [](const World& world) {
      Random random(4);
      const Mesh mesh(world, MeshShape{{"tp", 3}});
      const TokenShare tokens = mesh.tokens(5);
      const Tensor x = random.normal({1, 5, 135});
      for (const Packed& weight : {random_q4(random, {22, 135}), random_int2(random, {22, 135})}) {
        const Linear whole{weight.matrix, random.normal({22})};
        const Tensor want = float64::linear(x, weight.values, whole.bias);
        const RowParallelLinear row(mesh, whole);
        CHECK(compare(all_tokens(mesh, row.forward(x.slice(2, row.inputs()), tokens), tokens), want,
                      near_float64));
        const Range outputs = Range{0, 7}.shifted(Index{7} * world.rank());
        const ColumnParallelLinear<World> column(mesh, {{whole, outputs}});
        CHECK(compare(column.forward_gathered(x)[0], want.slice(2, outputs), near_float64));
      }
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a format of one's own stays packed, and is decoded a tile at a time") {
    constexpr Index size = 4096;
    const cpu::Device device;
    const Matrix weight(q4, size, host_zeros({2 * size, size / 32 * 18}, DType::u8));
    const Linear layer = upload(device, Linear{weight}, DType::f32);
    const Index packed = 2 * size * size / 32 * 18;
    CHECK(device.memory_stats().in_use < packed * 11 / 10);
    CHECK(compare(linear(device, filled({1, size}, 1), layer), filled({1, 2 * size}, 0)));
    CHECK(device.memory_stats().peak_in_use < packed + 2 * size * size * 4 / 4);
  }

  TEST_CASE("a statement sizes and aligns a format of one's own by its row") {
    const Q4Llama llama;
    const WeightSource source = WeightSource::shapes(llama.packed);
    llama.spec.weights(source);
    const auto& weights = source.statement().weights;
    const auto down =
        std::ranges::find(weights, "model.layers.0.mlp.down_proj.weight", &StatedWeight::name);
    REQUIRE(down != weights.end());
    CHECK(down->alignment == 32);
    CHECK(down->format.bytes_per_element() == 18.0 / 32);
  }

  TEST_CASE("a format of one's own runs on the devices that it names, and mistakes are refused") {
    Random random(5);
    const Packed weight = random_q4(random, {3, 40});
    const Packed other = random_int2(random, {3, 40});
    const Tensor x = random.normal({2, 40});
    CHECK(compare(linear(GenericDevice(), x, Linear{other.matrix}),
                  float64::linear(x, other.values), near_float64));
    CHECK_FAILS(InvalidArgument, "Q4 has no decoder for this type of device",
                dequantize(GenericDevice(), weight.matrix));
    CHECK_FAILS(InvalidArgument, "would split one of Q4's blocks of 32",
                slice_inputs(Linear{weight.matrix}, {0, 16}));
    CHECK_FAILS(InvalidArgument, "has shape [3, 36], expected [3, 54]",
                dequantize(cpu::Device(), Matrix(q4, 70, weight.matrix.codes)));
    Linear rounding{weight.matrix};
    rounding.quantize_input();
    CHECK_FAILS(InvalidArgument, "whose weight is Q4 cannot round its input",
                linear(cpu::Device(), x, rounding));
    const TemporaryFolder folder;
    CHECK_FAILS(InvalidArgument, "cannot convert the weights of Checkpoint::with_matrices",
                convert(cpu::Device(), Q4Llama().packed, folder / "out.safetensors", {}));
  }
}

}  // namespace tests
