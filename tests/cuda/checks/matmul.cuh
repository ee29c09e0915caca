#pragma once

#include "checks/harness.cuh"

namespace tpkit::checks {

/// A matrix on the device, and its elements in float64.
struct Known {
  Matrix matrix;
  Values values;
};

/// With `gap` unused elements before each row, or each column if `transposed`, which misaligns it.
inline Known known_dense(const cuda::Device& device, Index rows, Index columns, DType dtype,
                         Index gap, bool transposed = false) {
  const Range used{gap, gap + (transposed ? rows : columns)};
  const Tensor host =
      random_tensor({transposed ? columns : rows, used.stop}, dtype, static_cast<unsigned>(rows));
  const auto view = [&](const Tensor& stored) {
    return stored.slice(1, used).transpose(0, transposed ? 1 : 0);
  };
  return {view(exact_copy(device, host)), to_values<double>(view(host))};
}

inline Known known_fp8(const cuda::Device& device, Index rows, Index columns, Index gap = 0,
                       DType dtype = DType::e4m3, bool transposed = false) {
  Known known = known_dense(device, rows, columns, dtype, gap, transposed);
  for (double& value : known.values) value *= 0.37F;
  const GlobalScale scale{upload(device, GlobalScale::of(0.37F).value)};
  return {Matrix::fp8(known.matrix.codes, scale), known.values};
}

struct Nvfp4Form {
  NibbleOrder order = NibbleOrder::low_first;
  ScaleLayout layout = ScaleLayout::row_major;
  ScaleRule rule = ScaleRule::multiplies;
};

inline constexpr Nvfp4Form nvfp4_forms[] = {
    {},
    {NibbleOrder::high_first, ScaleLayout::tiled},
    {NibbleOrder::low_first, ScaleLayout::tiled, ScaleRule::divides}};

/// Random codes, also in the unused end of the last block.
inline Known known_nvfp4(const cuda::Device& device, Index rows, Index columns, Nvfp4Form form) {
  constexpr double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  constexpr float global = 0.37F;
  const Index blocks = detail::ceil_div(columns, 16);
  std::mt19937 random(static_cast<unsigned>(rows));
  std::vector<std::uint8_t> codes(detail::to_size(rows * blocks * 8));
  Values scales(detail::to_size(rows * blocks));
  for (std::uint8_t& pair : codes) pair = static_cast<std::uint8_t>(random());
  for (double& scale : scales) scale = static_cast<double>(1 + random() % 15) / 8;
  Values values;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const int pair = at(codes, row * blocks * 8 + column / 2);
      const int code =
          (column % 2 == 0) == (form.order == NibbleOrder::low_first) ? pair % 16 : pair / 16;
      const double value =
          (code < 8 ? 1 : -1) * magnitudes[code % 8] * at(scales, row * blocks + column / 16);
      values.push_back(form.rule == ScaleRule::multiplies ? value * global : value / global);
    }
  }
  const Tensor row_major = host_clone(from_values(scales, {rows, blocks}), DType::e4m3);
  return {Nvfp4View{exact_copy(device, from_values(codes, {rows, blocks * 8})),
                    exact_copy(device, form.layout == ScaleLayout::tiled ? tile_scales(row_major)
                                                                         : row_major),
                    {upload(device, GlobalScale::of(global).value), form.rule},
                    columns,
                    form.order,
                    form.layout},
          values};
}

