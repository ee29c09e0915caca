#pragma once

#include <algorithm>
#include <span>

#include "tpkit/cuda/rows/transfer_plan.hpp"
#include "tpkit/cuda/runtime/launch.cuh"

namespace tpkit::cuda {
namespace detail {

/// The type in which `T`s are reduced.
template <class T>
using Accumulator =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>,
                       std::conditional_t<std::is_same_v<T, double>, double, float>>;

template <class Wide>
__device__ Wide combine(Wide a, Wide b, Reduction reduction) {
  if constexpr (std::is_integral_v<Wide>) {
    const std::uint64_t sum = static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b);
    return reduction == Reduction::sum ? static_cast<Wide>(sum) : b > a ? b : a;
  } else {
    return reduction == Reduction::sum ? a + b : b > a || b != b ? b : a;  // NaN is the largest.
  }
}

/// One thread's part of a job: every `threads`-th unit of its block's stretch.
template <int threads>
class JobShare {
 public:
  __device__ JobShare(const Job& job, const JobOperand* operands, Reduction reduction)
      : job_(job),
        operands_(operands + job.first_operand),
        first_((blockIdx.x - job.first_block) * std::uint32_t{units_per_block} + threadIdx.x),
        reduction_(reduction) {}

  __device__ void copy() const {
    switch (job_.unit_bytes) {
      case 16: return copy_as<Packet<std::uint32_t, 4>>();
      case 8: return copy_as<std::uint64_t>();
      case 4: return copy_as<std::uint32_t>();
      case 2: return copy_as<std::uint16_t>();
      default: return copy_as<std::uint8_t>();
    }
  }

  __device__ void reduce() const {
    const bool wide = job_.unit_bytes == 16;
    switch (job_.dtype) {
      case DType::f32: return wide ? reduce_as<float, 4>() : reduce_as<float>();
      case DType::bf16: return wide ? reduce_as<BFloat16, 8>() : reduce_as<BFloat16>();
      case DType::f16: return wide ? reduce_as<Float16, 8>() : reduce_as<Float16>();
      case DType::f64: return reduce_as<double>();
      case DType::e4m3: return reduce_as<E4M3>();
      case DType::e5m2: return reduce_as<E5M2>();
      case DType::i8: return reduce_as<std::int8_t>();
      case DType::i16: return reduce_as<std::int16_t>();
      case DType::i32: return reduce_as<std::int32_t>();
      case DType::i64: return reduce_as<std::int64_t>();
      case DType::u8: return reduce_as<std::uint8_t>();
      case DType::u16: return reduce_as<std::uint16_t>();
      case DType::u32: return reduce_as<std::uint32_t>();
      case DType::u64: return reduce_as<std::uint64_t>();
      case DType::boolean: return reduce_as<bool>();
    }
  }

 private:
  static constexpr std::uint32_t count = units_per_block / threads;

  struct Place {
    std::uint32_t along[job_dims];
  };

  __device__ Place place_of(std::uint32_t unit) const {
    Place place;
#pragma unroll
    for (int dim = 0; dim + 1 < job_dims; ++dim) {
      const std::uint32_t outer = job_.extents[dim].divide(unit);
      place.along[dim] = unit - outer * job_.extents[dim].value();
      unit = outer;
    }
    place.along[job_dims - 1] = unit;
    return place;
  }

  template <class Unit>
  __device__ Unit& at(std::uint32_t operand, const Place& place) const {
    Index offset = 0;
#pragma unroll
    for (int dim = 0; dim < job_dims; ++dim)
      offset += place.along[dim] * operands_[operand].steps[dim];
    return *reinterpret_cast<Unit*>(operands_[operand].data + offset);
  }

  /// All loads come before the first store, so that they are in flight together.
  template <class Unit>
  __device__ void copy_as() const {
    Place places[count];
    Unit units[count] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < count; ++i) {
      places[i] = place_of(first_ + i * threads);
      if (first_ + i * threads < job_.units && job_.sources > 0) units[i] = at<Unit>(1, places[i]);
    }
#pragma unroll
    for (std::uint32_t i = 0; i < count; ++i) {
      if (first_ + i * threads < job_.units) at<Unit>(0, places[i]) = units[i];
    }
  }

