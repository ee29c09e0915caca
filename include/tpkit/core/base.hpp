#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

/// Marks a function that kernels call, so that it compiles for the host and for CUDA.
#ifdef __CUDACC__
#define TPKIT_HOST_DEVICE __host__ __device__
#else
#define TPKIT_HOST_DEVICE
#endif

namespace tpkit {

/// The signed 64-bit integer of every size, stride and offset.
using Index = std::int64_t;

namespace detail {

TPKIT_HOST_DEVICE constexpr Index ceil_div(Index value, Index divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

TPKIT_HOST_DEVICE constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr std::size_t to_size(Index value) { return static_cast<std::size_t>(value); }

/// Subscripts a standard container with a signed index.
template <class Container>
constexpr decltype(auto) at(Container&& container, Index index) {
  return container[to_size(index)];
}

/// Reads a `T` at any alignment: tensors in a mapped file need not be aligned.
template <class T>
TPKIT_HOST_DEVICE inline T load(const void* address) {
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

/// `std::bit_cast` for kernels, which may not call the standard library.
template <class To, class From>
TPKIT_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

}  // namespace detail
}  // namespace tpkit