/// With a scale for each block of `block` rows and columns, cut from a matrix at column `first`.
inline Known known_scaled(const cuda::Device& device, Index rows, Index columns, DType dtype,
                          const Shape& block, Index first = 0) {
  const Tensor codes = random_tensor({rows, columns}, DType::e4m3, static_cast<unsigned>(rows), 20);
  Values values = to_values<double>(codes);
  if (dtype == DType::i8) {
    for (double& value : values) value = std::round(value);
  }
  const Tensor stored = host_clone(from_values(values, codes.shape()), dtype);
  const Index across = detail::ceil_div(first + columns, block[1]);
  const Tensor scales =
      random_tensor({detail::ceil_div(rows, block[0]), across}, DType::f32, 3, 0.05);
  for (Index i = 0; i < std::ssize(values); ++i) {
    at(values, i) *=
        scales.data<float>()[i / columns / block[0] * across + (first + i % columns) / block[1]];
  }
  return {Matrix::block_scaled(exact_copy(device, stored),
                               {exact_copy(device, scales), block[0], block[1], first}),
          values};
}

inline void expect_product(const cuda::Device& device, const Known& x, const Known& weight,
                           DType dtype, double accumulation = 0) {
  const Index rows = x.matrix.shape()[0];
  const Index outputs = weight.matrix.shape()[0];
  const Index depth = x.matrix.shape()[1];
  for (const Tensor& bias : {Tensor{}, random_tensor({outputs}, DType::f32, 5)}) {
    Values expected;
    for (Index i = 0; i < rows * outputs; ++i) {
      double sum = bias ? bias.data<float>()[i % outputs] : 0;
      for (Index k = 0; k < depth; ++k)
        sum += at(x.values, i / outputs * depth + k) * at(weight.values, i % outputs * depth + k);
      expected.push_back(sum);
    }
    const Tensor out = exact_empty(device, {rows, outputs}, dtype);
    const MatmulOutput only{out, weight.matrix, exact_copy(device, bias)};
    device.matmul({x.matrix, {&only, 1}});
    expect_close(values_of(device, out), expected, rounding_of(dtype) + accumulation,
                 concat("formats ", x.matrix.format.name, " and ", weight.matrix.format.name, ": ",
                        Shape{rows, depth}, " times ", outputs, " outputs in ", dtype));
  }
}

struct ProductShape {
  Index rows;
  Index outputs;
  Index depth;
};

inline constexpr ProductShape product_shapes[] = {
    {16, 32, 64}, {1, 13, 48}, {131, 9, 21}, {3, 136, 96}, {0, 8, 16}, {4, 0, 16}, {4, 8, 0}};

TPKIT_CHECK(matmul, dense) {
  for (const auto& [rows, outputs, depth] : product_shapes) {
    for (const DType dtype : compute_types) {
      const Index gap = rows % 2;
      const Known x = known_dense(device, rows, depth, dtype, gap);
      const Known weight = known_dense(device, outputs, depth, dtype, 3 * gap);
      expect_product(device, x, weight, dtype);
      if (dtype != DType::f32) expect_product(device, x, weight, DType::f32);
    }
  }
}

TPKIT_CHECK(matmul, packed_weights_are_decoded_by_tile) {
  const cuda::Device tiled({.gpu = device.gpu(), .decode_tile_bytes = 1});
  const Known wide = known_nvfp4(tiled, 1000, 64, {});
  const Known row = known_dense(tiled, 9, 64, DType::f32, 0);
  expect_product(tiled, row, wide, DType::f32);
  const Index beyond_workspace = tiled.memory_stats().peak_in_use - tiled.memory_stats().in_use;
  expect(beyond_workspace < 1000 * 64 * 4 / 4, "decoding took ", beyond_workspace, " bytes");

  for (std::size_t i = 0; i < std::size(product_shapes); ++i) {
    const auto [rows, outputs, depth] = product_shapes[i];
    const DType dtype = compute_types[i % 3];
    const Known x = known_dense(tiled, rows, depth, dtype, 0);
    expect_product(tiled, x, known_fp8(tiled, outputs, depth, rows % 2), dtype);
    for (const Nvfp4Form form : nvfp4_forms)
      expect_product(tiled, x, known_nvfp4(tiled, outputs, depth, form), dtype);
  }
}

