#pragma once

#include "tpkit/comm/collectives.hpp"
#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

namespace tpkit {
namespace detail {

/// Per row of one share of the vocabulary: the log-sum-exp, and the label's logit if it is there.
struct SummariseLogits {
  Rows<const float> logits;
  const Index* labels;
  Rows<float> out;
  Range words;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = logits[row];
    const Index width = words.stop - words.start;
    const float largest = lanes.max(width, [&](Index i) { return in[i]; });
    const float top = largest == negative_infinity() ? 0 : largest;
    const float total = lanes.sum(width, [&](Index i) { return exponential(in[i] - top); });
    const Index label = labels[row] - words.start;
    lanes.for_each(1, [&](Index) {
      out[row][0] = top + logf(total);
      out[row][1] = 0 <= label && label < width ? in[label] : 0;
    });
  }
};

struct CombineSummaries {
  Rows<const float> summaries;
  const Index* labels;
  float* out;
  Index ranks;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = summaries[row];
    const float top = lanes.max(ranks, [&](Index r) { return in[2 * r]; });
    const float total = lanes.sum(ranks, [&](Index r) { return exponential(in[2 * r] - top); });
    const float label_logit = lanes.sum(ranks, [&](Index r) { return in[2 * r + 1]; });
    lanes.for_each(
        1, [&](Index) { out[row] = labels[row] < 0 ? 0 : top - label_logit + logf(total); });
  }
};

}  // namespace detail

/// f32 [...]: each row's cross entropy, where the ranks of `comm` share the vocabulary. `logits` is
/// f32 [..., words.size()], this rank's `words`; `labels` is contiguous i64 [...], each a word or,
/// for a loss of zero, negative. All ranks must call it, and all get the result.
template <Communicator Comm>
Tensor cross_entropy(const Comm& comm, const Tensor& logits, const Tensor& labels, Range words) {
  const auto& device = comm.device();
  const Tensor matrix = detail::as_matrix(device, logits);
  const Shape shape = logits.shape().spliced(-1, 1, {});
  detail::require_shape(logits, logits.shape().with(-1, words.size()), "the logits");
  detail::require_shape(labels, shape, "the labels");
  const Index* label_data = detail::parameter_data<Index>(device, labels, shape, "the labels");
  const Index rows = matrix.size(0);
  const Tensor mine = device.empty({rows, 2}, DType::f32);
  device.for_rows(
      rows, words.size(),
      detail::SummariseLogits{Rows<const float>(matrix), label_data, Rows<float>(mine), words});
  const Tensor all =
      all_gather_along_dim(comm, mine, 1, detail::even_shares(comm, 2 * Index{comm.size()}));
  Tensor losses = device.empty(shape, DType::f32);
  device.for_rows(rows, comm.size(),
                  detail::CombineSummaries{Rows<const float>(all), label_data, losses.data<float>(),
                                           comm.size()});
  return losses;
}

}  // namespace tpkit
