#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "tpkit/core/arena.hpp"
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
///
/// A freed block is cached for a request of its size class. Blocks of `arena_from` bytes or more
/// share an `Arena` instead, which suits only a system whose untouched memory costs nothing.
template <class System>
class Pool : public std::enable_shared_from_this<Pool<System>> {
 public:
  explicit Pool(System system = {}, Index arena_from = std::numeric_limits<Index>::max())
      : system_(std::move(system)), arena_from_(arena_from) {}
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
    MemoryStats all = stats_;
    all.cached += arena_.freed();
    return all;
  }

 private:
  /// Sixteen sizes per doubling: nearby requests share blocks and waste at most 6%.
  static Index size_class(Index bytes) {
    const auto step = static_cast<Index>(std::bit_floor(to_size(bytes)) / 16);
    return round_up(std::max<Index>(bytes, 1), std::max<Index>(step, 256));
  }

  void* take(Index size) {
    const std::lock_guard lock(mutex_);
    void* const block = size >= arena_from_ ? from_arena(size) : from_cache(size);
    stats_.in_use += size;
    stats_.peak_in_use = std::max(stats_.peak_in_use, stats_.in_use);
    return block;
  }

  void* from_cache(Index size) {
    std::vector<void*>& blocks = cache_[size];
    if (blocks.empty()) return from_system(size, size).first;
    void* const block = blocks.back();
    blocks.pop_back();
    stats_.cached -= size;
    return block;
  }

  void* from_arena(Index size) {
    if (void* const block = arena_.take(size)) return block;
    // Doubling keeps the segments few, so that most holes can coalesce.
    const auto [start, bytes] = from_system(size, std::max(size, arena_.size()));
    arena_.add(start, bytes);
    return arena_.take(size);
  }

  /// Allocates `wanted` bytes, or only `needed` if memory is short. Returns the block and its size.
  std::pair<void*, Index> from_system(Index needed, Index wanted) {
    // Shapes that keep changing would otherwise leave a block of every size behind.
    constexpr Index always_kept = Index{64} << 20;
    if (stats_.cached + arena_.freed() > always_kept + 2 * stats_.peak_in_use) release_cache();
    ++stats_.system_allocations;
    try {
      return {system_.allocate(wanted), wanted};
    } catch (const std::bad_alloc&) {
      release_cache();
      return {system_.allocate(needed), needed};
    }
  }

  void give_back(void* block, Index size) {
    const std::lock_guard lock(mutex_);
    stats_.in_use -= size;
    if (size >= arena_from_) return arena_.give_back(block, size);
    cache_[size].push_back(block);
    stats_.cached += size;
  }

  void release_cache() {
    for (auto& [size, blocks] : cache_) {
      for (; !blocks.empty(); blocks.pop_back()) system_.release(blocks.back());
    }
    stats_.cached = 0;
    while (void* const segment = arena_.remove_unused()) system_.release(segment);
  }

  System system_;
  Index arena_from_;
  mutable std::mutex mutex_;
  std::map<Index, std::vector<void*>> cache_;
  Arena arena_;
  MemoryStats stats_;  // Its `cached` leaves out the arena.
};

}  // namespace detail
}  // namespace tpkit
