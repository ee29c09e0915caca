#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "tpkit/comm/call.hpp"

// Carries out a route through a `SharedWindow`. Senders pack into their outboxes, and receivers
// unpack or sum straight from their inboxes. A parcel too large for one is sent a slab per round.

namespace tpkit::detail {

/// A parcel's shape, cut in row-major order into boxes of at most `most` elements.
class Slabs {
 public:
  Slabs(const Shape& shape, Index most) : shape_(shape), dim_(shape.dims() - 1) {
    Index inner = 1;
    while (dim_ >= 0 && shape[dim_] <= most / inner) inner *= shape[dim_--];
    rows_ = most / inner;
    for (int dim = 0; dim <= dim_; ++dim) count_ *= along(dim);
  }

  Index count() const { return count_; }

  Box operator[](Index number) const {
    Box slab{shape_, shape_};
    for (int dim = shape_.dims() - 1; dim > dim_; --dim) slab.start[dim] = 0;
    for (int dim = dim_; dim >= 0; number /= along(dim--)) {
      slab.start[dim] = number % along(dim) * step(dim);
      slab.size[dim] = std::min(step(dim), shape_[dim] - slab.start[dim]);
    }
    return slab;
  }

 private:
  Index step(int dim) const { return dim == dim_ ? rows_ : 1; }
  Index along(int dim) const { return ceil_div(shape_[dim], step(dim)); }

  Shape shape_;
  int dim_;  // The innermost dimension that is cut, in steps of `rows_`; -1 if none is.
  Index rows_;
  Index count_ = 1;
};

/// The copies and sums of each round. The host tensors `input` and `result` must outlive them.
class Shuttle {
 public:
  Shuttle(SharedWindow& window, const Route& route, int rank, const Tensor& input,
          const Tensor& result)
      : window_(window),
        route_(route),
        rank_(rank),
        input_(input),
        result_(result),
        most_((window.box_bytes() - call_bytes) / size_of(input.dtype())) {}

  /// The rounds that this rank needs. Zero if some sum's terms would arrive in different rounds.
  Index rounds() const {
    Index rounds = 1;
    for (const Parcel& parcel : route_.outgoing) rounds = std::max(rounds, slabs(parcel).count());
    for (const Cell& cell : route_.cells) {
      const Cell::Source* first = first_remote(cell);
      for (const Cell::Source& source : cell.sources) {
        if (parcel_of(source).peer != rank_ && !in_step(source, *first)) return 0;
      }
    }
    return rounds;
  }

  /// The copies into the outboxes, to run before the barrier of `round`.
  std::vector<Transfer> packs(Index round) const {
    std::vector<Transfer> all;
    for (const Parcel& parcel : route_.outgoing) {
      if (round >= slabs(parcel).count()) continue;
      const Box slab = slabs(parcel)[round];
      for (const Overlap& overlap : parcel.overlaps) {
        if (const std::optional<Box> part = within(slab, overlap.in_message, overlap.size)) {
          all.push_back({in_box(window_.outbox(parcel.peer), slab, overlap.in_message, *part),
                         {in_tensor(input_, overlap.in_sender, *part)}});
        }
      }
    }
    return all;
  }

  /// The copies and sums out of the inboxes, to run after the barrier of `round`.
  std::vector<Transfer> unpacks(Index round) const {
    std::vector<Transfer> all;
    for (const Cell& cell : route_.cells) {
      const std::optional<Box> part = due(cell, round);
      if (!part) continue;
      Transfer& unpack = all.emplace_back(Transfer{in_tensor(result_, cell.box.start, *part), {}});
      unpack.from.reserve(cell.sources.size());
      for (const Cell::Source& source : cell.sources) {
        const Parcel& parcel = parcel_of(source);
        unpack.from.push_back(
            parcel.peer == rank_
                ? in_tensor(input_, source.start, *part)
                : in_box(window_.inbox(parcel.peer), slabs(parcel)[round], source.start, *part));
      }
    }
    return all;
  }

 private:
  /// Every outbox starts with the sender's `Call`.
  static constexpr Index call_bytes = sizeof(Call);

  Slabs slabs(const Parcel& parcel) const { return {parcel.shape, most_}; }
  const Parcel& parcel_of(const Cell::Source& source) const {
    return route_.incoming[source.parcel];
  }

  const Cell::Source* first_remote(const Cell& cell) const {
    for (const Cell::Source& source : cell.sources) {
      if (parcel_of(source).peer != rank_) return &source;
    }
    return nullptr;
  }

  bool in_step(const Cell::Source& a, const Cell::Source& b) const {
    return (a.start == b.start && parcel_of(a).shape == parcel_of(b).shape) ||
           (slabs(parcel_of(a)).count() == 1 && slabs(parcel_of(b)).count() == 1);
  }

  /// The part of `cell` that `round` brings, counted from the cell's start.
  std::optional<Box> due(const Cell& cell, Index round) const {
    const Cell::Source* first = first_remote(cell);
    if (!first) return round == 0 ? within(cell.box, cell.box.start, cell.box.size) : std::nullopt;
    const Slabs arriving = slabs(parcel_of(*first));
    if (round >= arriving.count()) return {};
    return within(arriving[round], first->start, cell.box.size);
  }

  /// The intersection of `slab` with the box of `size` at `start`, relative to `start`.
  static std::optional<Box> within(const Box& slab, const Shape& start, const Shape& size) {
    Box part{start, size};
    for (int dim = 0; dim < size.dims(); ++dim) {
      const Range common =
          intersect({0, size[dim]}, Range{0, slab.size[dim]}.shifted(slab.start[dim] - start[dim]));
      if (common.empty()) return {};
      part.start[dim] = common.start;
      part.size[dim] = common.size();
    }
    return part;
  }

  static Index offset_of(const Shape& index, const Strides& strides) {
    return std::inner_product(index.begin(), index.end(), strides.begin(), Index{0});
  }

  Tensor view(std::byte* first, Index skipped, const Strides& strides, const Box& part) const {
    return {first + (skipped + offset_of(part.start, strides)) * size_of(input_.dtype()),
            input_.dtype(), part.size, strides};
  }

  /// A view of `part` of `tensor`, where `part` is relative to `start`.
  Tensor in_tensor(const Tensor& tensor, const Shape& start, const Box& part) const {
    return view(tensor.address(), offset_of(start, tensor.strides()), tensor.strides(), part);
  }

  /// A view of `part`, relative to `start`, of the parcel whose `slab` is stored at `box`.
  Tensor in_box(std::byte* box, const Box& slab, const Shape& start, const Box& part) const {
    const Strides strides = row_major_strides(slab.size);
    return view(box + call_bytes, offset_of(start, strides) - offset_of(slab.start, strides),
                strides, part);
  }

  SharedWindow& window_;
  const Route& route_;
  int rank_;
  const Tensor& input_;
  const Tensor& result_;
  Index most_;  // Elements in a slab.
};

}  // namespace tpkit::detail
