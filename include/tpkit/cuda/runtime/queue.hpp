#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/cuda/runtime/graph.hpp"

namespace tpkit::cuda::detail {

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
        pinned_(std::make_shared<Pool<PinnedMemory>>(PinnedMemory{gpu()})) {}

  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    ignoring_errors([&] {
      poll_until([&] { return retire_copies(); });
      if (!prefetches_.empty()) poll_until([&] { return prefetches_.back().done.reached(); });
    });
  }

  int gpu() const { return stream_.gpu(); }

  /// Where kernels go. A graph is captured from a stream of its own, since the caller's may be one
  /// that cannot be captured, and so that allocations and uploads stay outside the graph.
  const Stream& stream() const { return capture_ ? capture_->stream : stream_; }

  /// The one stream for all kernels that wait for other GPUs. In several, two GPUs could each start
  /// a different one first, and wait for each other.
  const Stream& exchange_stream() {
    if (!exchanges_) exchanges_ = Stream::create(stream_.gpu(), /*urgent=*/true);
    return *exchanges_;
  }

  MemoryStats memory_stats() const { return pool_->stats(); }

  Tensor empty(const Shape& shape, DType dtype) const {
    return capture_ ? capture_->graph->empty(shape, dtype)
                    : pool_->empty(shape, dtype, Memory::device);
  }

  /// Host memory for a copy. It is pinned, unless pinning more could deadlock the process.
  Tensor pinned(const Shape& shape, DType dtype) const {
    if (Tensor reserved = reserve_ ? reserve_->empty(shape, dtype) : Tensor{}) return reserved;
    return shares_process_ ? host_tensor(shape, dtype) : pinned_->empty(shape, dtype, Memory::host);
  }

  /// Sets so many bytes of pinned memory aside, unless it has done so before.
  void reserve_pinned(Index bytes) {
    if (!reserve_ && bytes > 0) reserve_ = std::make_shared<PinnedReserve>(gpu(), bytes);
  }

  /// Whether other threads of the process may have kernels that wait for this GPU.
  bool shares_process() const { return shares_process_; }
  void share_process(bool shares) { shares_process_ = shares; }

  /// For before a library may load a kernel. That can wait for this GPU's exchanges, while it keeps
  /// the peers' threads from launching their ends of them.
  void prepare_to_load() {
    if (shares_process_ && exchanges_ && !capture_) wait_for(Event(*exchanges_));
  }

  /// A copy of the result of `pinned`, on the GPU. A graph that is being captured keeps it.
  Tensor upload(const Tensor& from) {
    Tensor to = pool_->empty(from.shape(), from.dtype(), Memory::device);
    copy_from_pinned(to, from);
    if (capture_) capture_->graph->keep(to);
    return to;
  }

  /// Queues a copy between contiguous tensors.
  void copy_from_pinned(const Tensor& to, const Tensor& from) {
    if (held_back_ == nullptr) return copy(to, from, cudaMemcpyHostToDevice);
    held_back_->to.push_back(to);
    held_back_->from.push_back(from);
  }

  /// GPU memory that another process can open. It is ordered by the stream too.
  Tensor sharable(const Shape& shape, DType dtype) const {
    return sharable_->empty(shape, dtype, Memory::device);
  }

  /// Returns the graph of what `work` queues.
  std::shared_ptr<Graph> capture(const std::function<void()>& work) {
    require(!capture_, "a graph cannot be captured within another");
    const auto graph = std::make_shared<Graph>(pool_);
    {
      const std::lock_guard lock(graphs_mutex_);
      std::erase_if(graphs_, [](const auto& weak) { return weak.expired(); });
      graphs_.push_back(graph);
    }
    const Stream stream = Stream::create(gpu(), /*urgent=*/false);
    const std::shared_ptr<void> capturing(nullptr, [this](void*) { capture_.reset(); });
    capture_ = {stream, graph.get()};
    graph->capture(stream, work);
    return graph;
  }

  /// The graph that is being captured, or null.
  Graph* capturing() const { return capture_ ? capture_->graph : nullptr; }

  /// Returns false if the graph was dropped. Its exchanges keep their place among the others.
  bool launch(Graph& graph) {
    if (!exchanges_ || !graph.has_exchanges()) return graph.launch(stream_);
    const Stream exchanges = *exchanges_;
    Event(exchanges).precede(stream_);
    const bool launched = graph.launch(stream_);
    Event(stream_).precede(exchanges);
    return launched;
  }

  /// Ends all graphs, or those with an exchange of `owner`. Any thread may call it.
  void drop_graphs(const void* owner = nullptr) {
    const std::lock_guard lock(graphs_mutex_);
    for (const auto& weak : graphs_) {
      if (const auto graph = weak.lock()) graph->drop(owner);
    }
  }

  /// Counts a look at the GPU's progress, which a graph cannot hold.
  void note_host_wait() {
    require<Error>(!capture_, "the host cannot wait for work that is being captured as a graph");
    ++host_waits_;
  }
  Index host_waits() const { return host_waits_; }

  /// Calls `uploads`, and queues its copies in a second stream, where they overlap with the work
  /// that this one is given until the result is called.
  std::function<void()> prefetch(const std::function<void()>& uploads) {
    note_host_wait();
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
    note_host_wait();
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

  struct Capture {
    Stream stream;
    Graph* graph;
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

  void start_copy(const Tensor& to, const Tensor& from, cudaMemcpyKind kind, const Stream& stream) {
    if (to.empty()) return;
    // With memory that is not pinned the call itself would wait, and past any deadline.
    const Tensor& host = kind == cudaMemcpyHostToDevice ? from : to;
    if (shares_process_ && !(reserve_ && reserve_->owns(host))) wait_for(Event(stream));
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
  std::shared_ptr<Pool<GpuMemory>> pool_;
  std::shared_ptr<Pool<PinnedMemory>> pinned_;
  std::shared_ptr<Pool<SharableMemory>> sharable_ =
      std::make_shared<Pool<SharableMemory>>(SharableMemory{gpu()});
  std::shared_ptr<PinnedReserve> reserve_;
  bool shares_process_ = false;
  std::optional<Capture> capture_;
  std::mutex graphs_mutex_;
  std::vector<std::weak_ptr<Graph>> graphs_;
  Index host_waits_ = 0;
  std::deque<Copy> copies_;
  Index held_bytes_ = 0;
  std::optional<Stream> side_;
  Uploads* held_back_ = nullptr;  ///< While `prefetch` collects them.
  std::deque<Prefetch> prefetches_;
  std::vector<std::weak_ptr<Monitor>> monitors_;
  std::exception_ptr failure_;
};

}  // namespace tpkit::cuda::detail
