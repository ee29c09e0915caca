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

inline Parcel make_parcel(const Layout& from, int sender, const Layout& to, int receiver,
                          int peer) {
  const Shape& whole = from.shape();
  Shape origin;
  for (int dim = 0; dim < whole.dims(); ++dim) origin.push_back(0);
  Parcel parcel{peer, whole, {}};
  if (whole.count() > 0) parcel.overlaps.push_back({whole, origin, origin, origin});

  for (int dim = 0; dim < whole.dims(); ++dim) {
    if (!from.is_split(dim) && !to.is_split(dim)) continue;
    const Ranges sent = from.share(sender, dim);
    std::vector<Overlap> refined;
    Index& length = parcel.shape[dim] = 0;
    for_each_range(to.share(receiver, dim), [&](Range wanted, Range wanted_at) {
      for_each_range(sent, [&](Range held, Range held_at) {
        const Range common = intersect(held, wanted);
        if (common.empty()) return;
        for (Overlap overlap : parcel.overlaps) {
          overlap.size[dim] = common.size();
          overlap.in_sender[dim] = held_at.start + common.start - held.start;
          overlap.in_message[dim] = length;
          overlap.in_receiver[dim] = wanted_at.start + common.start - wanted.start;
          refined.push_back(overlap);
        }
        length += common.size();
      });
    });
    parcel.overlaps = std::move(refined);
  }
  return parcel;
}

/// A box of the result that is fed by the same ranks throughout.
struct Cell {
  struct Source {
    std::size_t parcel;  ///< Index into `Route::incoming`.
    Shape start;         ///< In that message or, for a rank's own data, in its local tensor.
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

/// Cuts a result of `shape` along every edge of what arrives.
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
    const auto keep = [](std::vector<Parcel>& parcels, Parcel parcel) {
      if (!parcel.overlaps.empty()) parcels.push_back(std::move(parcel));
    };
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) keep(outgoing, make_parcel(from, rank, to, peer, peer));
      keep(incoming, make_parcel(from, peer, to, rank, peer));
    }
    cells = make_cells(output_shape, incoming, rank);
  }

  Shape input_shape;
  Shape output_shape;
  std::vector<Parcel> outgoing;
  std::vector<Parcel> incoming;  ///< The rank's own part is among them.
  std::vector<Cell> cells;
};

/// The routes that a communicator has used, since a model asks for the same ones in every pass.
class RouteCache {
 public:
  std::shared_ptr<const Route> find(const Layout& from, const Layout& to, int rank, int ranks) {
    key_ = {rank, ranks};
    for (const Layout* layout : {&from, &to})
      describe(*layout, [&](Index number) { key_.push_back(number); });
    if (const auto found = routes_.find(key_); found != routes_.end()) return found->second;
    // Shapes that keep changing would otherwise leave a route each behind.
    constexpr Index most_numbers = Index{1} << 17;
    numbers_ += std::ssize(key_);
    if (numbers_ > most_numbers) {
      routes_.clear();
      numbers_ = std::ssize(key_);
    }
    auto route = std::make_shared<const Route>(from, to, rank, ranks);
    ++built_;
    return routes_[key_] = std::move(route);
  }

  /// How often a route had to be worked out.
  Index built() const { return built_; }

 private:
  std::map<std::vector<Index>, std::shared_ptr<const Route>> routes_;
  std::vector<Index> key_;
  Index numbers_ = 0;
  Index built_ = 0;
};

}  // namespace tpkit::detail
