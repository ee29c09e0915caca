#pragma once

#include "tpkit/layers/attention.hpp"
#include "tpkit/layers/cross_attention.hpp"
#include "tpkit/nccl/run.cuh"

#include "checks/attention.cuh"

// Attention layers on two GPUs. Their projections change nothing, so float64 attention of their
// inputs is the answer.

namespace tpkit::checks {

inline constexpr Index layer_head_dim = 32;
inline constexpr Index layer_width = 3 * layer_head_dim;

inline AttentionWeights identity_weights() {
  const Tensor identity = host_zeros({layer_width, layer_width});
  for (Index i = 0; i < layer_width; ++i) Rows<float>{identity}[i][i] = 1;
  const Linear same{identity};
  return {.q = same, .k = same, .v = same, .out = same, .head_dim = layer_head_dim, .scale = 0.05F};
}

inline void expect_layer(const cuda::Device& device, const Tensor& got, const Tensor& x,
                         const Tensor& context, const AttentionMask& mask) {
  const auto heads = [](const Tensor& rows) { return rows.unflatten(2, {3, layer_head_dim}); };
  const AttentionProblem problem{{},    {}, heads(x), heads(context), heads(context), mask,
                                 0.05F, 1,  0};
  expect_close(values_of(device, got), reference_attention(problem).out, 2 * rounding_of(x.dtype()),
               concat("a layer in ", x.dtype()));
}

inline void expect_cache_round_a_ring(const nccl::Communicator& world, DType dtype) {
  const cuda::Device& device = world.device();
  const Mesh mesh(world, MeshShape{{"ring", world.size()}});
  const Tensor x = random_tensor({2, 140, layer_width}, dtype, 1);
  const AttentionMask mask = mask_of({.queries = 140,
                                      .keys = 140,
                                      .batch = 2,
                                      .causal = true,
                                      .key_mask = true,
                                      .sequence_length = 45,
                                      .window = 20});
  AttentionWeights weights = identity_weights();
  weights.causal = true;
  weights.window = mask.window;
  const Attention layer(mesh, weights, dtype);
  const AttentionInputs inputs{
      {}, upload(device, mask.key_mask), upload(device, mask.sequence_ids)};

  KvCache cache;
  Tensors steps;
  for (const Index count : {17, 19, 1, 1, 1, 9, 2, 77, 1, 1, 11}) {
    const TokenShare tokens = mesh.tokens(count, TokenOrder::zigzag);
    const Tensor step = upload(device, x.slice(1, Range{0, count}.shifted(cache.length())));
    const Tensor out = layer.forward(own_tokens(mesh, step, tokens), tokens, inputs, &cache);
    steps.push_back(all_tokens(mesh, out, tokens));
  }
  expect_layer(device, concatenate(device, steps, 1), x, x, mask);
}

inline void expect_cross_attention(const nccl::Communicator& world, DType dtype) {
  const cuda::Device& device = world.device();
  const Mesh mesh(world, MeshShape{{"tp", world.size()}});
  const Tensor x = random_tensor({2, 7, layer_width}, dtype, 1);
  const Tensor context = random_tensor({2, 11, layer_width}, dtype, 2);
  const AttentionMask mask = mask_of({.queries = 7, .keys = 11, .batch = 2, .key_mask = true});
  const TokenShare tokens = mesh.tokens(7);
  const Tensor out = CrossAttention(mesh, identity_weights(), dtype)
                         .forward(own_tokens(mesh, upload(device, x), tokens), tokens,
                                  upload(device, context), upload(device, mask.key_mask));
  expect_layer(device, all_tokens(mesh, out, tokens), x, context, mask);
}

TPKIT_CHECK(nccl, windowed_caches_and_cross_attention) {
  nccl::run_threads(2, [](const nccl::Communicator& world) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      expect_cache_round_a_ring(world, dtype);
      expect_cross_attention(world, dtype);
    }
  });
}

}  // namespace tpkit::checks
