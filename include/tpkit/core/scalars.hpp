#pragma once

#include <cstdint>

#include "tpkit/core/base.hpp"
#include "tpkit/core/gpu_conversions.hpp"

// Floating-point types narrower than float. They only store: arithmetic happens in float.
// Conversions round to nearest, ties to even, and are free of branches so that loops vectorise. A
// GPU uses its own instructions for them where it has some, which give the same values.

namespace tpkit {
namespace detail {

inline constexpr std::uint32_t float_infinity_bits = 0x7f800000;
inline constexpr std::uint32_t float_sign_bit = 0x80000000;

TPKIT_HOST_DEVICE constexpr std::uint32_t choose(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

/// Drops the low `count` bits, rounding to nearest even.
TPKIT_HOST_DEVICE constexpr std::uint32_t round_off(std::uint32_t bits, std::uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/// A binary float. The codes are bit patterns without the sign: `largest_code` is the largest
/// finite one, and values too large and NaN become `overflow_code` and `nan_code`.
template <class Bits, std::uint32_t exponent_bits, std::uint32_t mantissa_bits,
          std::uint32_t largest_code, std::uint32_t overflow_code, std::uint32_t nan_code>
struct SmallFloat {
  Bits bits;

  SmallFloat() = default;

  TPKIT_HOST_DEVICE explicit SmallFloat(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if (mantissa_bits == 10 || (mantissa_bits == 3 && __CUDA_ARCH__ >= 890)) {
      bits = static_cast<Bits>(mantissa_bits == 10 ? gpu::to_f16(value) : gpu::to_e4m3(value));
      return;
    }
#endif
    const auto all = bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = all & ~float_sign_bit;
    const bool is_nan = magnitude > float_infinity_bits;
    // Adding a number whose last place is one subnormal step makes the hardware do the rounding.
    const std::uint32_t magic = (rebias + 1 + dropped) << 23;
    const std::uint32_t subnormal =
        bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(magic)) - magic;
    const std::uint32_t normal = round_off(magnitude - (rebias << 23), dropped);
    std::uint32_t code = choose(magnitude < (rebias + 1) << 23, subnormal, normal);
    code = choose(code > overflow_code, overflow_code, code) | (all >> 31 << sign_position);
    bits = static_cast<Bits>(choose(is_nan, nan_code, code));
  }

  TPKIT_HOST_DEVICE operator float() const {
    const std::uint32_t code = bits & ((1U << sign_position) - 1);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if (mantissa_bits == 10) return gpu::from_f16(bits);
    if (mantissa_bits == 3) return gpu::from_e4m3(bits);
#endif
    const float step = bit_cast<float>((rebias + 1 - mantissa_bits) << 23);
    const float subnormal = static_cast<float>(static_cast<std::int32_t>(code)) * step;
    const std::uint32_t finite =
        choose(code < 1U << mantissa_bits, bit_cast<std::uint32_t>(subnormal),
               (code << dropped) + (rebias << 23));
    const std::uint32_t special = choose(code == infinity_code, float_infinity_bits, 0x7fc00000);
    const std::uint32_t sign = static_cast<std::uint32_t>(bits) >> sign_position << 31;
    return bit_cast<float>(choose(code > largest_code, special, finite) | sign);
  }

  TPKIT_HOST_DEVICE static SmallFloat from_bits(Bits bits) { return bit_cast<SmallFloat>(bits); }
  TPKIT_HOST_DEVICE static float largest() { return from_bits(static_cast<Bits>(largest_code)); }

 private:
  static constexpr std::uint32_t infinity_code = ((1U << exponent_bits) - 1) << mantissa_bits;
  static constexpr std::uint32_t sign_position = exponent_bits + mantissa_bits;
  static constexpr std::uint32_t dropped = 23 - mantissa_bits;
  /// float's exponent bias minus this format's.
  static constexpr std::uint32_t rebias = 128 - (1U << (exponent_bits - 1));
};

}  // namespace detail

/// bfloat16: the upper 16 bits of a float. It only stores; arithmetic happens in float.
struct BFloat16 {
  std::uint16_t bits;  ///< The sign, 8 bits of exponent and 7 of mantissa.

  BFloat16() = default;

  /// Rounds `value` to nearest, ties to even.
  TPKIT_HOST_DEVICE explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    bits = detail::gpu::to_bf16(value);
#else
    const auto all = detail::bit_cast<std::uint32_t>(value);
    const bool is_nan = (all & ~detail::float_sign_bit) > detail::float_infinity_bits;
    bits = static_cast<std::uint16_t>(detail::choose(is_nan, 0x7fff, detail::round_off(all, 16)));
#endif
  }

  /// The value as a float, which is exact.
  TPKIT_HOST_DEVICE operator float() const {
    return detail::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }

  /// The value whose stored form is `bits`.
  TPKIT_HOST_DEVICE static BFloat16 from_bits(std::uint16_t bits) {
    return detail::bit_cast<BFloat16>(bits);
  }
};

/// IEEE half precision. Overflows to infinity.
using Float16 = detail::SmallFloat<std::uint16_t, 5, 10, 0x7bff, 0x7c00, 0x7fff>;

/// FP8 with 4 bits of exponent and 3 of mantissa: up to 448, with no infinity. Saturates, as CUDA's
/// conversions do.
using E4M3 = detail::SmallFloat<std::uint8_t, 4, 3, 0x7e, 0x7e, 0x7f>;

/// FP8 with 5 bits of exponent and 2 of mantissa: up to 57344. Saturates, as CUDA's conversions do.
using E5M2 = detail::SmallFloat<std::uint8_t, 5, 2, 0x7b, 0x7b, 0x7f>;

/// FP4 in the low four bits: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives. Saturates, and turns
/// NaN into 6, as CUDA's conversions do.
using E2M1 = detail::SmallFloat<std::uint8_t, 2, 1, 7, 7, 7>;

}  // namespace tpkit
