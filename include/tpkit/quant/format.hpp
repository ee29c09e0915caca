#pragma once

#include <string_view>
#include <typeinfo>

#include "tpkit/quant/nvfp4.hpp"

namespace tpkit {

struct Matrix;

/// Which `BlockScales` the matrices of a format have.
enum class ScaleKind : std::uint8_t {
  none,
  per_block,  ///< One E4M3 scale for each block of codes. They are cut together with the codes.
  grid,       ///< One float for each tile of rows and columns. Each matrix has its own tile size.
};

namespace detail {

/// The order of the scales and codes in a block. unpack.inl describes each.
enum class BlockLayout : std::uint8_t {
  none,
  q8_0,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  iq4_nl,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_xs,
  mxfp4,
  int4,
  int4_halves
};

/// The columns of a `Run`.
inline constexpr Index run_columns = 32;

/// What the `Run`s of a format are like.
struct Packing {
  BlockLayout layout = BlockLayout::none;
  int zero = 0;             ///< The code that stands for 0.
  bool has_minima = false;  ///< If so, `zero` is 0.
  bool has_halves = false;  ///< Whether each half of a run has a scale of its own.
  bool is_wide = false;     ///< Whether a code may be above 31.

  friend constexpr bool operator==(const Packing&, const Packing&) = default;
};

}  // namespace detail

/// How a `Matrix` stores its elements: one row of the table in `formats`, or a row of your own.
/// Checking, cutting, uploading and sizing need nothing but these fields.
struct Format {
  /// Decodes a matrix from `first_row` on into `out`. Returns false if it was not compiled for the
  /// type of `device`. `decoder` makes such a function.
  using Decode = bool (*)(const std::type_info& device_type, const void* device, const Tensor& out,
                          const Matrix& matrix, Index first_row);

  std::string_view name;    ///< For messages.
  DType codes = DType::u8;  ///< The element type of `Matrix::codes`.
  /// How many consecutive elements of a row are stored together. Ranks cut only between blocks.
  Index block_columns = 1;
  Index block_bytes = 1;               ///< The size of one block in `Matrix::codes`.
  ScaleKind scales = ScaleKind::none;  ///< What `Matrix::scales` holds.
  bool has_global_scale = false;       ///< Whether `Matrix::global_scale` is present.
  Decode decode = nullptr;             ///< Required, except in the rows of `formats`.
  detail::Packing packing{};           ///< For tpkit's own formats for which `has_inline_scales`.

  /// Whether it is one of the `formats` whose scales lie inside their blocks: GGUF's, and int4.
  constexpr bool has_inline_scales() const { return packing.layout != detail::BlockLayout::none; }
  /// Whether it has inline scales, and blocks of more than 32 elements.
  constexpr bool has_wide_blocks() const { return has_inline_scales() && block_columns > 32; }
  /// How many blocks hold a row of so many `columns`. The last may be only partly used.
  constexpr Index blocks(Index columns) const { return detail::ceil_div(columns, block_columns); }
  /// How many elements of `Matrix::codes` one block takes.
  constexpr Index codes_per_block() const { return block_bytes / size_of(codes); }
  /// The memory that an element takes, with its share of any `ScaleKind::per_block` scale.
  constexpr double bytes_per_element() const {
    return static_cast<double>(block_bytes + (scales == ScaleKind::per_block ? 1 : 0)) /
           static_cast<double>(block_columns);
  }

