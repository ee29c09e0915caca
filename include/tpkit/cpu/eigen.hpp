#pragma once

#include <type_traits>

#include <Eigen/Core>

#include "tpkit/core/tensor.hpp"

// Between tensors and Eigen's matrices. Nothing is copied, and nothing is kept alive. tpkit.hpp
// leaves this header out, since Eigen is slow to compile.

namespace tpkit::cpu {

/// A map of any strides, which is read-only if `T` is const.
template <class T, class Plain = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic,
                                               Eigen::Dynamic, Eigen::RowMajor>>
using EigenMap = Eigen::Map<std::conditional_t<std::is_const_v<T>, const Plain, Plain>,
                            Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

/// A view [rows, columns] of a matrix, array, map or block in either storage order. If that is
/// const, the view must not be written to.
template <class Dense>
  requires((int{Dense::Flags} & Eigen::DirectAccessBit) != 0)
Tensor borrow(const Eigen::DenseBase<Dense>& dense) {
  using T = typename Dense::Scalar;
  const Dense& matrix = dense.derived();
  const Strides strides{matrix.rowStride(), matrix.colStride()};
  tpkit::detail::require(strides[0] >= 0 && strides[1] >= 0,
                         "a tensor cannot have the negative strides ", strides);
  return {const_cast<T*>(matrix.data()), dtype_of<T>, {matrix.rows(), matrix.cols()}, strides};
}

/// A temporary matrix would be gone before its view is used.
template <class Plain>
Tensor borrow(Eigen::PlainObjectBase<Plain>&& temporary) = delete;

/// A host tensor [rows, columns] of `T`s, or [rows] as one column.
template <class T>
EigenMap<T> as_eigen(const Tensor& tensor) {
  const Tensor matrix = tensor.dims() == 1 ? tensor.unflatten(0, {tensor.size(0), 1}) : tensor;
  tpkit::detail::require_dims(matrix, 2, "a tensor to view with Eigen",
                              "[rows, columns] or [rows]");
  tpkit::detail::require(matrix.memory() == Memory::host,
                         "Eigen cannot view device memory; download the tensor first");
  return {matrix.data<T>(), matrix.size(0), matrix.size(1), {matrix.stride(0), matrix.stride(1)}};
}

}  // namespace tpkit::cpu
