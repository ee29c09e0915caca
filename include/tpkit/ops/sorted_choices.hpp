#pragma once

#include "tpkit/ops/indexing.hpp"

// Each row (token) has chosen some experts. These functions sort the choices into groups, by expert
// or by rank, copy the rows into that order and sum them back per token, all on the device.

namespace tpkit::detail {

/// A stable sort of choices by their groups. Choice j of row r has the number r * slots + j.
struct SortedChoices {
  Tensor places;   ///< i64 [rows, slots]: each choice's place in the order; -1 if it has no group.
  Tensor sources;  ///< i64: the row that made the choice at each place, and then unused elements.
  Tensor counts;   ///< i64 [groups]
};

/// How choices fall into groups.
struct ChoiceGroups {
  const Index* table;  ///< On the device: the group of each value of a choice, or -1 for none.
  Index values;        ///< The table's length. Any other value has no group.
  Index count;
  bool once_per_row;  ///< Whether only the first of a row's choices in a group counts.

  TPKIT_HOST_DEVICE Index of(Index value) const {
    return value < 0 || value >= values ? -1 : table[value];
  }
};

/// A counting sort in three steps. The choices are cut into runs, which are counted in parallel.
struct ChoiceSort {
  static constexpr Index rows_in_run = 64;

  const Index* choices;
  Index rows;
  Index slots;
  ChoiceGroups groups;
  Rows<Index> tallies;  ///< [runs, groups]
  Index* counts;
  Index* starts;
  Index* places;
  Index* sources;

  TPKIT_HOST_DEVICE Index start_of(Index run) const {
    return (run * rows_in_run < rows ? run * rows_in_run : rows) * slots;
  }
};

/// Numbers each run's choices within their groups.
struct CountChoices : ChoiceSort {
  TPKIT_HOST_DEVICE void operator()(Index run, auto lanes) const {
    Index* tally = tallies[run];
    lanes.for_each(groups.count, [&](Index group) { tally[group] = 0; });
    lanes.for_each(1, [&](Index) {
      for (Index choice = start_of(run); choice < start_of(run + 1); ++choice) {
        Index group = groups.of(choices[choice]);
        for (Index slot = groups.once_per_row ? choice % slots : 0; slot > 0; --slot) {
          if (groups.of(choices[choice - slot]) == group) group = -1;
        }
        places[choice] = group < 0 ? -1 : tally[group]++;
      }
    });
  }
};

/// An exclusive prefix sum of each group's tallies over the runs. Also finds where groups start.
struct SumTallies : ChoiceSort {
  TPKIT_HOST_DEVICE void operator()(Index /*only_row*/, auto lanes) const {
    lanes.for_each(groups.count, [&](Index group) {
      Index total = 0;
      for (Index run = 0; run * rows_in_run < rows; ++run) {
        const Index own = tallies[run][group];
        tallies[run][group] = total;
        total += own;
      }
      counts[group] = total;
    });
    lanes.for_each(1, [&](Index) {
      for (Index group = 0, total = 0; group < groups.count; total += counts[group++])
        starts[group] = total;
    });
  }
};

struct PlaceChoices : ChoiceSort {
  TPKIT_HOST_DEVICE void operator()(Index run, auto lanes) const {
    lanes.for_each(start_of(run + 1) - start_of(run), [&](Index i) {
      const Index choice = start_of(run) + i;
      if (places[choice] < 0) return;
      const Index group = groups.of(choices[choice]);
      places[choice] += starts[group] + tallies[run][group];
      sources[places[choice]] = choice / slots;
    });
  }
};

/// `choices` are contiguous i64 [rows, slots].
template <Device D>
SortedChoices sort_choices(const D& device, const Tensor& choices, const ChoiceGroups& groups) {
  const Index runs = ceil_div(choices.size(0), ChoiceSort::rows_in_run);
  const Tensor tallies = device.empty({runs, groups.count}, DType::i64);
  const Tensor starts = device.empty({groups.count}, DType::i64);
  SortedChoices sorted{device.empty(choices.shape(), DType::i64),
                       device.empty({choices.count()}, DType::i64),
                       device.empty({groups.count}, DType::i64)};
  const ChoiceSort sort{choices.data<Index>(),
                        choices.size(0),
                        choices.size(1),
                        groups,
                        Rows<Index>(tallies),
                        sorted.counts.data<Index>(),
                        starts.data<Index>(),
                        sorted.places.data<Index>(),
                        sorted.sources.data<Index>()};
  const Index in_run = ChoiceSort::rows_in_run * sort.slots;
  device.for_rows(runs, in_run, CountChoices{sort});
  device.for_rows(1, groups.count, SumTallies{sort});
  device.for_rows(runs, in_run, PlaceChoices{sort});
  return sorted;
}

template <class T>
struct CombineRows {
  Rows<const T> sorted;
  Rows<const Index> places;
  Rows<const float> weights;  // Optional.
  Index slots;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    float* to = out[row];
    lanes.for_each(width, [&](Index i) { to[i] = 0; });
    for (Index slot = 0; slot < slots; ++slot) {
      if (places[row][slot] < 0) continue;
      const T* term = sorted[places[row][slot]];
      const float weight = weights.data ? weights[row][slot] : 1;
      lanes.for_each(width, [&](Index i) { to[i] += weight * term[i]; });
    }
  }
};

