#pragma once

#include "tpkit/core/device.hpp"
#include "tpkit/core/elements.hpp"

namespace tpkit::detail {

/// `x` as a matrix with contiguous rows, its leading dimensions merged. Copies only if it must.
template <Device D>
Tensor as_matrix(const D& device, const Tensor& x) {
  require_on(device, x, "an operation's input");
  require(x.dims() >= 1, "expected a tensor with rows, got a scalar");
  if (x.dims() == 1) return contiguous(device, x).with_batch();
  const bool in_place = x.can_flatten(0, -2) && (x.stride(-1) == 1 || x.size(-1) <= 1);
  return (in_place ? x : contiguous(device, x)).flatten(0, -2);
}

/// The elements of a contiguous `parameter` of `shape` on `device`; null if it is absent.
template <class T = float, Device D>
const T* parameter_data(const D& device, const Tensor& parameter, const Shape& shape,
                        std::string_view name) {
  if (!parameter) return nullptr;
  require_on(device, parameter, name);
  require_shape(parameter, shape, name);
  require(parameter.dtype() == dtype_of<T> && parameter.is_contiguous(), name,
          " must be contiguous ", dtype_of<T>, ", got ", parameter.dtype(), " with strides ",
          parameter.strides());
  return parameter.data<T>();
}

}  // namespace tpkit::detail
