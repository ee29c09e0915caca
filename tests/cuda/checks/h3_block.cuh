#pragma once

#include "tpkit/layers/block.hpp"

#include "checks/harness.cuh"

namespace tpkit::checks {

/// The released model's, by default.
struct H3Sizes {
  Index tokens;
  Index hidden = 5376;
  Index heads = 56;
  Index head_dim = 128;
  Index ffn = 14336;

  double flop() const {
    const Index inner = heads * head_dim;
    return static_cast<double>(2 * tokens * hidden * (4 * inner + 3 * ffn) +
                               4 * tokens * tokens * inner);
  }
};

/// One block of MiniMax-H3, with seeded weights and inputs that are exact in bf16. With `fp8`, its
/// linears round both to that.
template <Communicator Comm>
class H3Block {
 public:
  H3Block(const Mesh<Comm>& mesh, const H3Sizes& sizes, DType dtype = DType::bf16, bool fp8 = false)
      : tokens_(mesh.tokens(sizes.tokens)), block_(mesh, weights(sizes, fp8), dtype) {
    const cuda::Device& device = mesh.device();
    x_ = own_tokens(mesh, upload(device, matrix(sizes.tokens, sizes.hidden, 1), dtype).with_batch(),
                    tokens_);
    const Tensor positions =
        detail::select_rows(random_tensor({sizes.tokens, 3}, DType::f32, 1), tokens_.gathered);
    inputs_.rotation =
        make_rotation(device, positions, rotary_frequencies(sizes.head_dim / 8, 1e4));
    modulation_ = BlockModulation::from_table(
        upload(device, random_tensor({1, 6, sizes.hidden}, DType::f32, 2, 0.5)),
        zeros(device, {x_.size(1)}, DType::i64));
  }

  const TokenShare& tokens() const { return tokens_; }
  Tensor forward() const { return block_.forward(x_, tokens_, inputs_, modulation_); }

 private:
  /// Overlapping windows of one random sequence: drawing 385 million weights would take a while.
  static Tensor matrix(Index rows, Index columns, double spread) {
    const Tensor source =
        random_tensor({rows + columns}, DType::bf16, static_cast<unsigned>(rows), spread);
    return {source.address(), DType::bf16, {rows, columns}, {1, 1}, Memory::host, source.owner()};
  }

  static BlockWeights weights(const H3Sizes& sizes, bool fp8) {
    const auto linear = [fp8](Index outputs, Index inputs) {
      const Tensor weight = matrix(outputs, inputs, 1 / std::sqrt(static_cast<double>(inputs)));
      if (!fp8) return Linear{.weight = weight};
      constexpr float scale = 0x1p-8F;
      std::vector<float> values =
          to_values<float>(Tensor(weight.address(), DType::bf16, {outputs + inputs}, {1}));
      for (float& value : values) value /= scale;
      const Tensor codes = host_clone(from_values(values), DType::e4m3);
      const Tensor windows(codes.address(), DType::e4m3, weight.shape(), {1, 1}, Memory::host,
                           codes.owner());
      Linear layer{.weight = Matrix::fp8(windows, GlobalScale::of(scale))};
      layer.input.scale = GlobalScale::of(0.125F);
      layer.quantize_input();
      return layer;
    };
    const Index inner = sizes.heads * sizes.head_dim;
    const std::vector<LinearPart> qkv =
        unfuse(linear(3 * inner, sizes.hidden), {inner, inner, inner});
    const std::vector<LinearPart> up =
        unfuse(linear(2 * sizes.ffn, sizes.hidden), {sizes.ffn, sizes.ffn});
    const Tensor gain = random_tensor({sizes.head_dim}, DType::f32, 3);
    return {.attention = {.q = qkv[0],
                          .k = qkv[1],
                          .v = qkv[2],
                          .out = linear(sizes.hidden, inner),
                          .head_dim = sizes.head_dim,
                          .q_norm = NormWeights{gain},
                          .k_norm = NormWeights{gain}},
            .mlp = {.gate = up[0], .up = up[1], .down = linear(sizes.hidden, sizes.ffn)}};
  }

  TokenShare tokens_;
  TransformerBlock<Comm> block_;
  Tensor x_;
  AttentionInputs inputs_;
  BlockModulation modulation_;
};

}  // namespace tpkit::checks
