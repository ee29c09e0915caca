#pragma once

#include <string_view>

#include <cuda_runtime.h>

#include "tpkit/core/error.hpp"

namespace tpkit::cuda {

/// A call to CUDA or one of its libraries failed, or there is no GPU to call.
struct DeviceError : Error {
  using Error::Error;
};

namespace detail {

using namespace tpkit::detail;

inline void check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the application's next check would find this error again.
  fail<DeviceError>(call, " failed: ", cudaGetErrorString(status));
}

/// The outcome of a query, for which "not ready" is no error.
inline bool ready(cudaError_t status, std::string_view call) {
  if (status != cudaErrorNotReady) check(status, call);
  return status == cudaSuccess;
}

}  // namespace detail
}  // namespace tpkit::cuda
