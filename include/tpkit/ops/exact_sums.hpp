#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/core/rows.hpp"

// Sums whose bits do not depend on the order of their terms, or on which rank adds which.
//
// A gradient's terms are rounded to multiples of 2^-43, and added in f64. While such a sum is below
// 2^10 it fits in f64's 53 bits, so no addition rounds. A larger one is still right to f64's
// precision, and NaN and infinity carry through as usual.

namespace tpkit::detail {

/// The multiple of `unit`, a power of two, that is nearest to `value`.
TPKIT_HOST_DEVICE inline double on_grid(double value, double unit = 0x1p-43) {
  const double shift = 0x1.8p52 * unit;  // Doubles of this size are `unit` apart.
  return (value + shift) - shift;
}

/// Works along contiguous tensors in runs, each of which is a row of the kernel.
template <class Operation>
struct InRuns {
  static constexpr Index length = 4096;

  Operation operation;
  Index count;

  TPKIT_HOST_DEVICE void operator()(Index run, auto lanes) const {
    const Index start = run * length;
    lanes.for_each(count - start < length ? count - start : length,
                   [&](Index i) { operation(start + i); });
  }
};

template <Device D, class Operation>
void for_each_index(const D& device, Index count, const Operation& operation) {
  using Kernel = InRuns<Operation>;
  device.for_rows(ceil_div(count, Kernel::length), Kernel::length, Kernel{operation, count});
}

struct AddOnGrid {
  double* total;
  const double* before;  // Null for zeros.
  const float* term;

  TPKIT_HOST_DEVICE void operator()(Index i) const {
    total[i] = (before ? before[i] : 0) + on_grid(term[i]);
  }
};

/// Adds the f32 `term`, if there is one, to the f64 `total` of `shape`. An absent total is zero.
template <Device D>
void add_on_grid(const D& device, Tensor& total, const Shape& shape, const Tensor& term) {
  if (!term) return void(total = total ? total : zeros(device, shape, DType::f64));
  const double* before = total ? total.data<double>() : nullptr;
  if (!total) total = device.empty(shape, DType::f64);
  for_each_index(
      device, shape.count(),
      AddOnGrid{total.data<double>(), before, parameter_data(device, term, shape, "a gradient")});
}

struct RoundTotal {
  float* out;
  const double* total;

  TPKIT_HOST_DEVICE void operator()(Index i) const { out[i] = static_cast<float>(total[i]); }
};

/// `total` in f32, whether it is that already or f64.
template <Device D>
Tensor rounded_total(const D& device, const Tensor& total) {
  if (total.dtype() == DType::f32) return total;
  Tensor out = device.empty(total.shape(), DType::f32);
  for_each_index(device, total.count(), RoundTotal{out.data<float>(), total.data<double>()});
  return out;
}

/// Adds squares in fixed point, from 2^-62 to 2^50. Each is cut into four limbs of 28 bits, whose
/// sums do not round in f64. Larger ones, and NaN, make the sums infinite or NaN.
struct TallySquares {
  static constexpr Index rows = 64;
  static constexpr Index width = 256;
  static constexpr Index limbs = 4;

  const double* values;
  Index count;
  double* tallies;  // [rows, limbs, width]

  TPKIT_HOST_DEVICE static constexpr double unit(Index limb) {
    return limb == 0 ? 0x1p22 : limb == 1 ? 0x1p-6 : limb == 2 ? 0x1p-34 : 0x1p-62;
  }

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index length = ceil_div(count, rows * width) * width;
    double* const sums = tallies + row * limbs * width;
    for (Index first = row * length; first < (row + 1) * length && first < count; first += width) {
      const double* const run = values + first;
      lanes.for_each(count - first < width ? count - first : width, [&](Index i) {
        const double value = static_cast<float>(run[i]);
        double rest = value * value;
        rest += rest < 0x1p50 ? 0 : HUGE_VAL;
        const auto take = [&](Index limb) {
          const double part = on_grid(rest, unit(limb));
          sums[limb * width + i] += part;
          rest -= part;
        };
        take(0);
        take(1);
        take(2);
        take(3);
      });
    }
  }
};

/// The sum of the squares of all ranks' contiguous f64 `totals`, each rounded to f32 first. It is
/// infinite if one is NaN, or 2^25 or more. All ranks must call it, and the host waits for it.
template <Communicator Comm>
float exact_sum_of_squares(const Comm& comm, const Tensors& totals) {
  using Kernel = TallySquares;
  const auto& device = comm.device();
  const Tensor tallies = zeros(device, {Kernel::rows, Kernel::limbs, Kernel::width}, DType::f64);
  for (const Tensor& total : totals) {
    device.for_rows(Kernel::rows, total.count() / Kernel::rows,
                    Kernel{total.data<double>(), total.count(), tallies.data<double>()});
  }
  std::vector<Index> sums(Kernel::limbs + 1);  // The last counts those that are not finite.
  const auto own = to_values<double>(device.download(tallies));
  for (Index i = 0; i < std::ssize(own); ++i) {
    const Index limb = i / Kernel::width % Kernel::limbs;
    const double units = at(own, i) / Kernel::unit(limb);
    std::isfinite(units) ? at(sums, limb) += static_cast<Index>(units) : ++sums.back();
  }
  sums = to_values<Index>(device.download(all_reduce(comm, upload(device, from_values(sums)))));
  if (sums.back() > 0) return std::numeric_limits<float>::infinity();
  double sum = 0;
  for (Index limb = Kernel::limbs - 1; limb >= 0; --limb)
    sum += static_cast<double>(at(sums, limb)) * Kernel::unit(limb);
  return static_cast<float>(sum);
}

/// The sum of all ranks' f32 scalars `terms`, added in ascending order. All ranks must call it.
template <Communicator Comm>
float sum_in_order(const Comm& comm, const Tensors& terms) {
  const auto& device = comm.device();
  const Tensor own = device.empty({std::ssize(terms)}, DType::f32);
  for (Index i = 0; i < own.count(); ++i) copy(device, own.select(0, i), at(terms, i).reshape({}));
  auto all = to_values<float>(device.download(all_gather_along_dim(comm, own, 0)));
  if (std::ranges::any_of(all, [](float term) { return std::isnan(term); })) return NAN;
  std::ranges::sort(all);
  return static_cast<float>(std::accumulate(all.begin(), all.end(), 0.0));
}

}  // namespace tpkit::detail
