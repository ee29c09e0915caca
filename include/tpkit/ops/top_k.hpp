#pragma once

#include <algorithm>
#include <cstdint>

#include "tpkit/core/rows.hpp"
#include "tpkit/core/scalars.hpp"

namespace tpkit {

/// The largest elements of each row, as `top_k` finds them. Both tensors are on the device.
struct TopK {
  Tensor values;   ///< f32 [..., k], the largest first.
  Tensor indices;  ///< i64 [..., k]: the column of each value.
};

namespace detail {

/// A knockout tournament among the columns of a row. Each winner leaves it, and only the matches
/// that the winner played are played again, so a row takes O(width + k log width).
///
/// The matches form a heap: match m is between the winners of the `match_size` matches from
/// m * `match_size` + 1 on. The first-round matches, between columns, end the heap.
struct Tournament {
  /// A value in the high bits and its column in the low 31, coded so that the larger entry wins.
  /// No two are equal, and zero loses to all.
  using Entry = std::int64_t;
  static constexpr Index match_size = 16;
  static constexpr Index last_column = (Index{1} << 31) - 1;

  Index width;
  Index later_matches;  ///< Those after the first round.

  explicit Tournament(Index columns)
      : width(columns),
        later_matches(
            ceil_div(std::max<Index>(ceil_div(width, match_size) - 1, 0), match_size - 1)) {}

  TPKIT_HOST_DEVICE Index matches() const { return later_matches * match_size + 1; }

  /// Orders floats as unsigned integers above zero: both zeros alike, and every NaN the largest.
  TPKIT_HOST_DEVICE static std::uint32_t rank_of(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    const std::uint32_t size = bits & ~float_sign_bit;
    const std::uint32_t rank = choose(bits == size, float_sign_bit + size, float_sign_bit - size);
    return choose(size > float_infinity_bits, float_sign_bit + float_infinity_bits + 1, rank);
  }

  /// The number with that `rank_of`.
  TPKIT_HOST_DEVICE static float value_of(std::uint32_t rank) {
    return bit_cast<float>(rank >= float_sign_bit ? rank - float_sign_bit : 0U - rank);
  }

  TPKIT_HOST_DEVICE static Entry entry_of(float value, Index column) {
    return Entry{rank_of(value)} << 31 | (last_column - column);
  }

  TPKIT_HOST_DEVICE static Index column_of(Entry entry) {
    return last_column - (entry & last_column);
  }

  /// The winner of first-round match `number` of `row`, among the entries below `limit`.
  template <class T>
  TPKIT_HOST_DEVICE Entry play_first_round(const T* row, Index number, Entry limit) const {
    const Index first = number * match_size;
    const Index stop = first + match_size < width ? first + match_size : width;
    Entry best = 0;
    for (Index column = first; column < stop; ++column) {
      const Entry entry = entry_of(row[column], column);
      const Entry playing = entry < limit ? entry : 0;
      best = playing > best ? playing : best;
    }
    return best;
  }

  TPKIT_HOST_DEVICE static void play(Entry* winners, Index match) {
    const Entry* players = winners + match * match_size + 1;
    Entry best = 0;
    for (Index i = 0; i < match_size; ++i) best = players[i] > best ? players[i] : best;
    winners[match] = best;
  }

  template <class T>
  TPKIT_HOST_DEVICE void play_all(Entry* winners, const T* row, auto lanes) const {
    lanes.for_each(matches() - later_matches, [&](Index number) {
      winners[later_matches + number] = play_first_round(row, number, INT64_MAX);
    });
    for (Index stop = later_matches; stop > 0;) {
      const Index start = ceil_div(stop - 1, match_size);  // From here on, the players are known.
      lanes.for_each(stop - start, [&](Index i) { play(winners, start + i); });
      stop = start;
    }
  }

  /// Takes the overall winner out, and returns its column.
  template <class T>
  TPKIT_HOST_DEVICE Index take_winner(Entry* winners, const T* row) const {
    const Index column = column_of(winners[0]);
    Index match = later_matches + column / match_size;
    winners[match] = play_first_round(row, column / match_size, winners[0]);
    while (match > 0) {
      match = (match - 1) / match_size;
      play(winners, match);
    }
    return column;
  }
};

template <class T>
struct SelectTop {
  Rows<const T> x;
  Tournament tournament;
  Rows<Tournament::Entry> winners;
  Rows<float> values;
  Rows<Index> indices;
  Index k;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    tournament.play_all(winners[row], x[row], lanes);
    lanes.for_each(1, [&](Index) {
      for (Index i = 0; i < k; ++i) indices[row][i] = tournament.take_winner(winners[row], x[row]);
    });
    lanes.for_each(k, [&](Index i) { values[row][i] = x[row][indices[row][i]]; });
  }
};

struct SelectTopBackward {
  Rows<const float> d_values;
  Rows<const Index> indices;
  Rows<float> d_x;
  Index k;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(k, [&](Index i) { d_x[row][indices[row][i]] = d_values[row][i]; });
  }
};

/// Records that `values` [rows, k] are the columns `indices` of the rows of `matrix`.
template <Device D>
Tensor record_selection(const D& device, const Tensor& values, const Tensor& matrix,
                        const Tensor& indices) {
  const auto backward = [device, indices, shape = matrix.shape()](const Tensor& d) {
    const Tensor d_x = zeros(device, shape);
    device.for_rows(d.size(0), d.size(1),
                    SelectTopBackward{Rows<const float>(d), Rows<const Index>(indices),
                                      Rows<float>(d_x), d.size(1)});
    return Tensors{d_x};
  };
  return record(values, {matrix}, backward);
}

}  // namespace detail

/// The `k` largest elements along the last dimension of `x`, and where they are. Among equals the
/// lowest index comes first. NaN ranks above everything, so that callers notice it. The values
/// pass gradients.
template <Device D>
TopK top_k(const D& device, const Tensor& x, Index k) {
  using detail::Tournament;
  const Tensor matrix = detail::as_matrix(device, x);
  const Index rows = matrix.size(0);
  const Index width = matrix.size(1);
  detail::require(0 <= k && k <= width, "cannot take the top ", k, " of ", width, " elements");
  detail::require(width <= Tournament::last_column, "top_k takes rows of at most ",
                  Tournament::last_column, " elements, got ", width);
  const Tournament tournament(width);
  const Tensor winners = device.empty({rows, tournament.matches()}, DType::i64);
  const Tensor values = device.empty({rows, k}, DType::f32);
  const Tensor indices = device.empty({rows, k}, DType::i64);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(k == 0 ? 0 : rows, width,
                    detail::SelectTop<T>{Rows<const T>(matrix), tournament, Rows<Index>(winners),
                                         Rows<float>(values), Rows<Index>(indices), k});
  });
  const Shape shape = x.shape().with(-1, k);
  return {detail::record_selection(device, values, matrix, indices).reshape(shape),
          indices.reshape(shape)};
}

}  // namespace tpkit