  friend constexpr bool operator==(const Format&, const Format&) = default;
};

namespace detail {

constexpr Format packed_as(std::string_view name, Index columns, Index bytes, Packing packing) {
  return {.name = name, .block_columns = columns, .block_bytes = bytes, .packing = packing};
}

}  // namespace detail

/// The formats that every device can multiply by.
namespace formats {

/// Not quantised. Unlike the other formats, it allows any type of element.
inline constexpr Format dense{"dense", DType::f32, 1, 4};
/// E4M3 codes with one scale for the whole matrix.
inline constexpr Format fp8{"FP8", DType::e4m3, 1, 1, ScaleKind::none, true};
/// E5M2 codes with one scale for the whole matrix, as FP8 training casts gradients.
inline constexpr Format fp8_e5m2{"FP8 E5M2", DType::e5m2, 1, 1, ScaleKind::none, true};
/// E4M3 codes with a scale for each row or tile.
inline constexpr Format fp8_blocks{"block-scaled FP8", DType::e4m3, 1, 1, ScaleKind::grid};
/// 8-bit integers with a scale for each row or tile.
inline constexpr Format int8{"int8", DType::i8, 1, 1, ScaleKind::grid};
/// 4-bit E2M1 codes in blocks of 16; see `Nvfp4View`.
inline constexpr Format nvfp4{"NVFP4", DType::u8, nvfp4_block, 8, ScaleKind::per_block, true};

/// GGUF's 8-bit integers, with a scale for each 32.
inline constexpr Format q8_0 = detail::packed_as(
    "Q8_0", 32, 34, {.layout = detail::BlockLayout::q8_0, .zero = 128, .is_wide = true});
/// GGUF's 4-bit integers, with a scale for each 32.
inline constexpr Format q4_0 =
    detail::packed_as("Q4_0", 32, 18, {.layout = detail::BlockLayout::q4_0, .zero = 8});
/// GGUF's 4-bit integers, with a scale and a minimum for each 32.
inline constexpr Format q4_1 =
    detail::packed_as("Q4_1", 32, 20, {.layout = detail::BlockLayout::q4_1, .has_minima = true});
/// GGUF's 5-bit integers, with a scale for each 32.
inline constexpr Format q5_0 =
    detail::packed_as("Q5_0", 32, 22, {.layout = detail::BlockLayout::q5_0, .zero = 16});
/// GGUF's 5-bit integers, with a scale and a minimum for each 32.
inline constexpr Format q5_1 =
    detail::packed_as("Q5_1", 32, 24, {.layout = detail::BlockLayout::q5_1, .has_minima = true});
/// GGUF's 2-bit K-quant.
inline constexpr Format q2_k = detail::packed_as(
    "Q2_K", 256, 84, {.layout = detail::BlockLayout::q2_k, .has_minima = true, .has_halves = true});
/// GGUF's 3-bit K-quant.
inline constexpr Format q3_k = detail::packed_as(
    "Q3_K", 256, 110, {.layout = detail::BlockLayout::q3_k, .zero = 4, .has_halves = true});
/// GGUF's 4-bit K-quant.
inline constexpr Format q4_k =
    detail::packed_as("Q4_K", 256, 144, {.layout = detail::BlockLayout::q4_k, .has_minima = true});
/// GGUF's 5-bit K-quant.
inline constexpr Format q5_k =
    detail::packed_as("Q5_K", 256, 176, {.layout = detail::BlockLayout::q5_k, .has_minima = true});
/// GGUF's 6-bit K-quant.
inline constexpr Format q6_k = detail::packed_as(
    "Q6_K", 256, 210,
    {.layout = detail::BlockLayout::q6_k, .zero = 32, .has_halves = true, .is_wide = true});
/// GGUF's 4-bit codes of unevenly spaced values, with a scale for each 32.
inline constexpr Format iq4_nl = detail::packed_as(
    "IQ4_NL", 32, 18, {.layout = detail::BlockLayout::iq4_nl, .zero = 128, .is_wide = true});
/// The codes of `iq4_nl`, with smaller scales.
inline constexpr Format iq4_xs = detail::packed_as(
    "IQ4_XS", 256, 136, {.layout = detail::BlockLayout::iq4_xs, .zero = 128, .is_wide = true});
/// E2M1 codes with a power of two for each 32, laid out as in GGUF.
inline constexpr Format mxfp4 =
    detail::packed_as("MXFP4", 32, 17, {.layout = detail::BlockLayout::mxfp4, .zero = 12});

/// 4-bit integers with an f32 scale and a zero point for each `group` of 16, 32, 64 or 128. A block
/// is one group, or two of 16.
constexpr Format int4(Index group) {
  using detail::BlockLayout;
  detail::require(group == 16 || group == 32 || group == 64 || group == 128,
                  "int4 has groups of 16, 32, 64 or 128, got ", group);
  if (group > 16)
    return detail::packed_as("int4", group, 5 + group / 2,
                             {.layout = BlockLayout::int4, .zero = 16});
  return detail::packed_as("int4", 32, 26,
                           {.layout = BlockLayout::int4_halves, .zero = 16, .has_halves = true});
}

/// Whether `format` is one of those above.
constexpr bool is_built_in(const Format& format) {
  return format == dense || format.has_inline_scales() || format == nvfp4 || format == fp8 ||
         format == fp8_blocks || format == int8 || format == fp8_e5m2;
}

}  // namespace formats
}  // namespace tpkit
