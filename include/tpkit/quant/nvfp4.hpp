#pragma once

#include <span>

#include "tpkit/core/host.hpp"
#include "tpkit/partition/ranges.hpp"

// NVFP4: E2M1 codes, two to a byte, with an E4M3 scale per 16 columns and one f32 scale overall.

namespace tpkit {

/// How many consecutive columns of an NVFP4 matrix share a block scale.
inline constexpr Index nvfp4_block = 16;

/// Which half of a byte of NVFP4 codes holds the even column.
enum class NibbleOrder : std::uint8_t { low_first, high_first };

/// How the block scales of an NVFP4 matrix lie in memory.
enum class ScaleLayout : std::uint8_t {
  row_major,  ///< A plain matrix [rows, blocks].
  tiled,      ///< cuBLASLt's: zero-padded to multiples of 128 x 4, in 512-byte tiles of that shape.
};

/// Whether decoding multiplies by a `GlobalScale` or divides by it.
enum class ScaleRule : std::uint8_t { multiplies, divides };

/// The scale of a whole tensor. It is a tensor itself, so that a GPU can compute one and use it
/// without the host waiting.
struct GlobalScale {
  Tensor value{};  ///< One f32, in the same memory as the codes. Absent if there is no scale.
  ScaleRule rule = ScaleRule::multiplies;  ///< How decoding applies `value`.

  /// A scale of that `value`, in host memory.
  static GlobalScale of(float value, ScaleRule rule = ScaleRule::multiplies) {
    return {from_values(std::vector{value}, {}), rule};
  }

  /// Whether there is a scale.
  explicit operator bool() const { return static_cast<bool>(value); }
};

/// An NVFP4 matrix [rows, columns], over memory that it does not copy. To decode an element, apply
/// the global scale to its block's scale, and then multiply its E2M1 code by the result.
struct Nvfp4View {
  Tensor codes;   ///< u8 [rows, 8 * blocks], with contiguous rows.
  Tensor scales;  ///< e4m3, of `nvfp4_scale_shape`; with contiguous rows, and contiguous if tiled.
  GlobalScale global_scale;  ///< Required.
  Index columns = 0;         ///< Without padding, so the last block may be only partly used.
  NibbleOrder nibble_order = NibbleOrder::low_first;  ///< Of `codes`.
  ScaleLayout scale_layout = ScaleLayout::row_major;  ///< Of `scales`.

  /// The matrix's rows: for a weight, its outputs.
  Index rows() const { return codes.size(0); }
  /// How many blocks of 16 columns a row has, a partly used one included.
  Index blocks() const { return detail::ceil_div(columns, nvfp4_block); }
};

/// The shape of the tensor of block scales, in `layout`, for so many `rows` of `blocks` blocks.
constexpr Shape nvfp4_scale_shape(Index rows, Index blocks, ScaleLayout layout) {
  if (layout == ScaleLayout::row_major) return {rows, blocks};
  return {detail::round_up(rows, 128), detail::round_up(blocks, 4)};
}

namespace detail {

/// Finds a block's scale in either layout. Both keep four neighbouring blocks' scales together.
struct ScaleIndex {
  ScaleLayout layout = ScaleLayout::row_major;
  Index stride = 0;  ///< Of the scale tensor's first dimension.

  TPKIT_HOST_DEVICE constexpr Index row_start(Index row) const {
    if (layout == ScaleLayout::row_major) return row * stride;
    return row / 128 * 128 * stride + row % 32 * 16 + row % 128 / 32 * 4;
  }

  TPKIT_HOST_DEVICE constexpr Index in_row(Index block) const {
    return (block >> 2) * (layout == ScaleLayout::tiled ? 512 : 4) + (block & 3);
  }

  TPKIT_HOST_DEVICE constexpr Index operator()(Index row, Index block) const {
    return row_start(row) + in_row(block);
  }
};

TPKIT_HOST_DEVICE inline std::uint8_t nvfp4_code(const std::uint8_t* row, Index column,
                                                 NibbleOrder order) {
  const bool low = (column % 2 == 0) == (order == NibbleOrder::low_first);
  return static_cast<std::uint8_t>(low ? row[column / 2] & 15 : row[column / 2] >> 4);
}

TPKIT_HOST_DEVICE inline float apply_scale(float value, float scale, ScaleRule rule) {
  return rule == ScaleRule::multiplies ? value * scale : value / scale;
}

inline void require_scale(const GlobalScale& scale, std::string_view name) {
  require(scale && scale.value.count() == 1 && scale.value.dtype() == DType::f32, name,
          " must be one f32");
}

/// The scales of `rows` x `blocks` of `from`, as a new host tensor with zeros in its padding.
inline Tensor gather_scales(const Tensor& from, ScaleLayout from_layout,
                            std::span<const Range> rows, Range blocks, ScaleLayout to_layout) {
  require(from.memory() == Memory::host,
          "NVFP4 scales are rearranged in host memory; download them first");
  require(size_of(from.dtype()) == 1, "scales are single bytes, got ", from.dtype());
  Tensor to =
      host_zeros(nvfp4_scale_shape(total_length(rows), blocks.size(), to_layout), from.dtype());
  if (to.empty()) return to;
  const ScaleIndex target{to_layout, to.size(1)};
  const ScaleIndex source{from_layout, from.stride(0)};
  for_each_range(rows, [&](Range range, Range local) {
    for (Index i = 0; i < range.size(); ++i) {
      std::byte* to_row = to.address() + target.row_start(local.start + i);
      const std::byte* from_row = from.address() + source.row_start(range.start + i);
      for (Index block = 0; block < blocks.size(); ++block) {
        to_row[target.in_row(block)] = from_row[source.in_row(blocks.start + block)];
      }
    }
  });
  return to;
}

}  // namespace detail

/// The row-major host `scales` [rows, blocks] as a new host tensor in `ScaleLayout::tiled`.
inline Tensor tile_scales(const Tensor& scales) {
  detail::require_dims(scales, 2, "the scales", "[rows, blocks]");
  return detail::gather_scales(detail::host_contiguous(scales), ScaleLayout::row_major,
                               Ranges{{0, scales.size(0)}}, {0, scales.size(1)},
                               ScaleLayout::tiled);
}

/// The contiguous host scales `tiled` as a new, row-major host tensor [rows, blocks].
inline Tensor untile_scales(const Tensor& tiled, Index rows, Index blocks) {
  detail::require_shape(tiled, nvfp4_scale_shape(rows, blocks, ScaleLayout::tiled),
                        "the tiled scales");
  return detail::gather_scales(tiled.reshape(tiled.shape()), ScaleLayout::tiled, Ranges{{0, rows}},
                               {0, blocks}, ScaleLayout::row_major);
}

}  // namespace tpkit
