#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>

TPKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace tpkit::cpu::detail::avx512 {

inline constexpr Index lanes = 16;
inline constexpr Index registers = 32;
inline constexpr Index streamed_tokens = 4;

using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

// The masked intrinsics compile to the same code as the plain ones, about which g++ 12 warns
// falsely.
inline constexpr __mmask16 every_lane = 0xffff;

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline __m256i load_halves(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

inline Floats load_bf16(const std::byte* from) {
  return Floats(Ints(_mm512_maskz_cvtepu16_epi32(every_lane, load_halves(from))) << 16);
}

inline Floats load_f16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(every_lane, load_halves(from));
}

/// As in avx2.hpp.
inline Floats load_e4m3(const std::byte* from, float scale) {
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  const __m256i codes =
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  const Halves halves = (Halves(codes) << 7) & 0xbfff;
  return _mm512_maskz_cvtph_ps(every_lane, __m256i(halves | ((halves + 0x80) & 0x4000))) *
         (256 * scale);
}

inline Floats load_e5m2(const std::byte* from) {
  const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm512_maskz_cvtph_ps(every_lane, _mm256_slli_epi16(_mm256_cvtepu8_epi16(codes), 8));
}

inline Floats load_i8(const std::byte* from) {
  const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(every_lane, codes)), Floats);
}

inline Ints pick_bytes(Ints bytes, Ints places) {
  return Ints(_mm512_shuffle_epi8(__m512i(bytes), __m512i(places)));
}

inline Ints repeat(const ByteTable& table) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&table));
  return Ints(_mm512_maskz_broadcast_i32x4(every_lane, entries));
}

/// One load fills the lanes with the block's two halves in turn, and they stay so; see
/// `e2m1_column`.
inline Floats load_e2m1(const std::byte* block, Index /*part*/, NibbleOrder order, float step) {
  constexpr Floats table{0, .5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -.5F, -1, -1.5F, -2, -3, -4, -6};
  const Ints shifts = Ints{0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28} ^
                      (order == NibbleOrder::high_first ? 4 : 0);
  const auto words = Ints(_mm512_set1_epi64(load<std::int64_t>(block)));
  return _mm512_maskz_permutexvar_ps(every_lane, __m512i(words >> shifts), table * step);
}

// The dot instructions are in assembly, since their intrinsics would need all the code around them
// compiled again for each extension.

inline constexpr bool has_dots = true;

template <Dots dots>
[[gnu::always_inline]] inline Ints add_byte_products(Ints sums, const Ints (&small)[4],
                                                     const Ints (&signs)[4]) {
  if constexpr (dots == Dots::used) {
#pragma GCC unroll 4
    for (Index i = 0; i < 4; ++i)
      asm("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sums) : "v"(small[i]), "v"(signs[i]));
    return sums;
  }
  using Shorts = std::int16_t __attribute__((vector_size(64)));
  Shorts pairs{};
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i)
    pairs += Shorts(_mm512_maddubs_epi16(__m512i(small[i]), __m512i(signs[i])));
  return sums + Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}

/// Adds to each lane of `sums` the products of its two bf16 values in `a` and in `b`.
inline Floats add_pair_products(Floats sums, Ints a, Ints b) {
  asm("vdpbf16ps {%2, %1, %0|%0, %1, %2}" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::avx512
TPKIT_END_TARGET

#endif
