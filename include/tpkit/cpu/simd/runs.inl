// Unpacks the rows of a weight with inline scales to `Run`s, with a row in each lane. Included once
// per instruction set; see kernels.hpp.
//
// The rows are interleaved as plain words, so the `Unpacker` of one row serves a vector of them.

using RunOfRows = Run<Words, Floats>;

/// The vectors of outputs that are multiplied together.
inline constexpr Index strip_vectors = registers >= 16 ? 2 : 1;
inline constexpr Index strip = strip_vectors * lanes;

/// The vectors from one word of some interleaved rows to the next.
inline constexpr std::size_t word_step = interleaved_rows / lanes;

#include "tpkit/quant/unpack.inl"

/// One block of each of `lanes` interleaved rows, for an `Unpacker`. It starts at byte `start` of
/// its first word.
template <unsigned start>
struct InterleavedBlock {
  using Word = Words;
  using Real = Floats;

  InterleavedBlock from_word(unsigned index) const { return {words + index * word_step}; }

  Word word(unsigned offset) const {
    const unsigned skipped = (start + offset) % 4 * 8;
    return skipped == 0
               ? from(offset)
               : from(offset) | words[((start + offset) / 4 + 1) * word_step] << (32 - skipped);
  }

  Word byte(unsigned offset) const { return from(offset) & 255U; }

  /// Halves lie at even offsets, so within one word.
  Real half(unsigned offset) const {
    using Halves = std::uint16_t __attribute__((vector_size(2 * lanes)));
    const auto halves = __builtin_convertvector(from(offset), Halves);
    return load_f16(reinterpret_cast<const std::byte*>(&halves));
  }

  static Real real(Word word) { return __builtin_convertvector(Ints(word), Real); }
  static Real as_real(Word word) { return Real(word); }
  static Word look_up(const CodeTable& table, Word codes) {
    return Word(pick_bytes(repeat(std::bit_cast<ByteTable>(table)), Ints(codes)));
  }

  Word from(unsigned offset) const {
    return words[(start + offset) / 4 * word_step] >> (start + offset) % 4 * 8;
  }

  const Words* words;
};

/// Asks for a stretch of memory a little at a time. Asked for all at once, it would fill the core's
/// queue of misses and stall the arithmetic.
struct Trickle {
  [[gnu::always_inline]] void ask() {
    for (target += pace; next < target; next += 64) __builtin_prefetch(next);
  }

  const std::byte* next;
  Index pace;  // In bytes.
  const std::byte* target = next;
};

/// Unpacks some runs of a strip of interleaved rows, for `unpack_as`. They are whole blocks. Each
/// goes to `sink.take<layout>(run, vector, fill)`, which calls `fill` with the `RunOfRows` to
/// write.
template <class Sink>
struct InterleavedRuns {
  template <BlockLayout layout>
  [[gnu::noinline, gnu::flatten]] void unpack() const {
    const InterleavedRuns own = *this;  // So that the compiler knows the stores leave it alone.
    Trickle ahead = later;
    constexpr bool has_parts = layout > BlockLayout::iq4_nl && layout != BlockLayout::mxfp4;
    const Index parts = has_parts ? own.format.runs_in_block : 1;
    std::size_t byte = to_size(own.first_byte);
    for (Index run = 0; run < own.count; run += parts, byte += to_size(own.format.block_bytes)) {
      const auto unpack_block = [&]<class Block>(const Block& block) {
        for (Index part = 0; part < parts; ++part) {
          ahead.ask();
#pragma GCC unroll 1
          for (Index j = 0; j < strip_vectors; ++j) {
            const Block of_vector{block.words + j * own.vector_step};
            own.sink.template take<layout>(run + part, j, [&](RunOfRows& out) {
              Unpacker<Block>(out, of_vector, static_cast<unsigned>(part))
                  .template unpack<layout>();
            });
          }
        }
      };
      const Words* first = own.words + byte / 4 * word_step;
      if (byte % 4 == 0) unpack_block(InterleavedBlock<0>{first});
      if (byte % 4 == 2) unpack_block(InterleavedBlock<2>{first});
      if constexpr (layout >= BlockLayout::mxfp4) {  // Only these have blocks of odd sizes.
        if (byte % 4 == 1) unpack_block(InterleavedBlock<1>{first});
        if (byte % 4 == 3) unpack_block(InterleavedBlock<3>{first});
      }
    }
    later = ahead;
  }

  Sink sink;
  const Words* words;
  Index vector_step;
  Index first_byte;
  Index count;
  RunDecoder format;
  Trickle& later;
};

/// Unpacks the `runs` of a strip of a weight's `rows`. A vector past their end repeats the first.
template <class Sink>
void unpack_strip(const Sink& sink, const Operand& weight, Range rows, Range runs, Trickle& later) {
  const RunDecoder& format = weight.runs;
  const auto words_of = [&](Index row) {
    return reinterpret_cast<const Words*>(weight.data + interleaved_start(row, weight.row_bytes));
  };
  const Words* words = words_of(rows.start);
  unpack_as(format.packing.layout,
            InterleavedRuns<Sink>{sink, words,
                                  rows.size() > lanes ? words_of(rows.start + lanes) - words : 0,
                                  runs.start / format.runs_in_block * format.block_bytes,
                                  runs.size(), format, later});
}

/// A sink that keeps the runs, as [run][strip_vectors].
template <class Later>
struct KeepRuns {
  template <BlockLayout>
  void take(Index run, Index vector, auto fill) const {
    fill(runs[run * strip_vectors + vector]);
  }

  RunOfRows* runs;
};
