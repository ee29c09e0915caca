#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include "tpkit/core/elements.hpp"
#include "tpkit/core/tensor.hpp"
#include "tpkit/cuda/runtime/error.hpp"
#include "tpkit/cuda/runtime/ptx.cuh"

// A kernel is a struct: its members are its arguments, `threads` is its block size and its call
// operator is its body. Grids and blocks have one dimension, and shared memory is dynamic.

namespace tpkit::cuda::detail {

inline constexpr int warp_size = 32;

/// How many of a kernel's blocks must fit on a multiprocessor, which sets its budget of registers.
/// Zero leaves that to the assembler, which may spill a few to fit more blocks.
template <class Kernel>
inline constexpr int resident_blocks = 0;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, resident_blocks<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  kernel();
}

/// Every kernel that the program may launch. The list is complete before `main` starts.
inline std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

template <class Kernel>
bool list_kernel() noexcept {
  void (*const entry)(Kernel) = run<Kernel>;
  all_kernels().push_back(reinterpret_cast<const void*>(entry));
  return true;
}

template <class Kernel>
inline const bool is_listed = list_kernel<Kernel>();

/// CUDA loads a kernel at its first launch, and may wait for the GPU to do so. This loads them all
/// onto the current GPU now.
inline void load_kernels() {
  for (const void* kernel : all_kernels()) {
    cudaFuncAttributes attributes{};
    // A source file may have been compiled for other GPUs than this one.
    if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) cudaGetLastError();
  }
}

template <class Kernel>
void launch(const Kernel& kernel, Index blocks, Index shared_bytes, cudaStream_t stream) {
  static_assert(std::is_trivially_copyable_v<Kernel>,
                "a kernel is copied to the GPU as bytes: hold pointers or Rows, not Tensors");
  constexpr Index most_blocks = std::numeric_limits<std::int32_t>::max();
  constexpr Index shared_bytes_without_asking = Index{48} << 10;
  static_cast<void>(is_listed<Kernel>);
  if (blocks == 0) return;
  require(blocks <= most_blocks, "a kernel has at most ", most_blocks, " blocks, got ", blocks);
  void (*const entry)(Kernel) = run<Kernel>;
  if (shared_bytes > shared_bytes_without_asking) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(entry),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(Kernel::threads);
  config.dynamicSmemBytes = to_size(shared_bytes);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, entry, kernel), "launching a kernel");
}

inline void require_on_gpu(const Tensor& tensor, std::string_view name) {
  require(static_cast<bool>(tensor), name, " is missing");
  require(tensor.memory() == Memory::device, name, " is in host memory; upload it first");
}

/// Whether each run along the last dimension of `tensor` starts at a multiple of `bytes`.
inline bool rows_aligned(const Tensor& tensor, Index bytes) {
  for (int dim = 0; dim + 1 < tensor.dims(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) * size_of(tensor.dtype()) % bytes != 0) {
      return false;
    }
  }
  return reinterpret_cast<std::uintptr_t>(tensor.address()) % to_size(bytes) == 0;
}

__device__ __forceinline__ int thread_in_block() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int lane_in_warp() { return thread_in_block() % warp_size; }
__device__ __forceinline__ int warp_in_block() { return thread_in_block() / warp_size; }

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines `value` over each group of `lanes` neighbouring lanes. All of them get the result.
template <int lanes = warp_size, class Combine>
__device__ __forceinline__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
    value = combine(value, ptx::shuffle_xor(value, mask));
  }
  return value;
}

}  // namespace tpkit::cuda::detail
