#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <ostream>

#include "tpkit/core/base.hpp"
#include "tpkit/core/error.hpp"

namespace tpkit {

/// The most dimensions that a shape or a tensor can have.
inline constexpr int max_dims = 8;

/// The size of each dimension of a tensor, outermost first. Wherever a member takes a `dim`, a
/// negative one counts from the end. A default-constructed shape has no dimensions and one element.
class Shape {
 public:
  constexpr Shape() = default;
  /// Takes the sizes outermost first. Throws if there are more than `max_dims`.
  constexpr Shape(std::initializer_list<Index> sizes) {
    for (const Index size : sizes) push_back(size);
  }

  /// The number of dimensions.
  constexpr int dims() const { return dims_; }
  /// Points to the outermost size, for iteration.
  constexpr const Index* begin() const { return sizes_.data(); }
  /// Points past the innermost size.
  constexpr const Index* end() const { return begin() + dims_; }
  /// The size of dimension `dim`. Throws if there is no such dimension.
  constexpr Index operator[](int dim) const { return detail::at(sizes_, resolve(dim)); }
  /// The size of dimension `dim`, to be changed. Throws if there is no such dimension.
  constexpr Index& operator[](int dim) { return detail::at(sizes_, resolve(dim)); }

  /// `dim` as a non-negative number. Throws if there is no such dimension.
  constexpr int resolve(int dim) const {
    detail::require(-dims_ <= dim && dim < dims_, "shape ", *this, " has no dimension ", dim);
    return dim < 0 ? dim + dims_ : dim;
  }

  /// The number of elements. Throws if a size is negative or the product overflows.
  constexpr Index count() const {
    Index product = 1;
    for (const Index size : *this) {
      detail::require(size >= 0, "shape ", *this, " has a negative size");
      detail::require(!__builtin_mul_overflow(product, size, &product), "shape ", *this,
                      " overflows 64 bits");
    }
    return product;
  }

  /// Adds an innermost dimension of `size`. Throws if there are `max_dims` already.
  constexpr void push_back(Index size) {
    detail::require(dims_ < max_dims, "a tensor has at most ", max_dims, " dimensions");
    detail::at(sizes_, dims_++) = size;
  }

  /// A copy in which dimension `dim` has `size`.
  constexpr Shape with(int dim, Index size) const {
    Shape changed = *this;
    changed[dim] = size;
    return changed;
  }

  /// A copy with `count` dimensions from `dim` on replaced by `sizes`.
  constexpr Shape spliced(int dim, int count, const Shape& sizes) const {
    Shape result;
    const int first = resolve(dim);
    for (int d = 0; d < first; ++d) result.push_back((*this)[d]);
    for (const Index size : sizes) result.push_back(size);
    for (int d = first + count; d < dims_; ++d) result.push_back((*this)[d]);
    return result;
  }

  friend constexpr bool operator==(const Shape&, const Shape&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    return out << '[' << detail::join(shape) << ']';
  }

 private:
  std::array<Index, max_dims> sizes_{};
  int dims_ = 0;
};

/// Steps between neighbours in each dimension, in elements.
using Strides = Shape;

/// The strides of a contiguous tensor of `shape`. Throws if they overflow 64 bits.
constexpr Strides row_major_strides(const Shape& shape) {
  Strides strides = shape;
  Index step = 1;
  for (int dim = shape.dims() - 1; dim >= 0; --dim) {
    strides[dim] = step;
    detail::require(!__builtin_mul_overflow(step, std::max<Index>(shape[dim], 1), &step), "shape ",
                    shape, " overflows 64 bits");
  }
  return strides;
}

}  // namespace tpkit
