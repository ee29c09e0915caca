#pragma once

#include "tpkit/core/band.hpp"

// Attention on any device. One that is not a `WindowedDevice` never sees a window: it gets a call
// for each query, with only the keys in that query's window.

namespace tpkit::detail {

/// One query of one batch item, and the keys in its window.
struct OneQuery {
  Range item;
  Range query;
  Range keys;

  Tensor of_query(const Tensor& x) const { return x ? x.slice(0, item).slice(1, query) : x; }
  Tensor of_keys(const Tensor& x) const { return x.slice(0, item).slice(1, keys); }

  AttentionProblem of(AttentionProblem problem) const {
    for (Tensor* x : {&problem.out, &problem.log_sum_exp, &problem.q}) *x = of_query(*x);
    for (Tensor* x : {&problem.k, &problem.v}) *x = of_keys(*x);
    AttentionMask& mask = problem.mask;
    for (Tensor* table : {&mask.key_mask, &mask.sequence_ids}) {
      if (*table) *table = table->slice(0, item);
    }
    mask.query_offset += query.start;
    mask.key_offset += keys.start;
    mask.window = 0;
    return problem;
  }
};

template <class Visit>
void for_each_query(const AttentionProblem& problem, Visit visit) {
  const Band band(problem);
  for (Index item = 0; item < problem.q.size(0); ++item) {
    for (Index query = 0; query < problem.q.size(1); ++query) {
      visit(OneQuery{{item, item + 1}, {query, query + 1}, band.keys_of(query)});
    }
  }
}

template <Device D>
void run_attention(const D& device, const AttentionProblem& problem) {
  if (WindowedDevice<D> || problem.mask.window == 0) return device.attention(problem);
  for_each_query(problem, [&](const OneQuery& one) { device.attention(one.of(problem)); });
}

template <Device D>
void run_attention_gradient(const D& device, const AttentionGradientProblem& problem) {
  if (WindowedDevice<D> || problem.forward.mask.window == 0)
    return device.attention_gradient(problem);
  for_each_query(problem.forward, [&](const OneQuery& one) {
    if (one.keys.empty()) return;
    device.attention_gradient({one.of(problem.forward), one.of_query(problem.d_out),
                               one.of_query(problem.delta), one.of_query(problem.d_q),
                               one.of_keys(problem.d_k), one.of_keys(problem.d_v)});
  });
}

}  // namespace tpkit::detail
