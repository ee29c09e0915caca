#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

// Only what every 64-bit Arm processor has, so nothing is detected at run time.

#ifdef __aarch64__
#include <arm_neon.h>

namespace tpkit::cpu::detail::neon {

inline constexpr Index lanes = 4;
inline constexpr Index registers = 32;
inline constexpr Index streamed_tokens = 4;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline uint16x4_t load_halves(const std::byte* from) {
  return vcreate_u16(load<std::uint64_t>(from));
}

inline Floats widen_halves(uint16x4_t halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }

/// Four signed bytes, in 16 bits each.
inline int16x4_t load_bytes(const std::byte* from) {
  return vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(from))));
}

inline Floats load_bf16(const std::byte* from) {
  return Floats(vshll_n_u16(load_halves(from), 16));
}

inline Floats load_f16(const std::byte* from) { return widen_halves(load_halves(from)); }

/// As in avx2.hpp.
inline Floats load_e4m3(const std::byte* from, float scale) {
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  const Halves halves = (Halves(load_bytes(from)) << 7) & 0xbfff;
  return widen_halves(halves | ((halves + 0x80) & 0x4000)) * (256 * scale);
}

inline Floats load_e5m2(const std::byte* from) {
  return widen_halves(vshl_n_u16(vreinterpret_u16_s16(load_bytes(from)), 8));
}

inline Floats load_i8(const std::byte* from) { return vcvtq_f32_s32(vmovl_s16(load_bytes(from))); }

inline Ints pick_bytes(Ints bytes, Ints places) {
  return Ints(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(places)));
}

inline Ints repeat(const ByteTable& table) { return std::bit_cast<Ints>(table); }

/// Each code looks up the upper two bytes of its float, since the lower two are always zero.
inline Floats load_e2m1(const std::byte* block, Index part, NibbleOrder order, float step) {
  constexpr std::uint16_t upper[16] = {0x0000, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040,
                                       0x4080, 0x40c0, 0x8000, 0xbf00, 0xbf80, 0xbfc0,
                                       0xc000, 0xc040, 0xc080, 0xc0c0};
  const Ints shifts = Ints{0, 4, 8, 12} ^ (order == NibbleOrder::high_first ? 4 : 0);
  const Ints codes = (Ints{} + load<std::uint16_t>(block + 2 * part)) >> shifts & 15;
  const uint8x16x2_t table{{uint8x16_t(vld1q_u16(upper)), uint8x16_t(vld1q_u16(upper + 8))}};
  return Floats(vqtbl2q_u8(table, uint8x16_t(codes * 0x02020000 + 0x0100ffff))) * step;
}

/// As in avx2.hpp.
template <Dots>
[[gnu::always_inline]] inline Ints add_byte_products(Ints sums, const Ints (&small)[4],
                                                     const Ints (&signs)[4]) {
  int16x8_t low{};
  int16x8_t high{};
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i) {
    low = vmlal_s8(low, vget_low_s8(int8x16_t(small[i])), vget_low_s8(int8x16_t(signs[i])));
    high = vmlal_high_s8(high, int8x16_t(small[i]), int8x16_t(signs[i]));
  }
  return vpadalq_s16(sums, vpaddq_s16(low, high));
}

inline constexpr bool has_dots = false;
Floats add_pair_products(Floats sums, Ints a, Ints b);

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::neon

#endif
