#pragma once

#include "tpkit/cuda/attention/arguments.cuh"
#include "tpkit/cuda/attention/library.hpp"
#include "tpkit/cuda/attention/parts.hpp"
#include "tpkit/cuda/rows/for_rows.cuh"

// The passes before and after a library's kernel, which give it a `FusedAttention` and make its
// results those of tpkit's own kernels.

namespace tpkit::cuda::detail {

/// One head of one token, of any compute type. These passes are short beside attention, so one
/// kernel serves all types.
struct HeadVector {
  std::byte* data;
  DType dtype;

  __device__ float operator[](Index i) const {
    if (dtype == DType::f32) return reinterpret_cast<float*>(data)[i];
    return dtype == DType::bf16 ? static_cast<float>(reinterpret_cast<BFloat16*>(data)[i])
                                : static_cast<float>(reinterpret_cast<Float16*>(data)[i]);
  }

  __device__ void set(Index i, float value) const {
    if (dtype == DType::f32) reinterpret_cast<float*>(data)[i] = value;
    if (dtype == DType::bf16) reinterpret_cast<BFloat16*>(data)[i] = BFloat16(value);
    if (dtype == DType::f16) reinterpret_cast<Float16*>(data)[i] = Float16(value);
  }
};

/// A strided [batch, tokens, heads, width], or [batch, tokens, heads], as rows in that order.
struct HeadRows {
  Heads<std::byte> layout;
  Index tokens;
  Index heads;
  Index width;
  Index element_bytes;
  DType dtype;

  explicit HeadRows(const Tensor& tensor)
      : layout(tensor),
        tokens(tensor.size(1)),
        heads(tensor.size(2)),
        width(tensor.dims() == 4 ? tensor.size(3) : 1),
        element_bytes(size_of(tensor.dtype())),
        dtype(tensor.dtype()) {}

  __device__ Index item_of(Index row) const { return row / heads / tokens; }
  __device__ Index token_of(Index row) const { return row / heads % tokens; }

  __device__ HeadVector operator[](Index row) const {
    return {layout.data + layout.offset(item_of(row), token_of(row), row % heads) * element_bytes,
            dtype};
  }
};

/// The bias that hides a key. It is finite, since libraries differ on a row of -infinity, and small
/// enough that the rounding error of scaling it does not overflow an exponential.
__device__ inline float hiding_bias(DType dtype) {
  return dtype == DType::f16 ? -65504.F : -0x1p24F;
}

struct FillBias {
  HeadRows bias;
  AttentionItems items;
  Index keys;  ///< The rest of a row is padding.

  __device__ void operator()(Index row, auto lanes) const {
    const AttentionItem item = items[bias.item_of(row)];
    const std::int32_t sequence = item.id_of_query(bias.token_of(row));
    const HeadVector to = bias[row];
    lanes.for_each(bias.width, [&](Index key) {
      const bool seen = key < keys && !item.masked(key) && item.id_of_key(key) == sequence;
      to.set(key, seen ? 0 : hiding_bias(to.dtype));
    });
  }
};

/// Copies k or v with zeros for masked keys, whose NaNs no bias would hide.
struct ClearMaskedKeys {
  HeadRows to;
  HeadRows from;
  AttentionItems items;

  __device__ void operator()(Index row, auto lanes) const {
    const bool masked = items[to.item_of(row)].masked(to.token_of(row));
    const HeadVector target = to[row];
    const HeadVector source = from[row];
    lanes.for_each(to.width, [&](Index i) { target.set(i, masked ? 0 : source[i]); });
  }
};

/// Moves the forward's results into place, and blanks those of queries that saw only hidden keys.
struct FinishForward {
  HeadRows out;
  HeadRows log_sum_exp;
  HeadRows fused_out;  ///< May be `out` itself.
  HeadRows fused_log_sum_exp;
  bool biased;

  __device__ void operator()(Index row, auto lanes) const {
    const float total = fused_log_sum_exp[row][0];
    const HeadVector target = out[row];
    const HeadVector source = fused_out[row];
    const bool blind = biased && total < hiding_bias(source.dtype) / 2;
    lanes.for_each(1, [&](Index) { log_sum_exp[row].set(0, blind ? -INFINITY : total); });
    if (!blind && target.data == source.data) return;
    lanes.for_each(out.width, [&](Index i) { target.set(i, blind ? 0 : source[i]); });
  }
};

/// A library computes delta itself, as the product of d_out and out. It is given the multiple of
/// d_out that has this product, so a delta that includes the log-sum-exp's gradient is served too.
/// Queries that saw no key become zeros, with weights of zero.
struct PrepareBackward {
  HeadRows q;
  HeadRows d_out;
  HeadRows log_sum_exp;
  HeadRows delta;
  HeadRows fused_q;
  HeadRows fused_d_out;
  HeadRows fused_log_sum_exp;
  HeadRows fused_out;

