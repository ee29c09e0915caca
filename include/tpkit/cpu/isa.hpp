#pragma once

#include <array>
#include <ostream>
#include <vector>

#include "tpkit/cpu/simd/avx2.hpp"
#include "tpkit/cpu/simd/avx512.hpp"
#include "tpkit/cpu/simd/neon.hpp"
#include "tpkit/cpu/simd/portable.hpp"

namespace tpkit::cpu {

/// The instruction sets that there are kernels for.
enum class Isa : std::uint8_t {
  portable,  ///< The compiler's own vectors, on any processor.
  avx2,      ///< x86-64 with AVX2 and FMA.
  avx512,    ///< x86-64 with AVX-512 F, BW, DQ and VL.
  neon,      ///< Any 64-bit Arm processor.
};

/// Writes the enumerator's name.
inline std::ostream& operator<<(std::ostream& out, Isa isa) {
  return out << std::array{"portable", "avx2", "avx512", "neon"}[static_cast<std::size_t>(isa)];
}

/// The instruction sets that this processor runs, from the slowest to the fastest.
inline std::vector<Isa> usable_isas() {
#ifdef __aarch64__
  return {Isa::portable, Isa::neon};
#endif
#ifdef __x86_64__
  // Every processor with AVX2 also converts halves.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (wide) return {Isa::portable, Isa::avx2, Isa::avx512};
    return {Isa::portable, Isa::avx2};
  }
#endif
  return {Isa::portable};
}

/// The fastest instruction set that this processor runs.
inline Isa best_isa() { return usable_isas().back(); }

namespace detail {

struct DotInstructions {
  bool bf16 = false;
  bool int8 = false;
};

/// The dot instructions that this processor has for `isa`. The portable kernels imitate both.
inline DotInstructions dot_instructions(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512)
    return {__builtin_cpu_supports("avx512bf16") != 0, __builtin_cpu_supports("avx512vnni") != 0};
#endif
  return {isa == Isa::portable, isa == Isa::portable};
}

/// A template, so that a program can compile the kernels once with `extern template`.
template <class Later = void>
const Kernels& kernels_for(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return avx512::kernels<Later>;
  if (isa == Isa::avx2) return avx2::kernels<Later>;
#endif
#ifdef __aarch64__
  if (isa == Isa::neon) return neon::kernels<Later>;
#endif
  return portable::kernels<Later>;
}

}  // namespace detail
}  // namespace tpkit::cpu