  template <class T, int width = 1>
  __device__ void reduce_as() const {
    using Unit = Packet<T, width>;
    using Wide = Accumulator<T>;
#pragma unroll 1
    for (std::uint32_t i = 0; i < count && first_ + i * threads < job_.units; ++i) {
      const Place place = place_of(first_ + i * threads);
      Unit unit = at<Unit>(1, place);
      Wide results[width];
#pragma unroll
      for (int j = 0; j < width; ++j) {
        results[j] = static_cast<Wide>(unit.elements[j]);  // NOLINT(bugprone-signed-char-misuse)
      }
#pragma unroll(width > 1 ? 4 : 1)
      for (std::uint32_t source = 2; source <= job_.sources; ++source) {
        unit = at<Unit>(source, place);
#pragma unroll
        for (int j = 0; j < width; ++j) {
          results[j] = combine(results[j], static_cast<Wide>(unit.elements[j]), reduction_);
        }
      }
#pragma unroll
      for (int j = 0; j < width; ++j) unit.elements[j] = static_cast<T>(results[j]);
      at<Unit>(0, place) = unit;
    }
  }

  const Job& job_;
  const JobOperand* operands_;
  std::uint32_t first_;
  Reduction reduction_;
};

/// The plan travels as the kernel's argument, so that nothing is uploaded before the launch.
template <std::size_t capacity>
struct TransferKernel {
  static constexpr int threads = 256;

  Job jobs[capacity];
  JobOperand operands[2 * capacity];
  std::uint32_t job_count;
  Reduction reduction;

  static bool holds(const TransferPlan& plan) {
    return plan.jobs.size() <= capacity && plan.operands.size() <= 2 * capacity;
  }

  static void queue(const TransferPlan& plan, Reduction reduction, cudaStream_t stream) {
    TransferKernel kernel{{}, {}, static_cast<std::uint32_t>(plan.jobs.size()), reduction};
    std::ranges::copy(plan.jobs, kernel.jobs);
    std::ranges::copy(plan.operands, kernel.operands);
    launch(kernel, plan.blocks, 0, stream);
  }

  __device__ void operator()() const {
    std::uint32_t low = 0;
    for (std::uint32_t high = job_count; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      (jobs[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    const JobShare<threads> share(jobs[low], operands, reduction);
    jobs[low].sources > 1 ? share.reduce() : share.copy();
  }
};

/// The tables that fit the two limits on a kernel's arguments: 4 KB is cheap, 32 KB is the most.
inline constexpr std::size_t few_jobs = 30;
inline constexpr std::size_t many_jobs = 240;
static_assert(sizeof(TransferKernel<few_jobs>) <= 4096 &&
              sizeof(TransferKernel<many_jobs>) <= 32764);

inline void run_plans(const TransferPlanner& planner, Reduction reduction, cudaStream_t stream) {
  for (const TransferPlan& plan : planner.plans()) {
    if (TransferKernel<few_jobs>::holds(plan)) {
      TransferKernel<few_jobs>::queue(plan, reduction, stream);
    } else {
      TransferKernel<many_jobs>::queue(plan, reduction, stream);
    }
  }
}

}  // namespace detail

/// Queues ragged packing and unpacking on `stream`: strided copies, zero fills and reductions, of
/// any mix of shapes and types. One launch serves up to 240 transfers (q, k and v for 80 peers),
/// with 16-byte accesses in each whose addresses allow it.
///
/// A destination may be one of its own sources, since one thread reads an element and then writes
/// it. It must overlap nothing else: the transfers run at once. The tensors may be views of raw
/// pointers, and must stay valid until the stream has passed the call.
inline void transfer(std::span<const Transfer> transfers, Reduction reduction,
                     cudaStream_t stream) {
  using namespace detail;
  TransferPlanner planner(many_jobs);
  for (const Transfer& each : transfers) {
    require_on_gpu(each.to, "the destination of a transfer");
    for (const Tensor& from : each.from) {
      require_on_gpu(from, "the source of a transfer");
      require_shape(from, each.to.shape(), "the source of a transfer");
      require(from.dtype() == each.to.dtype(), "cannot transfer ", from.dtype(), " to ",
              each.to.dtype());
    }
    if (!each.to.empty()) planner.add(Walk(each));
  }
  run_plans(planner, reduction, stream);
}

}  // namespace tpkit::cuda
