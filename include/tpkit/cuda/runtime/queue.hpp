#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/core/pool.hpp"
#include "tpkit/cuda/runtime/stream.hpp"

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

/// Freeing pinned memory waits for all GPUs of the process, and another rank's may be waiting for
/// this one. So while `keep` is set, a released block is kept, and serves any request that it fits.
class PinnedMemory {
 public:
  PinnedMemory(int gpu, std::shared_ptr<const std::atomic<bool>> keep)
      : gpu_(gpu), keep_(std::move(keep)) {}

  void* allocate(Index bytes) {
    if (const auto fitting = spare_.lower_bound(bytes); fitting != spare_.end())
      return spare_.extract(fitting).mapped();
    const UsingGpu current(gpu_);
    void* block = nullptr;
    check_allocation(cudaHostAlloc(&block, to_size(bytes), cudaHostAllocDefault), bytes,
                     "in pinned host memory");
    blocks_[block] = {bytes, {block, cudaFreeHost}};
    return block;
  }

  void release(void* block) {
    if (*keep_) {
      spare_.emplace(blocks_.at(block).bytes, block);
    } else {
      blocks_.erase(block);
    }
  }

 private:
  struct Block {
    Index bytes;
    std::shared_ptr<void> owner;
  };

  int gpu_;
  std::shared_ptr<const std::atomic<bool>> keep_;
  std::map<void*, Block> blocks_;
  std::multimap<Index, void*> spare_;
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
        pinned_(std::make_shared<Pool<PinnedMemory>>(PinnedMemory(stream_.gpu(), has_peers_))) {}

  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    ignoring_errors([&] {
      poll_until([&] { return retire_copies(); });
      if (!prefetches_.empty()) poll_until([&] { return prefetches_.back().done.reached(); });
    });
  }

  const Stream& stream() const { return stream_; }

  /// The one stream for all kernels that wait for other GPUs. In several, two GPUs could each start
  /// a different one first, and wait for each other.
  const Stream& exchange_stream() {
    if (!exchanges_) exchanges_ = Stream::create(stream_.gpu(), /*urgent=*/true);
    *has_peers_ = true;
    return *exchanges_;
  }

  MemoryStats memory_stats() const { return pool_->stats(); }

  Tensor empty(const Shape& shape, DType dtype) const {
    return pool_->empty(shape, dtype, Memory::device);
  }

  Tensor pinned(const Shape& shape, DType dtype) const {
    return pinned_->empty(shape, dtype, Memory::host);
  }

  /// Queues a copy between contiguous tensors.
  void copy_from_pinned(const Tensor& to, const Tensor& from) {
    if (held_back_ == nullptr) return copy(to, from, cudaMemcpyHostToDevice);
    held_back_->to.push_back(to);
    held_back_->from.push_back(from);
  }

  /// Calls `uploads`, and queues its copies in a second stream, where they overlap with the work
  /// that this one is given until the result is called.
  std::function<void()> prefetch(const std::function<void()>& uploads) {
    // The host would otherwise run ahead until the whole model lay in pinned memory.
    for (; prefetches_.size() > 1; prefetches_.pop_front()) wait_for(prefetches_.front().done);
    Uploads all;
    {
      const std::shared_ptr<void> holding(nullptr, [this](void*) { held_back_ = nullptr; });
      held_back_ = &all;
      uploads();
    }
    if (!side_) side_ = Stream::create(stream_.gpu(), /*urgent=*/false);
    const Stream side = *side_;
    Event(stream_).precede(side);  // Work that is queued may still use the targets' memory.
    for (std::size_t i = 0; i < all.to.size(); ++i)
      start_copy(all.to[i], all.from[i], cudaMemcpyHostToDevice, side);
    const Event done(side);
    prefetches_.push_back({done, std::move(all.from)});
    // Also if nobody asks for them, the targets go back to the pool only behind the copies.
    std::shared_ptr<void> targets(nullptr, [done, stream = stream_, kept = all.to](void*) {
      ignoring_errors([&] { done.precede(stream); });
    });
    return [targets = std::move(targets)]() mutable { targets.reset(); };
  }

  /// Queues a copy of a contiguous tensor, which can be read after `synchronize`.
  Tensor copy_to_pinned(const Tensor& from) {
    Tensor to = pinned(from.shape(), from.dtype());
    copy(to, from, cudaMemcpyDeviceToHost);
    return to;
  }

  void synchronize() {
    wait_for(Event(stream_));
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

  struct Uploads {
    Tensors to;
    Tensors from;
  };

  struct Prefetch {
    Event done;
    Tensors pinned;
  };

  /// Polls, where cudaStreamSynchronize would block past any deadline.
  void wait_for(const Event& event) {
    poll_until([&] {
      const bool reached = event.reached();
      if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
      for (const auto& weak : monitors_) {
        if (const auto monitor = weak.lock()) monitor->require_healthy();
      }
      return reached;
    });
  }

  static void start_copy(const Tensor& to, const Tensor& from, cudaMemcpyKind kind,
                         const Stream& stream) {
    if (to.empty()) return;
    const UsingGpu current(stream.gpu());
    check(cudaMemcpyAsync(to.address(), from.address(), to_size(to.bytes()), kind, stream.get()),
          "cudaMemcpyAsync");
  }

  /// The host reuses pinned memory at once, so that end is kept until the copy is known to be done.
  void copy(const Tensor& to, const Tensor& from, cudaMemcpyKind kind) {
    if (to.empty()) return;
    start_copy(to, from, kind, stream_);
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
  std::optional<Stream> exchanges_;
  std::shared_ptr<std::atomic<bool>> has_peers_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<Pool<GpuMemory>> pool_;
  std::shared_ptr<Pool<PinnedMemory>> pinned_;
  std::deque<Copy> copies_;
  Index held_bytes_ = 0;
  std::optional<Stream> side_;
  Uploads* held_back_ = nullptr;  ///< While `prefetch` collects them.
  std::deque<Prefetch> prefetches_;
  std::vector<std::weak_ptr<Monitor>> monitors_;
  std::exception_ptr failure_;
};

}  // namespace tpkit::cuda::detail
