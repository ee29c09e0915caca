#pragma once

#include <array>
#include <cstdlib>
#include <ostream>
#include <string_view>

#include "tpkit/cpu/simd/avx2.hpp"
#include "tpkit/cpu/simd/avx512.hpp"
#include "tpkit/cpu/simd/portable.hpp"

namespace tpkit::cpu {

/// The instruction sets that there are kernels for, each including those before it.
enum class Isa : std::uint8_t { portable, avx2, avx512 };

inline std::ostream& operator<<(std::ostream& out, Isa isa) {
  return out << std::array{"portable", "avx2", "avx512"}[static_cast<std::size_t>(isa)];
}

/// The best that this processor runs.
inline Isa best_isa() {
#ifdef __x86_64__
  // Every processor with AVX2 also converts halves.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::portable;
}

namespace detail {

struct DotInstructions {
  bool bf16 = false;
  bool int8 = false;
};

/// Those that this processor has for `isa`. The portable kernels spell them out.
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
  return portable::kernels<Later>;
}

}  // namespace detail
}  // namespace tpkit::cpu
