// The CUDA runtime calls that tpkit makes, over poisoned heap memory and lazy streams.

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include <cuda_runtime_api.h>

#include "machine.hpp"
#include "simt.hpp"

using namespace tpkit::simulator;
using tpkit::Index;

struct CUmemPoolHandle_st {  // NOLINT(readability-identifier-naming)
  int gpu;
};

namespace {

using Lock = std::unique_lock<std::mutex>;

std::map<int, CUmemPoolHandle_st> pools;

/// The dynamic shared memory that each kernel has asked for, on each GPU.
std::map<std::pair<int, const void*>, std::size_t> shared_reserved;

std::size_t most_shared_bytes() {
  const int capability = machine().settings.compute_capability;
  return std::size_t{capability == 80                                ? 163U
                     : capability / 10 == 9 || capability / 10 == 10 ? 227U
                                                                     : 99U}
         << 10;
}

/// Runs `action(stream)` under the lock if `handle` is a stream of the current GPU.
template <class Action>
cudaError_t on_stream(cudaStream_t handle, Action action) {
  const Lock lock(machine().mutex);
  CUstream_st* stream = machine().find(handle);
  if (stream == nullptr || stream->gpu != current_gpu()) {
    return refuse(cudaErrorInvalidResourceHandle, "not a stream of the current GPU");
  }
  return action(*stream);
}

cudaError_t later(CUstream_st& stream, const std::function<void()>& action) {
  machine().submit_work(stream, action);
  return cudaSuccess;
}

cudaError_t refuse_in_capture(const std::string& call) {
  return refuse(cudaErrorStreamCaptureUnsupported, call + " is not simulated in a capture");
}

/// CUDA loads a kernel onto a GPU when it is first needed.
void load(const void* entry) {
  static std::set<std::pair<int, const void*>> loaded;
  Lock lock(machine().mutex);
  if (loaded.emplace(current_gpu(), entry).second)
    machine().wait_for_all_gpus(lock, "loading a kernel");
}

cudaError_t query(const std::shared_ptr<Work>& work) {
  ++host_waits();
  ++machine().pass;
  const bool done = machine().advance(work);
  return !machine().fault.empty() ? cudaErrorLaunchFailure : done ? cudaSuccess : cudaErrorNotReady;
}

/// Where a GPU would hang for good, this gives up.
cudaError_t wait(Lock& lock, const std::shared_ptr<Work>& work) {
  cudaError_t status = cudaSuccess;
  while ((status = query(work)) == cudaErrorNotReady) {
    if (machine().changed.wait_for(lock, std::chrono::seconds(30)) == std::cv_status::timeout) {
      machine().report("a stream waits for a rank that never takes part");
    }
  }
  return status;
}

cudaError_t allocate(void** address, std::size_t bytes, int gpu) {
  if (posix_memalign(address, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  // A block that exists only to put rows far apart stays untouched, and so takes no memory.
  // Nor is a reserve of pinned memory touched, of which most ranks use little.
  if (bytes < std::size_t{1} << (gpu == pinned ? 25 : 32)) std::memset(*address, 0xff, bytes);
  machine().allocations[static_cast<std::byte*>(*address)] = {bytes, gpu};
  return cudaSuccess;
}

void release(void* address) {
  machine().allocations.erase(static_cast<std::byte*>(address));
  std::free(address);
}

cudaError_t release_when_idle(Lock& lock, void* address, const std::string& call) {
  machine().wait_for_all_gpus(lock, call);
  ++machine().pass;
  for (const CUstream_st* stream : machine().streams)
    machine().advance(std::shared_ptr(stream->last));
  release(address);
  return cudaSuccess;
}

}  // namespace

cudaError_t tpkit::simulator::launch(const cudaLaunchConfig_t& config, const void* entry,
                                     std::size_t argument_bytes, std::function<void()> kernel) {
  load(entry);
  return on_stream(config.stream, [&](CUstream_st& stream) {
    const Grid grid{config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes,
                    std::move(kernel)};
    if (grid.blocks == 0 || grid.blocks >= 1U << 31 || grid.threads == 0 || grid.threads > 1024 ||
        grid.threads % warp_size != 0 || argument_bytes > 32764) {
      return refuse(cudaErrorInvalidConfiguration, "a grid, block or argument is out of range");
    }
    if (grid.shared_bytes > std::max(std::size_t{48} << 10, shared_reserved[{stream.gpu, entry}])) {
      return refuse(cudaErrorInvalidValue, "shared memory beyond 48 KB must be asked for first");
    }
    ++machine().counters.launches;
    return later(stream, [grid] {
      const GridReport report = run_grid(grid);
      machine().counters.bank_conflicts += report.bank_conflicts;
      machine().counters.tensor_core_launches += report.used_tensor_cores ? 1 : 0;
      if (!report.fault.empty()) machine().report(report.fault);
    });
  });
}

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  const Lock lock(machine().mutex);
  text = error == cudaErrorLaunchFailure      ? machine().fault
         : error == cudaErrorMemoryAllocation ? "out of memory"
         : error == cudaErrorNoDevice         ? "no simulated GPU"
                                              : "simulated error " + std::to_string(error);
  return text.c_str();
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().gpus;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= settings().gpus) return cudaErrorInvalidDevice;
  *properties = {};
  std::string_view("Simulated GPU").copy(properties->name, sizeof(properties->name));
  properties->major = settings().compute_capability / 10;
  properties->minor = settings().compute_capability % 10;
  properties->multiProcessorCount = 1;
  properties->totalGlobalMem = static_cast<std::size_t>(settings().memory_bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_gpu();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= settings().gpus) return cudaErrorInvalidDevice;
  current_gpu() = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device < 0 || device >= settings().gpus) return cudaErrorInvalidDevice;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = settings().compute_capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = settings().compute_capability % 10; break;
    default: return refuse(cudaErrorNotSupported, "this attribute is not simulated");
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* entry, cudaFuncAttribute attribute, int value) {
  const Lock lock(machine().mutex);
  const auto bytes = static_cast<std::size_t>(value);
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || bytes > most_shared_bytes()) {
    return refuse(cudaErrorInvalidValue, "more shared memory than this GPU has");
  }
  shared_reserved[{current_gpu(), entry}] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* entry) {
  *attributes = {};
  load(entry);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  const Lock lock(machine().mutex);
  const cudaError_t status = allocate(address, bytes, current_gpu());
  if (status == cudaSuccess)
    machine().allocations.at(static_cast<std::byte*>(*address)).has_ipc_handle = true;
  return status;
}

