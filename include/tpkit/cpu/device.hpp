#pragma once

#include <functional>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/profile.hpp"
#include "tpkit/cpu/background.hpp"
#include "tpkit/cpu/kernel_calls.hpp"
#include "tpkit/cpu/lanes.hpp"
#include "tpkit/cpu/transfer.hpp"
#include "tpkit/quant/int8.hpp"

namespace tpkit::cpu {

/// The host's cores as a device. Calls return when their work is done. See `tpkit::Device`.
class Device : public detail::KernelCalls<> {
 public:
  static constexpr Memory memory = Memory::host;
  using Windowed = Device;
  using Fusing = Device;
  using Prefetching = Device;
  using Exact = Device;

  Device() : Device(Options{}) {}

  explicit Device(const Options& options) : KernelCalls(options) {}

  const Options& options() const { return options_; }
  MemoryStats memory_stats() const { return workers_.pool->stats(); }
  detail::Profile& profile() const { return *profile_; }

  /// tpkit's own kernels always keep to one order, so this only turns a library's products off.
  Device exact() const {
    Device same = *this;
    same.options_.products = Products::built_in;
    return same;
  }

  Tensor empty(const Shape& shape, DType dtype = DType::f32) const {
    return workers_.allocate(shape, dtype);
  }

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

  Tensor download(const Tensor& tensor) const { return upload(tensor, tensor.dtype()); }

  /// Weights are fetched only where memory is short, so from then on the pool keeps less.
  std::function<void()> prefetch(const std::invocable auto& uploads) const {
    workers_.pool->stay_within_peak();
    return detail::in_background(uploads);
  }

  /// Products widen 16-bit weights as they go, which is exact and halves their memory.
  static DType weight_dtype(DType stored, DType activations) {
    return activations == DType::f32 && is_compute_type(stored) ? stored : activations;
  }

  void transfer(std::span<const Transfer> transfers, Reduction reduction) const {
    if (transfers.empty()) return;
    const Span span(profile_.get(), detail::Activity::packing, "transfer");
    for (const Transfer& transfer : transfers) detail::Mover(transfer, reduction).run(workers_);
  }

  template <class Kernel>
  void for_rows(Index rows, Index width, const Kernel& kernel) const {
    constexpr std::string_view name = detail::kernel_name<Kernel>();
    const Span span = computing(name);
    workers_.split(rows, width, [&](Range part) {
#ifdef __x86_64__
      if (options_.isa != Isa::portable) return detail::run_rows_avx2(kernel, part);
#endif
      detail::run_rows(kernel, part);
    });
  }
};

static_assert(WindowedDevice<Device> && FusingDevice<Device> && PrefetchingDevice<Device> &&
              ExactDevice<Device>);

}  // namespace tpkit::cpu
