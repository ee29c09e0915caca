#pragma once

#include <algorithm>
#include <memory>
#include <vector>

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
    if (problem.q.empty()) return;
    const std::vector<AttentionItem> items = items_of(problem);
    const int team = team_for(problem, items);
    const Index wanted = team == 1 ? 1 : Index{4} * team;
    const Index all = problem.q.size(0) * problem.q.size(1) * problem.k.size(2);
    const std::vector<AttentionTask> tasks =
        tasks_of(problem, items,
                 std::min(ceil_div(most_columns, problem.heads_per_kv), ceil_div(all, wanted)));
    const Index count = std::ssize(tasks);
    const Tensor scratch = scratch_for(tasks, std::min<Index>(team, count), /*backward*/ false);
    const bool in_pairs = dots_.bf16 && problem.q.dtype() == DType::bf16 &&
                          problem.k.dtype() == DType::bf16 && problem.q.size(3) % 2 == 0;
    const auto attend = in_pairs ? kernels().attend_with_dots : kernels().attend;
    workers_.run(count, team, [&](Index index, int thread) {
      attend(at(tasks, count - 1 - index), Rows<float>(scratch)[thread]);  // Late ones cost most.
    });
  }

  void attention_gradient(const AttentionGradientProblem& gradient) const {
    const Span span = computing("attention_gradient");
    const AttentionProblem& problem = gradient.forward;
    if (problem.q.empty()) return;
    const std::vector<AttentionItem> items = items_of(problem);
    const int team = team_for(problem, items);
    const std::vector<AttentionTask> tasks =
        tasks_of(problem, items, ceil_div(most_columns / 4, problem.heads_per_kv));
    // One thread takes all that is added to an item's KV head, so the order of the sums is fixed.
    Ranges groups;
    for (Index index = 0; index < std::ssize(tasks); ++index) {
      if (at(tasks, index).queries.start == 0) groups.push_back({index, index});
      ++groups.back().stop;
    }
    const Index count = std::ssize(groups);
    const Tensor scratch = scratch_for(tasks, std::min<Index>(team, count), /*backward*/ true);
    workers_.run(count, team, [&](Index group, int thread) {
      for (Index index = at(groups, group).start; index < at(groups, group).stop; ++index)
        kernels().differentiate(at(tasks, index), gradient, Rows<float>(scratch)[thread]);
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

  static std::vector<AttentionItem> items_of(const AttentionProblem& problem) {
    const AttentionItems all(problem);
    std::vector<AttentionItem> items;
    Index queries = 0;
    for (Index index = 0; index < all.count(); ++index) {
      queries += items.emplace_back(all[index]).queries;
      require(items.back().queries >= 0 && items.back().keys >= 0,
              "the sequence starts must not decrease");
    }
    require(queries == problem.q.size(0) * problem.q.size(1),
            "the sequence starts must cover every query");
    return items;
  }

  int team_for(const AttentionProblem& problem, const std::vector<AttentionItem>& items) const {
    Index work = 0;
    // With few queries, most of the time goes to reading the keys.
    for (const AttentionItem& item : items) {
      work += item.queries * problem.q.size(2) * ceil_div(item.keys, 16) +
              4 * item.keys * problem.k.size(2);
    }
    return workers_.threads_for(work * problem.q.size(3));
  }

  /// For each item and KV head in turn, its queries in even blocks of about `most`.
  std::vector<AttentionTask> tasks_of(const AttentionProblem& problem,
                                      const std::vector<AttentionItem>& items, Index most) const {
    std::vector<AttentionTask> tasks;
    for (const AttentionItem& item : items) {
      if (item.queries == 0) continue;
      const PackedKeys packed(item);
      const Index block =
          round_up(ceil_div(item.queries, ceil_div(item.queries, most)), kernels().panel);
      for (Index kv_head = 0; kv_head < problem.k.size(2); ++kv_head) {
        const Range group = Range{kv_head, kv_head + 1}.scaled(problem.heads_per_kv);
        const Range heads =
            intersect(group.shifted(-problem.first_in_group), {0, problem.q.size(2)});
        for (Index first = 0; first < item.queries && !heads.empty(); first += block) {
          const Range queries{first, std::min(first + block, item.queries)};
          tasks.push_back({problem, item, kv_head, heads, queries, packed.keys_of(queries)});
        }
      }
    }
    return tasks;
  }

  /// A row for each thread, which serves any of the `tasks`.
  Tensor scratch_for(const std::vector<AttentionTask>& tasks, Index team, bool backward) const {
    Index floats = 0;
    for (const AttentionTask& task : tasks) {
      floats = std::max(floats, kernels().attention_scratch(task.queries.size() * task.heads.size(),
                                                            task.problem.q.size(3), backward));
    }
    return workers_.allocate({team, round_up(floats, 16)});
  }

  DotInstructions dots_;
};

}  // namespace tpkit::cpu::detail
