#pragma once

#include <span>

#include "tpkit/core/tensor.hpp"

// Between tensors and spans of host memory. Nothing is copied, and nothing is kept alive.

namespace tpkit {

/// A row-major tensor of `shape` that views all of `elements`, which must outlive it. If the
/// elements are const, the tensor must not be written to.
template <class T, std::size_t extent>
Tensor borrow(std::span<T, extent> elements, const Shape& shape) {
  detail::require(std::ssize(elements) == shape.count(), "shape ", shape, " needs ", shape.count(),
                  " elements, got ", elements.size());
  return Tensor::borrow(elements.data(), shape);
}

/// A tensor of one dimension that views all of `elements`, which must outlive it. If the elements
/// are const, the tensor must not be written to.
template <class T, std::size_t extent>
Tensor borrow(std::span<T, extent> elements) {
  return borrow(elements, {std::ssize(elements)});
}

/// Views the elements of `tensor`, without keeping them alive. Throws unless the tensor is
/// contiguous, on the host and of type `T`.
template <class T>
std::span<T> as_span(const Tensor& tensor) {
  detail::require(tensor.memory() == Memory::host,
                  "a span cannot view device memory; download the tensor first");
  detail::require(tensor.is_contiguous(), "a span cannot view shape ", tensor.shape(),
                  " with strides ", tensor.strides(), "; make it contiguous first");
  return {tensor.data<T>(), detail::to_size(tensor.count())};
}

}  // namespace tpkit
