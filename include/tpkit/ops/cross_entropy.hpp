#pragma once

#include "tpkit/comm/collectives.hpp"
#include "tpkit/core/rows.hpp"
#include "tpkit/ops/math.hpp"

namespace tpkit {
namespace detail {

/// For each token, over one vocabulary shard: the log-sum-exp, and the label's logit if it is
/// there.
struct SummariseLogits {
  Rows<const float> logits;
  const Index* labels;
  Rows<float> out;
  Range own_ids;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = logits[row];
    const Index width = own_ids.stop - own_ids.start;
    const float largest = lanes.max(width, [&](Index i) { return in[i]; });
    const float top = largest == negative_infinity() ? 0 : largest;
    const float total = lanes.sum(width, [&](Index i) { return exponential(in[i] - top); });
    const Index label = labels[row] - own_ids.start;
    lanes.for_each(1, [&](Index) {
      out[row][0] = top + logf(total);
      out[row][1] = 0 <= label && label < width ? in[label] : 0;
    });
  }
};

struct SummariseBackward {
  Rows<const float> logits;
  const Index* labels;
  Rows<const float> summaries;
  Rows<const float> d_summaries;
  Rows<float> d_logits;
  Range own_ids;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = logits[row];
    const Index width = own_ids.stop - own_ids.start;
    const float log_sum = summaries[row][0] == negative_infinity() ? 0 : summaries[row][0];
    const float d_log_sum = d_summaries[row][0];
    float* to = d_logits[row];
    lanes.for_each(width, [&](Index i) { to[i] = d_log_sum * exponential(in[i] - log_sum); });
    if (labels[row] < own_ids.start || labels[row] >= own_ids.stop) return;
    lanes.for_each(1, [&](Index) { to[labels[row] - own_ids.start] += d_summaries[row][1]; });
  }
};

/// From all ranks' summaries of a token: its loss or, given `d_losses`, the summaries' gradient.
struct CombineSummaries {
  Rows<const float> summaries;
  const Index* labels;
  const float* d_losses;
  float* out;
  Index ranks;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = summaries[row];
    const float top = lanes.max(ranks, [&](Index r) { return in[2 * r]; });
    const float total = lanes.sum(ranks, [&](Index r) { return exponential(in[2 * r] - top); });
    if (d_losses) {
      const float d = labels[row] < 0 ? 0 : d_losses[row];
      return lanes.for_each(ranks, [&](Index r) {
        out[2 * (row * ranks + r)] = d * exponential(in[2 * r] - top) / total;
        out[2 * (row * ranks + r) + 1] = -d;
      });
    }
    const float label_logit = lanes.sum(ranks, [&](Index r) { return in[2 * r + 1]; });
    lanes.for_each(
        1, [&](Index) { out[row] = labels[row] < 0 ? 0 : top - label_logit + logf(total); });
  }
};

template <Device D>
Tensor summarise(const D& device, const Tensor& logits, const Tensor& labels, Range own_ids) {
  const Tensor out = device.empty({logits.size(0), 2}, DType::f32);
  device.for_rows(
      logits.size(0), own_ids.size(),
      SummariseLogits{Rows<const float>(logits), labels.data<Index>(), Rows<float>(out), own_ids});
  return record(out, {logits}, [=](const Tensor& d) {
    const Tensor d_logits = device.empty(logits.shape(), DType::f32);
    device.for_rows(
        logits.size(0), own_ids.size(),
        SummariseBackward{Rows<const float>(logits), labels.data<Index>(), Rows<const float>(out),
                          Rows<const float>(d), Rows<float>(d_logits), own_ids});
    return Tensors{d_logits};
  });
}

template <Device D>
Tensor combine(const D& device, const Tensor& summaries, const Tensor& labels) {
  const auto run = [=](const Shape& shape, const float* d_losses) {
    Tensor out = device.empty(shape, DType::f32);
    const Index ranks = summaries.size(1) / 2;
    device.for_rows(summaries.size(0), ranks,
                    CombineSummaries{Rows<const float>(summaries), labels.data<Index>(), d_losses,
                                     out.data<float>(), ranks});
    return out;
  };
  return record(run(labels.shape(), nullptr), {summaries},
                [=](const Tensor& d) { return Tensors{run(summaries.shape(), d.data<float>())}; });
}

}  // namespace detail

/// f32 [...]: each token's cross entropy, with the vocabulary sharded over `comm`. `logits` is f32
/// [..., own_ids.size()], for this rank's token ids `own_ids`. `labels` is contiguous i64 [...]:
/// token ids, or negative for a loss of zero. All ranks must call it, and all get the result.
template <Communicator Comm>
Tensor cross_entropy(const Comm& comm, const Tensor& logits, const Tensor& labels, Range own_ids) {
  const auto& device = comm.device();
  const Tensor matrix = detail::as_matrix(device, logits);
  const Shape shape = logits.shape().spliced(-1, 1, {});
  detail::require_shape(logits, logits.shape().with(-1, own_ids.size()), "the logits");
  detail::require_shape(labels, shape, "the labels");
  detail::parameter_data<Index>(device, labels, shape, "the labels");
  const Tensor all = all_gather_along_dim(comm, detail::summarise(device, matrix, labels, own_ids),
                                          1, detail::even_shares(comm, 2 * Index{comm.size()}));
  return detail::combine(device, all, labels);
}

}  // namespace tpkit
