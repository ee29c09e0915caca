#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/cpu/simd/attributes.hpp"
#include "tpkit/cpu/workers.hpp"

namespace tpkit::cpu::detail {

/// Carries out one `Transfer`, a cache-sized piece of a run at a time.
class Mover {
 public:
  Mover(const Transfer& transfer, Reduction reduction)
      : to_(transfer.to),
        from_(transfer.from),
        reduction_(reduction),
        runs_(to_, checked(transfer)) {}

  void run(const Workers& workers) const {
    const Index piece = from_.size() > 1 ? sum_piece : copy_piece;
    const Index pieces = ceil_div(runs_.length(), piece);
    workers.split(runs_.count() * pieces, std::min(piece, runs_.length()) / 4, [&](Range part) {
      for (Index index = part.start; index < part.stop; ++index) {
        const Index first = index % pieces * piece;
        move(index / pieces, first, std::min(piece, runs_.length() - first));
      }
    });
  }

 private:
  static constexpr Index sum_piece = 2048;
  static constexpr Index copy_piece = Index{1} << 18;

  static const std::vector<Tensor>& checked(const Transfer& transfer) {
    for (const Tensor& source : transfer.from) {
      require_shape(source, transfer.to.shape(), "the source of a transfer");
      require(source.dtype() == transfer.to.dtype(), "cannot transfer ", source.dtype(), " to ",
              transfer.to.dtype());
    }
    return transfer.from;
  }

  struct Span {
    std::byte* data;
    Index step;
  };

  Span locate(const Tensor& tensor, Index run, Index first) const {
    const Index step = runs_.step(tensor);
    return {runs_.start(tensor, run) + first * step, step};
  }

  void move(Index run, Index first, Index count) const {
    const Index size = size_of(to_.dtype());
    const Span to = locate(to_, run, first);
    if (from_.size() == 1) {
      const Span from = locate(from_[0], run, first);
      copy_run(to.data, to.step, from.data, from.step, count, size);
    } else if (from_.empty()) {
      constexpr std::byte zero[8]{};
      to.step == size ? void(std::memset(to.data, 0, to_size(count * size)))
                      : copy_run(to.data, to.step, zero, 0, count, size);
    } else if (is_compute_type(to_.dtype())) {
      dispatch(to_.dtype(), [&]<class T>(T) { reduce<float>(to, run, first, count, Floats<T>{}); });
    } else if (to_.dtype() == DType::u64) {
      reduce<std::uint64_t>(to, run, first, count, Others{to_.dtype()});
    } else if (is_integer(to_.dtype())) {
      reduce<std::int64_t>(to, run, first, count, Others{to_.dtype()});
    } else {
      reduce<double>(to, run, first, count, Others{to_.dtype()});
    }
  }

  /// The types that layers use get loops of their own, which vectorise.
  template <class T>
  struct Floats {
    static constexpr Index size = sizeof(T);

    TPKIT_VECTORIZED static void read(float* __restrict values, Span from, Index count) {
      const auto loop = [&](Index step) {
        for (Index i = 0; i < count; ++i) values[i] = load<T>(from.data + i * step);
      };
      from.step == size ? loop(size) : loop(from.step);
    }

    TPKIT_VECTORIZED static void write(Span to, const float* __restrict values, Index count) {
      const auto loop = [&](Index step) {
        for (Index i = 0; i < count; ++i) {
          const T value(values[i]);
          std::memcpy(to.data + i * step, &value, size);
        }
      };
      to.step == size ? loop(size) : loop(to.step);
    }
  };

  struct Others {
    DType dtype;

    void read(auto* values, Span from, Index count) const {
      widen(values, from.data, from.step, count, dtype);
    }
    void write(Span to, const auto* values, Index count) const {
      narrow(to.data, to.step, values, count, dtype);
    }
  };

  template <class Wide, class Access>
  void reduce(Span to, Index run, Index first, Index count, Access access) const {
    Wide total[sum_piece];
    Wide next[sum_piece];
    access.read(total, locate(from_[0], run, first), count);
    for (const Tensor& source : std::span(from_).subspan(1)) {
      access.read(next, locate(source, run, first), count);
      combine(total, next, count);
    }
    access.write(to, total, count);
  }

  template <class Wide>
  TPKIT_VECTORIZED void combine(Wide* __restrict total, const Wide* __restrict next,
                                Index count) const {
    if (reduction_ == Reduction::max) {  // A NaN on any rank wins.
      for (Index i = 0; i < count; ++i)
        total[i] = total[i] < next[i] || std::isnan(next[i]) ? next[i] : total[i];
    } else if constexpr (std::is_integral_v<Wide>) {  // Wraps round, where + would be undefined.
      for (Index i = 0; i < count; ++i) __builtin_add_overflow(total[i], next[i], &total[i]);
    } else {
      for (Index i = 0; i < count; ++i) total[i] += next[i];
    }
  }

  const Tensor& to_;
  const std::vector<Tensor>& from_;
  Reduction reduction_;
  Runs runs_;
};

}  // namespace tpkit::cpu::detail
