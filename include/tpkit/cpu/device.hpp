#pragma once

#include <memory>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/profile.hpp"
#include "tpkit/cpu/cores.hpp"
#include "tpkit/cpu/isa.hpp"
#include "tpkit/cpu/lanes.hpp"
#include "tpkit/cpu/openblas.hpp"
#include "tpkit/cpu/product.hpp"
#include "tpkit/cpu/transfer.hpp"

namespace tpkit::cpu {

/// Who multiplies matrices of many rows: tpkit's kernels or `Options::library`. `automatic` gives a
/// library all of them on a processor without AVX2, and OpenBLAS large f32 ones under AVX2.
enum class Products : std::uint8_t { automatic, built_in, library };

struct Options {
  int threads = threads_per_rank();  ///< Without OpenMP there is only one.
  Isa isa = best_isa();
  Products products = Products::automatic;
  /// OpenBLAS if the build found it, else none. Or `eigen_product`, or your own.
  LibraryProduct library = detail::openblas_product;
};

/// The host's cores as a device. Calls return when their work is done. See `tpkit::Device`.
class Device {
 public:
  static constexpr Memory memory = Memory::host;
  using Windowed = Device;

  Device() : Device(Options{}) {}

  explicit Device(const Options& options)
      : options_(options), kernels_(&detail::kernels_for(options.isa)) {
    detail::require(options.threads >= 1, "a rank needs at least one thread, got ",
                    options.threads);
    detail::require(options.library || options.products != Products::library,
                    "Products::library needs Options::library, which is null without OpenBLAS");
#ifndef _OPENMP
    options_.threads = 1;
#endif
    workers_.threads = options_.threads;
  }

  const Options& options() const { return options_; }
  MemoryStats memory_stats() const { return workers_.pool->stats(); }
  detail::Profile& profile() const { return *profile_; }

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

  void matmul(const Tensor& out, const Matrix& x, const Matrix& weight,
              const Tensor& bias = {}) const {
    const Span span = computing("matmul");
    const detail::Product product(workers_, *kernels_, out, x, weight, bias);
    product.run(is_for_library(product) ? options_.library : nullptr);
  }

  void attention(const AttentionProblem& problem) const {
    using detail::ceil_div;
    const Span span = computing("attention");
    const Tensor& q = problem.q;
    if (q.empty()) return;
    const Index groups = q.size(0) * problem.k.size(2);
    const int team = workers_.threads_for(q.count() * ceil_div(problem.k.size(1), 16));

    const Index wanted = std::max(ceil_div(q.size(1) * problem.heads_per_kv, most_columns),
                                  team == 1 ? 1 : ceil_div(Index{4} * team, groups));
    const Index block = detail::round_up(ceil_div(q.size(1), wanted), kernels_->panel);
    const Index blocks = ceil_div(q.size(1), block);
    detail::Workers::run(groups * blocks, team, [&](Index index) {
      const Index first = (blocks - 1 - index % blocks) * block;  // Late causal queries cost most.
      const detail::AttentionTask task = task_of(problem, index / blocks, {first, first + block});
      if (!task.heads.empty()) kernels_->attend(task, scratch_for(task).data<float>());
    });
  }

  void attention_gradient(const AttentionGradientProblem& gradient) const {
    const Span span = computing("attention_gradient");
    const AttentionProblem& problem = gradient.forward;
    const Tensor& q = problem.q;
    if (q.empty()) return;
    const int team = workers_.threads_for(q.count() * detail::ceil_div(problem.k.size(1), 16));
    const Index block =
        detail::round_up(detail::ceil_div(most_columns / 4, problem.heads_per_kv), kernels_->panel);
    // One thread takes all that is added to a KV head, so the order of the sums is fixed.
    detail::Workers::run(q.size(0) * problem.k.size(2), team, [&](Index group) {
      for (Index first = 0; first < q.size(1); first += block) {
        const detail::AttentionTask task = task_of(problem, group, {first, first + block});
        if (task.heads.empty()) return;
        kernels_->differentiate(task, gradient, scratch_for(task).data<float>());
      }
    });
  }

 private:
  using Span = detail::Profile::Span;

  /// As many queries times heads as keep a task's state in the L2 cache.
  static constexpr Index most_columns = 1024;

  Span computing(std::string_view name) const {
    return {profile_.get(), detail::Activity::compute, name};
  }

  bool is_for_library(const detail::Product& product) const {
    if (options_.products != Products::automatic) return options_.products == Products::library;
    return options_.isa == Isa::portable ||
           (options_.library == LibraryProduct{detail::openblas_product} &&
            product.suits_library() && detail::openblas_is_faster(options_.isa));
  }

  /// `group` counts the KV heads of all batch items.
  static detail::AttentionTask task_of(const AttentionProblem& problem, Index group,
                                       Range queries) {
    const Index kv_head = group % problem.k.size(2);
    const Range heads = Range{kv_head, kv_head + 1}.scaled(problem.heads_per_kv);
    return {problem, group / problem.k.size(2), kv_head,
            intersect(heads.shifted(-problem.first_in_group), {0, problem.q.size(2)}),
            intersect(queries, {0, problem.q.size(1)})};
  }

  Tensor scratch_for(const detail::AttentionTask& task) const {
    const Index columns = task.queries.size() * task.heads.size();
    return empty({kernels_->attention_scratch(columns, task.problem.q.size(3))});
  }

  Options options_;
  const detail::Kernels* kernels_;
  detail::Workers workers_;
  std::shared_ptr<detail::Profile> profile_ = std::make_shared<detail::Profile>();
};

static_assert(WindowedDevice<Device>);

}  // namespace tpkit::cpu
