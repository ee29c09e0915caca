#pragma once

#include <cstdint>
#include <memory>

#include <dlpack/dlpack.h>

#include "tpkit/core/tensor.hpp"
#include "tpkit/dlpack/codes.hpp"

// Between tensors and DLPack, which PyTorch, JAX and CuPy speak. No element is copied. On a GPU,
// ordering the two libraries' streams is up to the caller.

namespace tpkit::dlpack {
namespace detail {

inline Memory memory_from(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Memory::host;
  require(device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged,
          "tpkit uses host and CUDA memory, but DLPack's device type is ",
          static_cast<int>(device.device_type));
  return Memory::device;
}

inline Tensor view(const DLTensor& source, std::shared_ptr<const void> owner) {
  require(0 <= source.ndim && source.ndim <= max_dims, "a tensor has at most ", max_dims,
          " dimensions, but DLPack's has ", source.ndim);
  Shape shape;
  for (int dim = 0; dim < source.ndim; ++dim) shape.push_back(source.shape[dim]);
  Strides strides = row_major_strides(shape);
  for (int dim = 0; source.strides != nullptr && dim < source.ndim; ++dim) {
    if (shape[dim] > 1) strides[dim] = source.strides[dim];
    require(strides[dim] >= 0, "dimension ", dim, " has the negative stride ", strides[dim],
            "; make the tensor contiguous first");
  }
  auto* data = static_cast<std::byte*>(source.data);
  return {data == nullptr ? data : data + source.byte_offset,
          dtype_from(source.dtype.code, source.dtype.bits, source.dtype.lanes),
          shape,
          strides,
          memory_from(source.device),
          std::move(owner)};
}

/// What a consumer holds until it calls the deleter.
struct Shared {
  Tensor tensor;
  DLManagedTensor managed{};
};

}  // namespace detail

/// A tensor that views the memory of `source`, which must outlive every use of the tensor. Throws
/// for a type or a device that tpkit lacks, and for negative strides.
inline Tensor borrow(const DLTensor& source) { return detail::view(source, {}); }

/// A tensor that views the memory of `source` and takes `source` over. The deleter of `source` is
/// called when the last view is gone, or at once if `adopt` throws.
inline Tensor adopt(DLManagedTensor* source) {
  detail::require(source != nullptr, "cannot adopt a null DLManagedTensor");
  const std::shared_ptr<DLManagedTensor> owner(source, [](DLManagedTensor* managed) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  });
  return detail::view(source->dl_tensor, owner);
}

/// Describes `tensor` to another library, without copying it. The tensor's owner is kept alive
/// until the consumer calls the result's deleter, which it must. `gpu` is the CUDA device that a
/// tensor in device memory is on.
[[nodiscard]] inline DLManagedTensor* share(const Tensor& tensor, int gpu = 0) {
  detail::require(static_cast<bool>(tensor), "cannot share an absent tensor");
  auto* shared = new detail::Shared{tensor.detached()};
  const bool on_host = tensor.memory() == Memory::host;
  const auto bits = static_cast<std::uint8_t>(8 * size_of(tensor.dtype()));
  shared->managed = {
      {tensor.address(),
       {on_host ? kDLCPU : kDLCUDA, on_host ? 0 : gpu},
       tensor.dims(),
       {detail::code_of(tensor.dtype()), bits, 1},
       const_cast<Index*>(shared->tensor.shape().begin()),
       const_cast<Index*>(shared->tensor.strides().begin()),
       0},
      shared,
      [](DLManagedTensor* self) { delete static_cast<detail::Shared*>(self->manager_ctx); }};
  return &shared->managed;
}

}  // namespace tpkit::dlpack
