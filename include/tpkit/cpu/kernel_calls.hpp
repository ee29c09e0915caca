#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>
#include <utility>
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
    // A large group, as in latent attention, is cut so that even one query keeps all threads busy.
    const Index heads = std::min<Index>(problem.heads_per_kv, 16);
    const Index all = problem.q.size(0) * problem.q.size(1) * problem.k.size(2) *
                      ceil_div(problem.heads_per_kv, heads);
    const Index columns = most_columns / ceil_div(std::max<Index>(problem.q.size(3), 1), 256);
    std::vector<AttentionTask> tasks = by_segments(
        tasks_of(problem, items, std::min(ceil_div(columns, heads), ceil_div(all, wanted)), heads));
    const Tensor partials = place_partials(tasks);
    const Index count = std::ssize(tasks);
    const Tensor scratch = scratch_for(tasks, std::min<Index>(team, count), /*backward*/ false);
    const bool in_pairs = dots_.bf16 && problem.q.dtype() == DType::bf16 &&
                          problem.k.dtype() == DType::bf16 && problem.q.size(3) % 2 == 0;
    const auto attend = in_pairs ? kernels().attend_with_dots : kernels().attend;
    // The thread that finishes the last of a query's segments joins them.
    std::vector<std::atomic<Index>> done(tasks.size());
    workers_.run(count, team, [&](Index index, int thread) {
      const AttentionTask& task = at(tasks, count - 1 - index);  // Late ones cost most.
      attend(task, Rows<float>(scratch)[thread]);
      if (task.partials && ++at(done, task.segments.start) == task.segments.size())
        kernels().join(at(tasks, task.segments.start));
    });
  }

  void attention_gradient(const AttentionGradientProblem& gradient) const {
    const Span span = computing("attention_gradient");
    const AttentionProblem& problem = gradient.forward;
    if (problem.q.empty()) return;
    const std::vector<AttentionItem> items = items_of(problem);
    const int team = team_for(problem, items);
    const std::vector<AttentionTask> tasks = tasks_of(
        problem, items, ceil_div(most_columns / 4, problem.heads_per_kv), problem.heads_per_kv);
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
    Product<Later> product(workers_, kernels(), problem.x);
    if (int8) int8_block(problem);  // Checks the formats.
    for (const auto& [out, weight, bias] : problem.outputs) product.add(out, weight, bias);
    if (!product.is_uniform()) {
      for (const MatmulOutput& output : problem.outputs)
        multiply({problem.x, {&output, 1}, problem.activations, int8});
      return;
    }
    const Span span = computing("matmul");
    if (product.has_runs())
      return product.run(!int8        ? kernels().runs
                         : dots_.int8 ? kernels().int8_dot_runs
                                      : kernels().int8_runs);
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

  bool is_for_library(const Product<Later>& product) const {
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

  /// For each item and KV head in turn, its queries in even blocks of about `most`, with up to
  /// `most_heads` of their heads.
  std::vector<AttentionTask> tasks_of(const AttentionProblem& problem,
                                      const std::vector<AttentionItem>& items, Index most,
                                      Index most_heads) const {
    std::vector<AttentionTask> tasks;
    for (const AttentionItem& item : items) {
      if (item.queries == 0) continue;
      const PackedKeys packed(item);
      const Index origin = first_unmasked(item);
      const Index block =
          round_up(ceil_div(item.queries, ceil_div(item.queries, most)), kernels().panel);
      for (Index kv_head = 0; kv_head < problem.k.size(2); ++kv_head) {
        const Range group = Range{kv_head, kv_head + 1}.scaled(problem.heads_per_kv);
        const Range heads =
            intersect(group.shifted(-problem.first_in_group), {0, problem.q.size(2)});
        for (Index first = 0; first < item.queries; first += block) {
          const Range queries{first, std::min(first + block, item.queries)};
          const Range seen{std::max(origin, item.band.keys_of(first).start),
                           item.band.keys_of(queries.stop - 1).stop};
          for (Index head = heads.start; head < heads.stop; head += most_heads) {
            tasks.push_back({problem, item, kv_head, intersect(heads, {head, head + most_heads}),
                             queries, intersect(packed.keys_of(queries), seen), origin});
          }
        }
      }
    }
    return tasks;
  }

  /// Cuts each task of a single query into one for each segment of its keys, for threads to share.
  static std::vector<AttentionTask> by_segments(const std::vector<AttentionTask>& whole) {
    std::vector<AttentionTask> tasks;
    for (const AttentionTask& task : whole) {
      const Index first = std::ssize(tasks);
      tasks.push_back(task);
      if (task.queries.size() > 1 || task.keys.empty()) continue;
      while ((tasks.back().keys.stop = task.end_of(tasks.back().keys.start, key_segment)) <
             task.keys.stop) {
        const Index start = tasks.back().keys.stop;
        tasks.emplace_back(task).keys.start = start;
      }
      for (AttentionTask& part : std::span(tasks).subspan(to_size(first)))
        part.segments = {first, std::ssize(tasks)};
    }
    return tasks;
  }

  /// Gives the tasks of segments their `partials`, in the tensor that it returns.
  Tensor place_partials(std::vector<AttentionTask>& tasks) const {
    Index columns = 0;
    for (const AttentionTask& task : tasks) columns += task.segments.empty() ? 0 : task.columns();
    if (columns == 0) return {};
    const Tensor all = workers_.allocate({columns, tasks[0].partial_size()});
    float* next = all.data<float>();
    for (AttentionTask& task : tasks) {
      if (!task.segments.empty())
        task.partials = std::exchange(next, next + task.columns() * task.partial_size());
    }
    return all;
  }

  /// A row for each thread, which serves any of the `tasks`.
  Tensor scratch_for(const std::vector<AttentionTask>& tasks, Index team, bool backward) const {
    Index floats = 0;
    for (const AttentionTask& task : tasks) {
      floats =
          std::max(floats, kernels().attention_scratch(task.columns(), task.widest(), backward));
    }
    return workers_.allocate({team, round_up(floats, 16)});
  }

  DotInstructions dots_;
};

}  // namespace tpkit::cpu::detail
