#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "tpkit/core/function_ref.hpp"
#include "tpkit/core/pool.hpp"
#include "tpkit/core/tensor.hpp"
#include "tpkit/cpu/cores.hpp"

namespace tpkit::cpu::detail {

using namespace tpkit::detail;

struct HostMemory {
  static constexpr std::align_val_t alignment{64};
  static constexpr std::size_t huge_page = std::size_t{2} << 20;

  static void* allocate(Index bytes) {
    void* block = ::operator new(to_size(bytes), alignment);
#ifdef MADV_HUGEPAGE
    // Huge pages spare a product most of its TLB misses. Only those wholly inside the block are
    // asked for, so a block that is used in full costs no more memory.
    void* start = block;
    if (std::size_t space = to_size(bytes); std::align(huge_page, huge_page, start, space)) {
      madvise(start, space / huge_page * huge_page, MADV_HUGEPAGE);
    }
#endif
    return block;
  }

  static void release(void* block) { ::operator delete(block, alignment); }
};

/// A rank's threads and memory.
struct Workers {
  int threads = 1;
  std::vector<int> cores{};
  Index l2_bytes = l2_cache_bytes();
  std::shared_ptr<Pool<HostMemory>> pool =
      std::make_shared<Pool<HostMemory>>(HostMemory{}, /*arena_from*/ HostMemory::huge_page);

  Tensor allocate(const Shape& shape, DType dtype = DType::f32) const {
    return pool->empty(shape, dtype, Memory::host);
  }

  /// How many threads a job that touches `work` elements is worth.
  int threads_for(Index work) const {
    constexpr Index work_per_thread = 16384;
    return static_cast<int>(std::clamp<Index>(work / work_per_thread, 1, threads));
  }

  /// Calls `task(index, thread)` for each index below `count`, on up to `team` threads. `thread` is
  /// below both numbers, and no two calls under way share one.
  void run(Index count, int team, FunctionRef<void(Index, int)> task) const {
#ifdef _OPENMP
    if (team > 1 && count > 1) {
      std::exception_ptr error;  // An exception may not leave a parallel region.
      std::atomic_flag failed;
#pragma omp parallel for num_threads(team) schedule(dynamic)
      for (Index index = 0; index < count; ++index) {
        pin(cores, omp_get_thread_num());
        try {
          task(index, count < team ? static_cast<int>(index) : omp_get_thread_num());
        } catch (...) {
          if (!failed.test_and_set()) error = std::current_exception();
        }
      }
      if (error) std::rethrow_exception(error);
      return;
    }
#endif
    static_cast<void>(team);
    pin(cores, 0);
    for (Index index = 0; index < count; ++index) task(index, 0);
  }

  /// Calls `task(range)` on equal parts of [0, count), where each index stands for `cost` elements.
  void split(Index count, Index cost, FunctionRef<void(Range)> task) const {
    if (count == 0) return;
    const int team = threads_for(count * cost);
    pin(cores, 0);
    if (team == 1) return task({0, count});
    const Index part = ceil_div(count, team);
    run(ceil_div(count, part), team, [&](Index index, int /*thread*/) {
      task({index * part, std::min(count, (index + 1) * part)});
    });
  }
};

}  // namespace tpkit::cpu::detail
