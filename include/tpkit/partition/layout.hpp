#pragma once

#include <array>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/core/fingerprint.hpp"
#include "tpkit/core/shape.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

class Layout;

namespace detail {

/// A list of ranges for each rank.
class Shares {
 public:
  explicit Shares(std::size_t ranks) {
    stops_.reserve(ranks);
    ranges_.reserve(ranks);
  }

  void add(std::span<const Range> share) {
    fingerprint_.add(std::ssize(share));
    for (const Range range : share) {
      ranges_.push_back(range);
      fingerprint_.add(range.start);
      fingerprint_.add(range.stop);
    }
    stops_.push_back(ranges_.size());
  }

  std::span<const Range> of(int rank) const {
    const std::size_t stop = checked_at(stops_, rank, "rank");
    return {ranges_.data() + (rank == 0 ? 0 : at(stops_, rank - 1)), ranges_.data() + stop};
  }

  Index ranks() const { return std::ssize(stops_); }
  const Ranges& all() const { return ranges_; }
  Index fingerprint() const { return static_cast<Index>(fingerprint_.value); }

  bool operator==(const Shares& other) const {
    return stops_ == other.stops_ && ranges_ == other.ranges_;
  }

 private:
  Ranges ranges_;
  std::vector<std::size_t> stops_;  // Where each rank's ranges end.
  Fingerprint fingerprint_;
};

/// Null unless the dimension `dim`, which is not negative, is split.
inline const Shares* shares_of(const Layout& layout, int dim);

}  // namespace detail

/// Which elements of a whole tensor each rank holds. A rank holds all of each dimension that is not
/// split. Of a split dimension it holds a list of ranges, concatenated in its local tensor. Shares
/// may be empty, may overlap, and need not cover the tensor. Copying a layout copies no shares.
class Layout {
 public:
  /// The layout in which every rank holds the whole of a tensor of `shape`.
  explicit Layout(const Shape& shape) : shape_(shape) {}

  /// Returns the layout with dimension `dim` split, so that rank r holds the ranges `shares[r]`.
  /// Throws if the dimension is split already, or a range is outside it.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the released signature.
  Layout split(int dim, std::vector<Ranges> shares) && {
    detail::Shares lists(shares.size());
    for (const Ranges& share : shares) lists.add(share);
    return std::move(*this).with(dim, std::move(lists));
  }

  /// Returns the layout with dimension `dim` split, so that rank r holds the one range `shares[r]`.
  /// Throws if the dimension is split already, or a range is outside it.
  Layout split(int dim, const Ranges& shares) && {
    detail::Shares lists(shares.size());
    for (const Range& range : shares) lists.add({&range, 1});
    return std::move(*this).with(dim, std::move(lists));
  }

  /// The shape of the whole tensor.
  const Shape& shape() const { return shape_; }
  /// Whether `split` has given the ranks their shares of dimension `dim`.
  bool is_split(int dim) const { return detail::at(splits_, shape_.resolve(dim)) != nullptr; }

  /// The ranges of dimension `dim` that `rank` holds: one range of everything if it is not split.
  Ranges share(int rank, int dim) const {
    if (!is_split(dim)) return {{0, shape_[dim]}};
    const std::span<const Range> held = detail::at(splits_, shape_.resolve(dim))->of(rank);
    return {held.begin(), held.end()};
  }

  /// The shape of the local tensor that `rank` holds.
  Shape local_shape(int rank) const {
    Shape local = shape_;
    for (int dim = 0; dim < shape_.dims(); ++dim) {
      if (is_split(dim)) local[dim] = total_length(detail::at(splits_, dim)->of(rank));
    }
    return local;
  }

 private:
  friend const detail::Shares* detail::shares_of(const Layout& layout, int dim);

  Layout with(int dim, detail::Shares shares) && {
    dim = shape_.resolve(dim);
    detail::require(!is_split(dim), "dimension ", dim, " is already split");
    for (const auto& other : splits_) {
      detail::require(!other || other->ranks() == shares.ranks(),
                      "two dimensions are split over different numbers of ranks");
    }
    for (const Range range : shares.all()) {
      detail::require(range.within({0, shape_[dim]}), "the share ", range, " is outside dimension ",
                      dim, " of shape ", shape_);
    }
    detail::at(splits_, dim) = std::make_shared<const detail::Shares>(std::move(shares));
    return std::move(*this);
  }

  Shape shape_;
  std::array<std::shared_ptr<const detail::Shares>, max_dims> splits_;
};

namespace detail {

inline const Shares* shares_of(const Layout& layout, int dim) {
  return at(layout.splits_, dim).get();
}

/// Throws unless there is a share for each of exactly `ranks` ranks.
inline void require_ranks(const Layout& layout, int ranks) {
  for (int dim = 0; dim < layout.shape().dims(); ++dim) {
    if (const Shares* shares = shares_of(layout, dim))
      require(shares->ranks() == ranks, shares->ranks(), " shares were given for ", ranks,
              " ranks");
  }
}

inline bool same_layout(const Layout& a, const Layout& b) {
  for (int dim = 0; dim < max_dims; ++dim) {
    const Shares* first = shares_of(a, dim);
    const Shares* second = shares_of(b, dim);
    if (first != second && (!first || !second || *first != *second)) return false;
  }
  return a.shape() == b.shape();
}

/// Adds `layout` to `fingerprint`, in a time that does not depend on the number of ranks.
inline void describe(const Layout& layout, Fingerprint& fingerprint) {
  fingerprint.add(layout.shape().dims());
  for (int dim = 0; dim < layout.shape().dims(); ++dim) {
    const Shares* shares = shares_of(layout, dim);
    fingerprint.add(layout.shape()[dim]);
    fingerprint.add(shares ? shares->fingerprint() : 0);
  }
}

}  // namespace detail
}  // namespace tpkit