/// On the GPU's FP8 and FP4 tensor cores where it has them, and decoded.
TPKIT_CHECK(matmul, both_operands_packed) {
  for (const bool narrow : {true, false}) {
    const cuda::Device gpu({.gpu = device.gpu(), .narrow_products = narrow});
    // Real FP8 tensor cores keep fewer bits of their sums than float32 has.
    const double accumulation = narrow && !simulated ? 1e-3 : 0;
    for (std::size_t i = 0; i < std::size(product_shapes); ++i) {
      const auto [rows, outputs, depth] = product_shapes[i];
      const DType dtype = compute_types[(i + (narrow ? 1 : 0)) % 3];
      expect_product(gpu, known_fp8(gpu, rows, depth), known_fp8(gpu, outputs, depth, rows % 2),
                     dtype, accumulation);
      for (const Nvfp4Form form : nvfp4_forms) {
        expect_product(gpu, known_nvfp4(gpu, rows, depth, {}),
                       known_nvfp4(gpu, outputs, depth, form), dtype);
      }
    }
  }
}

/// More than a warp's worth of columns, and outputs that do not fill the last warp.
TPKIT_CHECK(matmul, few_rows_times_packed_weights) {
  for (const auto& [rows, dtype] :
       {std::pair<Index, DType>(1, DType::bf16), {3, DType::f32}, {8, DType::f16}}) {
    const Index depth = rows == 1 ? 1088 : 96;
    const Known x = known_dense(device, rows, depth, dtype, 0);
    std::vector<Known> weights{known_fp8(device, 19, depth),
                               known_scaled(device, 19, depth, DType::i8, {1, 5000}, 7),
                               known_scaled(device, 19, depth, DType::e4m3, {8, 32}, 48)};
    for (const Nvfp4Form form : nvfp4_forms)
      weights.push_back(known_nvfp4(device, 19, depth, form));
    for (const Known& weight : weights) {
      expect_product(device, x, weight, dtype);
      expect_product(device, x, weight, DType::f32);
    }
  }
}

/// With a dense input, decoding rounds each element of the weight to that input's type.
TPKIT_CHECK(matmul, block_scales) {
  for (std::size_t i = 0; i < std::size(product_shapes); ++i) {
    const auto [rows, outputs, depth] = product_shapes[i];
    const DType dtype = compute_types[i % 3];
    for (const DType codes : {DType::i8, DType::e4m3}) {
      const double accumulation = codes == DType::e4m3 && !simulated ? 1e-3 : 0;
      for (const Shape& block : {Shape{1, 200}, Shape{200, 200}, Shape{8, 16}, Shape{3, 7}}) {
        const Known weight = known_scaled(device, outputs, depth, codes, block, 16);
        expect_product(device, known_dense(device, rows, depth, dtype, 0), weight, dtype,
                       rounding_of(dtype));
        expect_product(device, known_scaled(device, rows, depth, codes, {1, block[1]}, 16), weight,
                       dtype, accumulation);
      }
    }
  }
}

/// Each pairing of types, with each operand stored by row and by column. Any of a shape's three
/// sizes can be a count of tokens: the depth is one in a weight's gradient.
inline void expect_any_layout(const cuda::Device& device, DType x_type, DType weight_type) {
  constexpr ProductShape shapes[] = {{16, 16, 16}, {5, 24, 37}, {19, 131, 3}, {1, 7, 9}, {6, 1, 33},
                                     {3, 8, 1},    {0, 8, 16},  {4, 0, 16},   {4, 8, 0}};
  const auto known = [&](Index rows, Index depth, DType dtype, Index gap, bool transposed) {
    return is_compute_type(dtype) ? known_dense(device, rows, depth, dtype, gap, transposed)
                                  : known_fp8(device, rows, depth, gap, dtype, transposed);
  };
  const bool narrow = !is_compute_type(x_type) && !is_compute_type(weight_type);
  const DType out_types[] = {DType::f32, is_compute_type(x_type) ? x_type : DType::bf16};
  for (const auto& [rows, outputs, depth] : shapes) {
    for (int layout = 0; layout < 4; ++layout) {
      expect_product(device, known(rows, depth, x_type, outputs % 2, layout % 2 == 1),
                     known(outputs, depth, weight_type, rows % 2, layout / 2 == 1),
                     out_types[(layout + depth) % 2], narrow && !simulated ? 1e-3 : 0);
    }
  }
}