  __device__ void operator()(Index row, auto lanes) const {
    const float total = log_sum_exp[row][0];
    const bool blind = total == -INFINITY;
    const float wanted = blind ? 0 : delta[row][0];
    const HeadVector given = d_out[row];
    const HeadVector slope = fused_d_out[row];

    // If d_out is so small that its multiple would overflow, its first element is raised to
    // `least`.
    const bool f16 = given.dtype == DType::f16;
    const float least =
        fmaxf(fabsf(wanted) * (f16 ? 0x1p-14F : 0x1p-40F), f16 ? 0x1p-24F : 0x1p-120F);
    const float largest = lanes.max(q.width, [&](Index i) { return fabsf(given[i]); });
    const bool raised = wanted != 0 && largest < least;
    lanes.for_each(q.width, [&](Index i) {
      slope.set(i, blind ? 0 : raised && i == 0 ? least : given[i]);
    });

    const float unit = raised ? least : largest;  // Keeps the squares in range.
    const float squares =
        lanes.sum(q.width, [&](Index i) { return (slope[i] / unit) * (slope[i] / unit); });
    const HeadVector query = q[row];
    const HeadVector query_copy = fused_q[row];
    const HeadVector out = fused_out[row];
    lanes.for_each(q.width, [&](Index i) {
      query_copy.set(i, blind ? 0 : query[i]);
      out.set(i, wanted == 0 ? 0 : wanted / unit / squares * (slope[i] / unit));
      if (i == 0) fused_log_sum_exp[row].set(0, blind ? 0x1p24F : total);
    });
  }
};

struct AddGradient {
  HeadRows sum;
  HeadRows term;

  __device__ void operator()(Index row, auto lanes) const {
    const HeadVector target = sum[row];
    const HeadVector source = term[row];
    lanes.for_each(sum.width, [&](Index i) { target.set(i, target[i] + source[i]); });
  }
};

/// Runs a part that has keys (see `for_each_part`) on `library`. If the library throws, no gradient
/// has changed.
template <class D>
void run_on_library(const D& device, const AttentionLibrary& library, const AttentionWork& part) {
  const AttentionProblem& problem = part.forward;
  const Shape& shape = problem.q.shape();
  const DType dtype = problem.q.dtype();
  const AttentionItems items(problem);
  const auto like = [&](const Tensor& x) { return device.empty(x.shape(), dtype); };
  const auto for_rows_of = [&](const Tensor& x, const auto& kernel) {
    cuda::for_rows(x.count() / x.size(3), x.size(3), kernel, device.stream());
  };
  using R = HeadRows;

  FusedAttention fused = fused_form(problem);
  // Before 9.26, cuDNN's backward reads only this layout.
  fused.log_sum_exp = device.empty({shape[0], shape[2], shape[1], 1}).transpose(1, 2);
  if (part.d_out || fused.out.dtype() != dtype) fused.out = like(problem.q);
  if (problem.mask.key_mask || problem.mask.sequence_ids) {
    const Index keys = problem.k.size(1);
    const Index rows = problem.mask.sequence_ids ? shape[1] : 1;
    const Tensor padded = device.empty({shape[0], rows, 1, ceil_div(keys, 128) * 128}, dtype);
    for_rows_of(padded, FillBias{R(padded), items, keys});
    fused.bias = padded.slice(3, {0, keys});
  }
  for (Tensor* x : {&fused.k, &fused.v}) {
    if (!problem.mask.key_mask) break;
    const Tensor cleared = like(*x);
    for_rows_of(cleared, ClearMaskedKeys{R(cleared), R(*x), items});
    *x = cleared;
  }
  if (part.d_out) {
    for (Tensor* x : {&fused.q, &fused.d_out, &fused.d_q}) *x = like(problem.q);
    for (Tensor* x : {&fused.d_k, &fused.d_v}) *x = like(problem.k);
    for_rows_of(problem.q,
                PrepareBackward{R(problem.q), R(part.d_out), R(problem.log_sum_exp), R(part.delta),
                                R(fused.q), R(fused.d_out), R(fused.log_sum_exp), R(fused.out)});
  }

  library.run(fused, device.stream(),
              [&](Index bytes) { return device.empty({bytes}, DType::u8); });

  if (part.d_out) {
    for_rows_of(part.d_q, AddGradient{R(part.d_q), R(fused.d_q)});
    for_rows_of(part.d_k, AddGradient{R(part.d_k), R(fused.d_k)});
    for_rows_of(part.d_v, AddGradient{R(part.d_v), R(fused.d_v)});
  } else {
    for_rows_of(problem.q, FinishForward{R(problem.out), R(problem.log_sum_exp), R(fused.out),
                                         R(fused.log_sum_exp), static_cast<bool>(fused.bias)});
  }
}

}  // namespace tpkit::cuda::detail
