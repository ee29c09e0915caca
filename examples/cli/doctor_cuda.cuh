#pragma once

#include <cublasLt.h>

#include "tpkit/nccl/communicator.cuh"

#include "cuda_cudnn.hpp"
#include "doctor.hpp"

namespace cli {

inline void require_success(cudaError_t status, const char* call) {
  if (status != cudaSuccess)
    throw tpkit::cuda::DeviceError(text(call, " failed: ", cudaGetErrorString(status)));
}

inline std::string gpu_description(int gpu) {
  cudaDeviceProp found{};
  require_success(cudaGetDeviceProperties(&found, gpu), "cudaGetDeviceProperties");
  return text("GPU ", gpu, ", ", static_cast<const char*>(found.name), ", sm_", found.major,
              found.minor, ", ", found.multiProcessorCount, " multiprocessors, ",
              found.totalGlobalMem >> 20, " MiB");
}

/// NVIDIA's libraries, and this process's GPUs with those that each can reach directly.
inline void print_gpus() {
  int driver = 0;
  int runtime = 0;
  int nccl = 0;
  require_success(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  require_success(cudaRuntimeGetVersion(&runtime), "cudaRuntimeGetVersion");
  if (const ncclResult_t status = ncclGetVersion(&nccl); status != ncclSuccess)
    throw tpkit::CommError(text("ncclGetVersion failed: ", ncclGetErrorString(status)));
  const auto cuda = [](int code) { return text(code / 1000, '.', code / 10 % 100); };
  const auto library = [](auto code) {
    return text(code / 10000, '.', code / 100 % 100, '.', code % 100);
  };
  std::cout << text("CUDA: ", cuda(runtime), ", with a driver for ", cuda(driver),
                    "\ncuBLASLt: ", library(cublasLtGetVersion()), "\nNCCL: ", library(nccl),
                    ", compiled against ", library(NCCL_VERSION_CODE), '\n');
#ifdef TPKIT_HAS_CUDNN
  const CudnnVersions cudnn = cudnn_versions();
  std::cout << text("cuDNN: ", library(cudnn.loaded), ", compiled against ",
                    library(cudnn.compiled), " with cudnn-frontend ", library(cudnn.frontend),
                    '\n');
#else
  std::cout << "cuDNN: not built in\n";
#endif
  for (int gpu = 0; gpu < tpkit::cuda::gpu_count(); ++gpu) {
    std::vector<int> peers;
    for (int other = 0; other < tpkit::cuda::gpu_count(); ++other) {
      int reachable = 0;
      if (other != gpu)
        require_success(cudaDeviceCanAccessPeer(&reachable, gpu, other), "cudaDeviceCanAccessPeer");
      if (reachable != 0) peers.push_back(other);
    }
    std::cout << text(gpu_description(gpu), ", peer access to ",
                      peers.empty() ? "none" : comma_list(peers), '\n')
              << std::flush;
  }
}

inline void doctor_on_gpu(const tpkit::AnyCommunicator<tpkit::cuda::Device>& world) {
#ifdef __CUDACC__
  constexpr CaseSizes sizes = large_cases;
#else
  constexpr CaseSizes sizes = small_cases;  // The simulator runs a GPU's threads one by one.
#endif
  Doctor(world, sizes).run(gpu_description(world.device().gpu()));
}

}  // namespace cli
