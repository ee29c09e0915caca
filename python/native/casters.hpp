#pragma once

#include <array>
#include <memory>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/detail/nb_list.h>

#include "tpkit/core/tensor.hpp"
#include "tpkit/dlpack/codes.hpp"
#include "tpkit/partition/segments.hpp"

// How tpkit's values cross to Python. Lists, shapes, ranges and segments become tuples, which can
// be hashed. A host tensor becomes a DLPack capsule, and is not copied.

namespace nanobind::detail {

template <class T>
struct type_caster<std::vector<T>> : list_caster<std::vector<T>, T> {
  static handle from_cpp(const std::vector<T>& items, rv_policy policy, cleanup_list* cleanup) {
    const object list = steal(list_caster<std::vector<T>, T>::from_cpp(items, policy, cleanup));
    return list.is_valid() ? PyList_AsTuple(list.ptr()) : nullptr;
  }
};

/// A caster for a struct that is `count` indices.
template <class Struct, std::size_t count>
struct IndicesCaster {
  using Indices = std::array<tpkit::Index, count>;
  NB_TYPE_CASTER(Struct, const_name("tuple[int, ...]"))

  bool from_python(handle source, auto flags, cleanup_list* cleanup) noexcept {
    make_caster<Indices> indices;
    if (!indices.from_python(source, flags, cleanup)) return false;
    value = std::bit_cast<Struct>(indices.value);
    return true;
  }

  static handle from_cpp(Struct item, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    const auto as_tuple = [](auto... indices) { return nanobind::make_tuple(indices...); };
    return std::apply(as_tuple, std::bit_cast<Indices>(item)).release();
  }
};

template <>
struct type_caster<tpkit::Range> : IndicesCaster<tpkit::Range, 2> {};
template <>
struct type_caster<tpkit::Segment> : IndicesCaster<tpkit::Segment, 3> {};

}  // namespace nanobind::detail

namespace tpkit::python {

namespace nb = nanobind;

using Sizes = std::vector<Index>;
using Capsule = nb::ndarray<nb::ro, nb::device::cpu>;

inline Shape shape_of(const Sizes& sizes) {
  Shape shape;
  for (const Index size : sizes) shape.push_back(size);
  return shape;
}

inline Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

/// A view of the capsule's memory, which it keeps alive. Absent if Python passed None.
inline Tensor tensor_of(const Capsule& capsule) {
  if (!capsule.is_valid()) return {};
  Shape shape;
  Strides strides;
  for (std::size_t dim = 0; dim < capsule.ndim(); ++dim) {
    shape.push_back(capsule.shape_ptr()[dim]);
    strides.push_back(capsule.stride(dim));
  }
  const auto [code, bits, lanes] = capsule.dtype();
  return {const_cast<void*>(capsule.data()),
          dlpack::detail::dtype_from(code, bits, lanes),
          shape,
          strides,
          Memory::host,
          std::make_shared<const Capsule>(capsule)};
}

/// A DLPack capsule that shares the memory of `tensor`, or None if it is absent.
inline nb::object capsule_of(const Tensor& tensor) {
  if (!tensor) return nb::none();
  std::array<std::size_t, max_dims> sizes{};
  std::ranges::copy(tensor.shape(), sizes.begin());
  const nb::capsule owner(new Tensor(tensor),
                          [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const nb::dlpack::dtype type{dlpack::detail::code_of(tensor.dtype()),
                               static_cast<std::uint8_t>(8 * size_of(tensor.dtype())), 1};
  return nb::ndarray<>(tensor.address(), detail::to_size(tensor.dims()), sizes.data(), owner,
                       tensor.strides().begin(), type, nb::device::cpu::value)
      .cast();
}

}  // namespace tpkit::python
