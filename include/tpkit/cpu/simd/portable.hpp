#pragma once

#include "tpkit/cpu/simd/kernels.hpp"

// Four lanes in the compiler's own vector types, which any target has.

namespace tpkit::cpu::detail::portable {

inline constexpr Index lanes = 4;
inline constexpr Index registers = 8;  // Few, which keeps the kernels small.
inline constexpr Index streamed_tokens = 1;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class T>
[[gnu::noinline]] Floats load_each(const std::byte* from) {
  Floats values{};
  for (Index i = 0; i < lanes; ++i) values[i] = load<T>(from + i * Index{sizeof(T)});
  return values;
}

inline Floats load_bf16(const std::byte* from) {
  using Halves = std::uint16_t __attribute__((vector_size(8)));
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return Floats(__builtin_convertvector(halves, Ints) << 16);
}

inline Floats load_f16(const std::byte* from) { return load_each<Float16>(from); }
inline Floats load_i8(const std::byte* from) { return load_each<std::int8_t>(from); }
inline Floats load_e5m2(const std::byte* from) { return load_each<E5M2>(from); }
inline Floats load_e4m3(const std::byte* from, float scale) {
  return load_each<E4M3>(from) * scale;
}

using Bytes = std::int8_t __attribute__((vector_size(16)));

[[gnu::noinline]] inline Ints pick_bytes(Ints bytes, Ints places) {
  auto picked = Bytes(places);
  for (Index i = 0; i < 4 * lanes; ++i)
    picked[i] = picked[i] < 0 ? std::int8_t{0} : Bytes(bytes)[picked[i]];
  return Ints(picked);
}

inline Ints repeat(const ByteTable& table) { return std::bit_cast<Ints>(table); }

[[gnu::noinline]] inline Floats load_e2m1(const std::byte* block, Index part, NibbleOrder order,
                                          float step) {
  constexpr float table[16] = {0, .5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -.5F, -1, -1.5F, -2, -3, -4, -6};
  const auto* codes = reinterpret_cast<const std::uint8_t*>(block);
  Floats values{};
  for (Index i = 0; i < lanes; ++i) values[i] = table[nvfp4_code(codes, part * lanes + i, order)];
  return values * step;
}

template <Dots>
[[gnu::noinline]] Ints add_byte_products(Ints sums, const Ints (&small)[4],
                                         const Ints (&signs)[4]) {
  for (Index i = 0; i < 4; ++i) {
    for (Index byte = 0; byte < 4 * lanes; ++byte)
      sums[byte / 4] += static_cast<std::uint8_t>(Bytes(small[i])[byte]) * Bytes(signs[i])[byte];
  }
  return sums;
}

// With this the kernels for bf16 pairs run, and are tested, on any processor.
inline constexpr bool has_dots = true;

inline Floats add_pair_products(Floats sums, Ints a, Ints b) {
  sums += Floats(a & ~0xffff) * Floats(b & ~0xffff);
  return sums + Floats(a << 16) * Floats(b << 16);
}

#include "tpkit/cpu/simd/all.inl"

}  // namespace tpkit::cpu::detail::portable
