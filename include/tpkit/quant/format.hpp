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

/// The formats for which tpkit's devices have kernels of their own.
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

/// Whether `format` is one of those above.
constexpr bool is_built_in(const Format& format) {
  return format == dense || format == nvfp4 || format == fp8 || format == fp8_blocks ||
         format == int8 || format == fp8_e5m2;
}

}  // namespace formats
}  // namespace tpkit
