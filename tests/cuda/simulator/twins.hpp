#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "tpkit/core/scalars.hpp"

// What each instruction of tpkit/cuda/runtime/ptx.cuh does, in plain C++. The simulator executes
// these, a test compares their layouts with CuTe's, and on a GPU they are compared with the
// instructions.

namespace tpkit::simulator {

inline constexpr std::size_t warp_size = 32;

/// A lane's operands, which an instruction replaces with its results from register 0 on.
struct Registers {
  std::uint32_t r[10];
};

using Warp = std::array<Registers, warp_size>;

struct Position {
  std::size_t row;
  std::size_t column;
};

// Where element `i` of a lane's fragment lies in the operands of mma.m16n8k16.

constexpr Position position_in_a(std::size_t lane, std::size_t i) {
  return {lane / 4 + 8 * (i / 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i / 4)};
}

constexpr Position position_in_b(std::size_t lane, std::size_t i) {
  return {2 * (lane % 4) + i % 2 + 8 * (i / 2), lane / 4};
}

constexpr Position position_in_c(std::size_t lane, std::size_t i) {
  return {lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2};
}

/// The 16-bit element `i` of consecutive registers.
constexpr std::uint16_t half_at(const std::uint32_t* registers, std::size_t i) {
  return static_cast<std::uint16_t>(registers[i / 2] >> (i % 2 * 16));
}

namespace twin {

/// Operands: c in registers 0 to 3, a in 4 to 7, b in 8 and 9.
template <class T>
void mma(Warp& warp) {
  float a[16][16];
  float b[16][8];
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t i = 0; i < 8; ++i) {
      const Position at = position_in_a(lane, i);
      a[at.row][at.column] = T::from_bits(half_at(warp[lane].r + 4, i));
    }
    for (std::size_t i = 0; i < 4; ++i) {
      const Position at = position_in_b(lane, i);
      b[at.row][at.column] = T::from_bits(half_at(warp[lane].r + 8, i));
    }
  }
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t i = 0; i < 4; ++i) {
      const Position at = position_in_c(lane, i);
      auto sum = detail::bit_cast<float>(warp[lane].r[i]);
      for (std::size_t k = 0; k < 16; ++k) sum += a[at.row][k] * b[k][at.column];
      warp[lane].r[i] = detail::bit_cast<std::uint32_t>(sum);
    }
  }
}

/// Operands: in registers 4 to 7, the 16 bytes at the lane's address.
template <bool transposed>
void load_matrices(Warp& warp) {
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](std::size_t half) -> std::uint32_t {
        const std::size_t along = 2 * (lane % 4) + half;
        const Position at = transposed ? Position{along, lane / 4} : Position{lane / 4, along};
        return half_at(warp[8 * matrix + at.row].r + 4, at.column);
      };
      warp[lane].r[matrix] = element(0) | element(1) << 16;
    }
  }
}

/// Operands: the value in register 1, the mask in 2.
inline void shuffle_xor(Warp& warp) {
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    warp[lane].r[0] = warp[(lane ^ warp[lane].r[2]) % warp_size].r[1];
  }
}

/// Operand: the condition in register 1.
inline void any_lane(Warp& warp) {
  bool any = false;
  for (const Registers& lane : warp) any = any || lane.r[1] != 0;
  for (Registers& lane : warp) lane.r[0] = any ? 1 : 0;
}

template <class T>
std::uint32_t pack(float low, float high) {
  return std::uint32_t{T(low).bits} | std::uint32_t{T(high).bits} << 16;
}

inline float exp2(float x) { return x < -126 ? 0.0F : std::exp2(x); }

}  // namespace twin
}  // namespace tpkit::simulator