TPKIT_CHECK(matmul, transposed_dense) {
  for (const DType dtype : compute_types) expect_any_layout(device, dtype, dtype);
}

TPKIT_CHECK(matmul, transposed_fp8) {
  using enum DType;
  for (const DType x : {e4m3, e5m2}) {
    for (const DType weight : {e4m3, e5m2}) expect_any_layout(device, x, weight);
  }
  expect_any_layout(
      cuda::Device({.gpu = device.gpu(), .narrow_products = false, .decode_tile_bytes = 1}), e5m2,
      e4m3);
}

TPKIT_CHECK(matmul, transposed_mixed_types) {
  using enum DType;
  const cuda::Device tiled({.gpu = device.gpu(), .decode_tile_bytes = 1});
  for (const auto& [x, weight] :
       {std::pair(f32, bf16), {f16, f32}, {bf16, f16}, {f32, e4m3}, {e5m2, f32}, {f16, e5m2}}) {
    expect_any_layout(tiled, x, weight);
  }
  expect_product(tiled, known_dense(tiled, 5, 48, bf16, 0, true), known_nvfp4(tiled, 9, 48, {}),
                 f32);
}

TPKIT_CHECK(matmul, dequantize_and_arrange_scales) {
  const auto expect_decoded = [&](const Known& known) {
    for (const DType dtype : compute_types) {
      const Tensor out = exact_empty(device, known.matrix.shape(), dtype);
      cuda::dequantize(out, known.matrix, device.stream());
      expect_close(values_of(device, out), known.values, rounding_of(dtype),
                   concat("decoded to ", dtype));
    }
  };
  expect_decoded(known_fp8(device, 5, 40));
  expect_decoded(known_fp8(device, 5, 40, 1, DType::e5m2, true));
  expect_decoded(known_nvfp4(device, 5, 21, nvfp4_forms[1]));
  expect_decoded(known_nvfp4(device, 5, 80, nvfp4_forms[2]));

  const auto plain = known_nvfp4(device, 133, 96, {}).matrix.as_nvfp4();
  const auto tiled = known_nvfp4(device, 133, 96, nvfp4_forms[1]).matrix.as_nvfp4();
  for (const auto& [from, to] : {std::pair(plain, tiled), std::pair(tiled, plain)}) {
    const Tensor out = exact_empty(device, to.scales.shape(), DType::e4m3);
    cuda::arrange_scales(out, to.scale_layout, from, device.stream());
    expect_close(values_of(device, out), values_of(device, to.scales), 0, "rearranged scales");
  }
}

TPKIT_CHECK(matmul, refuses_what_it_cannot_multiply) {
  const Tensor x = device.empty({2, 4});
  const Tensor out = device.empty({2, 2});
  expect_throw<InvalidArgument>("[2, 4] by the transpose of [2, 2]",
                                [&] { matmul(device, out, x, out); });
  expect_throw<InvalidArgument>("f32, bf16 or f16, got e4m3",
                                [&] { matmul(device, out, x, device.empty({2, 4}, DType::e4m3)); });
  expect_throw<InvalidArgument>("host memory",
                                [&] { matmul(device, out, x, host_tensor({2, 4})); });
  expect_throw<InvalidArgument>("contiguous rows or columns", [&] {
    matmul(device, out, x, device.empty({2, 4, 2}).select(2, 0));
  });
  expect_throw<InvalidArgument>("output of a product needs contiguous rows",
                                [&] { matmul(device, out.transpose(0, 1), x, x); });
}

}  // namespace tpkit::checks
