#pragma once

#include "tpkit/cuda/launch.cuh"

namespace tpkit::cuda {
namespace detail {

inline constexpr int row_threads = 256;

/// The threads that share a row: a warp, or a whole block. Every call ends with a barrier among
/// them, so that it can read what earlier calls wrote, as it could on a CPU.
class Lanes {
 public:
  __device__ explicit Lanes(int count) : count_(count), lane_(thread_in_block() & (count - 1)) {}

  template <class Body>
  __device__ void for_each(Index n, Body body) const {
    for (Index i = lane_; i < n; i += count_) body(i);
    synchronize();
  }

  template <class Term>
  __device__ float sum(Index n, Term term) const {
    return reduce(n, term, 0.0F, Add{});
  }

  template <class Term>
  __device__ float max(Index n, Term term) const {
    return reduce(n, term, -INFINITY, Larger{});
  }

 private:
  __device__ void synchronize() const {
    count_ == warp_size ? ptx::sync_warp() : ptx::sync_block();
  }

  template <class Term, class Combine>
  __device__ float reduce(Index n, Term term, float result, Combine combine) const {
    for (Index i = lane_; i < n; i += count_) result = combine(result, term(i));
    result = across_lanes(result, combine);
    if (count_ != warp_size) {
      auto* const of_warp = ptx::shared_memory<float>();
      if (lane_in_warp() == 0) of_warp[warp_in_block()] = result;
      ptx::sync_block();
      result = of_warp[0];
      for (int warp = 1; warp < row_threads / warp_size; ++warp) {
        result = combine(result, of_warp[warp]);
      }
    }
    synchronize();
    return result;
  }

  int count_;
  int lane_;
};

template <class RowKernel>
struct ForRows {
  static constexpr int threads = row_threads;

  RowKernel kernel;
  Index rows;
  int lanes;

  __device__ void operator()() const {
    const Index row = Index{blockIdx.x} * (threads / lanes) + thread_in_block() / lanes;
    if (row < rows) kernel(row, Lanes(lanes));
  }
};

}  // namespace detail

/// Queues `kernel(row, lanes)` for each row on `stream`, as the `Device` concept describes.
/// `kernel` is copied; the memory it points to must stay valid until the stream has passed it.
template <class RowKernel>
void for_rows(Index rows, Index width, const RowKernel& kernel, cudaStream_t stream) {
  using namespace detail;
  constexpr Index widest_for_a_warp = 1024;
  const int lanes = width <= widest_for_a_warp ? warp_size : row_threads;
  launch(ForRows<RowKernel>{kernel, rows, lanes}, ceil_div(rows, row_threads / lanes),
         sizeof(float[row_threads / warp_size]), stream);
}

}  // namespace tpkit::cuda
