#pragma once

#include "tpkit/layers/block.hpp"
#include "tpkit/nccl/run.cuh"

#include "checks/exact.cuh"

// A norm fused with the quantiser after it must give the codes of the two separate kernels, which
// other checks compare with float64.

namespace tpkit::checks {

/// Host layers that quantise their input in each way that can be fused.
inline std::vector<Linear> quantising_layers(const cuda::Device& device, Index outputs,
                                             Index width) {
  const auto codes = [&](Index columns, DType dtype) {
    return host_clone(random_tensor({outputs, columns}, DType::f32, 1, 3), dtype);
  };
  const auto scaled = [&](DType dtype, Index block) {
    const Shape tiles{outputs, detail::ceil_div(width, block)};
    return Linear{Matrix::block_scaled(codes(width, dtype),
                                       {random_tensor(tiles, DType::f32, 2, 0.1), 1, block})};
  };
  const Matrix nvfp4 =
      detail::download_matrix(device, known_nvfp4(device, outputs, width, nvfp4_forms[1]).matrix);
  std::vector<Linear> layers{
      Linear{nvfp4}, Linear{Matrix::fp8(codes(width, DType::e4m3), GlobalScale::of(0.1F))},
      scaled(DType::i8, width), scaled(DType::i8, width), scaled(DType::e4m3, width / 2)};
  for (Index i = 0; i < 3; ++i) at(layers, i).input.scale = GlobalScale::of(0.02F);
  for (Linear& layer : layers) layer.quantize_input();
  return layers;
}

inline Tensors codes_and_scales(const Matrix& matrix) {
  return {matrix.codes, matrix.scales.values ? matrix.scales.values : matrix.global_scale.value};
}

TPKIT_CHECK(pointwise, a_fused_norm_gives_the_same_codes) {
  const Tensor tags = upload(device, from_values<Index>({1, 0, 1}));
  for (const auto& [width, dtype] :
       {std::pair<Index, DType>(38, DType::f16), {48, DType::f32}, {1104, DType::bf16}}) {
    const Tensor x = exact_copy(device, random_tensor({3, width}, dtype, 1));
    const Tensor table = exact_copy(device, random_tensor({3, 2, width}, DType::f32, 2));
    const NormWeights norm{table.select(0, 2).select(0, 0), {}, 0.1F, NormKind::layer};
    const Modulation modulation{{table.select(0, 0), tags}, {table.select(0, 1), tags}};
    for (const Linear& host : quantising_layers(device, 2, width)) {
      const Linear layer = upload(device, host, dtype);
      const std::optional<Matrix> fused = device.quantize_normed(x, norm, modulation, layer);
      if (!fused) return expect(false, "format ", layer.weight.format.name, " was not fused");
      const Tensors got = codes_and_scales(*fused);
      const Tensors expected = codes_and_scales(detail::product_input(
          device, normalize(device, x, norm, modulation), layer, std::identity{}));
      for (std::size_t i = 0; i < 2; ++i)
        expect_same_bytes(device, got[i], expected[i],
                          concat("fusing format ", fused->format.name, " in ", dtype));
    }
  }
}

TPKIT_CHECK(pointwise, a_block_leaves_its_norms_to_its_linears) {
  nccl::run_threads(1, [](const nccl::Communicator& world) {
    const cuda::Device& gpu = world.device();
    const Mesh mesh(world, Plan());
    const TokenShare tokens = mesh.tokens(5);
    const Tensor x = upload(gpu, random_tensor({2, 5, 32}, DType::bf16, 1));
    const auto by =
        BlockModulation::from_table(upload(gpu, random_tensor({2, 6, 32}, DType::f32, 2)),
                                    upload(gpu, from_values<Index>({1, 0, 1, 1, 0})));
    std::vector<Linear> layers = quantising_layers(gpu, 32, 32);
    layers.push_back(layers[1]);
    // All tokens decide its scale, so it cannot be fused.
    layers.back().input = {.rounding = InputRounding::per_tensor};
    for (const Linear& w : layers) {
      const BlockWeights weights{.attention = {.q = w, .k = w, .v = w, .out = w, .head_dim = 8},
                                 .mlp = {.gate = w, .up = w, .down = w}};
      const TransformerBlock block(mesh, weights, DType::bf16);
      const Tensor mixed =
          block.attention().forward(normalize(gpu, x, {}, by.before_attention), tokens);
      const Tensor half = add(gpu, x, mixed, by.attention_gate);
      const Tensor fed = block.mlp().forward(normalize(gpu, half, {}, by.before_mlp), tokens);
      expect_same_bytes(gpu, block.forward(x, tokens, {}, by), add(gpu, half, fed, by.mlp_gate),
                        "a block");
    }
  });
}

TPKIT_CHECK(pointwise, each_chunk_of_an_mlp_gets_its_own_modulation) {
  nccl::run_threads(1, [](const nccl::Communicator& world) {
    const cuda::Device& gpu = world.device();
    const Mesh mesh(world, Plan());
    const TokenShare tokens = mesh.tokens(4097);
    const Tensor x = upload(gpu, random_tensor({1, 4097, 8}, DType::bf16, 1));
    const TaggedRows shift{upload(gpu, random_tensor({3, 8}, DType::f32, 2)),
                           upload(gpu, Random(1).integers({1, 4097}, {0, 3}))};
    const InputNorm norm{NormWeights{}, Modulation{shift}};
    const Linear w = quantising_layers(gpu, 8, 8)[1];
    const Mlp mlp(mesh, {.up = w, .down = w}, DType::bf16);
    expect_same_bytes(gpu, mlp.forward(x, tokens, &norm),
                      mlp.forward(normalize(gpu, x, {}, norm.modulation), tokens), "an MLP");
  });
}

}  // namespace tpkit::checks
