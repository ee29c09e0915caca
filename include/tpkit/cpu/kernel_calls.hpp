#pragma once

#include <algorithm>
#include <memory>

#include "tpkit/core/profile.hpp"
#include "tpkit/cpu/options.hpp"
#include "tpkit/cpu/packed_keys.hpp"
#include "tpkit/quant/matmul.hpp"

namespace tpkit::cpu::detail {

/// The part of `cpu::Device` that deals products and attention to the vector kernels. It is a
/// template so that a source file which calls neither does not compile them.
template <class Later = void>
class KernelCalls {
 public:
  void attention(const AttentionProblem& problem) const {
    const Span span = computing("attention");
    const Tensor& q = problem.q;
    if (q.empty()) return;
    const Index groups = q.size(0) * problem.k.size(2);
    // With few queries, most of the time goes to reading the keys.
    const int team =
        workers_.threads_for(q.count() * ceil_div(problem.k.size(1), 16) + 4 * problem.k.count());

    const Index wanted = std::max(ceil_div(q.size(1) * problem.heads_per_kv, most_columns),
                                  team == 1 ? 1 : ceil_div(Index{4} * team, groups));
    const Index block = round_up(ceil_div(q.size(1), wanted), kernels().panel);
    const Index blocks = ceil_div(q.size(1), block);
    const Tensor scratch =
        scratch_for(problem, block, std::min<Index>(team, groups * blocks), /*backward*/ false);
    const bool in_pairs = dots_.bf16 && q.dtype() == DType::bf16 &&
                          problem.k.dtype() == DType::bf16 && q.size(3) % 2 == 0;
    const auto attend = in_pairs ? kernels().attend_with_dots : kernels().attend;
    const PackedKeys packed(problem);
    // With few queries a thread takes neighbouring KV heads, whose keys lie side by side.
    const Index tasks = groups * blocks;
    const Index lots = blocks == 1 ? std::min(tasks, Index{4} * team) : tasks;
    workers_.run(lots, team, [&](Index lot, int thread) {
      for (Index index = tasks * lot / lots; index < tasks * (lot + 1) / lots; ++index) {
        const Index first = (blocks - 1 - index % blocks) * block;  // Late causal ones cost most.
        const AttentionTask task = task_of(problem, packed, index / blocks, {first, first + block});
        if (!task.heads.empty()) attend(task, Rows<float>(scratch)[thread]);
      }
    });
  }

  void attention_gradient(const AttentionGradientProblem& gradient) const {
    const Span span = computing("attention_gradient");
    const AttentionProblem& problem = gradient.forward;
    const Tensor& q = problem.q;
    if (q.empty()) return;
    const int team = workers_.threads_for(q.count() * ceil_div(problem.k.size(1), 16));
    const Index block = round_up(ceil_div(most_columns / 4, problem.heads_per_kv), kernels().panel);
    const Tensor scratch = scratch_for(
        problem, block, std::min<Index>(team, q.size(0) * problem.k.size(2)), /*backward*/ true);
    const PackedKeys packed(problem);
    // One thread takes all that is added to a KV head, so the order of the sums is fixed.
    workers_.run(q.size(0) * problem.k.size(2), team, [&](Index group, int thread) {
      for (Index first = 0; first < q.size(1); first += block) {
        const AttentionTask task = task_of(problem, packed, group, {first, first + block});
        if (task.heads.empty()) return;
        kernels().differentiate(task, gradient, Rows<float>(scratch)[thread]);
      }
    });
  }

 protected:
  using Span = Profile::Span;

  explicit KernelCalls(const Options& options) : options_(options) {
    require(std::ranges::count(usable_isas(), options.isa) > 0, "this processor cannot run the ",
            options.isa, " kernels; its best is ", best_isa());
    require(options.threads >= 1, "a rank needs at least one thread, got ", options.threads);
    require(options.library || options.products != Products::library,
            "Products::library needs Options::library, which is null without OpenBLAS");
#ifndef _OPENMP
    options_.threads = 1;
#endif
    workers_.threads = options_.threads;
    workers_.cores = options_.cores;
    if (options.dot_instructions) dots_ = dot_instructions(options.isa);
  }

  /// `matmul` for the built-in formats.
  void multiply(const MatmulProblem& problem) const {
    if (problem.outputs.empty()) return;
    const bool int8 = problem.round_x_to_int8;
    Product product(workers_, kernels(), problem.x);
    for (const auto& [out, weight, bias] : problem.outputs) {
      require(!int8 || weight.format == formats::nvfp4, "only NVFP4 weights take inputs in 8 bits");
      product.add(out, weight, bias);
    }
    if (!product.is_uniform()) {
      for (const MatmulOutput& output : problem.outputs)
        multiply({problem.x, {&output, 1}, problem.activations, int8});
      return;
    }
    const Span span = computing("matmul");
    if (int8) return product.run(dots_.int8 ? kernels().int8_dots : kernels().int8);
    if (is_for_library(product)) return product.run(options_.library);
    product.run(dots_.bf16 && product.is_all_bf16() ? kernels().bf16_dots : kernels().floats);
  }

  Span computing(std::string_view name) const { return {profile_.get(), Activity::compute, name}; }

  Options options_;
  Workers workers_;
  std::shared_ptr<Profile> profile_ = std::make_shared<Profile>();

 private:
  /// As many queries times heads as keep a task's state in the L2 cache.
  static constexpr Index most_columns = 1024;

  const Kernels& kernels() const { return kernels_for<Later>(options_.isa); }

  bool is_for_library(const Product& product) const {
    if (!options_.library || product.is_thin()) return false;
    const bool four_lanes = options_.isa == Isa::portable || options_.isa == Isa::neon;
    return options_.products == Products::library ||
           (options_.products == Products::automatic && four_lanes);
  }

  /// `group` counts the KV heads of all batch items.
  static AttentionTask task_of(const AttentionProblem& problem, const PackedKeys& packed,
                               Index group, Range queries) {
    const Index kv_head = group % problem.k.size(2);
    const Range heads = Range{kv_head, kv_head + 1}.scaled(problem.heads_per_kv);
    const Index batch = group / problem.k.size(2);
    queries = intersect(queries, {0, problem.q.size(1)});
    return {problem, batch,
            kv_head, intersect(heads.shifted(-problem.first_in_group), {0, problem.q.size(2)}),
            queries, packed.keys_of(batch, queries)};
  }

  /// A row for each thread, for tasks of up to so many `queries`.
  Tensor scratch_for(const AttentionProblem& problem, Index queries, Index team,
                     bool backward) const {
    const Tensor& q = problem.q;
    const Index columns = std::min(queries, q.size(1)) * std::min(problem.heads_per_kv, q.size(2));
    return workers_.allocate(
        {team, round_up(kernels().attention_scratch(columns, q.size(3), backward), 16)});
  }

  DotInstructions dots_;
};

}  // namespace tpkit::cpu::detail
