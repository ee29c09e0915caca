#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// How far a run has come in its data.
struct DataPosition {
  Index epoch = 0;  ///< How many passes over the data are complete.
  Index row = 0;    ///< How many rows the current pass has taken.

  friend bool operator==(const DataPosition&, const DataPosition&) = default;
};

/// Splits the rows (examples) of a data set into batches, each row once per epoch. The order
/// depends only on the seed and the epoch: not on the batch size, the mesh or the machine. Does not
/// communicate.
class RowOrder {
 public:
  /// Iterates over a data set of `rows` examples, from `start` on. With a `shuffle` seed each epoch
  /// has a new order; without one, the examples stay in order.
  explicit RowOrder(Index rows, std::optional<std::uint64_t> shuffle = {}, DataPosition start = {})
      : rows_(rows), shuffle_(shuffle), position_(start) {
    detail::require(start.epoch >= 0 && Range{0, rows}.contains(start.row), "cannot start at row ",
                    start.row, " of epoch ", start.epoch, " in data of ", rows, " rows");
  }

  /// Where the next batch starts. Give it to `Trainer::save`, and start a resumed run from it.
  DataPosition position() const { return position_; }

  /// Takes the next `batch` rows, or at the end of an epoch those that are left, and returns their
  /// numbers.
  Ranges next(Index batch) {
    detail::require(batch >= 1, "a batch needs at least one row, got ", batch);
    if (shuffle_ && shuffled_.empty()) shuffled_ = permutation(*shuffle_);
    Ranges taken;
    for (; batch > 0 && position_.row < rows_; --batch, ++position_.row) {
      const Index row = shuffle_ ? detail::at(shuffled_, position_.row) : position_.row;
      detail::append(taken, {row, row + 1});
    }
    if (position_.row == rows_) {
      position_ = {position_.epoch + 1, 0};
      shuffled_.clear();
    }
    return taken;
  }

 private:
  /// Fisher-Yates, since std::shuffle differs between libraries. Snapshots rely on this order.
  std::vector<Index> permutation(std::uint64_t seed) const {
    const Index mixed = Random(seed).integer({0, std::numeric_limits<Index>::max()});
    Random random(static_cast<std::uint64_t>(mixed ^ position_.epoch));
    std::vector<Index> order = indices_of(Ranges{{0, rows_}});
    for (Index last = rows_ - 1; last > 0; --last)
      std::swap(detail::at(order, last), detail::at(order, random.integer({0, last + 1})));
    return order;
  }

  Index rows_;
  std::optional<std::uint64_t> shuffle_;
  DataPosition position_;
  std::vector<Index> shuffled_;  // The current epoch's order.
};

}  // namespace tpkit
