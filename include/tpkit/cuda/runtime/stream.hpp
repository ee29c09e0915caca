#pragma once

#include <memory>

#include "tpkit/cuda/runtime/error.hpp"

namespace tpkit::cuda {

/// How many GPUs this process can use. Throws a DeviceError, saying why, if there is none.
inline int gpu_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  detail::fail<DeviceError>("no CUDA GPU is available: ",
                            status == cudaErrorInsufficientDriver
                                ? "NVIDIA's driver is missing, or older than this program's CUDA"
                                : cudaGetErrorString(status));
}

namespace detail {

/// Makes a GPU current for a scope, then gives the thread back the one it had.
class UsingGpu {
 public:
  explicit UsingGpu(int gpu) : gpu_(gpu) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != gpu_) check(cudaSetDevice(gpu_), "cudaSetDevice");
  }
  UsingGpu(const UsingGpu&) = delete;
  UsingGpu& operator=(const UsingGpu&) = delete;
  ~UsingGpu() {
    if (previous_ != gpu_) cudaSetDevice(previous_);
  }

 private:
  int gpu_;
  int previous_ = 0;
};

/// Runs a clean-up. If it fails, so has the GPU, and the next call that can throw will say so.
template <class Action>
void ignoring_errors(Action action) noexcept {
  try {
    action();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

/// A stream and its GPU. Copies share it.
class Stream {
 public:
  /// An urgent stream's blocks start ahead of other streams' waiting ones.
  static Stream create(int gpu, bool urgent) {
    const UsingGpu current(gpu);
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t handle = nullptr;
    check(cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking, urgent ? greatest : least),
          "cudaStreamCreateWithPriority");
    return {gpu, {handle, cudaStreamDestroy}};
  }

  static Stream borrow(int gpu, cudaStream_t handle) {
    return {gpu, {handle, [](cudaStream_t) {}}};
  }

  int gpu() const { return gpu_; }
  cudaStream_t get() const { return handle_.get(); }

 private:
  Stream(int gpu, std::shared_ptr<CUstream_st> handle) : gpu_(gpu), handle_(std::move(handle)) {}

  int gpu_;
  std::shared_ptr<CUstream_st> handle_;
};

/// The point that a stream had been given work up to when the event was made. Copies share it.
class Event {
 public:
  explicit Event(const Stream& stream) {
    const UsingGpu current(stream.gpu());
    cudaEvent_t handle = nullptr;
    check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    handle_ = {handle, cudaEventDestroy};
    check(cudaEventRecord(handle, stream.get()), "cudaEventRecord");
  }

  bool reached() const { return ready(cudaEventQuery(handle_.get()), "work on the GPU"); }

  /// Holds back what `stream` is given from now on until the event is reached. The host goes on.
  void precede(const Stream& stream) const {
    const UsingGpu current(stream.gpu());
    check(cudaStreamWaitEvent(stream.get(), handle_.get(), 0), "cudaStreamWaitEvent");
  }

 private:
  std::shared_ptr<CUevent_st> handle_;
};

}  // namespace detail
}  // namespace tpkit::cuda
