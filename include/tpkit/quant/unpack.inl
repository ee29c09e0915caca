// How each `BlockLayout` becomes `Run`s. It is written once, on 32-bit words, and included for each
// kind of word: a single one in runs.hpp, and a vector with a lane for each row in cpu/simd/.
//
// A `Block` gives the `word`, `byte` or `half` (an f16) at an offset in bytes, and `from_word` is
// its rest. It converts words by `real` and `as_real`, and `look_up` replaces four codes through a
// table.
//
// The blocks of GGUF are little-endian, with these members in order. d is an f16 scale, and m an
// f16 that is added; in the K-quants it is subtracted, and both have a small factor for each part.
//
//   Q8_0    d, 32 signed bytes           Q2_K    16 factors, 2-bit codes, d, m
//   Q4_0    d, nibbles                   Q3_K    third bits, 2-bit codes, 16 factors, d
//   Q4_1    d, m, nibbles                Q4_K    d, m, 8 + 8 factors, nibbles
//   Q5_0    d, fifth bits, nibbles       Q5_K    d, m, 8 + 8 factors, fifth bits, nibbles
//   Q5_1    d, m, fifth bits, nibbles    Q6_K    nibbles, top two bits, 16 factors, d
//   IQ4_NL  d, nibbles                   IQ4_XS  d, 8 factors, nibbles
//   MXFP4   an exponent, nibbles
//
// A block of int4 has an f32 scale and a byte for the zero point of each group, and then nibbles.

/// Fills a `Run` with part number `part` of a block.
template <class Block>
class Unpacker {
 public:
  using Word = typename Block::Word;
  using Real = typename Block::Real;

  TPKIT_HOST_DEVICE Unpacker(Run<Word, Real>& run, const Block& block, unsigned part)
      : run_(run), block_(block), part_(part) {}

  template <BlockLayout layout>
  TPKIT_HOST_DEVICE void unpack() {
    using enum BlockLayout;
    if constexpr (layout == q8_0) signed_bytes(2);
    if constexpr (layout == q4_0) nibbles(2);
    if constexpr (layout == q4_1) nibbles(4);
    if constexpr (layout == q5_0) five_bits(2);
    if constexpr (layout == q5_1) five_bits(4);
    if constexpr (layout == iq4_nl) non_linear(2);
    if constexpr (layout <= iq4_nl) run_.scales[0] = block_.half(0);
    if constexpr (layout == q4_1 || layout == q5_1) run_.minima[0] = -block_.half(2);
    if constexpr (layout == q2_k) two_bit_part();
    if constexpr (layout == q3_k) three_bit_part();
    if constexpr (layout == q4_k || layout == q5_k) four_bit_part<layout == q5_k>();
    if constexpr (layout == q6_k) six_bit_part();
    if constexpr (layout == iq4_xs) non_linear_part();
    if constexpr (layout == mxfp4) small_floats();
    if constexpr (layout >= int4) groups(layout == int4 ? 1 : 2);
  }

 private:
  static constexpr std::uint32_t each_byte = 0x01010101;

  TPKIT_HOST_DEVICE void for_each_word(auto codes) {
    TPKIT_UNROLLED
    for (unsigned i = 0; i < 8; ++i) run_.codes[i] = codes(i);
  }

  TPKIT_HOST_DEVICE void signed_bytes(unsigned offset) {
    for_each_word([&](unsigned i) { return block_.word(offset + 4 * i) ^ 128 * each_byte; });
  }

  /// Each part has 16 bytes, whose low halves are its first 16 columns. `finish(codes, i)` gives
  /// word i.
  TPKIT_HOST_DEVICE void nibbles(unsigned offset, auto finish) {
    const Block own = block_.from_word(4 * part_);
    TPKIT_UNROLLED
    for (unsigned i = 0; i < 4; ++i) {
      const Word both = own.word(offset + 4 * i);
      run_.codes[i] = finish(both & 15 * each_byte, i);
      run_.codes[i + 4] = finish(both >> 4U & 15 * each_byte, i + 4);
    }
  }

  TPKIT_HOST_DEVICE void nibbles(unsigned offset) {
    nibbles(offset, [&](Word codes, unsigned /*i*/) { return codes; });
  }

  /// The product moves each of four neighbouring bits to bit 4 of a byte.
  TPKIT_HOST_DEVICE void five_bits(unsigned offset) {
    const Word fifths = block_.word(offset);
    nibbles(offset + 4, [&](Word codes, unsigned i) {
      return codes | ((fifths >> 4 * i & 15U) * 0x02040810U & 16 * each_byte);
    });
  }

