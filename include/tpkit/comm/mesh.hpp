#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/partition/plan.hpp"

namespace tpkit {

/// How layers communicate. All ranks must give the same options.
struct MeshOptions {
  /// If each rank has at least this many tokens, exchanges are cut into chunks that overlap with
  /// compute. A projection is chunked by heads only if each matmul keeps at least this many
  /// features. Zero turns both off.
  Index overlap_rows = 256;
  /// Whether sp's all-to-alls and tp's all-gathers carry FP8, in passes that are not on a tape. It
  /// changes the results.
  bool fp8_wire = false;
  /// Whether a forward pass, and a `Trainer`'s results, are bit-identical on every exact mesh, one
  /// rank included. No sum that rounds then crosses ranks. It needs `Capabilities::exact`, and
  /// rules out `fp8_wire`.
  bool exact = false;
};

/// A plan with running ranks: one communicator per axis. A cheap handle, which layers keep.
template <Communicator Comm>
class Mesh {
 public:
  /// Communicators that exist already, by the name of their axis, or as "replica" or "stage".
  using Groups = std::map<std::string, Comm, std::less<>>;

  /// Splits `world` along the axes of `plan`. All its ranks must call it, with the same plan and
  /// options. Communicators in `groups` are reused instead of split off again. Throws an
  /// InvalidArgument if a group's ranks, or their order, are not those of the axis it is named for.
  Mesh(const Comm& world, const Plan& plan, const MeshOptions& options = {},
       const Groups& groups = {});

  /// Splits `world` along the axes of `shape`, with equal shares for all ranks. All of them must
  /// call it.
  Mesh(const Comm& world, const MeshShape& shape, const MeshOptions& options = {})
      : Mesh(world, Plan(shape), options) {}

  /// The mesh's shape and each rank's share.
  const Plan& plan() const { return state_->plan; }
  /// The options that the mesh was made with.
  const MeshOptions& options() const { return state_->options; }
  /// All the ranks of the mesh.
  const Comm& world() const { return state_->world; }
  /// The world's device, or that device's `exact()` variant if `fixed_order()` is set.
  const typename Comm::Device& device() const { return state_->device; }

  /// Whether layers sum in an order that is the same on every mesh, as they do on an exact mesh.
  bool fixed_order() const { return state_->fixed_order; }
  /// A copy of this mesh with `fixed_order()` set. Unlike on an exact mesh, a token's result may
  /// still depend on the other tokens of its batch. Does not communicate.
  Mesh with_fixed_order() const {
    State state = *state_;
    state.fixed_order = true;
    state.device = State::device_for(state.device, {.exact = true});
    Mesh same = *this;
    same.state_ = std::make_shared<const State>(std::move(state));
    return same;
  }

  /// The ranks that differ from this one only along the axis `name`; just this rank if the mesh has
  /// no such axis.
  const Comm& axis(std::string_view name) const {
    const std::vector<Axis>& axes = plan().mesh().axes();
    const auto found = std::ranges::find(axes, name, &Axis::name);
    return found == axes.end() ? state_->self : detail::at(state_->axes, found - axes.begin());
  }

  /// This rank's tensor-parallel group, which shards heads, features and the vocabulary.
  const Comm& tp() const { return axis("tp"); }
  /// This rank's sequence-parallel (Ulysses) group, which reshards tokens to heads in attention.
  const Comm& sp() const { return axis("sp"); }
  /// This rank's ring-attention group, around which keys and values pass.
  const Comm& ring() const { return axis("ring"); }
  /// This rank's pipeline: one rank of each stage.
  const Comm& pp() const { return axis("pp"); }

  /// The ranks that hold the same weights and different tokens of a replica: sp x ring. Only an
  /// exact mesh has this group; on another it is just this rank.
  const Comm& token_group() const { return state_->token_group; }

  /// A communicator of this rank by itself.
  const Comm& alone() const { return state_->self; }

  /// The ranks that run the same pipeline stages: all of them, if there is no pp axis.
  const Comm& stage() const { return state_->stage; }

  /// The ranks that run one copy of a model together: tp x sp x ring. `plan().tokens(r, ...)` is
  /// the share of its rank r.
  const Comm& replica() const { return state_->replica; }

  /// Which of the mesh's replicas this rank is in, as in `Plan::replica_of`.
  int replica_number() const { return plan().replica_of(world().rank()); }

  /// This rank's share of a sequence of `total` tokens.
  TokenShare tokens(Index total, TokenOrder order = TokenOrder::consecutive) const {
    return plan().tokens(world().rank(), total, order);
  }

  /// The batch items that this rank's replica takes, out of a batch of `total`.
  Range rows(Index total) const { return plan().rows(world().rank(), total); }

