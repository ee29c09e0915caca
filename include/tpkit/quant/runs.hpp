#pragma once

#include "tpkit/core/scalars.hpp"
#include "tpkit/quant/format.hpp"
#include "tpkit/quant/interleave.hpp"

// The formats that keep their scales inside their blocks all unpack to one form, the `Run`. Devices
// decode or multiply runs, and know no format.

#ifdef __NVCC__
#define TPKIT_UNROLLED
#else
#define TPKIT_UNROLLED _Pragma("GCC unroll 8")
#endif

namespace tpkit::detail {

/// 32 consecutive elements of a row. Each is scale * (code - `Packing::zero`) - minimum. The second
/// scale and minimum are those of the last 16 elements. Only those that a `Packing` has are set.
template <class Word, class Real>
struct Run {
  Word codes[8];  ///< A byte for each element.
  Real scales[2];
  Real minima[2];
};

struct CodeTable {
  std::uint8_t entries[16];
};

#include "tpkit/quant/unpack.inl"

/// One block of one row, for an `Unpacker`.
struct StoredBlock {
  using Word = std::uint32_t;
  using Real = float;

  TPKIT_HOST_DEVICE StoredBlock from_word(unsigned index) const {
    return {row, start + Index{4} * index, word_step};
  }
  TPKIT_HOST_DEVICE Word word(unsigned offset) const {
    if (word_step == 4 || (start + offset) % 4 == 0) return load<Word>(place(offset));
    return byte(offset) | byte(offset + 1) << 8 | byte(offset + 2) << 16 | byte(offset + 3) << 24;
  }
  TPKIT_HOST_DEVICE Word byte(unsigned offset) const { return *place(offset); }
  /// Halves lie at even offsets, so within one word.
  TPKIT_HOST_DEVICE Real half(unsigned offset) const { return load<Float16>(place(offset)); }
  TPKIT_HOST_DEVICE static Real real(Word word) {
    return static_cast<Real>(static_cast<int>(word));
  }
  TPKIT_HOST_DEVICE static Real as_real(Word word) { return bit_cast<Real>(word); }

  TPKIT_HOST_DEVICE static Word look_up(const CodeTable& table, Word codes) {
    Word found = 0;
    for (unsigned shift = 0; shift < 32; shift += 8)
      found |= Word{table.entries[codes >> shift & 15]} << shift;
    return found;
  }

  TPKIT_HOST_DEVICE const std::uint8_t* place(unsigned offset) const {
    return row + ((start + offset) >> 2) * word_step + ((start + offset) & 3);
  }

  const std::uint8_t* row;
  Index start;      // In bytes.
  Index word_step;  // The bytes from one of the row's words to the next.
};

/// What the runs of a `layout` are like.
constexpr Packing packing_of(BlockLayout layout) {
  using namespace formats;
  for (const Format* format : {&q8_0, &q4_0, &q4_1, &q5_0, &q5_1, &iq4_nl, &q2_k, &q3_k, &q4_k,
                               &q5_k, &q6_k, &iq4_xs, &mxfp4}) {
    if (format->packing.layout == layout) return format->packing;
  }
  return int4(layout == BlockLayout::int4 ? 32 : 16).packing;
}

/// The step from a run-time `layout` to the code for it.
template <BlockLayout first = BlockLayout::q8_0>
TPKIT_HOST_DEVICE void unpack_as(BlockLayout layout, auto&& unpacker) {
  if (layout == first) return unpacker.template unpack<first>();
  if constexpr (first < BlockLayout::int4_halves)
    unpack_as<static_cast<BlockLayout>(static_cast<int>(first) + 1)>(layout, unpacker);
}

/// Decodes the rows of a format that has a `Packing`.
struct RunDecoder {
  Packing packing;
  Index block_bytes;
  Index runs_in_block;

  RunDecoder(const Format& format)
      : packing(format.packing),
        block_bytes(format.block_bytes),
        runs_in_block(format.block_columns / run_columns) {}

  /// Writes the 32 `values` of run number `index` of a `row` of codes, which may be `interleaved`.
  /// It is not inlined, so that all its callers share the code of the formats.
  template <class Block = StoredBlock>
  [[gnu::noinline]] TPKIT_HOST_DEVICE void operator()(float* values, const std::uint8_t* row,
                                                      Index index, bool interleaved = false) const {
    Run<typename Block::Word, float> run{};
    const Block block{row, index / runs_in_block * block_bytes,
                      interleaved ? 4 * interleaved_rows : 4};
    unpack_as(packing.layout,
              Unpacker<Block>(run, block, static_cast<unsigned>(index % runs_in_block)));
    const auto* codes = reinterpret_cast<const std::uint8_t*>(run.codes);
    const int zero = packing.zero;
    for (int half = 0; half < 2; ++half, codes += 16, values += 16) {
      const float scale = run.scales[packing.has_halves ? half : 0];
      const float minimum = run.minima[packing.has_halves ? half : 0];
      for (int i = 0; i < 16; ++i)
        values[i] = scale * static_cast<float>(codes[i] - zero) - minimum;
    }
  }
};

}  // namespace tpkit::detail
