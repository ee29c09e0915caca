#pragma once

#include <cmath>
#include <cstdint>

#include "tpkit/core/scalars.hpp"

// Scalar functions for kernels.

namespace tpkit::detail {

TPKIT_HOST_DEVICE inline float negative_infinity() {
  return bit_cast<float>(float_sign_bit | float_infinity_bits);
}

/// e^x to 2e-7, with no call or branch on the host so that loops over it vectorise.
TPKIT_HOST_DEVICE inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // At +-89 the result is already infinite or zero. NaN is left as it is.
  const auto bits = bit_cast<std::uint32_t>(x);
  const std::uint32_t size = bits & ~float_sign_bit;
  const std::uint32_t limit = bit_cast<std::uint32_t>(x < 0 ? -88.F : 89.F);
  x = bit_cast<float>(
      choose((size > (limit & ~float_sign_bit)) & (size <= float_infinity_bits), limit, bits));

  // x = n ln 2 + r. Adding 1.5 * 2^23 leaves n, with float's exponent bias, in the low bits.
  constexpr float magic = 12582912.F + 127;
  const float shifted = x * 1.44269504F + magic;
  const float n = shifted - magic;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.F / 6 + r * tail)));
  return series * bit_cast<float>(bit_cast<std::uint32_t>(shifted) << 23);
#endif
}

TPKIT_HOST_DEVICE inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/// log(1 + e^x), whose derivative is the sigmoid.
TPKIT_HOST_DEVICE inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/// The standard normal CDF at `z`, to 2e-7.
TPKIT_HOST_DEVICE inline float normal_distribution(float z) {
#ifdef __CUDA_ARCH__
  return normcdff(z);
#else
  // Formula 26.2.17 of Abramowitz and Stegun, which unlike erff vectorises.
  const auto bits = bit_cast<std::uint32_t>(z);
  const float t = 1 / (1 + 0.2316419F * bit_cast<float>(bits & ~float_sign_bit));
  const float series =
      t *
      (0.31938153F + t * (-0.35656378F + t * (1.78147794F + t * (-1.82125598F + t * 1.33027443F))));
  const float tail = 0.39894228F * exponential(-z * z / 2) * series;
  return bit_cast<float>(choose(bits >= float_sign_bit, bit_cast<std::uint32_t>(tail),
                                bit_cast<std::uint32_t>(1 - tail)));
#endif
}

/// sqrt(x) for x >= 0, to 2e-7 unless x is subnormal. sqrtf may set errno, so it does not
/// vectorise.
TPKIT_HOST_DEVICE inline float square_root(float x) {
#ifdef __CUDA_ARCH__
  return sqrtf(x);
#else
  // Newton's method for 1 / sqrt(x), from a first guess that halves the exponent.
  const auto bits = bit_cast<std::uint32_t>(x);
  float inverse = bit_cast<float>(0x5f375a86 - (bits >> 1));
  inverse *= 1.5F - 0.5F * (x * inverse) * inverse;
  inverse *= 1.5F - 0.5F * (x * inverse) * inverse;
  const float root = x * inverse;
  const float refined = root + 0.5F * inverse * (x - root * root);
  return bit_cast<float>(
      choose(bits == float_infinity_bits, bits, bit_cast<std::uint32_t>(refined)));
#endif
}

/// 1 / sqrt(x), but zero for zero: a row of zeros normalises to zeros even with no epsilon.
TPKIT_HOST_DEVICE inline float inverse_root(float x) { return x == 0 ? 0 : 1 / sqrtf(x); }

}  // namespace tpkit::detail
