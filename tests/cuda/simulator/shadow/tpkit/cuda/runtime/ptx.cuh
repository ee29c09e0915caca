#pragma once

#include <cstdint>
#include <type_traits>

#include <cuda_runtime.h>

#include "simulator/control.hpp"
#include "simulator/simt.hpp"

// Stands in front of tpkit's own ptx.cuh on the include path, and makes its kernels host code.

#define __launch_bounds__(...)  // NOLINT(bugprone-reserved-identifier)

/// Preferred to the runtime's overload, which would lose the argument's type.
template <class Kernel>
cudaError_t cudaLaunchKernelEx(  // NOLINT(readability-identifier-naming)
    const cudaLaunchConfig_t* config, void (*entry)(Kernel), const Kernel& kernel) {
  return tpkit::simulator::launch(*config, reinterpret_cast<const void*>(entry), sizeof(Kernel),
                                  [entry, kernel] { entry(kernel); });
}

namespace tpkit::cuda::detail::ptx {

using simulator::copy_async;
using simulator::Instruction;
using simulator::wait_for_copies;
using simulator::twin::exp2;
using simulator::twin::pack;
using tpkit::detail::bit_cast;

template <class T>
T* shared_memory() {
  return static_cast<T*>(simulator::shared_memory());
}

inline std::uint32_t shared_address() { return simulator::shared_address; }

inline void sync_block(int line = __builtin_LINE()) { simulator::sync_block(line); }

inline void sync_warp(int line = __builtin_LINE()) {
  simulator::execute(Instruction::sync_warp, {}, line);
}

inline float shuffle_xor(float value, int mask, int line = __builtin_LINE()) {
  const simulator::Registers operands{
      {0, bit_cast<std::uint32_t>(value), static_cast<std::uint32_t>(mask)}};
  return bit_cast<float>(simulator::execute(Instruction::shuffle_xor, operands, line).r[0]);
}

inline bool any_lane(bool condition, int line = __builtin_LINE()) {
  return simulator::execute(Instruction::any_lane, {{0, condition ? 1U : 0U}}, line).r[0] != 0;
}

inline int arrive(int* counter) { return (*counter)++; }  // One block runs at a time.

template <bool transposed>
void load_matrices(std::uint32_t (&to)[4], std::uint32_t row, int line = __builtin_LINE()) {
  const simulator::Registers results = simulator::execute(
      transposed ? Instruction::load_matrices_transposed : Instruction::load_matrices, {{row}},
      line);
  for (int i = 0; i < 4; ++i) to[i] = results.r[i];
}

template <class T>
void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1,
         int line = __builtin_LINE()) {
  simulator::Registers operands{{0, 0, 0, 0, a[0], a[1], a[2], a[3], b0, b1}};
  for (int i = 0; i < 4; ++i) operands.r[i] = bit_cast<std::uint32_t>(c[i]);
  const simulator::Registers results = simulator::execute(
      std::is_same_v<T, BFloat16> ? Instruction::mma_bf16 : Instruction::mma_f16, operands, line);
  for (int i = 0; i < 4; ++i) c[i] = bit_cast<float>(results.r[i]);
}

}  // namespace tpkit::cuda::detail::ptx
