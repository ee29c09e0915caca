#pragma once

#include <string>
#include <vector>

#include "tpkit/io/layer_scheme.hpp"
#include "tpkit/io/packed_weights.hpp"

// Experts in MXFP4, as gpt-oss is published. A projection has `_blocks` [experts, outputs, blocks,
// 16] with consecutive codes in each byte, `_scales` [experts, outputs, blocks], and a `_bias`. The
// outputs of gate_up_proj belong to the gate and to `up` in turn.

namespace tpkit::detail {

/// Turns such experts of `weights` into linears: experts.N.gate_proj, up_proj and down_proj.
/// `settings` is the quantization_config. Throws a FileError that starts with `file`.
void find_mxfp4_experts(PackedWeights& weights, const Config& settings, const std::string& file);

#if TPKIT_DEFINITIONS

/// `blocks` is [outputs, blocks, 16], and `scales` [outputs, blocks].
inline Matrix mxfp4_matrix(const Tensor& blocks, const Tensor& scales) {
  const auto fill = [blocks, scales](std::uint8_t* bytes, Index row, Index block) {
    bytes[0] =
        load<std::uint8_t>(scales.address() + row * scales.stride(0) + block * scales.stride(1));
    const std::byte* pairs = blocks.address() + row * blocks.stride(0) + block * blocks.stride(1);
    pack_nibbles(bytes + 1,
                 [&](Index i) { return load<std::uint8_t>(pairs + i / 2) >> i % 2 * 4 & 15; });
  };
  return rearranging(formats::mxfp4, {blocks.size(0), run_columns * blocks.size(1)}, blocks, fill);
}

/// `stack` is the name of a projection of all experts, which holds the `parts` in turn.
inline void unstack_mxfp4(PackedWeights& weights, const std::string& stack,
                          const std::vector<const char*>& parts, const std::string& file) {
  const auto take = [&](const char* ending) {
    const auto node = weights.tensors.extract(stack + ending);
    return node ? node.mapped() : Tensor{};
  };
  const Tensor blocks = take("_blocks");
  const Tensor scales = take("_scales");
  const Tensor bias = take("_bias");
  const Index turns = std::ssize(parts);
  if (blocks.dims() != 4 || blocks.empty() || blocks.size(3) != 16 || blocks.size(1) % turns != 0 ||
      blocks.dtype() != DType::u8 || !blocks.is_contiguous())
    fail_in(file, "tensor ", stack, "_blocks is ", blocks.dtype(), ' ', blocks.shape(),
            ", expected u8 [experts, outputs, blocks, 16]");
  const Shape grid{blocks.size(0), blocks.size(1), blocks.size(2)};
  if (scales.shape() != grid || scales.dtype() != DType::u8)
    fail_in(file, "tensor ", stack, "_scales must be u8 ", grid);
  if (bias && bias.shape() != Shape{grid[0], grid[1]})
    fail_in(file, "tensor ", stack, "_bias has shape ", bias.shape(),
            ", which does not fit the blocks of ", grid);
  if (std::ssize(weights.matrices) + turns * grid[0] > most_unstacked)
    fail_in(file, "too large: its experts have more than ", most_unstacked, " weights");

  for (Index expert = 0; expert < grid[0]; ++expert) {
    for (Index turn = 0; turn < turns; ++turn) {
      const auto own = [&](const Tensor& all) {
        return all.select(0, expert).unflatten(0, {grid[1] / turns, turns}).select(1, turn);
      };
      const std::string layer =
          concat(stack.substr(0, stack.rfind('.') + 1), expert, '.', at(parts, turn));
      // Checksums sample a contiguous tensor without copying it.
      const Tensor stored = blocks.select(0, expert)
                                .flatten(1, 2)
                                .unflatten(0, {turns, grid[1] / turns})
                                .select(0, turn);
      weights.add(layer + ".weight", mxfp4_matrix(own(blocks), own(scales)), stored);
      if (bias) weights.tensors[layer + ".bias"] = own(bias);
    }
  }
}

TPKIT_INLINE void find_mxfp4_experts(PackedWeights& weights, const Config& settings,
                                     const std::string& file) {
  if (settings.text("quant_method") != "mxfp4") return;
  require_known_keys(settings, {"quant_method", "modules_to_not_convert", "dequantize"});
  std::vector<std::string> stacks;
  for (const auto& [name, tensor] : weights.tensors) {
    if (name.ends_with(".gate_up_proj_blocks") || name.ends_with(".down_proj_blocks"))
      stacks.push_back(name.substr(0, name.rfind('_')));
  }
  for (const std::string& stack : stacks) {
    unstack_mxfp4(weights, stack,
                  stack.ends_with("down_proj") ? std::vector{"down_proj"}
                                               : std::vector{"gate_proj", "up_proj"},
                  file);
  }
}

#endif

}  // namespace tpkit::detail
