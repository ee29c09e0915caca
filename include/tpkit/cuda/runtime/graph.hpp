#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "tpkit/cuda/runtime/memory.hpp"

namespace tpkit::cuda::detail {

/// A CUDA graph, with the memory that its kernels use.
class Graph {
 public:
  explicit Graph(std::shared_ptr<Pool<GpuMemory>> lender)
      : pool_(std::make_shared<Pool<Borrowed>>(Borrowed{std::move(lender)})) {}

  /// A tensor for the captured work. Once freed, its memory serves only more of that work.
  Tensor empty(const Shape& shape, DType dtype) const {
    return pool_->empty(shape, dtype, Memory::device);
  }

  /// Keeps a tensor that the captured work reads.
  void keep(Tensor constant) { constants_.push_back(std::move(constant)); }

  /// Notes an exchange that `owner` has put into the graph. `posted` is given the end of each
  /// launch.
  void add_exchange(const void* owner, std::function<void(const Event&)> posted) {
    const std::lock_guard lock(mutex_);
    exchanges_.push_back({owner, std::move(posted)});
  }

  bool has_exchanges() const { return !exchanges_.empty(); }

  /// Becomes the work that the function `work` queues on `stream`.
  void capture(const Stream& stream, const std::function<void()>& work) {
    const UsingGpu current(stream.gpu());
    // The other modes forbid allocating, and the calls of NCCL's threads and of the watchdog.
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed),
          "cudaStreamBeginCapture");
    cudaGraph_t captured = nullptr;
    try {
      work();
    } catch (...) {
      abandon(stream);
      throw;
    }
    check(cudaStreamEndCapture(stream.get(), &captured), "cudaStreamEndCapture");
    const std::shared_ptr<CUgraph_st> outline(captured, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, captured, 0), "cudaGraphInstantiate");
    const std::lock_guard lock(mutex_);
    executable_ = {executable, cudaGraphExecDestroy};
    if (dropped_) executable_.reset();
  }

  /// Ends any capture on `stream`, and keeps nothing of it.
  static void abandon(const Stream& stream) {
    cudaGraph_t captured = nullptr;
    if (cudaStreamEndCapture(stream.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    cudaGetLastError();
  }

  /// Returns false if the graph was dropped.
  bool launch(const Stream& stream) {
    const UsingGpu current(stream.gpu());
    if (const std::shared_ptr<CUgraphExec_st> held = executable()) {
      check(cudaGraphLaunch(held.get(), stream.get()), "cudaGraphLaunch");
    } else {
      return false;
    }
    if (exchanges_.empty()) return true;
    const Event end(stream);
    for (const Exchange& exchange : exchanges_) exchange.posted(end);
    return true;
  }

  /// Ends the graph, unless an `owner` is given that has no exchange in it. Any thread may call it.
  void drop(const void* owner) {
    const std::lock_guard lock(mutex_);
    if (owner != nullptr && std::ranges::count(exchanges_, owner, &Exchange::owner) == 0) return;
    dropped_ = true;
    executable_.reset();
  }

 private:
  /// Takes blocks from the device's pool, and keeps them for as long as the graph lives.
  struct Borrowed {
    std::shared_ptr<Pool<GpuMemory>> lender;
    std::vector<std::shared_ptr<void>> blocks{};

    void* allocate(Index bytes) { return blocks.emplace_back(lender->allocate(bytes)).get(); }
    static void release(void* /*block*/) {}
  };

  struct Exchange {
    const void* owner;
    std::function<void(const Event&)> posted;
  };

  std::shared_ptr<CUgraphExec_st> executable() {
    const std::lock_guard lock(mutex_);
    return executable_;
  }

  std::shared_ptr<Pool<Borrowed>> pool_;
  Tensors constants_;
  std::vector<Exchange> exchanges_;
  std::mutex mutex_;
  bool dropped_ = false;
  std::shared_ptr<CUgraphExec_st> executable_;
};

}  // namespace tpkit::cuda::detail
