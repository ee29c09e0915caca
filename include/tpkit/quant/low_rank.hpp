#pragma once

#include <span>
#include <string>

#include "tpkit/core/host.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// What an adapter (LoRA) adds to some outputs of a linear: scale * up (down x). It refers to its
/// tensors and copies none of them.
struct LowRank {
  Tensor down{};     ///< [rank, in_features], also known as A.
  Tensor up{};       ///< [rows, rank], also known as B.
  float scale = 1;   ///< Multiplies the update: usually alpha / rank.
  Ranges outputs{};  ///< The linear's outputs that the update adds to, in ascending order.
  Ranges rows{};     ///< For each of the `outputs`, its row of `up`.
  /// Its tensors are called `name`.lora_A.weight and `name`.lora_B.weight. Training needs it.
  std::string name{};
  /// In training, each element of x is dropped on its way to `down` with this probability.
  float dropout = 0;
};

namespace detail {

inline void require_valid(const LowRank& update, const Shape& weight) {
  require_dims(update.down, 2, "an adapter's down matrix", "[rank, inputs]");
  require_dims(update.up, 2, "an adapter's up matrix", "[outputs, rank]");
  require_shape(update.down, {update.up.size(1), weight[1]}, "an adapter's down matrix");
  require(total_length(update.outputs) == total_length(update.rows), "an adapter gives ",
          total_length(update.rows), " rows for ", total_length(update.outputs), " outputs");
  Index next = 0;
  for (const Range range : update.outputs) {
    require(range.within({next, weight[0]}), "an adapter's outputs ", range,
            " are out of order, or outside the ", weight[0], " of its linear");
    next = range.stop;
  }
}

/// `update` for a linear that consists of the outputs `chosen`.
inline LowRank select_outputs(const LowRank& update, std::span<const Range> chosen) {
  LowRank part = update;
  part.outputs = part.rows = {};
  for_each_range(chosen, [&](Range wanted, Range place) {
    for_each_range(update.outputs, [&](Range covered, Range among) {
      const Range both = intersect(wanted, covered);
      if (both.empty()) return;
      append(part.outputs, both.shifted(place.start - wanted.start));
      for (const Range rows : subranges(update.rows, both.shifted(among.start - covered.start)))
        append(part.rows, rows);
    });
  });
  return part;
}

/// The host `update` with one row of `up` for each of so many `outputs`: zeros where it adds
/// nothing. It has no name, since it is no longer the tensor of that name.
inline LowRank spread(const LowRank& update, Index outputs) {
  const Tensor up = host_zeros({outputs, update.up.size(1)});
  for_each_range(update.outputs, [&](Range covered, Range among) {
    for_each_range(subranges(update.rows, among), [&](Range rows, Range place) {
      host_copy(up.slice(0, place.shifted(covered.start)), update.up.slice(0, rows));
    });
  });
  return {update.down, up, update.scale, {{0, outputs}}, {{0, outputs}}, {}, update.dropout};
}

}  // namespace detail
}  // namespace tpkit
