#pragma once

#include <cstdint>

// The instructions of NVIDIA's GPUs for the types of scalars.hpp.

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
namespace tpkit::detail::gpu {

__device__ inline std::uint16_t to_bf16(float value) {
  std::uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline std::uint16_t to_f16(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline float from_f16(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// From compute capability 8.9 on.
__device__ inline std::uint16_t to_e4m3([[maybe_unused]] float value) {
  std::uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(value));
#endif
  return pair;
}

__device__ inline float from_e4m3(std::uint16_t bits) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
  return from_f16(static_cast<std::uint16_t>(halves));
#else
  // Read as an f16, these bits are the value divided by 256.
  const int magnitude = bits & 0x7f;
  const int half = magnitude == 0x7f ? 0x7fff : (bits & 0x80) << 8 | magnitude << 7;
  return from_f16(static_cast<std::uint16_t>(half)) * 256;
#endif
}

}  // namespace tpkit::detail::gpu
#endif
