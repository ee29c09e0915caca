#pragma once

#include <memory>
#include <span>

#include "tpkit/core/device.hpp"
#include "tpkit/core/profile.hpp"
#include "tpkit/cpu/background.hpp"
#include "tpkit/cpu/cores.hpp"
#include "tpkit/cpu/isa.hpp"
#include "tpkit/cpu/lanes.hpp"
#include "tpkit/cpu/openblas.hpp"
#include "tpkit/cpu/product.hpp"
#include "tpkit/cpu/transfer.hpp"
#include "tpkit/quant/int8.hpp"

namespace tpkit::cpu {

/// Who multiplies matrices of many rows: tpkit's kernels or `Options::library`. `automatic` gives
/// them to the library on a processor without AVX2.
enum class Products : std::uint8_t { automatic, built_in, library };

struct Options {
  int threads = threads_per_rank();  ///< Without OpenMP there is only one.
  Isa isa = best_isa();
  Products products = Products::automatic;
  /// OpenBLAS if the build found it, else none. Or `eigen_product`, or your own.
  LibraryProduct library = detail::openblas_product;
  /// Whether to use AVX-512's bf16 and int8 dot products, if the processor has them. The portable
  /// kernels spell them out.
  bool dot_instructions = true;
};

/// The host's cores as a device. Calls return when their work is done. See `tpkit::Device`.
class Device {
 public:
  static constexpr Memory memory = Memory::host;
  using Windowed = Device;
  using Fusing = Device;
  using Prefetching = Device;
  using Exact = Device;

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
    if (options.dot_instructions) dots_ = detail::dot_instructions(options.isa);
  }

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

  void matmul(const Tensor& out, const Matrix& x, const Matrix& weight,
              const Tensor& bias = {}) const {
    const WeightedOutput only{out, detail::as_any(weight), bias};
    matmul_each(detail::as_any(x), {&only, 1}, false);
  }

  void matmul_each(const AnyMatrix& x, std::span<const WeightedOutput> outputs, bool int8) const {
    if (outputs.empty()) return;
    detail::Product product(workers_, *kernels_, x);
    for (const auto& [out, weight, bias] : outputs) {
      detail::require(!int8 || std::holds_alternative<Nvfp4View>(weight),
                      "only NVFP4 weights take inputs in 8 bits");
      product.add(out, weight, bias);
    }
    if (!product.is_uniform()) {
      for (const WeightedOutput& output : outputs) matmul_each(x, {&output, 1}, int8);
      return;
    }
    const Span span = computing("matmul");
    if (int8) return product.run(dots_.int8 ? kernels_->int8_dots : kernels_->int8);
    if (is_for_library(product)) return product.run(options_.library);
    product.run(dots_.bf16 && product.is_all_bf16() ? kernels_->bf16_dots : kernels_->floats);
  }

  void attention(const AttentionProblem& problem) const {
    using detail::ceil_div;
    const Span span = computing("attention");
    const Tensor& q = problem.q;
    if (q.empty()) return;
    const Index groups = q.size(0) * problem.k.size(2);
    // With few queries, most of the time goes to reading the keys.
    const int team =
        workers_.threads_for(q.count() * ceil_div(problem.k.size(1), 16) + 4 * problem.k.count());

    const Index wanted = std::max(ceil_div(q.size(1) * problem.heads_per_kv, most_columns),
                                  team == 1 ? 1 : ceil_div(Index{4} * team, groups));
    const Index block = detail::round_up(ceil_div(q.size(1), wanted), kernels_->panel);
    const Index blocks = ceil_div(q.size(1), block);
    const Tensor scratch = scratch_for(problem, block, std::min<Index>(team, groups * blocks));
    detail::Workers::run(groups * blocks, team, [&](Index index, int thread) {
      const Index first = (blocks - 1 - index % blocks) * block;  // Late causal queries cost most.
      const detail::AttentionTask task = task_of(problem, index / blocks, {first, first + block});
      if (!task.heads.empty()) kernels_->attend(task, Rows<float>(scratch)[thread]);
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
    const Tensor scratch =
        scratch_for(problem, block, std::min<Index>(team, q.size(0) * problem.k.size(2)));
    // One thread takes all that is added to a KV head, so the order of the sums is fixed.
    detail::Workers::run(q.size(0) * problem.k.size(2), team, [&](Index group, int thread) {
      for (Index first = 0; first < q.size(1); first += block) {
        const detail::AttentionTask task = task_of(problem, group, {first, first + block});
        if (task.heads.empty()) return;
        kernels_->differentiate(task, gradient, Rows<float>(scratch)[thread]);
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
    if (!options_.library || product.is_thin()) return false;
    return options_.products == Products::library ||
           (options_.products == Products::automatic && options_.isa == Isa::portable);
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

  /// A row for each thread, for tasks of up to so many `queries`.
  Tensor scratch_for(const AttentionProblem& problem, Index queries, Index team) const {
    const Tensor& q = problem.q;
    const Index columns = std::min(queries, q.size(1)) * std::min(problem.heads_per_kv, q.size(2));
    return empty({team, detail::round_up(kernels_->attention_scratch(columns, q.size(3)), 16)});
  }

  Options options_;
  const detail::Kernels* kernels_;
  detail::DotInstructions dots_;
  detail::Workers workers_;
  std::shared_ptr<detail::Profile> profile_ = std::make_shared<detail::Profile>();
};

static_assert(WindowedDevice<Device> && FusingDevice<Device> && PrefetchingDevice<Device> &&
              ExactDevice<Device>);

}  // namespace tpkit::cpu