template <class T>
struct CombineRowsBackward {
  Rows<const T> sorted;
  Rows<const Index> places;
  Rows<const float> weights;
  Index slots;
  Rows<const float> d_out;
  Rows<float> d_sorted;
  Rows<float> d_weights;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* d = d_out[row];
    for (Index slot = 0; slot < slots; ++slot) {
      float along = 0;
      if (const Index place = places[row][slot]; place >= 0) {
        const T* term = sorted[place];
        const float weight = weights[row][slot];
        float* to = d_sorted[place];
        lanes.for_each(width, [&](Index i) { to[i] = weight * d[i]; });
        along = lanes.sum(width, [&](Index i) { return term[i] * d[i]; });
      }
      lanes.for_each(1, [&](Index) { d_weights[row][slot] = along; });
    }
  }
};

template <Device D>
Tensor sum_by_row(const D& device, const Tensor& sorted, const SortedChoices& order,
                  const Tensor& weights = {});

/// [count, width]: for each of the `count` places of `order`, the row of the matrix `x` that made
/// that choice. `x` may also be i64.
template <Device D>
Tensor copy_to_places(const D& device, const Tensor& x, const SortedChoices& order, Index count) {
  const Index width = x.size(1);
  const Tensor out = device.empty({count, width}, x.dtype());
  const RowTargets sources{order.sources.data<Index>(), count, {0, x.size(0)}};
  dispatch_among<float, BFloat16, Float16, Index>(x.dtype(), [&]<class T>(T) {
    device.for_rows(count, width, TakeRows<T>{Rows<const T>(x), Rows<T>(out), sources, width});
  });
  return record(out, {x},
                [device, order](const Tensor& d) { return Tensors{sum_by_row(device, d, order)}; });
}

/// f32 [rows, width]: for each row, the sum of the rows of `sorted` at the places of its choices,
/// in the order in which it made them. `weights` are f32 [rows, slots].
template <Device D>
Tensor sum_by_row(const D& device, const Tensor& sorted, const SortedChoices& order,
                  const Tensor& weights) {
  const Index rows = order.places.size(0);
  const Index slots = order.places.size(1);
  const Index width = sorted.size(1);
  const Tensor out = device.empty({rows, width}, DType::f32);
  dispatch(sorted.dtype(), [&]<class T>(T) {
    device.for_rows(rows, slots * width,
                    CombineRows<T>{Rows<const T>(sorted), Rows<const Index>(order.places),
                                   Rows<const float>(weights), slots, Rows<float>(out), width});
  });
  if (!weights) {
    return record(out, {sorted}, [device, order, count = sorted.size(0)](const Tensor& d) {
      return Tensors{copy_to_places(device, d, order, count)};
    });
  }

  const auto backward = [=](const Tensor& d_out) {
    Tensors d{device.empty(sorted.shape(), DType::f32), device.empty(weights.shape(), DType::f32)};
    dispatch(sorted.dtype(), [&]<class T>(T) {
      device.for_rows(
          rows, slots * width,
          CombineRowsBackward<T>{Rows<const T>(sorted), Rows<const Index>(order.places),
                                 Rows<const float>(weights), slots, Rows<const float>(d_out),
                                 Rows<float>(d[0]), Rows<float>(d[1]), width});
    });
    return d;
  };
  return record(out, {sorted, weights}, backward);
}

}  // namespace tpkit::detail
