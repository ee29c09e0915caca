#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/core/pool.hpp"
#include "tpkit/cuda/stream.hpp"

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

/// Whatever can leave a stream waiting for good, such as a communicator whose peer has died.
struct Monitor {
  virtual ~Monitor() = default;
  /// Throws if the stream's work will not finish, or has finished with garbage.
  virtual void require_healthy() = 0;
};

/// Calls `done` until it says so: eagerly at first, then leaving the core to others.
template <class Done>
void poll_until(Done done) {
  using std::chrono::steady_clock;
  const steady_clock::time_point eager_until = steady_clock::now() + std::chrono::milliseconds(5);
  while (!done()) {
    if (steady_clock::now() < eager_until) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

/// A stream with the memory that is ordered by it: a freed block is reused at once, which is safe
/// because its next user comes later in the same stream.
class Queue {
 public:
  explicit Queue(Stream stream)
      : stream_(std::move(stream)),
        pool_(std::make_shared<Pool<GpuMemory>>(GpuMemory{stream_})),
        pinned_(std::make_shared<Pool<PinnedMemory>>(PinnedMemory{stream_.gpu()})) {}

  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    ignoring_errors([&] { poll_until([&] { return retire_copies(); }); });
  }

  const Stream& stream() const { return stream_; }
  MemoryStats memory_stats() const { return pool_->stats(); }

  Tensor empty(const Shape& shape, DType dtype) const {
    return pool_->empty(shape, dtype, Memory::device);
  }

  Tensor pinned(const Shape& shape, DType dtype) const {
    return pinned_->empty(shape, dtype, Memory::host);
  }

  /// Queues a copy between contiguous tensors.
  void copy_from_pinned(const Tensor& to, const Tensor& from) {
    copy(to, from, cudaMemcpyHostToDevice);
  }

  /// Queues a copy of a contiguous tensor, which can be read after `synchronize`.
  Tensor copy_to_pinned(const Tensor& from) {
    Tensor to = pinned(from.shape(), from.dtype());
    copy(to, from, cudaMemcpyDeviceToHost);
    return to;
  }

  /// Polls, where cudaStreamSynchronize would block past any deadline.
  void synchronize() {
    const Event end(stream_);
    poll_until([&] {
      const bool reached = end.reached();
      if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
      for (const auto& weak : monitors_) {
        if (const auto monitor = weak.lock()) monitor->require_healthy();
      }
      return reached;
    });
    copies_.clear();
    held_bytes_ = 0;
  }

  void watch(std::weak_ptr<Monitor> monitor) {
    std::erase_if(monitors_, [](const auto& weak) { return weak.expired(); });
    monitors_.push_back(std::move(monitor));
  }

  /// For a monitor that goes away with a failure that nobody has heard of.
  void fail_next_wait(std::exception_ptr failure) { failure_ = std::move(failure); }

 private:
  struct Copy {
    Event done;
    Tensor pinned;
  };

  /// The host reuses pinned memory at once, so that end is kept until the copy is known to be done.
  void copy(const Tensor& to, const Tensor& from, cudaMemcpyKind kind) {
    if (to.empty()) return;
    const UsingGpu current(stream_.gpu());
    check(cudaMemcpyAsync(to.address(), from.address(), to_size(to.bytes()), kind, stream_.get()),
          "cudaMemcpyAsync");
    copies_.push_back({Event(stream_), kind == cudaMemcpyHostToDevice ? from : to});
    held_bytes_ += to.bytes();
    if (copies_.size() > 64 || held_bytes_ > Index{64} << 20) retire_copies();
  }

  /// True if none is left.
  bool retire_copies() {
    for (; !copies_.empty() && copies_.front().done.reached(); copies_.pop_front()) {
      held_bytes_ -= copies_.front().pinned.bytes();
    }
    return copies_.empty();
  }

  Stream stream_;
  std::shared_ptr<Pool<GpuMemory>> pool_;
  std::shared_ptr<Pool<PinnedMemory>> pinned_;
  std::deque<Copy> copies_;
  Index held_bytes_ = 0;
  std::vector<std::weak_ptr<Monitor>> monitors_;
  std::exception_ptr failure_;
};

}  // namespace tpkit::cuda::detail
