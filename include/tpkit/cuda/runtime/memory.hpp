#pragma once

#include <memory>
#include <mutex>
#include <new>
#include <string>

#include "tpkit/core/pool.hpp"
#include "tpkit/cuda/runtime/stream.hpp"

// The kinds of memory behind a device's pools.

namespace tpkit::cuda::detail {

/// A `bad_alloc`, so that the pool empties its cache and tries again, but one that says what for.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& what) : what_(std::make_shared<std::string>(what)) {}
  const char* what() const noexcept override { return what_->c_str(); }

 private:
  std::shared_ptr<std::string> what_;  // Copying an exception must not throw.
};

inline void check_allocation(cudaError_t status, Index bytes, const std::string& where) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail<OutOfMemory>("cannot allocate ", bytes, " bytes ", where, ": out of memory");
  }
  check(status, "allocating memory " + where);
}

/// Unlike cudaMalloc and cudaFree, these never wait for the GPU, which may be waiting for a peer.
struct GpuMemory {
  Stream stream;

  void* allocate(Index bytes) const {
    const UsingGpu current(stream.gpu());
    void* block = nullptr;
    check_allocation(cudaMallocAsync(&block, to_size(bytes), stream.get()), bytes,
                     concat("on GPU ", stream.gpu()));
    return block;
  }

  void release(void* block) const {
    ignoring_errors([&] {
      const UsingGpu current(stream.gpu());
      check(cudaFreeAsync(block, stream.get()), "cudaFreeAsync");
    });
  }
};

/// GPU memory that has an IPC handle, which that of cudaMallocAsync lacks. A CUDA-aware MPI needs
/// one.
struct SharableMemory {
  int gpu;

  void* allocate(Index bytes) const {
    const UsingGpu current(gpu);
    void* block = nullptr;
    check_allocation(cudaMalloc(&block, to_size(bytes)), bytes, concat("on GPU ", gpu));
    return block;
  }

  static void release(void* block) { cudaFree(block); }
};

/// Allocating and freeing it may both wait for all GPUs of the process.
struct PinnedMemory {
  int gpu;

  void* allocate(Index bytes) const {
    const UsingGpu current(gpu);
    void* block = nullptr;
    check_allocation(cudaHostAlloc(&block, to_size(bytes), cudaHostAllocDefault), bytes,
                     "in pinned host memory");
    return block;
  }

  static void release(void* block) { cudaFreeHost(block); }
};

/// Pinned memory that was set aside before any GPU could be waiting for this one.
class PinnedReserve : public std::enable_shared_from_this<PinnedReserve> {
 public:
  PinnedReserve(int gpu, Index bytes)
      : whole_(PinnedMemory{gpu}.allocate(bytes), PinnedMemory::release) {
    arena_.add(whole_.get(), bytes);
  }

  /// Absent if there is no room.
  Tensor empty(const Shape& shape, DType dtype) {
    const Index size = round_up(bytes_of(shape, dtype) + 1, 256);
    const std::lock_guard lock(mutex_);
    void* const block = arena_.take(size);
    if (block == nullptr) return {};
    const auto give_back = [self = shared_from_this(), size](void* freed) {
      const std::lock_guard again(self->mutex_);
      self->arena_.give_back(freed, size);
    };
    return {block,        dtype,
            shape,        row_major_strides(shape),
            Memory::host, std::shared_ptr<void>(block, give_back)};
  }

  bool owns(const Tensor& tensor) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(tensor.address()) -
                        reinterpret_cast<std::uintptr_t>(whole_.get());
    return offset < to_size(arena_.size());
  }

 private:
  std::shared_ptr<void> whole_;
  std::mutex mutex_;
  Arena arena_;
};

}  // namespace tpkit::cuda::detail
