#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "tpkit/train/trainer.hpp"

namespace tpkit {

/// Moves a trainer's current weights into a running model on another mesh, whose ranks may be the
/// same ones or others. Each element goes straight from the rank that owns its master to the ranks
/// that use it, so no rank holds the whole model.
///
/// Only what is trained moves: all weights that are not frozen, or an adapter. The running model
/// must be built from the same checkpoint, with that adapter. An `Engine` over it drops its cached
/// keys by itself; free the sequences of a cache of your own.
template <Communicator Comm>
class WeightMover {
 public:
  /// `world` has the ranks of both meshes, and all of them must call it. Each passes its `trainer`,
  /// or null, and the `parameters` of its part of the running model, or none. The trainer must
  /// outlive this. All ranks throw an InvalidArgument if the two models do not match.
  WeightMover(Comm world, const Trainer<Comm>* trainer, const Parameters& parameters)
      : world_(std::move(world)), trainer_(trainer) {
    detail::NumberStream stream;
    const auto masters = trainer ? trainer->shards_.owned() : std::vector<const detail::Shard*>();
    const bool is_trained = std::ranges::any_of(
        parameters, [](const Parameter& own) { return own.state().on_gradient != nullptr; });
    stream.put(Shape{std::ssize(masters), std::ssize(parameters),
                     trainer ? trainer->mesh_.world().size() : 0, is_trained ? 1 : 0});
    for (const detail::Shard* shard : masters)
      put(stream, trainer->shards_.place_of(*shard), DType::f32);
    for (const Parameter& parameter : parameters)
      put(stream, detail::stored_part(parameter.state()), parameter.state().dtype);
    stream.gather(world_);

    std::map<std::string, Holders> sources;
    std::map<std::tuple<std::string, Index, int, DType>, Holders> targets;
    std::vector<Index> trainers;  // The size of the mesh of each rank that has a trainer.
    for (int rank = 0; rank < world_.size(); ++rank) {
      const std::vector<Index> counts = stream.take();
      if (counts[2] > 0) trainers.push_back(counts[2]);
      detail::require(counts[3] == 0,
                      "the running model has a trainer of its own, which would undo the move");
      std::map<std::string, Index> uses;  // A fused or tied tensor has several on a rank.
      for (Index index = -counts[0]; index < counts[1]; ++index) {
        const auto [part, dtype] = take(stream);
        Holders& holders = index < 0 ? sources[part.name]
                                     : targets[{part.name, uses[part.name]++, part.dim, dtype}];
        holders.add(world_.size(), rank, part);
        if (rank == world_.rank()) holders.own = index < 0 ? index + counts[0] : index;
      }
    }
    detail::require(!trainers.empty(), "no rank has a trainer to move weights from");
    for (const Index ranks : trainers) {
      detail::require(ranks == std::ssize(trainers), trainers.size(),
                      " ranks passed a trainer, but its mesh has ", ranks,
                      "; pass one trainer, on all its ranks");
    }
    for (const auto& [name, from] : sources) {
      auto target = targets.lower_bound({name, -1, 0, DType{}});
      const auto is_this = [&, wanted = name] {
        return target != targets.end() && std::get<0>(target->first) == wanted;
      };
      detail::require(is_this(), "the running model has no parameter ", printable(name),
                      "; build it from the trainer's checkpoint, and do not offload it");
      for (; is_this(); ++target) {
        const Holders& to = target->second;
        detail::require(to.whole == from.whole, printable(name), " has shape ", from.whole,
                        " in the trainer, but ", to.whole, " in the running model");
        detail::require(to.scale == from.scale, "the adapter of ", printable(name),
                        " has the scale ", from.scale, " in the trainer, but ", to.scale,
                        " in the running model");
        routes_.push_back({from.layout(), to.layout(), std::get<DType>(target->first),
                           from.own < 0 ? nullptr : detail::at(masters, from.own),
                           to.own < 0 ? Parameter() : detail::at(parameters, to.own)});
      }
    }
  }

  /// Moves the weights as of the trainer's last step. All ranks of the world must call it, and the
  /// running model must not be in a step.
  void move() const {
    const auto& device = world_.device();
    // They hold the addresses of the weights that are about to be replaced.
    if constexpr (detail::capabilities_of<typename Comm::Device>.graphs) device.drop_graphs();
    for (const Route& route : routes_) {
      const Tensor own = route.master
                             ? trainer_->shards_.master_as(*route.master, route.dtype)
                             : device.empty(route.from.local_shape(world_.rank()), route.dtype);
      // One tensor at a time, so that the pool gives each the memory that the last one has left.
      Tensor moved =
          redistribute(world_, {own, route.from, route.to}, Reduction::sum, "WeightMover::move");
      if (route.parameter) route.parameter.state().replace(std::move(moved));
    }
  }

 private:
  /// Which part of one tensor each rank holds.
  struct Holders {
    Shape whole;
    int dim = 0;
    float scale = 1;
    std::vector<Ranges> rows;
    std::vector<Ranges> columns;
    Index own = -1;  // This rank's index among its masters or parameters.

    void add(int ranks, int rank, const detail::HeldPart& part) {
      whole = part.whole;
      dim = part.dim;
      scale = part.scale;
      rows.resize(detail::to_size(ranks));
      columns.resize(rows.size());
      detail::at(rows, rank) = part.rows;
      detail::at(columns, rank) = part.columns;
    }

    Layout layout() const {
      const Layout by_rows = Layout(whole).split(0, rows);
      return dim == 0 ? by_rows : Layout(by_rows).split(dim, columns);
    }
  };

  struct Route {
    Layout from;
    Layout to;
    DType dtype;
    const detail::Shard* master;
    Parameter parameter;
  };

  static void put(detail::NumberStream& stream, const detail::HeldPart& part, DType dtype) {
    stream.put(part.name);
    stream.put(part.whole);
    stream.put(
        Shape{part.dim, static_cast<Index>(dtype), std::bit_cast<std::uint32_t>(part.scale)});
    stream.put_ranges(part.rows);
    stream.put_ranges(part.columns);
  }

  static std::pair<detail::HeldPart, DType> take(detail::NumberStream& stream) {
    detail::HeldPart part{stream.take_text(), stream.take_shape()};
    const std::vector<Index> facts = stream.take();
    part.dim = static_cast<int>(facts[0]);
    part.scale = std::bit_cast<float>(static_cast<std::uint32_t>(facts[2]));
    part.rows = stream.take_ranges();
    part.columns = stream.take_ranges();
    return {part, static_cast<DType>(facts[1])};
  }

  Comm world_;
  const Trainer<Comm>* trainer_;
  std::vector<Route> routes_;
};

/// As for a `Mesh`, the transport is hidden behind `AnyCommunicator`.
template <Communicator Comm, class Pointer>
WeightMover(const Comm&, Pointer, const Parameters&)
    -> WeightMover<AnyCommunicator<typename Comm::Device>>;

}  // namespace tpkit
