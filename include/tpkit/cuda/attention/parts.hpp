#pragma once

#include <array>

#include "tpkit/core/band.hpp"
#include "tpkit/cuda/runtime/error.hpp"

// Cuts attention into parts that a library of fused kernels can take.

namespace tpkit::cuda::detail {

/// Attention's backward or, if `d_out` is absent, its forward.
using AttentionWork = AttentionGradientProblem;

/// The batch items, queries and heads in `box`, with only the keys that their band reaches.
inline AttentionWork part_of(AttentionWork work, const std::array<Range, 3>& box) {
  const auto [items, queries, heads] = box;
  AttentionProblem& problem = work.forward;
  const Band band(problem);
  const Range keys{band.keys_of(queries.start).start, band.keys_of(queries.stop - 1).stop};
  const Range in_groups = heads.shifted(problem.first_in_group);
  const Range kv_heads{in_groups.start / problem.heads_per_kv,
                       ceil_div(in_groups.stop, problem.heads_per_kv)};
  for (Tensor* x :
       {&problem.q, &problem.out, &problem.log_sum_exp, &work.d_out, &work.delta, &work.d_q}) {
    if (*x) *x = x->slice(0, items).slice(1, queries).slice(2, heads);
  }
  for (Tensor* x : {&problem.k, &problem.v, &work.d_k, &work.d_v}) {
    if (*x) *x = x->slice(0, items).slice(1, keys).slice(2, kv_heads);
  }
  for (Tensor* table : {&problem.mask.key_mask, &problem.mask.sequence_ids}) {
    if (*table) *table = table->slice(0, items);
  }
  problem.mask.query_offset += queries.start;
  problem.mask.key_offset += keys.start;
  if (kv_heads.size() == 1) problem.heads_per_kv = heads.size();
  problem.first_in_group = kv_heads.size() == 1 ? 0 : in_groups.start % problem.heads_per_kv;
  return work;
}

/// Calls `visit` with parts that together do `whole`, which has queries. A part either has no keys,
/// or has equal groups of heads and a band that touches each of its queries and keys.
///
/// A repeatable backward stores a value for each pair of a query and a key in each head, and
/// sequence ids need one for each pair. A part with several queries stores at most `most_pairs`.
template <class Visit>
void for_each_part(const AttentionWork& whole, Index most_pairs, const Visit& visit) {
  const Shape shape = whole.forward.q.shape();
  const std::array<Range, 3> all{{{0, shape[0]}, {0, shape[1]}, {0, shape[2]}}};
  const AttentionWork work = part_of(whole, all);
  const auto cut = [&](std::size_t dim, Index middle) {
    for (const Range half : {Range{0, middle}, Range{middle, all[dim].stop}}) {
      std::array<Range, 3> box = all;
      box[dim] = half;
      for_each_part(part_of(work, box), most_pairs, visit);
    }
  };
  const AttentionProblem& problem = work.forward;
  if (problem.k.empty()) return visit(work);

  const Index keys = problem.k.size(1);
  const Band band(problem);
  const Range seeing{band.queries_of(0).start, band.queries_of(keys - 1).stop};
  if (seeing.start > 0) return cut(1, seeing.start);
  if (seeing.stop < shape[1]) return cut(1, seeing.stop);

  const Index group = problem.heads_per_kv;
  if (problem.first_in_group > 0) return cut(2, group - problem.first_in_group);
  if (shape[2] % group != 0) return cut(2, shape[2] / group * group);

  const Index stored_heads = work.d_out ? shape[2] : problem.mask.sequence_ids ? 1 : 0;
  if (shape[0] * shape[1] * stored_heads > most_pairs / keys) {
    // Queries come last, since both halves then write a gradient for every key.
    if (shape[0] > 1) return cut(0, shape[0] / 2);
    if (stored_heads > group) return cut(2, problem.k.size(2) / 2 * group);
    if (shape[1] > 1) return cut(1, shape[1] / 2);
  }
  visit(work);
}

}  // namespace tpkit::cuda::detail
