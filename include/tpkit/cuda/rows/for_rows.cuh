#pragma once

#include "tpkit/core/elements.hpp"
#include "tpkit/cuda/runtime/launch.cuh"

namespace tpkit::detail {

template <class T>
struct NormalizeAndRotate;
template <class T>
struct RotateBackward;

}  // namespace tpkit::detail

namespace tpkit::cuda {
namespace detail {

inline constexpr int row_threads = 256;

inline constexpr int run_length = 8;

/// Shared memory holds a partial result for each warp, and from here on the rows' scratch.
inline constexpr Index scratch_start = 128;

/// Some elements of an array in registers: read from it if they are const, and else written to it.
template <class T>
class Run {
 public:
  using Elements = Packet<std::remove_const_t<T>, run_length>;

  /// `array` is aligned like `Elements`, or null if it is const.
  __device__ Run(T* array, Index number) : array_(array), number_(number) {
    if (std::is_const_v<T> && array) held_ = reinterpret_cast<const Elements*>(array)[number];
  }

  /// For a const `array` that need not be aligned.
  __device__ Run(T* array, Index number, auto lanes) : array_(array), number_(number) {
    if (array) load_packet(lanes, held_, array + number * run_length);
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  __device__ ~Run() {
    if constexpr (!std::is_const_v<T>) reinterpret_cast<Elements*>(array_)[number_] = held_;
  }

  __device__ T* data() const { return held_.elements; }

 private:
  T* array_;
  Index number_;
  mutable Elements held_{};
};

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

  /// These lanes' own shared memory, if `for_rows` was asked for `bytes` of it.
  template <class T>
  __device__ T* scratch(Index bytes) const {
    return reinterpret_cast<T*>(ptx::shared_memory<char>() + scratch_start +
                                thread_in_block() / count_ * bytes);
  }

  // For `for_elements` and its kin.

  static constexpr bool in_runs = true;

  template <class... T>
  __device__ static bool fit_runs(Index n, T*... arrays) {
    return n % run_length == 0 &&
           ((reinterpret_cast<std::uintptr_t>(arrays) % (run_length * sizeof(T)) == 0) && ...);
  }

  template <class Body, class... T>
  __device__ void for_runs(Index n, Body body, T*... arrays) const {
    for_each(n / run_length, [&](Index i) { for_run(body, Run<T>(arrays, i)...); });
  }

  template <class Term, class... T>
  __device__ float sum_runs(Index n, Term term, T*... arrays) const {
    return sum(n / run_length,
               [&](Index i) { return fold(Add{}, term, Run<T>(arrays, i, *this)...); });
  }

  template <class Term, class... T>
  __device__ float max_runs(Index n, Term term, T*... arrays) const {
    return max(n / run_length, [&](Index i) { return fold(Larger{}, term, Run<T>(arrays, i)...); });
  }

 private:
  template <class Body, class... T>
  __device__ __forceinline__ static void for_run(Body body, const Run<T>&... runs) {
#pragma unroll
    for (int i = 0; i < run_length; ++i) body(i, runs.data()...);
  }

  template <class Combine, class Term, class... T>
  __device__ __forceinline__ static float fold(Combine combine, Term term, const Run<T>&... runs) {
    float result = term(0, runs.data()...);
#pragma unroll
    for (int i = 1; i < run_length; ++i) result = combine(result, term(i, runs.data()...));
    return result;
  }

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

// Left to itself, the assembler spills a few of these kernels' registers to fit a fourth block.
template <class T>
inline constexpr int resident_blocks<ForRows<NormalizeAndRotate<T>>> = 3;
template <class T>
inline constexpr int resident_blocks<ForRows<RotateBackward<T>>> = 3;

template <class RowKernel>
void for_rows_with_scratch(Index rows, Index width, Index bytes, const RowKernel& kernel,
                           cudaStream_t stream) {
  constexpr Index widest_for_a_warp = 1024;
  const int lanes = width <= widest_for_a_warp ? warp_size : row_threads;
  launch(ForRows<RowKernel>{kernel, rows, lanes}, ceil_div(rows, row_threads / lanes),
         scratch_start + row_threads / lanes * bytes, stream);
}

}  // namespace detail

/// Queues `kernel(row, lanes)` for each row on `stream`, as the `Device` concept describes.
/// `kernel` is copied; the memory it points to must stay valid until the stream has passed it.
template <class RowKernel>
void for_rows(Index rows, Index width, const RowKernel& kernel, cudaStream_t stream) {
  detail::for_rows_with_scratch(rows, width, 0, kernel, stream);
}

}  // namespace tpkit::cuda
