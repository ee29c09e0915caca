#pragma once

#include <algorithm>
#include <cstdint>

#include "tpkit/cuda/matmul/packed.cuh"
#include "tpkit/quant/runs.hpp"

// How a thread reads a weight, of any built-in format, straight into registers.
//
// A reader `load`s a `Piece` of so many `columns` of one output's `Row`. It gives the `values` of
// each eight of them, a `step` that multiplies those, and the scale of the `whole` sum. A thread
// reads `per_thread` neighbouring outputs. Unless a reader is `ragged`, rows are whole pieces.

namespace tpkit::cuda::detail {

/// The 16 bytes of a weight's row that a thread reads at once.
using CodeWords = Packet<std::uint32_t, 4>;

/// Where one output's codes and scales start.
template <class ScaleType>
struct WeightRow {
  const CodeWords* words;
  const ScaleType* scales;
};

/// Eight elements from `column` on, with zeros from `columns` on. Unless they are `in_packets`,
/// they may have any stride and alignment.
template <class T>
__device__ __forceinline__ Packet<T, 8> load_eight(const T* row, Index stride, int column,
                                                   int columns, bool in_packets) {
  if (in_packets) return *reinterpret_cast<const Packet<T, 8>*>(row + column);
  Packet<T, 8> eight;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    eight.elements[i] = column + i < columns ? row[(column + i) * stride] : T(0.F);
  return eight;
}

struct Nvfp4Reader {
  static constexpr int columns = 32;
  static constexpr int per_thread = 4;
  static constexpr bool ragged = false;
  using Row = WeightRow<E4M3>;

  struct Piece {
    CodeWords words;
    float steps[2];
  };

  Nvfp4Decoder from;

  explicit Nvfp4Reader(const Matrix& weight)
      : from{Nvfp4Codes(weight), Nvfp4Scales(weight), Scale(weight.global_scale)} {}

  __device__ Row row(Index output) const {
    return {reinterpret_cast<const CodeWords*>(from.codes.bytes[output]),
            from.scales.data + from.scales.index.row_start(output)};
  }
  __device__ Piece load(Row row, int column) const {
    const auto scale = [&](Index block) {
      return row.scales[from.scales.index.in_row(block)] * 0x1p14F;
    };
    return {row.words[column >> 5], {scale(column >> 4), scale((column >> 4) + 1)}};
  }
  __device__ static float step(const Piece& piece, int part) { return piece.steps[part / 2]; }
  __device__ float whole(float sum) const { return from.global.apply(sum); }

  /// A code's bits, at the top of a half's, are its value times 2^-14. Two move at a time.
  __device__ void values(float (&to)[8], const Piece& piece, int part) const {
    const int swap = from.codes.high_first ? 1 : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t top = piece.words.elements[part] << (12 - 4 * (i ^ swap));
      const std::uint32_t halves = (top & 0x80008000U) | (top >> 3 & 0x0e000e00U);
      to[i] = Float16::from_bits(static_cast<std::uint16_t>(halves));
      to[i + 4] = Float16::from_bits(static_cast<std::uint16_t>(halves >> 16));
    }
  }
};

template <class Code>
struct ByteReader {
  static constexpr int columns = 16;
  static constexpr int per_thread = 4;
  static constexpr bool ragged = false;
  using Row = WeightRow<float>;

  struct Piece {
    CodeWords words;
    float step;
  };

  Rows<const Code> rows;
  Scale global;
  // An optional grid of scales, from the tile of column 0 on, for arithmetic in 32 bits.
  Rows<float> scales;
  unsigned tile_rows = 1;
  unsigned tile_columns = 1;
  unsigned first_column = 0;

  explicit ByteReader(const Matrix& weight) : rows(weight.codes), global(weight.global_scale) {
    if (!weight.has_scale_grid()) return;
    const ScaleGrid grid(weight);
    const auto narrow = [](Index size) {
      return static_cast<unsigned>(std::min(size, Index{1} << 28));
    };
    scales = grid.values;
    scales.data += grid.block_of(0);
    tile_rows = narrow(grid.rows);
    tile_columns = narrow(grid.columns);
    first_column = tile_columns - narrow(grid.columns - grid.first_column % grid.columns);
  }

