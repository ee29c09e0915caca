#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <vector>

#include "tpkit/partition/layout.hpp"

// The geometry of a redistribution, as one rank sees it. No data and no communicator.

namespace tpkit::detail {

struct Box {
  Shape start;
  Shape size;

  friend bool operator==(const Box&, const Box&) = default;
};

/// A box that a sender and a receiver both hold, and where it starts in each one's local tensor and
/// in the message between them.
struct Overlap {
  Shape size;
  Shape in_sender;
  Shape in_message;
  Shape in_receiver;
};

/// All that one rank sends another: a dense tensor of `shape`, made of `overlaps`.
struct Parcel {
  int peer = 0;
  Shape shape;
  std::vector<Overlap> overlaps;
};

/// Calls `visit(size, in_sender, in_receiver)` for each run of dimension `dim` that both ranks
/// hold.
template <class Visit>
void for_each_common(const Layout& from, int sender, const Layout& to, int receiver, int dim,
                     Visit visit) {
  const Range all{0, from.shape()[dim]};
  const auto share = [&](const Layout& layout, int rank) {
    const Shares* shares = shares_of(layout, dim);
    return shares ? shares->of(rank) : std::span(&all, 1);
  };
  for_each_range(share(to, receiver), [&](Range wanted, Range wanted_at) {
    for_each_range(share(from, sender), [&](Range held, Range held_at) {
      const Range common = intersect(held, wanted);
      if (!common.empty()) {
        visit(common.size(), held_at.start + common.start - held.start,
              wanted_at.start + common.start - wanted.start);
      }
    });
  });
}

/// Whether `sender` has any data for `receiver`. With many ranks, most pairs have none.
inline bool has_parcel(const Layout& from, int sender, const Layout& to, int receiver) {
  bool any = true;
  for (int dim = 0; any && dim < from.shape().dims(); ++dim) {
    any = false;
    for_each_common(from, sender, to, receiver, dim, [&](Index, Index, Index) { any = true; });
  }
  return any;
}

inline Parcel make_parcel(const Layout& from, int sender, const Layout& to, int receiver,
                          int peer) {
  const Shape& whole = from.shape();
  Shape origin;
  for (int dim = 0; dim < whole.dims(); ++dim) origin.push_back(0);
  Parcel parcel{peer, whole, {{whole, origin, origin, origin}}};
  for (int dim = 0; dim < whole.dims(); ++dim) {
    if (!from.is_split(dim) && !to.is_split(dim)) continue;
    std::vector<Overlap> refined;
    Index& length = parcel.shape[dim] = 0;
    for_each_common(from, sender, to, receiver, dim, [&](Index size, Index sent, Index received) {
      for (Overlap overlap : parcel.overlaps) {
        overlap.size[dim] = size;
        overlap.in_sender[dim] = sent;
        overlap.in_message[dim] = length;
        overlap.in_receiver[dim] = received;
        refined.push_back(overlap);
      }
      length += size;
    });
    parcel.overlaps = std::move(refined);
  }
  return parcel;
}

/// A box of the result whose elements all come from the same set of ranks.
struct Cell {
  struct Source {
    std::size_t parcel;  ///< Index into `Route::incoming`.
    Shape start;         ///< The offset in that message or, for own data, in the local tensor.
  };

