#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/cpu/prefetch.hpp"
#include "tpkit/cpu/workers.hpp"

namespace tpkit::cpu::detail {

/// Carries out one `Transfer`, a cache-sized chunk of a run at a time.
class Mover {
 public:
  Mover(const Transfer& transfer, Reduction reduction)
      : to_(transfer.to),
        from_(transfer.from),
        reduction_(reduction),
        runs_(to_, checked(transfer)) {}

  void run(const Workers& workers) const {
    const Index chunk = from_.size() > 1 ? sum_chunk : copy_chunk;
    const Index chunks = ceil_div(runs_.length(), chunk);
    const Index runs_ahead =
        ceil_div(2048, std::max<Index>(runs_.length(), 1) * size_of(to_.dtype()));
    workers.split(runs_.count() * chunks, std::min(chunk, runs_.length()) / 4, [&](Range part) {
      std::vector<Span> spans(1 + from_.size());
      for (Index index = part.start; index < part.stop;) {
        const Index run = index / chunks;
        const Index first = index % chunks * chunk;
        // Short runs are many, so all that lie evenly spaced are located at once.
        const Index together =
            chunks == 1 ? std::min(runs_.evenly_spaced_from(run), part.stop - index) : 1;
        for (std::size_t i = 0; i < spans.size(); ++i)
          spans[i] = locate(i == 0 ? to_ : from_[i - 1], run, first);
        for (const Index stop = index + together; index < stop; ++index) {
          if (index + runs_ahead < stop) prefetch_ahead(spans, runs_ahead);
          move(spans[0], std::span(spans).subspan(1), std::min(chunk, runs_.length() - first));
          for (Span& span : spans) span.data += index + 1 < stop ? span.gap : 0;
        }
      }
    });
  }

 private:
  static constexpr Index sum_chunk = 2048;
  static constexpr Index copy_chunk = Index{1} << 18;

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
    Index gap;  // To the next run.
  };

  Span locate(const Tensor& tensor, Index run, Index first) const {
    const Index step = runs_.step(tensor);
    return {runs_.start(tensor, run) + first * step, step, runs_.gap(tensor)};
  }

  /// The hardware's prefetcher does not follow short runs with gaps between them.
  TPKIT_PREFETCHES void prefetch_ahead(std::span<const Span> spans, Index runs) const {
    for (const Span& span : spans) {
      const Index bytes = runs_.length() * span.step;
      if (bytes <= 8192 && bytes < span.gap) prefetch<1>(span.data + runs * span.gap, bytes);
    }
  }

  /// A copy of `to`, which was just written in part, would wait for all the stores before it.
  void move(const Span& to, std::span<const Span> from, Index count) const {
    const Index size = size_of(to_.dtype());
    const bool adds_two = from.size() == 2 && reduction_ == Reduction::sum && to.step == size &&
                          from[0].step == size && from[1].step == size;
    if (from.size() == 1) {
      copy_run(to.data, to.step, from[0].data, from[0].step, count, size);
    } else if (adds_two && to_.dtype() == DType::f32) {
      add_two<float>(to.data, from[0].data, from[1].data, count);
    } else if (adds_two && to_.dtype() == DType::f64) {
      add_two<double>(to.data, from[0].data, from[1].data, count);
    } else if (from.empty()) {
      constexpr std::byte zero[8]{};
      to.step == size ? void(std::memset(to.data, 0, to_size(count * size)))
                      : copy_run(to.data, to.step, zero, 0, count, size);
    } else if (is_compute_type(to_.dtype())) {
      dispatch(to_.dtype(), [&]<class T>(T) { reduce<float>(to, from, count, Floats<T>{}); });
    } else if (to_.dtype() == DType::u64) {
      reduce<std::uint64_t>(to, from, count, Others{to_.dtype()});
    } else if (is_integer(to_.dtype())) {
      reduce<std::int64_t>(to, from, count, Others{to_.dtype()});
    } else {
      reduce<double>(to, from, count, Others{to_.dtype()});
    }
  }

  /// What two ranks, and every accumulation of a gradient, come to.
  template <class T>
  TPKIT_VECTORIZED static void add_two(std::byte* to, const std::byte* a, const std::byte* b,
                                       Index count) {
    TPKIT_INDEPENDENT_ITERATIONS
    for (Index i = 0; i < count; ++i) {
      const Index offset = i * Index{sizeof(T)};
      const T sum = load<T>(a + offset) + load<T>(b + offset);
      std::memcpy(to + offset, &sum, sizeof sum);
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
  void reduce(Span to, std::span<const Span> from, Index count, Access access) const {
    Wide total[sum_chunk];
    Wide next[sum_chunk];
    access.read(total, from[0], count);
    for (const Span source : from.subspan(1)) {
      access.read(next, source, count);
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