  __device__ Row row(Index output) const {
    return {reinterpret_cast<const CodeWords*>(rows[output]),
            scales[static_cast<unsigned>(output) / tile_rows]};
  }
  __device__ Piece load(Row row, int column) const {
    return {row.words[column >> 4],
            scales.data ? row.scales[(first_column + static_cast<unsigned>(column)) / tile_columns]
                        : 1};
  }
  __device__ static float step(const Piece& piece, int /*part*/) { return piece.step; }
  __device__ float whole(float sum) const { return global.apply(sum); }

  __device__ static void values(float (&to)[8], const Piece& piece, int part) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto bits =
          static_cast<std::uint8_t>(piece.words.elements[2 * part + i / 4] >> i % 4 * 8);
      to[i] = static_cast<float>(bit_cast<Code>(bits));
    }
  }
};

/// For aligned rows of elements.
template <class T>
struct DenseReader {
  static constexpr int columns = 32 / sizeof(T);
  static constexpr int per_thread = 4;
  static constexpr bool ragged = false;
  using Row = const T*;
  using Piece = Packet<T, columns>;

  Rows<const T> rows;

  explicit DenseReader(const Matrix& weight) : rows(weight.codes) {}

  __device__ Row row(Index output) const { return rows[output]; }
  __device__ static Piece load(Row row, int column) {
    return *reinterpret_cast<const Piece*>(row + column);
  }
  __device__ static float step(const Piece& /*piece*/, int /*part*/) { return 1; }
  __device__ static float whole(float sum) { return sum; }

  __device__ static void values(float (&to)[8], const Piece& piece, int part) {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = piece.elements[8 * part + i];
  }
};

/// For elements with any strides. Neighbouring threads read neighbouring outputs, which suits a
/// weight that is stored by column.
template <class T>
struct StridedReader {
  static constexpr int columns = 8;
  static constexpr int per_thread = 1;
  static constexpr bool ragged = true;
  using Row = const T*;
  using Piece = Packet<T, 8>;

  StridedCodes<T> elements;
  int width;

  explicit StridedReader(const Matrix& weight)
      : elements(weight.codes), width(static_cast<int>(weight.columns)) {}

  __device__ Row row(Index output) const { return elements.data + output * elements.row_stride; }
  __device__ Piece load(Row row, int column) const {
    return load_eight(row, elements.column_stride, column, width, false);
  }
  __device__ static float step(const Piece& /*piece*/, int /*part*/) { return 1; }
  __device__ static float whole(float sum) { return sum; }

  __device__ static void values(float (&to)[8], const Piece& piece, int /*part*/) {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = piece.elements[i];
  }
};

/// `StoredBlock` for an interleaved row, by whole words and with no table in memory.
struct InterleavedBlock {
  using Word = std::uint32_t;
  using Real = float;

  const Word* row;
  unsigned start;  // In bytes.

  __device__ InterleavedBlock from_word(unsigned index) const { return {row, start + 4 * index}; }
  __device__ Word word(unsigned offset) const {
    const unsigned over = (start + offset) % 4;
    if (over == 0) return from(offset);
    return from(offset) | from(offset + 4 - over) << (32 - 8 * over);
  }
  __device__ Word byte(unsigned offset) const { return from(offset) & 255U; }
  __device__ Real half(unsigned offset) const {
    return Float16::from_bits(static_cast<std::uint16_t>(from(offset)));
  }
  __device__ static Real real(Word word) { return StoredBlock::real(word); }
  __device__ static Real as_real(Word word) { return StoredBlock::as_real(word); }

  __device__ static Word look_up(const CodeTable& table, Word codes) {
    std::uint64_t low = 0;
    std::uint64_t high = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      low |= std::uint64_t{table.entries[i]} << 8 * i;
      high |= std::uint64_t{table.entries[i + 8]} << 8 * i;
    }
    Word found = 0;
#pragma unroll
    for (unsigned shift = 0; shift < 32; shift += 8) {
      const std::uint64_t eight = (codes >> shift & 8U) == 0 ? low : high;
      found |= (static_cast<Word>(eight >> (codes >> shift & 7U) * 8) & 255U) << shift;
    }
    return found;
  }

  /// The bytes from `offset` to the end of their word.
  __device__ Word from(unsigned offset) const {
    return row[(start + offset) / 4 * interleaved_rows] >> (start + offset) % 4 * 8;
  }
};