  Box box;
  std::vector<Source> sources;  ///< In rank order.
};

/// Calls `visit(index)` for each index of the non-empty `box`, in row-major order.
template <class Visit>
void for_each_index(const Box& box, Visit visit) {
  Shape index = box.start;
  for (int dim = 0; dim >= 0;) {
    visit(index);
    for (dim = index.dims() - 1; dim >= 0 && ++index[dim] == box.start[dim] + box.size[dim];
         --dim) {
      index[dim] = box.start[dim];
    }
  }
}

/// Cuts a result of `shape` into a grid of cells, at every boundary of the incoming boxes.
inline std::vector<Cell> make_cells(const Shape& shape, const std::vector<Parcel>& incoming,
                                    int rank) {
  if (shape.count() == 0) return {};
  std::array<std::vector<Index>, max_dims> edges;
  Box grid{shape, shape};
  for (int dim = 0; dim < shape.dims(); ++dim) {
    std::vector<Index>& cuts = at(edges, dim) = {0, shape[dim]};
    for (const Parcel& parcel : incoming) {
      for (const Overlap& overlap : parcel.overlaps) {
        const Index start = overlap.in_receiver[dim];
        if (overlap.size[dim] < shape[dim])
          cuts.insert(cuts.end(), {start, start + overlap.size[dim]});
      }
    }
    std::sort(cuts.begin(), cuts.end());
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    grid.start[dim] = 0;
    grid.size[dim] = std::ssize(cuts) - 1;
  }

  std::vector<Cell> cells;
  cells.reserve(to_size(grid.size.count()));
  for_each_index(grid, [&](const Shape& index) {
    Box box = grid;
    for (int dim = 0; dim < shape.dims(); ++dim) {
      box.start[dim] = at(at(edges, dim), index[dim]);
      box.size[dim] = at(at(edges, dim), index[dim] + 1) - box.start[dim];
    }
    cells.push_back({box, {}});
  });

  const auto edge_number = [&](int dim, Index edge) {
    const std::vector<Index>& cuts = at(edges, dim);
    return std::lower_bound(cuts.begin(), cuts.end(), edge) - cuts.begin();
  };
  for (std::size_t parcel = 0; parcel < incoming.size(); ++parcel) {
    for (const Overlap& overlap : incoming[parcel].overlaps) {
      Box covered = grid;
      for (int dim = 0; dim < shape.dims(); ++dim) {
        const Index start = overlap.in_receiver[dim];
        covered.start[dim] = edge_number(dim, start);
        covered.size[dim] = edge_number(dim, start + overlap.size[dim]) - covered.start[dim];
      }
      for_each_index(covered, [&](const Shape& index) {
        Index number = 0;
        for (int dim = 0; dim < shape.dims(); ++dim) number = number * grid.size[dim] + index[dim];
        Cell& cell = at(cells, number);
        Shape start = incoming[parcel].peer == rank ? overlap.in_sender : overlap.in_message;
        for (int dim = 0; dim < shape.dims(); ++dim) {
          start[dim] += cell.box.start[dim] - overlap.in_receiver[dim];
        }
        cell.sources.push_back({parcel, start});
      });
    }
  }
  return cells;
}

/// What one rank sends, receives and assembles to go from one layout to another.
struct Route {
  Route(const Layout& from, const Layout& to, int rank, int ranks) {
    require(from.shape() == to.shape(), "cannot redistribute shape ", from.shape(), " into shape ",
            to.shape());
    require_ranks(from, ranks);
    require_ranks(to, ranks);
    input_shape = from.local_shape(rank);
    output_shape = to.local_shape(rank);
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank && has_parcel(from, rank, to, peer))
        outgoing.push_back(make_parcel(from, rank, to, peer, peer));
      if (has_parcel(from, peer, to, rank))
        incoming.push_back(make_parcel(from, peer, to, rank, peer));
    }
    cells = make_cells(output_shape, incoming, rank);
  }

  Shape input_shape;
  Shape output_shape;
  std::vector<Parcel> outgoing;
  std::vector<Parcel> incoming;  ///< The rank's own part is among them.
  std::vector<Cell> cells;
};

/// Caches a communicator's routes, since a model asks for the same ones in every pass.
class RouteCache {
 public:
  std::shared_ptr<const Route> find(const Layout& from, const Layout& to, int rank, int ranks) {
    Fingerprint key;
    key.add(rank);
    key.add(ranks);
    describe(from, key);
    describe(to, key);
    if (const auto found = entries_.find(key.value); found != entries_.end()) {
      const Entry& entry = found->second;
      if (entry.rank == rank && entry.ranks == ranks && same_layout(entry.from, from) &&
          same_layout(entry.to, to))
        return entry.route;
      entries_.erase(found);  // Another route with the same fingerprint.
    }
    auto route = std::make_shared<const Route>(from, to, rank, ranks);
    ++built_;
    make_room(*route, ranks);
    entries_.emplace(key.value, Entry{from, to, rank, ranks, route});
    return route;
  }

  /// The number of cache misses so far.
  Index built() const { return built_; }

 private:
  struct Entry {
    Layout from;
    Layout to;
    int rank;
    int ranks;
    std::shared_ptr<const Route> route;
  };

  /// Clears a full cache, which ever-changing shapes would grow without bound. Sizes are counted in
  /// parcels. Routes grow with the ranks, so the capacity does too, to hold one pass's routes.
  void make_room(const Route& route, int ranks) {
    const Index size = 1 + ranks / 8 + std::ssize(route.outgoing) + std::ssize(route.incoming);
    room_ = std::max(room_, 16384 + Index{256} * ranks);
    used_ += size;
    if (used_ <= room_) return;
    entries_.clear();
    used_ = size;
  }

  std::map<std::uint64_t, Entry> entries_;
  Index room_ = 0;
  Index used_ = 0;
  Index built_ = 0;
};

}  // namespace tpkit::detail
