#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/core/dtype.hpp"
#include "tpkit/core/range.hpp"
#include "tpkit/core/shape.hpp"

namespace tpkit {

/// Where a tensor's elements are: in memory that the CPU can read, or in a GPU's.
enum class Memory : std::uint8_t { host, device };

namespace detail {

struct Node;

/// The tape node that a tensor is a view of, and the view's offset in it, in elements.
struct Link {
  std::shared_ptr<Node> node;
  Index offset = 0;
};

}  // namespace detail

/// A strided view of memory that keeps the memory's owner alive, if it has one. Copying a tensor or
/// taking a part of it copies no elements. A default-constructed tensor is absent: it tests false.
class Tensor {
 public:
  Tensor() = default;
  ///@{
  /// A copy shares the memory. These are not inlined, since they would be much of a model's code.
  [[gnu::noinline]] Tensor(const Tensor&) = default;
  [[gnu::noinline]] Tensor(Tensor&&) noexcept = default;
  [[gnu::noinline]] Tensor& operator=(const Tensor&) = default;
  [[gnu::noinline]] Tensor& operator=(Tensor&&) noexcept = default;
  [[gnu::noinline]] ~Tensor() = default;
  ///@}

  /// Views the memory at `data`, with `strides` counted in elements. The tensor and its views keep
  /// `owner` alive. With no owner, the memory must outlive every use of the tensor.
  Tensor(void* data, DType dtype, const Shape& shape, const Strides& strides,
         Memory memory = Memory::host, std::shared_ptr<const void> owner = {})
      : data_(static_cast<std::byte*>(data)),
        owner_(std::move(owner)),
        shape_(shape),
        strides_(strides),
        dtype_(dtype),
        memory_(memory),
        present_(true) {
    detail::require(shape.dims() == strides.dims(), "shape ", shape, " and strides ", strides,
                    " differ in length");
    detail::require(shape.count() == 0 || data != nullptr, "a tensor of shape ", shape,
                    " needs memory, got a null pointer");
  }

  /// A row-major view of the caller's memory, which must outlive every use of the tensor.
  template <class T>
  static Tensor borrow(T* data, const Shape& shape, Memory memory = Memory::host) {
    return {const_cast<std::remove_const_t<T>*>(data), dtype_of<T>, shape, row_major_strides(shape),
            memory};
  }

  /// Whether the tensor is present. One with no elements can still be present.
  explicit operator bool() const { return present_; }
  /// The type of the elements.
  DType dtype() const { return dtype_; }
  /// Whether the elements are in the host's memory or a GPU's.
  Memory memory() const { return memory_; }
  /// The size of each dimension, outermost first.
  const Shape& shape() const { return shape_; }
  /// The step between neighbours in each dimension, in elements.
  const Strides& strides() const { return strides_; }
  /// The number of dimensions; zero for a scalar.
  int dims() const { return shape_.dims(); }
  /// The size of dimension `dim`. A negative `dim` counts from the end, in all members.
  Index size(int dim) const { return shape_[dim]; }
  /// The step between neighbours in dimension `dim`, in elements.
  Index stride(int dim) const { return strides_[dim]; }
  /// The number of elements; zero if the tensor is absent.
  Index count() const { return present_ ? shape_.count() : 0; }
  /// The bytes that the elements take, not counting any gaps between them.
  Index bytes() const { return count() * size_of(dtype_); }
  /// Whether the tensor has no elements, or is absent.
  bool empty() const { return count() == 0; }
  /// What keeps the memory alive; null if the memory is borrowed.
  const std::shared_ptr<const void>& owner() const { return owner_; }

  /// The first element's address.
  std::byte* address() const { return data_; }

  /// A pointer to the first element. Throws unless the elements are of type `T`, and aligned as
  /// such.
  template <class T>
  T* data() const {
    detail::require(dtype_of<T> == dtype_, "expected elements of ", dtype_of<T>, ", got ", dtype_);
    detail::require(reinterpret_cast<std::uintptr_t>(data_) % alignof(T) == 0, "a tensor of ",
                    dtype_, " is not aligned to ", alignof(T), " bytes; copy it first");
    return reinterpret_cast<T*>(data_);
  }

  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const {
    const std::optional<Index> step = merged_stride(0, dims());
    return step && (*step == 1 || count() <= 1);
  }

  /// A view of the indices `range` of dimension `dim`. Throws if the range is outside the
  /// dimension.
  Tensor slice(int dim, Range range) const {
    detail::require(range.within({0, size(dim)}), "range ", range, " is outside dimension ", dim,
                    " of shape ", shape_);
    Tensor part = with_layout(shape_.with(dim, range.size()), strides_);
    const Index skipped = part.empty() ? 0 : range.start * stride(dim);
    part.data_ += skipped * size_of(dtype_);
    part.link_.offset += skipped;
    return part;
  }

  /// A view of one `index` of dimension `dim`. The view no longer has that dimension.
  Tensor select(int dim, Index index) const {
    return slice(dim, {index, index + 1})
        .with_layout(shape_.spliced(dim, 1, {}), strides_.spliced(dim, 1, {}));
  }

