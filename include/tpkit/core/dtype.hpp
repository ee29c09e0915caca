#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "tpkit/core/error.hpp"
#include "tpkit/core/scalars.hpp"

namespace tpkit {

/// A tensor's element type. `e4m3` and `e5m2` are the two kinds of FP8, and a `boolean` takes a
/// byte.
enum class DType : std::uint8_t {
  f32,
  bf16,
  f16,
  f64,
  e4m3,
  e5m2,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  boolean
};

namespace detail {

// Both lists are in the order of DType.
using ElementTypes = std::tuple<float, BFloat16, Float16, double, E4M3, E5M2, std::int8_t,
                                std::int16_t, std::int32_t, std::int64_t, std::uint8_t,
                                std::uint16_t, std::uint32_t, std::uint64_t, bool>;
inline constexpr std::array<std::string_view, 15> dtype_names{"f32",  "bf16", "f16", "f64", "e4m3",
                                                              "e5m2", "i8",   "i16", "i32", "i64",
                                                              "u8",   "u16",  "u32", "u64", "bool"};

template <class T, std::size_t index = 0>
constexpr DType find_dtype() {
  static_assert(index < dtype_names.size(),
                "use float, double, BFloat16, Float16, E4M3, E5M2, bool or a fixed-width integer");
  if constexpr (std::is_same_v<T, std::tuple_element_t<index, ElementTypes>>) {
    return static_cast<DType>(index);
  } else {
    return find_dtype<T, index + 1>();
  }
}

template <class... Types>
constexpr std::array<Index, sizeof...(Types)> sizes_of(std::type_identity<std::tuple<Types...>>) {
  return {Index{sizeof(Types)}...};
}

inline constexpr auto dtype_sizes = sizes_of(std::type_identity<ElementTypes>{});

}  // namespace detail

/// The `DType` of the C++ element type `T`. It does not compile for a type that has none.
template <class T>
inline constexpr DType dtype_of = detail::find_dtype<std::remove_cv_t<T>>();

/// Bytes per element.
constexpr Index size_of(DType dtype) {
  return detail::dtype_sizes[static_cast<std::size_t>(dtype)];
}

/// Whether `dtype` is a signed or unsigned integer, or boolean.
constexpr bool is_integer(DType dtype) { return dtype >= DType::i8; }

/// Whether layers can hold activations in this type: f32, bf16 or f16.
constexpr bool is_compute_type(DType dtype) { return dtype <= DType::f16; }

/// Prints the type's short name, such as "bf16" or "bool".
inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << detail::dtype_names[static_cast<std::size_t>(dtype)];
}

namespace detail {

template <class... Types, class Function>
void dispatch_among(DType dtype, Function&& function) {
  const bool found = ((dtype == dtype_of<Types> && (function(Types{}), true)) || ...);
  if (!found) fail("expected elements of ", join(std::array{dtype_of<Types>...}), ", got ", dtype);
}

/// Calls `function(T{})` with the C++ type of any `dtype`.
template <class Function>
void dispatch_any(DType dtype, Function&& function) {
  // Making a tuple of so many types would take the compiler long.
  [&]<class... Types>(std::tuple<Types...>*) {
    dispatch_among<Types...>(dtype, function);
  }(static_cast<ElementTypes*>(nullptr));
}

}  // namespace detail

/// Calls `function(T{})` with T being float, BFloat16 or Float16: the step from a tensor's run-time
/// type to a typed kernel. Throws for any other type.
template <class Function>
void dispatch(DType dtype, Function&& function) {
  detail::dispatch_among<float, BFloat16, Float16>(dtype, function);
}

}  // namespace tpkit
