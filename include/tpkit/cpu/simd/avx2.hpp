#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>

TPKIT_BEGIN_TARGET("avx2,fma,f16c")
namespace tpkit::cpu::detail::avx2 {

inline constexpr Index lanes = 8;
inline constexpr Index tile_rows = 6;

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

/// `shifts` says where in its 32-bit word each lane's code is.
inline Floats load_e2m1(const std::byte* from, Ints shifts, float step) {
  const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(load<int>(from)), __m256i(shifts));
  const Floats magnitudes =
      _mm256_permutevar8x32_ps(Floats{0, .5F, 1, 1.5F, 2, 3, 4, 6} * step, codes);
  const Floats signs =
      _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)), splat(-0.F));
  return _mm256_xor_ps(magnitudes, signs);
}

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::avx2
TPKIT_END_TARGET

#endif
