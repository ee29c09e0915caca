#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>

TPKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace tpkit::cpu::detail::avx512 {

inline constexpr Index lanes = 16;
inline constexpr Index tile_rows = 12;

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

/// `shifts` says where in its 32-bit word each lane's code is.
inline Floats load_e2m1(const std::byte* from, Ints shifts, float step) {
  constexpr Floats table{0, .5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -.5F, -1, -1.5F, -2, -3, -4, -6};
  const __m512i words = _mm512_mask_blend_epi32(0xff00, _mm512_set1_epi32(load<int>(from)),
                                                _mm512_set1_epi32(load<int>(from + 4)));
  return _mm512_maskz_permutexvar_ps(every_lane, __m512i(Ints(words) >> shifts), table * step);
}

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::avx512
TPKIT_END_TARGET

#endif
