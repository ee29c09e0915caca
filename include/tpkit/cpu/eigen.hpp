#pragma once

#include <type_traits>

#include <Eigen/Core>

#include "tpkit/core/tensor.hpp"
#include "tpkit/cpu/settings.hpp"

// Between tensors and Eigen's matrices. Nothing is copied, and nothing is kept alive. No other
// header includes this one, since Eigen is slow to compile.

namespace tpkit::cpu {

/// A map of any strides, which is read-only if `T` is const.
template <class T, class Plain = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic,
                                               Eigen::Dynamic, Eigen::RowMajor>>
using EigenMap = Eigen::Map<std::conditional_t<std::is_const_v<T>, const Plain, Plain>,
                            Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

/// A view [rows, columns] of a matrix, array, map or block in either storage order. If `dense` is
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

/// Eigen's product, as a `LibraryProduct` for `Options::library`. Under OpenMP define
/// EIGEN_DONT_PARALLELIZE: ranks already fill the cores.
template <class Float = float>  // A template, so that only its users pay to compile the product.
void eigen_product(const Tensor& out, const Tensor& x, const Tensor& weight) {
  using RowMajor = Eigen::Matrix<Float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Strided = Eigen::Map<const RowMajor, Eigen::Unaligned, Eigen::OuterStride<>>;
  // Turning an operand costs little beside compiling the product four times.
  const auto rows_of = [](const Tensor& matrix, RowMajor& turned) {
    if (matrix.stride(1) == 1)
      return Strided(matrix.data<Float>(), matrix.size(0), matrix.size(1), matrix.stride(0));
    turned = as_eigen<const Float>(matrix);
    return Strided(turned.data(), turned.rows(), turned.cols(), turned.cols());
  };
  RowMajor turned[2];
  Eigen::Map<RowMajor>(out.data<Float>(), out.size(0), out.size(1)).noalias() =
      rows_of(x, turned[0]) * rows_of(weight, turned[1]).transpose();
}

}  // namespace tpkit::cpu