/// For all formats with inline scales. Neighbouring threads read neighbouring outputs, whose words
/// are interleaved.
struct RunReader {
  static constexpr int columns = run_columns;
  static constexpr int per_thread = 1;
  static constexpr bool ragged = true;
  using Row = const std::uint32_t*;
  using Piece = tpkit::detail::Run<std::uint32_t, float>;

  Rows<const std::uint8_t> codes;
  Packing packing;
  unsigned block_bytes;
  unsigned runs_in_block;

  explicit RunReader(const Matrix& weight)
      : codes(weight.codes),
        packing(weight.format.packing),
        block_bytes(static_cast<unsigned>(weight.format.block_bytes)),
        runs_in_block(static_cast<unsigned>(weight.format.block_columns / run_columns)) {}

  __device__ Row row(Index output) const {
    return reinterpret_cast<Row>(codes.data + interleaved_start(output, codes.stride));
  }
  __device__ Piece load(Row row, int column) const {
    const auto index = static_cast<unsigned>(column / run_columns);
    const InterleavedBlock block{row, index / runs_in_block * block_bytes};
    Piece run{};
    unpack_as(packing.layout, Unpacker<InterleavedBlock>(run, block, index % runs_in_block));
    if (!packing.has_halves) {
      run.scales[1] = run.scales[0];
      run.minima[1] = run.minima[0];
    }
    return run;
  }
  __device__ static float step(const Piece& /*piece*/, int /*part*/) { return 1; }
  __device__ static float whole(float sum) { return sum; }

  /// A code in the last byte of 2^23 is added to that, which spares a conversion.
  __device__ void values(float (&to)[8], const Piece& run, int part) const {
    const float zero = 0x1p23F + static_cast<float>(packing.zero);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t code = run.codes[2 * part + i / 4] >> i % 4 * 8 & 255U;
      to[i] = run.scales[part / 2] * (bit_cast<float>(code | 0x4b000000U) - zero) -
              run.minima[part / 2];
    }
  }
};

enum class ReaderKind : std::uint8_t { none, dense, strided, runs, nvfp4, int8, fp8 };

/// The reader of `weight`, for inputs of the type `dtype`.
inline ReaderKind reader_of(const Matrix& weight, DType dtype) {
  using enum ReaderKind;
  const Tensor& codes = weight.codes;
  // The kernel counts in 32 bits.
  if (std::max(weight.columns, codes.size(0)) >= Index{1} << 28) return none;
  if (weight.is_dense()) {
    const bool aligned =
        codes.stride(1) == 1 && weight.columns % 16 == 0 && rows_aligned(codes, 32);
    return codes.dtype() != dtype ? none : aligned ? dense : strided;
  }
  if (weight.interleaved) return runs;
  if (!formats::is_built_in(weight.format) || weight.format.has_inline_scales() ||
      codes.stride(1) != 1 || !rows_aligned(codes, 16) || !ScaleGrid(weight).keeps_runs_of(16))
    return none;
  if (weight.format == formats::nvfp4)
    return weight.columns % Nvfp4Reader::columns == 0 ? nvfp4 : none;
  if (weight.columns % 16 != 0) return none;
  return codes.dtype() == DType::i8 ? int8 : codes.dtype() == DType::e4m3 ? fp8 : none;
}

/// Calls `function(T{}, std::type_identity<Reader>{})`. The `kind` is not `none`.
template <class Function>
void dispatch_reader(DType dtype, ReaderKind kind, Function function) {
  dispatch(dtype, [&]<class T>(T type) {
    switch (kind) {
      case ReaderKind::dense: return function(type, std::type_identity<DenseReader<T>>{});
      case ReaderKind::strided: return function(type, std::type_identity<StridedReader<T>>{});
      case ReaderKind::runs: return function(type, std::type_identity<RunReader>{});
      case ReaderKind::nvfp4: return function(type, std::type_identity<Nvfp4Reader>{});
      case ReaderKind::int8: return function(type, std::type_identity<ByteReader<std::int8_t>>{});
      default: return function(type, std::type_identity<ByteReader<E4M3>>{});
    }
  });
}

}  // namespace tpkit::cuda::detail