 private:
  struct State {
    State(const Comm& comm, const Plan& agreed, const MeshOptions& given, const Groups& groups)
        : plan(checked(comm, agreed, given, groups)),
          options(given),
          world(comm),
          existing(by_members(groups)),
          device(device_for(comm.device(), given)),
          self(comm.size() == 1 ? comm : comm.split(comm.rank(), 0)),
          replica(group(1, size("tp") * size("sp") * size("ring"))),
          stage(comm.size() / size("pp") == replica.size() ? replica
                                                           : group(1, comm.size() / size("pp"))),
          token_group(given.exact ? group(size("tp"), size("sp") * size("ring")) : self) {
      for (const Axis& axis : plan.mesh().axes()) {
        axes.push_back(group(plan.mesh().stride(axis.name), axis.size));
      }
    }

    static Plan checked(const Comm& comm, const Plan& plan, const MeshOptions& options,
                        const Groups& groups) {
      detail::require(options.overlap_rows >= 0, "overlap_rows cannot be negative, got ",
                      options.overlap_rows);
      detail::Fingerprint details;
      details.add(options.overlap_rows);
      details.add((options.fp8_wire ? 1 : 0) + (options.exact ? 2 : 0));
      const std::string name = detail::concat("Mesh(", plan.mesh(), ')');
      details.add(name);
      for (const auto& [axis, group] : groups) details.add(axis);
      for (const double share : plan.shares()) details.add(std::bit_cast<Index>(share));
      detail::require_agreement(comm, detail::Call(name, {}, DType::boolean, details));
      detail::require(plan.mesh().ranks() == comm.size(), "the mesh ", plan.mesh(), " needs ",
                      plan.mesh().ranks(), " ranks, but there are ", comm.size());
      return plan;
    }

    template <Device D>
    static D device_for(const D& usual, const MeshOptions& options) {
      if (!options.exact) return usual;
      detail::require(!options.fp8_wire, "an exact mesh cannot have fp8_wire, which rounds only ",
                      "what crosses ranks");
      if constexpr (detail::capabilities_of<D>.exact) {
        return usual.exact();
      } else {
        throw InvalidArgument("an exact mesh needs a device whose capabilities() include exact");
      }
    }

    int size(std::string_view axis) const { return plan.mesh().size(axis); }

    /// A group's stride between ranks, and its size.
    using Members = std::pair<int, int>;

    Members members_of(const std::string& name) const {
      if (name == "replica") return {1, size("tp") * size("sp") * size("ring")};
      if (name == "stage") return {1, world.size() / size("pp")};
      detail::require(std::ranges::count(plan.mesh().axes(), name, &Axis::name) > 0,
                      "a group is named ", name, ", which is no axis of the mesh ", plan.mesh());
      return {plan.mesh().stride(name), size(name)};
    }

    std::map<Members, Comm> by_members(const Groups& groups) const {
      std::map<Members, Comm> found;
      for (const auto& [name, group] : groups) {
        const auto [stride, count] = members_of(name);
        detail::Call call("the check of a mesh's group");
        call.values[0] = world.rank();
        std::vector<Index> has;
        for (const detail::Call& peer : detail::gather_calls(group, call))
          has.push_back(peer.values[0]);
        std::vector<Index> needs(detail::to_size(count));
        for (int i = 0; i < count; ++i)
          detail::at(needs, i) = world.rank() + (i - world.rank() / stride % count) * stride;
        detail::require(has == needs, "the group ", name, " has the ranks ", detail::join(has),
                        ", but the mesh ", plan.mesh(), " needs ", detail::join(needs));
        found.emplace(Members{stride, count}, group);
      }
      return found;
    }

    /// The group of `count` ranks, `stride` apart, that contains this rank.
    Comm group(int stride, int count) const {
      if (count == 1) return self;
      if (existing.contains({stride, count})) return existing.at({stride, count});
      if (count == world.size()) return world;
      const int position = world.rank() / stride % count;
      return world.split(world.rank() - position * stride, position);
    }

    Plan plan;
    MeshOptions options;
    bool fixed_order = options.exact;
    Comm world;
    std::map<Members, Comm> existing;
    typename Comm::Device device;
    Comm self;
    Comm replica;
    Comm stage;
    Comm token_group;
    std::vector<Comm> axes;
  };

  std::shared_ptr<const State> state_;
};

/// `Mesh(world, plan)` is a mesh over `AnyCommunicator`, so that layers are compiled once for a
/// device, whatever the transport. Write `Mesh<Comm>` to keep the type of `world`.
template <Communicator Comm>
Mesh(const Comm&, const Plan&, const MeshOptions& = {},
     const typename Mesh<AnyCommunicator<typename Comm::Device>>::Groups& = {})
    -> Mesh<AnyCommunicator<typename Comm::Device>>;
/// `Mesh(world, shape)` is a mesh over `AnyCommunicator` too.
template <Communicator Comm>
Mesh(const Comm&, const MeshShape&, const MeshOptions& = {})
    -> Mesh<AnyCommunicator<typename Comm::Device>>;

// Defined outside the class so that a program which links tpkit::compiled does not instantiate it.
template <Communicator Comm>
Mesh<Comm>::Mesh(const Comm& world, const Plan& plan, const MeshOptions& options,
                 const Groups& groups)
    : state_(std::make_shared<const State>(world, plan, options, groups)) {}

}  // namespace tpkit