  TPKIT_HOST_DEVICE void through(const CodeTable& table, unsigned offset) {
    nibbles(offset, [&](Word codes, unsigned /*i*/) { return Block::look_up(table, codes); });
  }

  /// The table has IQ4's values plus 128.
  TPKIT_HOST_DEVICE void non_linear(unsigned offset) {
    through({{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}}, offset);
  }

  /// Word i of a K-quant's field of `width` bits. Consecutive parts fill 32 bytes from bit 0 up.
  template <unsigned width>
  TPKIT_HOST_DEVICE Word bits(unsigned offset, unsigned i) const {
    constexpr unsigned parts = 8 / width;
    return block_.from_word(part_ / parts * 8).word(offset + 4 * i) >> part_ % parts * width &
           ((1U << width) - 1) * each_byte;
  }

  TPKIT_HOST_DEVICE void two_bit_part() {
    for_each_word([&](unsigned i) { return bits<2>(16, i); });
    for (unsigned half = 0; half < 2; ++half) {
      const Word factors = block_.byte(2 * part_ + half);
      run_.scales[half] = block_.half(80) * Block::real(factors & 15U);
      run_.minima[half] = block_.half(82) * Block::real(factors >> 4U);
    }
  }

  TPKIT_HOST_DEVICE void three_bit_part() {
    for_each_word([&](unsigned i) { return bits<2>(32, i) | bits<1>(0, i) << 2U; });
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned index = 2 * part_ + half;
      const Word low = block_.byte(96 + index % 8) >> index / 8 * 4 & 15U;
      const Word high = block_.byte(104 + index % 4) >> index / 4 * 2 & 3U;
      run_.scales[half] = block_.half(108) * Block::real((low | high << 4U) - 32U);
    }
  }

  /// The first four parts have a byte for each factor, whose top bits belong to the last four.
  template <bool has_fifth_bits>
  TPKIT_HOST_DEVICE void four_bit_part() {
    for_each_word([&](unsigned i) {
      return has_fifth_bits ? bits<4>(48, i) | bits<1>(16, i) << 4U : bits<4>(16, i);
    });
    Word of_scale = block_.byte(4 + part_ % 4);
    Word of_minimum = block_.byte(8 + part_ % 4);
    if (part_ >= 4) {
      const Word low = block_.byte(8 + part_);
      of_scale = (low & 15U) | (of_scale >> 2U & 48U);
      of_minimum = low >> 4U | (of_minimum >> 2U & 48U);
    }
    run_.scales[0] = block_.half(0) * Block::real(of_scale & 63U);
    run_.minima[0] = block_.half(2) * Block::real(of_minimum & 63U);
  }

  /// Unlike in the other K-quants, the low halves of 64 bytes come before their high halves.
  TPKIT_HOST_DEVICE void six_bit_part() {
    for_each_word([&](unsigned i) {
      const Word both = block_.from_word(part_ / 4 * 16 + part_ % 2 * 8).word(4 * i);
      return (both >> part_ % 4 / 2 * 4 & 15 * each_byte) | bits<2>(128, i) << 4U;
    });
    for (unsigned half = 0; half < 2; ++half) {
      const Word factor = (block_.byte(192 + 2 * part_ + half) ^ 128U) - 128U;
      run_.scales[half] = block_.half(208) * Block::real(factor);
    }
  }

  TPKIT_HOST_DEVICE void non_linear_part() {
    non_linear(8);
    const Word low = block_.word(4) >> 4 * part_ & 15U;
    const Word high = block_.word(0) >> (16 + 2 * part_) & 3U;
    run_.scales[0] = block_.half(0) * Block::real((low | high << 4U) - 32U);
  }

  /// The table has twice each E2M1 value plus 12, so the scale is 2^(exponent - 128).
  TPKIT_HOST_DEVICE void small_floats() {
    through({{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}}, 1);
    const Word exponent = block_.byte(0);
    run_.scales[0] =
        Block::as_real(exponent < 2U ? (exponent + 1U) << 21U : (exponent - 1U) << 23U);
  }

  /// A zero point is at most 16, so the codes move until it is just that.
  TPKIT_HOST_DEVICE void groups(unsigned count) {
    const unsigned last = 5 * (count - 1);
    const Word shifts[] = {(16U - block_.byte(4)) * each_byte,
                           (16U - block_.byte(last + 4)) * each_byte};
    nibbles(5 * count, [&](Word codes, unsigned i) { return codes + shifts[i / 4]; });
    run_.scales[0] = Block::as_real(block_.word(0));
    run_.scales[1] = Block::as_real(block_.word(last));
  }

  Run<Word, Real>& run_;
  const Block& block_;
  unsigned part_;
};
