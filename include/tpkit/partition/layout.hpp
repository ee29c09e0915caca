#pragma once

#include <span>
#include <utility>
#include <vector>

#include "tpkit/core/shape.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

class Layout;

namespace detail {
inline void require_ranks(const Layout& layout, int ranks);
template <class Visit>
void describe(const Layout& layout, Visit visit);
}  // namespace detail

/// Which elements of a whole tensor each rank holds. A rank holds all of each dimension that is not
/// split. Of one that is, it holds a list of ranges, laid end to end in its local tensor. Shares
/// may be empty, may overlap, and need not cover the tensor.
class Layout {
 public:
  /// Every rank holds all of it.
  explicit Layout(const Shape& shape) : shape_(shape) {}

  /// Rank r holds the ranges `shares[r]` of dimension `dim`.
  Layout split(int dim, std::vector<Ranges> shares) && {
    dim = shape_.resolve(dim);
    detail::require(find(dim) == nullptr, "dimension ", dim, " is already split");
    detail::require(splits_.empty() || splits_[0].shares.size() == shares.size(),
                    "two dimensions are split over different numbers of ranks");
    for (const Ranges& share : shares) {
      for (const Range range : share) {
        detail::require(range.within({0, shape_[dim]}), "the share ", range,
                        " is outside dimension ", dim, " of shape ", shape_);
      }
    }
    splits_.push_back({dim, std::move(shares)});
    return std::move(*this);
  }

  /// Rank r holds the range `shares[r]` of dimension `dim`.
  Layout split(int dim, const Ranges& shares) && {
    std::vector<Ranges> lists;
    lists.reserve(shares.size());
    for (const Range range : shares) lists.push_back({range});
    return std::move(*this).split(dim, std::move(lists));
  }

  const Shape& shape() const { return shape_; }
  bool is_split(int dim) const { return find(shape_.resolve(dim)) != nullptr; }

  /// What `rank` holds of dimension `dim`.
  Ranges share(int rank, int dim) const {
    const Split* split = find(shape_.resolve(dim));
    return split ? detail::checked_at(split->shares, rank, "rank") : Ranges{{0, shape_[dim]}};
  }

  /// The shape of what `rank` holds.
  Shape local_shape(int rank) const {
    Shape local = shape_;
    for (const Split& split : splits_) {
      local[split.dim] = total_length(detail::checked_at(split.shares, rank, "rank"));
    }
    return local;
  }

 private:
  friend void detail::require_ranks(const Layout& layout, int ranks);
  template <class Visit>
  friend void detail::describe(const Layout& layout, Visit visit);

  struct Split {
    int dim;
    std::vector<Ranges> shares;
  };

  const Split* find(int dim) const {
    for (const Split& split : splits_) {
      if (split.dim == dim) return &split;
    }
    return nullptr;
  }

  Shape shape_;
  std::vector<Split> splits_;
};

namespace detail {

/// Throws unless there is a share for each of exactly `ranks` ranks.
inline void require_ranks(const Layout& layout, int ranks) {
  for (const Layout::Split& split : layout.splits_) {
    require(std::ssize(split.shares) == ranks, split.shares.size(), " shares were given for ",
            ranks, " ranks");
  }
}

/// Calls `visit(number)` with numbers that together identify the layout.
template <class Visit>
void describe(const Layout& layout, Visit visit) {
  visit(layout.shape_.dims());
  for (int dim = 0; dim < layout.shape_.dims(); ++dim) {
    const Layout::Split* split = layout.find(dim);
    visit(layout.shape_[dim]);
    visit(split ? std::ssize(split->shares) : -1);
    if (!split) continue;
    for (const Ranges& share : split->shares) {
      visit(std::ssize(share));
      for (const Range range : share) {
        visit(range.start);
        visit(range.stop);
      }
    }
  }
}

}  // namespace detail
}  // namespace tpkit
