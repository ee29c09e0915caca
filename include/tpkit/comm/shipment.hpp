#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/partition/route.hpp"

namespace tpkit::detail {

inline Tensor cut(Tensor tensor, const Shape& start, const Shape& size) {
  for (int dim = 0; dim < size.dims(); ++dim) {
    if (size[dim] != tensor.size(dim)) {
      tensor = tensor.slice(dim, {start[dim], start[dim] + size[dim]});
    }
  }
  return tensor;
}

/// The messages and copies that carry out some routes.
template <Device D>
class Shipment {
 public:
  Shipment(D device, int rank) : device_(std::move(device)), rank_(rank) {}

  void add(const Route& route, const Tensor& input) {
    add_sends(route, input);
    add_receives(route, input,
                 results.emplace_back(device_.empty(route.output_shape, input.dtype())));
  }

  std::vector<Transfer> packs;
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<Transfer> unpacks;
  std::vector<Tensor> results;

 private:
  static bool same_content(const Parcel& a, const Parcel& b) {
    return std::ranges::equal(a.overlaps, b.overlaps, [](const Overlap& x, const Overlap& y) {
      return x.size == y.size && x.in_sender == y.in_sender && x.in_message == y.in_message;
    });
  }

  void add_sends(const Route& route, const Tensor& input) {
    const Parcel* previous = nullptr;
    for (const Parcel& parcel : route.outgoing) {
      // An all-gather sends every peer the same data, so pack it only once.
      const bool repeats = previous != nullptr && same_content(*previous, parcel);
      sends.push_back({parcel.peer, repeats ? sends.back().data : packed(parcel, input)});
      previous = &parcel;
    }
  }

  Tensor packed(const Parcel& parcel, const Tensor& input) {
    if (parcel.overlaps.size() == 1) {
      Tensor in_place = cut(input, parcel.overlaps[0].in_sender, parcel.shape);
      if (in_place.is_contiguous()) return in_place;
    }
    Tensor message = device_.empty(parcel.shape, input.dtype());
    for (const Overlap& overlap : parcel.overlaps) {
      packs.push_back({cut(message, overlap.in_message, overlap.size),
                       {cut(input, overlap.in_sender, overlap.size)}});
    }
    return message;
  }

  void add_receives(const Route& route, const Tensor& input, const Tensor& result) {
    std::vector<Tensor> arrived(route.incoming.size());
    for (const Cell& cell : route.cells) {
      Transfer unpack{cut(result, cell.box.start, cell.box.size), {}};
      if (lands_in_place(route, cell) && unpack.to.is_contiguous()) {
        arrived[cell.sources[0].parcel] = unpack.to;
        continue;
      }
      for (const Cell::Source& source : cell.sources) {
        const Parcel& parcel = route.incoming[source.parcel];
        Tensor& data = arrived[source.parcel];
        if (!data) data = parcel.peer == rank_ ? input : device_.empty(parcel.shape, input.dtype());
        unpack.from.push_back(cut(data, source.start, cell.box.size));
      }
      unpacks.push_back(std::move(unpack));
    }
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      const int peer = route.incoming[i].peer;
      if (peer != rank_) receives.push_back({peer, std::move(arrived[i])});
    }
  }

  /// Whether the cell is exactly one whole message, so that it needs no copy or sum.
  bool lands_in_place(const Route& route, const Cell& cell) const {
    if (cell.sources.size() != 1) return false;
    const Parcel& parcel = route.incoming[cell.sources[0].parcel];
    return parcel.peer != rank_ && parcel.shape == cell.box.size;
  }

  D device_;
  int rank_;
};

}  // namespace tpkit::detail
