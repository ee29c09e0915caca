#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "tpkit/core/tensor.hpp"

// Tensors in host memory, with no device: what checkpoints, inputs and tests are made of.

namespace tpkit {
namespace detail {

inline constexpr std::align_val_t cache_line{64};

/// Walks tensors of one shape together, as equal runs of evenly spaced elements.
class Runs {
 public:
  Runs(const Tensor& first, std::span<const Tensor> others) : shape_(first.shape()) {
    const auto merges = [&](const Tensor& tensor) { return tensor.can_flatten(outer_ - 1, -1); };
    for (outer_ = shape_.dims(); outer_ > 0; length_ *= shape_[--outer_]) {
      if (!merges(first) || !std::ranges::all_of(others, merges)) break;
    }
  }

  Index length() const { return length_; }
  Index count() const { return length_ == 0 ? 0 : shape_.count() / length_; }

  /// Bytes between neighbours within a run of `tensor`.
  Index step(const Tensor& tensor) const {
    int dim = shape_.dims() - 1;
    while (dim >= outer_ && shape_[dim] == 1) --dim;
    return (dim >= outer_ ? tensor.stride(dim) : 1) * size_of(tensor.dtype());
  }

  /// How many runs, from `run` on, start `gap(tensor)` bytes apart.
  Index evenly_spaced_from(Index run) const {
    return outer_ == 0 ? 1 : shape_[outer_ - 1] - run % shape_[outer_ - 1];
  }
  Index gap(const Tensor& tensor) const {
    return outer_ == 0 ? 0 : tensor.stride(outer_ - 1) * size_of(tensor.dtype());
  }

  std::byte* start(const Tensor& tensor, Index run) const {
    Index offset = 0;
    for (int dim = outer_ - 1; dim >= 0; run /= shape_[dim--]) {
      offset += run % shape_[dim] * tensor.stride(dim);
    }
    return tensor.address() + offset * size_of(tensor.dtype());
  }

