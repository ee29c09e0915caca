#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>

TPKIT_BEGIN_TARGET("avx2,fma,f16c")
namespace tpkit::cpu::detail::avx2 {

inline constexpr Index lanes = 8;
inline constexpr Index registers = 16;
/// How many tokens a weight serves between being read and leaving the registers.
inline constexpr Index streamed_tokens = 3;

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline __m128i load_halves(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

inline Floats load_bf16(const std::byte* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from)), 16));
}

inline Floats load_f16(const std::byte* from) { return _mm256_cvtph_ps(load_halves(from)); }

/// Moved into a half's fields, an E4M3 code reads as 1/256 of its value. Adding one to the lowest
/// of those bits carries into the top exponent bit only for NaN.
inline Floats load_e4m3(const std::byte* from, float scale) {
  using Halves = std::uint16_t __attribute__((vector_size(16)));
  const __m128i codes = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<std::int64_t>(from)));
  const Halves halves = (Halves(codes) << 7) & 0xbfff;
  return _mm256_cvtph_ps(__m128i(halves | ((halves + 0x80) & 0x4000))) * (256 * scale);
}

/// E5M2 is the upper byte of a half.
inline Floats load_e5m2(const std::byte* from) {
  const __m128i codes = _mm_cvtsi64_si128(load<std::int64_t>(from));
  return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), codes));
}

inline Floats load_i8(const std::byte* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}

/// Each byte of `places` picks one of the 16 beside it in `bytes`, or zero if it is negative.
inline Ints pick_bytes(Ints bytes, Ints places) {
  return Ints(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places)));
}

/// `table` in every 16 bytes.
inline Ints repeat(const ByteTable& table) {
  return Ints(_mm256_broadcastsi128_si256(load_halves(reinterpret_cast<const std::byte*>(&table))));
}

/// Vector number `part` of an NVFP4 block. Both parts share the work up to the last shuffle, which
/// puts twice a value in the top byte of each lane.
inline Floats load_e2m1(const std::byte* block, Index part, NibbleOrder order, float step) {
  const Ints shifts = Ints{0, 0, 4, 4, 0, 0, 4, 4} ^ (order == NibbleOrder::high_first ? 4 : 0);
  const __m256i codes = _mm256_set1_epi64x(load<std::int64_t>(block));
  const Ints doubled = pick_bytes(repeat(doubled_e2m1(0)),
                                  Ints(_mm256_srlv_epi32(codes, __m256i(shifts))) & 0x0f0f0f0f);
  const Ints places =
      (Ints{0, 8, 1, 9, 2, 10, 3, 11} + 4 * static_cast<int>(part)) << 24 | 0x808080;
  return _mm256_cvtepi32_ps(__m256i(pick_bytes(doubled, places))) * (step * 0x1p-25F);
}

/// Adds to each lane of `sums` the products of its 16 `small` and `signs` bytes. The former are at
/// most 31, so that 16 bits hold the sum of eight products. With `Dots::used` they may be up to
/// 255.
template <Dots>
[[gnu::always_inline]] inline Ints add_byte_products(Ints sums, const Ints (&small)[4],
                                                     const Ints (&signs)[4]) {
  using Shorts = std::int16_t __attribute__((vector_size(32)));
  Shorts pairs{};
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i)
    pairs += Shorts(_mm256_maddubs_epi16(__m256i(small[i]), __m256i(signs[i])));
  return sums + Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}

/// Whether there are kernels for `Dots::used`. Without, the next function is never called.
inline constexpr bool has_dots = false;
Floats add_pair_products(Floats sums, Ints a, Ints b);

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::avx2
TPKIT_END_TARGET

#endif