  /// A view with the dimensions `a` and `b` swapped.
  Tensor transpose(int a, int b) const {
    return with_layout(shape_.with(a, size(b)).with(b, size(a)),
                       strides_.with(a, stride(b)).with(b, stride(a)));
  }

  /// A view with dimension `dim` split into dimensions of `sizes`, whose product must be its size.
  Tensor unflatten(int dim, const Shape& sizes) const {
    detail::require(sizes.count() == size(dim), "cannot split dimension ", dim, " of shape ",
                    shape_, " into ", sizes);
    Strides inner = row_major_strides(sizes);
    for (int d = 0; d < inner.dims(); ++d) inner[d] *= stride(dim);
    return with_layout(shape_.spliced(dim, 1, sizes), strides_.spliced(dim, 1, inner));
  }

  /// A view with a leading dimension of size one added.
  Tensor with_batch() const { return dims() == 0 ? reshape({1}) : unflatten(0, {1, size(0)}); }

  /// Whether `flatten(first, last)` can be done without a copy.
  bool can_flatten(int first, int last) const {
    return merged_stride(shape_.resolve(first), shape_.resolve(last) + 1).has_value();
  }

  /// A view with the dimensions `first` to `last`, both included, merged into one. Throws if that
  /// would need a copy.
  Tensor flatten(int first, int last) const {
    const int start = shape_.resolve(first);
    const int stop = shape_.resolve(last) + 1;
    const std::optional<Index> step = merged_stride(start, stop);
    if (!step) {
      detail::fail("merging dimensions ", first, " to ", last, " of shape ", shape_,
                   " with strides ", strides_, " needs a copy");
    }
    Index merged = 1;
    for (int dim = start; dim < stop; ++dim) merged *= size(dim);
    return with_layout(shape_.spliced(start, stop - start, {merged}),
                       strides_.spliced(start, stop - start, {*step}));
  }

  /// A view of the elements in another `shape`. Throws unless the tensor is contiguous and has as
  /// many elements.
  Tensor reshape(const Shape& shape) const {
    detail::require(shape.count() == count(), "cannot reshape ", shape_, " to ", shape);
    detail::require(is_contiguous(), "reshaping ", shape_, " with strides ", strides_,
                    " needs a copy");
    return with_layout(shape, row_major_strides(shape));
  }

  /// A view that reads the elements' bits as `dtype`, which must have the same size. It is on no
  /// tape.
  Tensor reinterpret(DType dtype) const {
    detail::require(size_of(dtype) == size_of(dtype_), "cannot reinterpret ", dtype_, " as ",
                    dtype);
    Tensor other = detached();
    other.dtype_ = dtype;
    return other;
  }

  /// A view of the elements that is on no tape, so that no gradient flows through it.
  Tensor detached() const { return linked({}); }

  /// The tensor's place on a tape. Only the library's tapes need it.
  const detail::Link& link() const { return link_; }
  /// A view of the elements with another place on a tape. Only the library's tapes need it.
  Tensor linked(detail::Link link) const {
    Tensor other = *this;
    other.link_ = std::move(link);
    return other;
  }

 private:
  Tensor with_layout(const Shape& shape, const Strides& strides) const {
    Tensor other = *this;
    other.shape_ = shape;
    other.strides_ = strides;
    return other;
  }

  /// The single stride that walks dimensions [start, stop) in order, if there is one.
  std::optional<Index> merged_stride(int start, int stop) const {
    if (empty()) return 1;
    Index step = 1;
    Index walked = 1;
    for (int dim = stop - 1; dim >= start; --dim) {
      if (size(dim) == 1) continue;
      if (walked == 1) step = stride(dim);
      if (stride(dim) != step * walked) return std::nullopt;
      walked *= size(dim);
    }
    return step;
  }

  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  detail::Link link_;
  Shape shape_;
  Strides strides_;
  DType dtype_ = DType::f32;
  Memory memory_ = Memory::host;
  bool present_ = false;
};

/// A list of tensors, such as an operation's inputs or their gradients.
using Tensors = std::vector<Tensor>;

/// Tensors by name: a checkpoint's content, or a model's inputs or outputs.
using TensorMap = std::map<std::string, Tensor, std::less<>>;

namespace detail {

inline void require_shape(const Tensor& tensor, const Shape& shape, std::string_view name) {
  require(static_cast<bool>(tensor), name, " is missing; expected shape ", shape);
  require(tensor.shape() == shape, name, " has shape ", tensor.shape(), ", expected ", shape);
}

/// `meaning` names the dimensions, as in "[batch, tokens]".
inline void require_dims(const Tensor& tensor, int dims, std::string_view name,
                         std::string_view meaning) {
  require(static_cast<bool>(tensor), name, " is missing; expected ", meaning);
  require(tensor.dims() == dims, name, " has shape ", tensor.shape(), ", expected ", meaning);
}

inline Index bytes_of(const Shape& shape, DType dtype) {
  Index bytes = 0;
  require(!__builtin_mul_overflow(shape.count(), size_of(dtype), &bytes), "a tensor of shape ",
          shape, " overflows 64 bits");
  return bytes;
}

}  // namespace detail
}  // namespace tpkit
