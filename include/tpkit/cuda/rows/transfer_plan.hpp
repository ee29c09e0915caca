#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "tpkit/core/device.hpp"
#include "tpkit/cuda/runtime/error.hpp"

// Turns transfers into the table that one kernel launch works through.

namespace tpkit::cuda::detail {

/// Divides numbers below 2^31 with a multiplication: a GPU has no instruction that divides.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(std::uint32_t value)
      : value_(value), shift_(31 + static_cast<std::uint32_t>(std::bit_width(value - 1))) {
    multiplier_ = static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + value - 1) / value);
  }

  TPKIT_HOST_DEVICE std::uint32_t value() const { return value_; }

  TPKIT_HOST_DEVICE std::uint32_t divide(std::uint32_t number) const {
    return static_cast<std::uint32_t>(std::uint64_t{number} * multiplier_ >> shift_);
  }

 private:
  std::uint32_t value_;
  std::uint32_t shift_;
  std::uint32_t multiplier_;
};

inline constexpr int job_dims = 4;
inline constexpr Index units_per_block = 1024;

/// A tensor of a job. Its steps are in bytes, innermost dimension first.
struct JobOperand {
  std::byte* data;
  Index steps[job_dims];
};

/// A transfer, or a part of one, as a grid of units that one instruction can load.
struct Job {
  Divisor extents[job_dims - 1];  ///< The outermost follows from `units`.
  std::uint32_t units;
  std::uint32_t first_block;
  std::uint32_t first_operand;  ///< The destination, which the sources follow.
  std::uint32_t sources;
  std::uint8_t unit_bytes;
  DType dtype;
};

struct TransferPlan {
  std::vector<Job> jobs;
  std::vector<JobOperand> operands;
  Index blocks = 0;
};

/// Tensors of one shape, the destination first, with as few dimensions as describe them all.
struct Walk {
  struct Dimension {
    Index extent;
    std::vector<Index> steps;  ///< Bytes, for each tensor.
  };

  std::vector<std::byte*> starts;
  std::vector<Dimension> dims;  ///< Innermost first.
  DType dtype;
  Index unit_bytes;

  explicit Walk(const Transfer& transfer) : dtype(transfer.to.dtype()), unit_bytes(size_of(dtype)) {
    starts.push_back(transfer.to.address());
    for (const Tensor& from : transfer.from) starts.push_back(from.address());
    dims.push_back({1, std::vector<Index>(starts.size(), unit_bytes)});
    for (int dim = transfer.to.dims() - 1; dim >= 0; --dim) {
      Dimension next{transfer.to.size(dim), {transfer.to.stride(dim) * unit_bytes}};
      for (const Tensor& from : transfer.from) next.steps.push_back(from.stride(dim) * unit_bytes);
      append(std::move(next));
    }
    widen(transfer.from.size() > 1);
  }

  Index units() const {
    Index product = 1;
    for (const Dimension& dim : dims) product *= dim.extent;
    return product;
  }

  /// The indices `range` of the outermost dimension.
  Walk part(Range range) const {
    Walk part = *this;
    for (std::size_t i = 0; i < starts.size(); ++i) {
      part.starts[i] += range.start * dims.back().steps[i];
    }
    part.dims.back().extent = range.size();
    if (range.size() == 1) part.dims.pop_back();
    return part;
  }

 private:
  void append(Dimension outer) {
    Dimension& inner = dims.back();
    const auto follows = [&](Index out, Index in) { return out == in * inner.extent; };
    if (outer.extent == 1 || std::ranges::equal(outer.steps, inner.steps, follows)) {
      inner.extent *= outer.extent;
    } else {
      dims.push_back(std::move(outer));
    }
  }

  /// Makes the unit as wide, up to 16 bytes, as every address allows.
  void widen(bool reduces) {
    const Index run_bytes = dims.front().extent * unit_bytes;
    Index bits = 16 | run_bytes;
    for (std::byte* start : starts) bits |= reinterpret_cast<std::intptr_t>(start);
    for (const Dimension& dim : std::span(dims).subspan(1)) {
      for (const Index step : dim.steps) bits |= step;
    }
    const Index widest = bits & -bits;
    require(!reduces || widest >= unit_bytes, "a tensor of ", dtype, " is not aligned to ",
            unit_bytes, " bytes; copy it first");
    if (!reduces || (widest == 16 && is_compute_type(dtype))) unit_bytes = widest;
    dims.front() = {run_bytes / unit_bytes, std::vector<Index>(starts.size(), unit_bytes)};
    if (dims.front().extent == 1) dims.erase(dims.begin());
  }
};

/// Collects jobs into plans of at most `most_jobs` jobs and twice as many operands.
class TransferPlanner {
 public:
  static constexpr Index job_limit = (Index{1} << 31) - 1;

  explicit TransferPlanner(std::size_t most_jobs, Index most_units = job_limit)
      : most_jobs_(most_jobs), most_units_(most_units) {}

  /// Cuts `walk` in halves until the kernel can count its units in 32 bits.
  void add(const Walk& walk) {
    if (walk.dims.size() <= job_dims && walk.units() <= most_units_) return add_job(walk);
    const Index extent = walk.dims.back().extent;
    add(walk.part({0, extent / 2}));
    add(walk.part({extent / 2, extent}));
  }

  const std::vector<TransferPlan>& plans() const { return plans_; }

 private:
  void add_job(const Walk& walk) {
    const std::size_t tensors = walk.starts.size();
    require(tensors <= 2 * most_jobs_, "a GPU reduces at most ", 2 * most_jobs_ - 1,
            " tensors at once, got ", tensors - 1);
    if (plans_.empty() || plans_.back().jobs.size() == most_jobs_ ||
        plans_.back().operands.size() + tensors > 2 * most_jobs_) {
      plans_.emplace_back();
    }
    TransferPlan& plan = plans_.back();
    Job job{.extents = {},
            .units = static_cast<std::uint32_t>(walk.units()),
            .first_block = static_cast<std::uint32_t>(plan.blocks),
            .first_operand = static_cast<std::uint32_t>(plan.operands.size()),
            .sources = static_cast<std::uint32_t>(tensors - 1),
            .unit_bytes = static_cast<std::uint8_t>(walk.unit_bytes),
            .dtype = walk.dtype};
    for (std::size_t dim = 0; dim + 1 < job_dims; ++dim) {
      const Index extent = dim < walk.dims.size() ? walk.dims[dim].extent : 1;
      job.extents[dim] = Divisor(static_cast<std::uint32_t>(extent));
    }
    for (std::size_t i = 0; i < tensors; ++i) {
      JobOperand& operand = plan.operands.emplace_back(JobOperand{walk.starts[i], {}});
      for (std::size_t dim = 0; dim < walk.dims.size(); ++dim) {
        operand.steps[dim] = walk.dims[dim].steps[i];
      }
    }
    plan.jobs.push_back(job);
    plan.blocks += ceil_div(job.units, units_per_block);
  }

  std::size_t most_jobs_;
  Index most_units_;
  std::vector<TransferPlan> plans_;
};

}  // namespace tpkit::cuda::detail
