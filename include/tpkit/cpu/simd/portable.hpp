#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

// Four lanes in the compiler's own vector types, which any target has.

namespace tpkit::cpu::detail::portable {

inline constexpr Index lanes = 4;
inline constexpr Index tile_rows = 6;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class T>
Floats load_each(const std::byte* from) {
  Floats values{};
  for (Index i = 0; i < lanes; ++i) values[i] = load<T>(from + i * Index{sizeof(T)});
  return values;
}

inline Floats load_bf16(const std::byte* from) { return load_each<BFloat16>(from); }
inline Floats load_f16(const std::byte* from) { return load_each<Float16>(from); }
inline Floats load_e5m2(const std::byte* from) { return load_each<E5M2>(from); }
inline Floats load_e4m3(const std::byte* from, float scale) {
  return load_each<E4M3>(from) * scale;
}

/// `shifts` says where in its 32-bit word each lane's code is.
inline Floats load_e2m1(const std::byte* from, Ints shifts, float step) {
  constexpr float table[16] = {0, .5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -.5F, -1, -1.5F, -2, -3, -4, -6};
  const int word = load<std::uint16_t>(from);
  Floats values{};
  for (Index i = 0; i < lanes; ++i) values[i] = table[word >> shifts[i] & 15];
  return values * step;
}

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::portable