cudaError_t cudaFree(void* address) {
  Lock lock(machine().mutex);
  return release_when_idle(lock, address, "cudaFree");
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  const Lock lock(machine().mutex);
  *handle = {};
  const auto found = machine().allocations.find(static_cast<std::byte*>(address));
  const bool has_one = found != machine().allocations.end() && found->second.has_ipc_handle;
  return has_one ? cudaSuccess
                 : refuse(cudaErrorInvalidValue, "only cudaMalloc's memory has an IPC handle");
}

cudaError_t cudaMallocAsync(void** address, std::size_t bytes, cudaStream_t handle) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (stream.capture) return refuse_in_capture("cudaMallocAsync");
    const auto size = static_cast<Index>(bytes);
    if (size > machine().settings.memory_bytes - machine().allocated_bytes) {
      return cudaErrorMemoryAllocation;
    }
    machine().allocated_bytes += size;
    ++machine().counters.device_allocations;
    return allocate(address, bytes, stream.gpu);
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t handle) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (stream.capture) return refuse_in_capture("cudaFreeAsync");
    const auto found = machine().allocations.find(static_cast<std::byte*>(address));
    if (found == machine().allocations.end() || found->second.gpu != stream.gpu) {
      return refuse(cudaErrorInvalidValue, "freeing what this GPU did not allocate");
    }
    machine().allocated_bytes -= static_cast<Index>(found->second.bytes);
    return later(stream, [address] { release(address); });
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device != peer ? 1 : 0;
  return std::max(device, peer) < settings().gpus ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  const Lock lock(machine().mutex);
  *pool = &pools.try_emplace(device, CUmemPoolHandle_st{device}).first->second;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* access,
                                 std::size_t count) {
  const Lock lock(machine().mutex);
  if (count != 1 || access->location.id == pool->gpu ||
      access->flags != cudaMemAccessFlagsProtReadWrite) {
    return refuse(cudaErrorInvalidValue, "only opening a pool to one other GPU is simulated");
  }
  ++machine().counters.pools_opened;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  Lock lock(machine().mutex);
  machine().wait_for_all_gpus(lock, "cudaHostAlloc");
  return allocate(address, bytes, pinned);
}

cudaError_t cudaFreeHost(void* address) {
  Lock lock(machine().mutex);
  if (!machine().holds(pinned, address, 0))
    return refuse(cudaErrorInvalidValue, "not pinned memory");
  return release_when_idle(lock, address, "cudaFreeHost");
}

/// A copy from or to pageable memory makes the host wait for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  bool pageable = false;
  const cudaError_t status = on_stream(handle, [&](CUstream_st& stream) {
    if (stream.capture) return refuse_in_capture("cudaMemcpyAsync");
    const bool down = kind == cudaMemcpyDeviceToHost;
    const bool up = kind == cudaMemcpyHostToDevice;
    const void* host = down ? to : from;
    if ((!down && !machine().holds(stream.gpu, to, bytes)) ||
        (!up && !machine().holds(stream.gpu, from, bytes)) ||
        ((up || down) && machine().holds(stream.gpu, host, 1))) {
      return refuse(cudaErrorInvalidValue, "a copy's memory is not of the kind that it says");
    }
    pageable = (up || down) && !machine().holds(pinned, host, bytes);
    machine().counters.pageable_copies += pageable ? 1 : 0;
    const bool spoiled = stream.gpu == machine().settings.faulty_gpu && down && bytes >= 4096;
    return later(stream, [=] {
      std::memcpy(to, from, bytes);
      if (spoiled) std::memset(to, 0x7b, 4);
    });
  });
  return pageable ? cudaStreamSynchronize(handle) : status;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  const Lock lock(machine().mutex);
  machine().streams.insert(*stream = new CUstream_st{current_gpu(), {}});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  if (machine().streams.erase(stream) == 0) return cudaErrorInvalidResourceHandle;
  query(stream->last);  // A real stream finishes its work after it is destroyed.
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock(machine().mutex);
  const CUstream_st* stream = machine().find(handle);
  if (stream != nullptr && stream->capture) return refuse_in_capture("cudaStreamSynchronize");
  return stream != nullptr ? wait(lock, std::shared_ptr(stream->last))
                           : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (stream.capture || event->capture) return wait_in_capture(stream, *event);
    machine().enqueue(stream, {})->awaited = event->after;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{current_gpu(), {}};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock(machine().mutex);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (event->gpu != stream.gpu)
      return refuse(cudaErrorInvalidResourceHandle, "another GPU's event");
    *event = {stream.gpu, stream.last};
    if (stream.capture) record_in_capture(*event, stream);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock(machine().mutex);
  return event->capture ? refuse_in_capture("cudaEventQuery") : query(event->after);
}

// NOLINTEND(readability-identifier-naming)
