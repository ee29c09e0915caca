#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <vector_types.h>

#include "twins.hpp"

// Runs a kernel on the CPU: one block at a time, one fiber per thread, and each warp alone up to
// its next block barrier. One grid runs at a time.

// NOLINTBEGIN(readability-identifier-naming)
extern uint3 threadIdx;
extern uint3 blockIdx;
// NOLINTEND(readability-identifier-naming)

namespace tpkit::simulator {

struct Grid {
  unsigned blocks;
  unsigned threads;
  std::size_t shared_bytes;
  std::function<void()> kernel;
};

struct GridReport {
  std::string fault;  ///< The first rule that the kernel broke, if any.
  Index bank_conflicts = 0;
  bool used_tensor_cores = false;
};

GridReport run_grid(const Grid& grid);

// What a kernel's threads call.

enum class Instruction : std::uint8_t {
  mma_bf16,
  mma_f16,
  load_matrices,
  load_matrices_transposed,
  shuffle_xor,
  any_lane,
  sync_warp,
};

/// Parks until all lanes are at this instruction on this `line`, and returns this lane's results.
/// For `load_matrices`, register 0 holds the address.
Registers execute(Instruction instruction, const Registers& operands, int line);

void sync_block(int line);
void copy_async(std::uint32_t to, const void* from, bool present);
void wait_for_copies();
void* shared_memory();

/// Not zero, so that a kernel cannot get away with leaving it out.
inline constexpr std::uint32_t shared_address = 1024;

}  // namespace tpkit::simulator