 private:
  Shape shape_;
  int outer_ = 0;
  Index length_ = 1;
};

/// Copies `count` elements of `size` bytes, `from_step` and `to_step` bytes apart.
inline void copy_run(std::byte* to, Index to_step, const std::byte* from, Index from_step,
                     Index count, Index size) {
  if (to_step == size && from_step == size)
    return void(std::memcpy(to, from, to_size(count * size)));
  const auto one_by_one = [=](std::size_t bytes) __attribute__((always_inline)) {
    for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, bytes);
  };
  // A copy of a constant size is one move, where any other is a call.
  size == 4 ? one_by_one(4) : size == 2 ? one_by_one(2) : one_by_one(to_size(size));
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_class_v<To> || std::is_class_v<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

/// Reads `count` elements of `dtype`, `step` bytes apart, as `Wide`.
template <class Wide>
void widen(Wide* to, const std::byte* from, Index step, Index count, DType dtype) {
  dispatch_any(dtype, [&]<class T>(T) {
    // Any non-zero byte in a file is true, but only 0 and 1 are valid bools.
    using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;
    for (Index i = 0; i < count; ++i) {
      to[i] = convert<Wide>(convert<T>(load<Stored>(from + i * step)));
    }
  });
}

template <class Wide>
void narrow(std::byte* to, Index step, const Wide* from, Index count, DType dtype) {
  dispatch_any(dtype, [&]<class T>(T) {
    for (Index i = 0; i < count; ++i) {
      const T value = convert<T>(from[i]);
      std::memcpy(to + i * step, &value, sizeof(T));
    }
  });
}

/// Going through one wide type needs two loops per element type, not one per pair of types.
template <class Wide>
void convert_runs(const Tensor& to, const Tensor& from, const Runs& runs) {
  constexpr Index chunk = 1024;
  Wide wide[chunk];
  const Index from_step = runs.step(from);
  const Index to_step = runs.step(to);
  for (Index run = 0; run < runs.count(); ++run) {
    for (Index done = 0; done < runs.length(); done += chunk) {
      const Index count = std::min(chunk, runs.length() - done);
      widen(wide, runs.start(from, run) + done * from_step, from_step, count, from.dtype());
      narrow(runs.start(to, run) + done * to_step, to_step, wide, count, to.dtype());
    }
  }
}

}  // namespace detail

/// A new, uninitialised host tensor.
inline Tensor host_tensor(const Shape& shape, DType dtype = DType::f32) {
  void* data = ::operator new(detail::to_size(detail::bytes_of(shape, dtype)), detail::cache_line);
  std::shared_ptr<void> owner(data,
                              [](void* block) { ::operator delete(block, detail::cache_line); });
  return {data, dtype, shape, row_major_strides(shape), Memory::host, std::move(owner)};
}

/// A new host tensor of zeros.
inline Tensor host_zeros(const Shape& shape, DType dtype = DType::f32) {
  Tensor zeros = host_tensor(shape, dtype);
  std::memset(zeros.address(), 0, detail::to_size(zeros.bytes()));
  return zeros;
}

/// Copies between host tensors of one shape and any strides, converting the element type.
inline void host_copy(const Tensor& to, const Tensor& from) {
  detail::require_shape(from, to.shape(), "the source of a copy");
  detail::require(to.memory() == Memory::host && from.memory() == Memory::host,
                  "the host cannot read device memory; download the tensor first");
  const detail::Runs runs(to, {&from, 1});
  if (to.dtype() == from.dtype()) {
    const Index to_step = runs.step(to);
    const Index from_step = runs.step(from);
    for (Index run = 0, count = runs.count(); run < count; ++run) {
      detail::copy_run(runs.start(to, run), to_step, runs.start(from, run), from_step,
                       runs.length(), size_of(to.dtype()));
    }
  } else if (is_integer(to.dtype()) && is_integer(from.dtype())) {
    detail::convert_runs<std::int64_t>(to, from, runs);
  } else {
    detail::convert_runs<double>(to, from, runs);
  }
}

/// A contiguous copy of a host tensor, in `dtype`.
inline Tensor host_clone(const Tensor& tensor, DType dtype) {
  Tensor copy = host_tensor(tensor.shape(), dtype);
  host_copy(copy, tensor);
  return copy;
}

namespace detail {

/// `tensor` itself if the host can read it as one run of bytes, or else a contiguous copy.
inline Tensor host_contiguous(const Tensor& tensor) {
  const bool in_place = tensor.is_contiguous() && tensor.memory() == Memory::host;
  return in_place ? tensor : host_clone(tensor, tensor.dtype());
}

/// Whether a host tensor holds no infinity and no NaN.
inline bool is_finite(const Tensor& tensor) {
  const Tensor wide =
      tensor.dtype() == DType::f32 ? host_contiguous(tensor) : host_clone(tensor, DType::f32);
  return std::ranges::all_of(std::span(wide.data<float>(), to_size(wide.count())),
                             [](float value) { return std::isfinite(value); });
}

}  // namespace detail

/// A new host tensor holding a copy of `values` in row-major order. Throws unless `shape` has that
/// many elements.
template <class T>
Tensor from_values(const std::vector<T>& values, const Shape& shape) {
  detail::require(std::ssize(values) == shape.count(), "shape ", shape, " needs ", shape.count(),
                  " values, got ", values.size());
  return host_clone(Tensor::borrow(values.data(), shape), dtype_of<T>);
}

/// A new host tensor of one dimension, holding a copy of `values`.
template <class T>
Tensor from_values(const std::vector<T>& values) {
  return from_values(values, {std::ssize(values)});
}

/// The elements of a host tensor in row-major order, converted to `T`.
template <class T>
std::vector<T> to_values(const Tensor& tensor) {
  std::vector<T> values(detail::to_size(tensor.count()));
  if (!values.empty()) host_copy(Tensor::borrow(values.data(), tensor.shape()), tensor);
  return values;
}

}  // namespace tpkit
