#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "tpkit/core/tensor.hpp"

namespace tpkit {

/// What a device's pool has handed out and holds, in bytes.
struct MemoryStats {
  Index in_use = 0;       ///< Held by live tensors, each rounded up to the size of its block.
  Index peak_in_use = 0;  ///< The most that `in_use` has ever been.
  Index cached = 0;       ///< Freed by tensors, and kept for reuse.
  Index system_allocations = 0;  ///< A count: how often the pool had to ask the system for memory.
};

namespace detail {

/// Keeps freed blocks for reuse, so that a repeated pass asks the system for nothing. `System` has
/// `allocate(bytes)` and `release(block)`. Blocks keep the pool alive and any thread may free them.
template <class System>
class Pool : public std::enable_shared_from_this<Pool<System>> {
 public:
  explicit Pool(System system = {}) : system_(std::move(system)) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { release_cache(); }

  std::shared_ptr<void> allocate(Index bytes) {
    const Index size = size_class(bytes);
    return {take(size),
            [pool = this->shared_from_this(), size](void* block) { pool->give_back(block, size); }};
  }

  Tensor empty(const Shape& shape, DType dtype, Memory memory) {
    std::shared_ptr<void> block = allocate(bytes_of(shape, dtype));
    void* const data = block.get();
    return {data, dtype, shape, row_major_strides(shape), memory, std::move(block)};
  }

  MemoryStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  /// From now on, what is cached and what is in use together stay within the peak of what is in
  /// use. A repeated pass may then ask the system again.
  void stay_within_peak() {
    const std::lock_guard lock(mutex_);
    within_peak_ = true;
  }

 private:
  /// Sixteen sizes per doubling: nearby requests share blocks and waste at most 6%.
  static Index size_class(Index bytes) {
    const auto step = static_cast<Index>(std::bit_floor(to_size(bytes)) / 16);
    return round_up(std::max<Index>(bytes, 1), std::max<Index>(step, 256));
  }

  void* take(Index size) {
    const std::lock_guard lock(mutex_);
    void* block = nullptr;
    if (std::vector<void*>& blocks = cache_[size]; !blocks.empty()) {
      block = blocks.back();
      blocks.pop_back();
      stats_.cached -= size;
    } else {
      block = from_system(size);
    }
    stats_.in_use += size;
    stats_.peak_in_use = std::max(stats_.peak_in_use, stats_.in_use);
    return block;
  }

  void* from_system(Index size) {
    // Shapes that keep changing would otherwise leave a block of every size behind.
    constexpr Index always_kept = Index{64} << 20;
    if (stats_.cached > always_kept + 2 * stats_.peak_in_use) release_cache();
    if (within_peak_) release_cache(stats_.peak_in_use - stats_.in_use - size);
    ++stats_.system_allocations;
    try {
      return system_.allocate(size);
    } catch (const std::bad_alloc&) {
      release_cache();
      return system_.allocate(size);
    }
  }

  void give_back(void* block, Index size) {
    const std::lock_guard lock(mutex_);
    cache_[size].push_back(block);
    stats_.in_use -= size;
    stats_.cached += size;
  }

  /// Small blocks go first, until at most `kept` bytes are left.
  void release_cache(Index kept = 0) {
    for (auto& [size, blocks] : cache_) {
      for (; !blocks.empty() && stats_.cached > kept; blocks.pop_back()) {
        system_.release(blocks.back());
        stats_.cached -= size;
      }
    }
  }

  System system_;
  mutable std::mutex mutex_;
  std::map<Index, std::vector<void*>> cache_;
  MemoryStats stats_;
  bool within_peak_ = false;
};

}  // namespace detail
}  // namespace tpkit
