#pragma once

#include "tpkit/ops/math.hpp"
#include "tpkit/ops/top_k.hpp"

// The choice that DeepSeek's router makes among its experts.

namespace tpkit::detail {

/// Writes each expert's merit: the sigmoid of its logit plus its bias, or -infinity unless its
/// group is among the best. A group's merit is the sum of its two best experts'.
struct RateExperts {
  Rows<const float> logits;
  const float* bias;  // Optional.
  Rows<float> merits;
  Rows<float> group_merits;
  Index experts;
  Index groups;
  Index chosen_groups;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    float* const merit = merits[row];
    float* const of_group = group_merits[row];
    const Index size = experts / groups;
    lanes.for_each(experts,
                   [&](Index i) { merit[i] = sigmoid(logits[row][i]) + (bias ? bias[i] : 0); });
    if (chosen_groups == groups) return;
    lanes.for_each(groups, [&](Index group) {
      float best = negative_infinity();
      float second = best;
      for (Index i = group * size; i < (group + 1) * size; ++i) {
        second = fmaxf(second, fminf(best, merit[i]));
        best = fmaxf(best, merit[i]);
      }
      of_group[group] = size > 1 ? best + second : best;
    });
    lanes.for_each(groups, [&](Index group) {
      Index better = 0;
      for (Index other = 0; other < groups; ++other)
        better +=
            (other < group ? of_group[other] >= of_group[group] : of_group[other] > of_group[group])
                ? 1
                : 0;
      for (Index i = 0; better >= chosen_groups && i < size; ++i)
        merit[group * size + i] = negative_infinity();
    });
  }
};

struct TakeColumns {
  Rows<const float> x;
  Rows<const Index> columns;
  Rows<float> out;
  Index count;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(count, [&](Index i) { out[row][i] = x[row][columns[row][i]]; });
  }
};

/// The `k` experts of most merit for each row of the f32 `logits`, and their logits. The `bias`
/// affects only the choice, and gets no gradient.
template <Device D>
TopK grouped_top_k(const D& device, const Tensor& logits, const Tensor& bias, Index k, Index groups,
                   Index chosen_groups) {
  const Tensor matrix = as_matrix(device, logits);
  const Index rows = matrix.size(0);
  const Index experts = matrix.size(1);
  const Tensor merits = device.empty(matrix.shape(), DType::f32);
  const Tensor group_merits = device.empty({rows, groups}, DType::f32);
  device.for_rows(
      rows, experts,
      RateExperts{Rows<const float>(matrix),
                  parameter_data(device, bias, {experts}, "a router's choice bias"),
                  Rows<float>(merits), Rows<float>(group_merits), experts, groups, chosen_groups});
  const auto [values, indices] = top_k(device, merits, k);
  device.for_rows(
      rows, k,
      TakeColumns{Rows<const float>(matrix), Rows<const Index>(indices), Rows<float>(values), k});
  const Shape shape = logits.shape().with(-1, k);
  return {record_selection(device, values, matrix, indices).reshape(shape), indices.reshape(shape)};
}

}  // namespace tpkit::detail
