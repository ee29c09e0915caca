#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/profile.hpp"
#include "tpkit/cpu/background.hpp"
#include "tpkit/cpu/kernel_calls.hpp"
#include "tpkit/cpu/lanes.hpp"
#include "tpkit/cpu/transfer.hpp"

namespace tpkit::cpu {

/// The host's cores as a device. Calls return when their work is done. See `tpkit::Device`.
class Device : public detail::KernelCalls<> {
 public:
  static constexpr Memory memory = Memory::host;  ///< Its tensors are ordinary memory.

  /// It can keep to one order of arithmetic, and run tasks side by side.
  static constexpr Capabilities capabilities() { return {.exact = true, .tasks = true}; }

  /// A device with all the cores that the process may use, and a pool of its own.
  Device() : Device(Options{}) {}

  /// A device with a pool of its own. Throws `InvalidArgument` if this machine cannot follow
  /// `options`.
  explicit Device(const Options& options) : KernelCalls(options) {}

  /// The options in force. Without OpenMP, `threads` is 1 whatever was asked for.
  const Options& options() const { return options_; }
  /// What the pool holds now, and the most that it has held.
  MemoryStats memory_stats() const { return workers_.pool->stats(); }
  /// Where this device records how it spends its time, once a profile has been started.
  detail::Profile& profile() const { return *profile_; }

  /// A handle on the same pool that keeps to one order of arithmetic. tpkit's own kernels always
  /// do, so this only turns a library's products off.
  Device exact() const {
    Device same = *this;
    same.options_.products = Products::built_in;
    return same;
  }

  /// A new, contiguous tensor from the pool, whose elements are not set.
  Tensor empty(const Shape& shape, DType dtype = DType::f32) const {
    return workers_.allocate(shape, dtype);
  }

  /// A contiguous copy of `host` in the pool, converted to `dtype`.
  Tensor upload(const Tensor& host, DType dtype) const {
    Tensor result = empty(host.shape(), dtype);
    if (host.dims() == 0 || host.empty()) {
      host_copy(result, host);
    } else {
      workers_.split(host.size(0), host.count() / host.size(0),
                     [&](Range rows) { host_copy(result.slice(0, rows), host.slice(0, rows)); });
    }
    return result;
  }

  /// A contiguous copy of `tensor`.
  Tensor download(const Tensor& tensor) const { return upload(tensor, tensor.dtype()); }

  /// Calls `uploads` on another thread, and returns a function that waits for it.
  std::function<void()> prefetch(const std::invocable auto& uploads) const {
    return detail::in_background(uploads);
  }

  /// The type in which to keep a weight. Under f32 activations a 16-bit weight stays as it is
  /// stored, since products widen it exactly as they go.
  static DType weight_dtype(DType stored, DType activations) {
    return activations == DType::f32 && is_compute_type(stored) ? stored : activations;
  }

  /// Carries out each `Transfer` in turn.
  void transfer(std::span<const Transfer> transfers, Reduction reduction) const {
    if (transfers.empty()) return;
    const Span span(profile_.get(), detail::Activity::packing, "transfer");
    for (const Transfer& transfer : transfers) detail::Mover(transfer, reduction).run(workers_);
  }

  /// Solves a `MatmulProblem`. It is a template so that only its callers compile the kernels.
  template <std::same_as<MatmulProblem> Problem = MatmulProblem>
  void matmul(const Problem& problem) const {
    if (detail::has_only_built_in_formats(problem, /*or_interleaved*/ true))
      return multiply(problem);
    detail::matmul_as_dense(*this, problem);
  }

  /// Calls `task(device, index)` for independent tasks, which cost in proportion to `costs`. If
  /// they balance, each gets a device of one thread, so that no thread waits between small calls.
  void run_tasks(std::span<const Index> costs,
                 const std::invocable<const Device&, Index> auto& task) const {
    const Index count = std::ssize(costs);
    Index total = 0;
    Index largest = 0;
    for (const Index cost : costs) {
      total += cost;
      largest = std::max(largest, cost);
    }
    if (options_.threads == 1 || total == 0 || 2 * largest * options_.threads > total) {
      for (Index index = 0; index < count; ++index) task(*this, index);
      return;
    }
    const Span span = computing("tasks");
    Device single = *this;
    single.options_.threads = single.workers_.threads = 1;
    single.workers_.cores.clear();  // Its caller is pinned already.
    single.profile_ = nullptr;
    workers_.run(count, options_.threads,
                 [&](Index index, int /*thread*/) { task(single, index); });
  }

  /// Calls `kernel(row, lanes)` for each row, on as many threads as `rows` times `width` is worth.
  template <class Kernel>
  void for_rows(Index rows, Index width, const Kernel& kernel) const {
    constexpr std::string_view name = detail::kernel_name<Kernel>();
    const Span span = computing(name);
    workers_.split(rows, width, [&](Range part) {
#ifdef __x86_64__
      if (options_.isa == Isa::portable) return detail::run_rows_plainly(kernel, part);
#endif
      detail::run_rows(kernel, part);
    });
  }
};

static_assert(tpkit::Device<Device>);

}  // namespace tpkit::cpu
