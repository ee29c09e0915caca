#pragma once

#include <span>

#include "tpkit/core/tensor.hpp"

// Between tensors and spans of host memory. Nothing is copied, and nothing is kept alive.

namespace tpkit {

/// A row-major view of all of `elements`. If they are const, it must not be written to.
template <class T, std::size_t extent>
Tensor borrow(std::span<T, extent> elements, const Shape& shape) {
  detail::require(std::ssize(elements) == shape.count(), "shape ", shape, " needs ", shape.count(),
                  " elements, got ", elements.size());
  return Tensor::borrow(elements.data(), shape);
}

/// The same with one dimension.
template <class T, std::size_t extent>
Tensor borrow(std::span<T, extent> elements) {
  return borrow(elements, {std::ssize(elements)});
}

/// The elements of a contiguous host tensor of `T`s.
template <class T>
std::span<T> as_span(const Tensor& tensor) {
  detail::require(tensor.memory() == Memory::host,
                  "a span cannot view device memory; download the tensor first");
  detail::require(tensor.is_contiguous(), "a span cannot view shape ", tensor.shape(),
                  " with strides ", tensor.strides(), "; make it contiguous first");
  return {tensor.data<T>(), detail::to_size(tensor.count())};
}

}  // namespace tpkit
