#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tpkit/ops/elementwise.hpp"
#include "tpkit/train/census.hpp"
#include "tpkit/train/name_filter.hpp"

// While it is trained, a tensor has three layouts, and all traffic is a move between two of them:
//
//   used    what each rank computes with: cut over tp or by expert, and the same on the rest;
//   stored  what it keeps between uses: the same, or under fsdp some rows of that;
//   owned   the one place of each element's f32 master and moments.
//
// Gradients go from used to owned, which sums them over every rank that shares an element. Updated
// weights go from owned to stored, and under fsdp from stored to used when they are needed.

namespace tpkit::detail {

/// One rank's training state for one of a model's tensors.
struct Shard {
  struct Part {
    Parameter parameter;  ///< Absent if another pipeline rank has it.
    DType dtype;
    Layout used;
    Layout stored;
    Index bytes;  ///< The size of the largest gradient that any rank has for this part.
    bool used_as_owned;
    bool stored_as_owned;
  };

  std::string name;
  Shape whole;
  bool of_linear;
  /// Whether several pipeline ranks use it. Its layouts are then over the world, else over a stage.
  bool spans_stages;
  int home;                    ///< The pp coordinate of its owners.
  AxisNames axes;              ///< The axes over which the owners are cut.
  int dim;                     ///< The dimension along which they are cut.
  std::vector<Ranges> owners;  ///< The indices along `dim` of each position along `axes`.
  Layout owned;
  std::vector<Part> parts{};  ///< Empty if the tensor is used only by other pipeline ranks.
  bool frozen = false;

  // f32, under `owned`. A frozen tensor has none of them.
  Tensor master{};
  Tensor first_moment{};
  Tensor second_moment{};
  Tensor gradient{};  ///< Absent until one arrives. It is f64 on an exact mesh.
};

/// Every tensor of a model, by name, in the same order on all ranks.
template <Communicator Comm>
class Shards {
 public:
  /// All ranks must call it.
  Shards(const Mesh<Comm>& mesh, const Parameters& parameters, const NameFilter& frozen)
      : mesh_(mesh) {
    for (const auto& [name, tensor] : take_census(mesh, parameters)) add(name, tensor);
    for (Shard& shard : shards_) {
      shard.frozen = frozen && frozen(shard.name);
      if (!shard.frozen) trained_.push_back(&shard);
    }
  }

  const Mesh<Comm>& mesh() const { return mesh_; }
  std::deque<Shard>::iterator begin() { return shards_.begin(); }
  std::deque<Shard>::iterator end() { return shards_.end(); }
  /// The shards that are not frozen.
  const std::vector<Shard*>& trained() const { return trained_; }

  /// This rank's part of the host tensor `whole`, in f32 on the device.
  Tensor own_part(const Shard& shard, const Tensor& whole) const {
    const int rank = own_rank(shard);
    const bool at_home = mesh_.pp().rank() == shard.home;
    if (!at_home) return mesh_.device().empty(nothing(shard.whole, shard.dim), DType::f32);
    Tensor part = select_rows(whole, shard.owned.share(rank, 0));
    if (shard.dim > 0) part = select_rows(part, shard.owned.share(rank, shard.dim), shard.dim);
    return upload(mesh_.device(), part, DType::f32);
  }

  /// The tensors that are trained, and whose owners are on this rank's stage.
  std::vector<const Shard*> owned() const {
    std::vector<const Shard*> own(trained_.begin(), trained_.end());
    std::erase_if(own, [&](const Shard* shard) { return shard->home != mesh_.pp().rank(); });
    return own;
  }

  /// Where this rank's master of one of the `owned` tensors lies in it.
  HeldPart place_of(const Shard& shard) const {
    const int rank = own_rank(shard);
    HeldPart place{shard.name, shard.whole, shard.dim, shard.owned.share(rank, 0),
                   shard.owned.share(rank, shard.dim)};
    for (const Shard::Part& part : shard.parts) {
      if (part.parameter) place.scale = part.parameter.state().scale;
    }
    return place;
  }

  /// That master in `dtype`. Most often the rank's model has it so already.
  Tensor master_as(const Shard& shard, DType dtype) const {
    const HeldPart own = place_of(shard);
    for (const Shard::Part& part : shard.parts) {
      if (!part.parameter || part.dtype != dtype) continue;
      const HeldPart stored = stored_part(part.parameter.state());
      const bool has_it = own.rows.size() == 1 && stored.rows.size() == 1 &&
                          intersect(own.rows[0], stored.rows[0]) == own.rows[0] &&
                          own.dim == stored.dim && (own.dim == 0 || own.columns == stored.columns);
      if (has_it)
        return part.parameter.state().stored.slice(0, own.rows[0].shifted(-stored.rows[0].start));
    }
    return cast(mesh_.device(), shard.master, dtype);
  }

  /// Joins the ranks' `own` parts: a host tensor on rank 0, and an empty one on the others. All
  /// ranks must call it.
  Tensor whole(const Shard& shard, const Tensor& own) const {
    Ranges rows(to_size(mesh_.world().size()));
    rows[0] = {0, shard.whole[0]};
    const Move move{own, owned_layout(shard, true), Layout(shard.whole).split(0, rows)};
    return mesh_.device().download(
        redistribute(mesh_.world(), move, Reduction::sum, "the collection of " + shard.name));
  }

  /// Casts the f32 masters and sends them to the ranks that store them. All ranks must call it.
  void publish(Index bucket_bytes) {
    // They hold the addresses of the weights that are about to be replaced.
    if constexpr (capabilities_of<typename Comm::Device>.graphs) mesh_.device().drop_graphs();
    for (const bool spans_stages : {false, true}) {
      std::vector<Move> moves;
      std::vector<const Shard::Part*> targets;
      Index bytes = 0;
      const auto flush = [&] {
        if (moves.empty()) return;
        const Tensors values =
            Pending(spans_stages ? mesh_.world() : mesh_.stage(), std::exchange(moves, {}),
                    Reduction::sum, "the update of the weights")
                .wait();
        for (std::size_t i = 0; i < values.size(); ++i) {
          if (targets[i]->parameter) targets[i]->parameter.state().replace(values[i]);
        }
        targets.clear();
        bytes = 0;
      };
      for (const Shard& shard : shards_) {
        if (shard.frozen || shard.spans_stages != spans_stages) continue;
        for (const Shard::Part& part : shard.parts) {
          const Tensor value = cast(mesh_.device(), shard.master, part.dtype);
          if (part.stored_as_owned) {
            if (part.parameter) part.parameter.state().replace(value);
            continue;
          }
          moves.push_back({value, shard.owned, part.stored});
          targets.push_back(&part);
          bytes += part.bytes;
          if (bytes >= bucket_bytes) flush();
        }
      }
      flush();
    }
  }

 private:
  /// Selects which of the `count` weight rows in a rank's part the rank holds.
  using RowChoice = std::function<Range(int rank, Index count)>;

  /// This rank's number in the layouts of `shard`.
  int own_rank(const Shard& shard) const {
    return (shard.spans_stages ? mesh_.world() : mesh_.stage()).rank();
  }

  static Shape nothing(const Shape& whole, int dim) { return whole.with(0, 0).with(dim, 0); }

  /// The layout in which the ranks at `pp` hold some rows of `held`, and the others nothing.
  Layout layout(const Shard& shard, int dim, const std::vector<Ranges>& held, int pp,
                bool over_world, const RowChoice& choose) const {
    const Shape& whole = shard.whole;
    const MeshShape& shape = mesh_.plan().mesh();
    const int stage = mesh_.stage().size();
    std::vector<Ranges> rows;
    std::vector<Ranges> columns;
    for (int rank = over_world ? 0 : pp * stage;
         rank < (over_world ? shape.ranks() : (pp + 1) * stage); ++rank) {
      const Ranges part =
          rank / stage == pp ? at(held, position_along(shape, shard.axes, rank)) : Ranges{};
      const Ranges all_rows = dim == 0 || rank / stage != pp ? part : Ranges{{0, whole[0]}};
      rows.push_back(subranges(all_rows, choose(rank, total_length(all_rows))));
      columns.push_back(subranges(part, {0, total_length(part)}));
    }
    Layout by_rows = Layout(whole).split(0, std::move(rows));
    return dim == 0 ? by_rows : std::move(by_rows).split(dim, std::move(columns));
  }

  /// Memoises `cut(count)`, since building a layout asks for it once per rank.
  static std::function<Range(Index count, int part)> remembering(
      const std::function<Ranges(Index)>& cut) {
    return [cut, known = std::map<Index, Ranges>()](Index count, int part) mutable {
      Ranges& parts = known[count];
      if (parts.empty()) parts = cut(count);
      return at(parts, part);
    };
  }

  RowChoice stored_rows() const {
    const auto part = remembering([this](Index n) { return weighted_ranges(n, fsdp_weights_); });
    return [this, part](int rank, Index count) {
      return part(count, mesh_.plan().mesh().coordinate(rank, "fsdp"));
    };
  }

  /// A rank owns a subset of the weight rows that it stores, so that updates move little data.
  Layout owned_layout(const Shard& shard, bool over_world) const {
    const MeshShape& shape = mesh_.plan().mesh();
    AxisNames copied = other_axes(shape, shard.axes);
    std::erase_if(copied, [](const std::string& axis) { return axis == "fsdp" || axis == "pp"; });
    const int copies = size_along(shape, copied);
    const RowChoice rows_stored = stored_rows();
    const auto part =
        remembering([&](Index n) { return balanced_ranges(n, copies, EmptyShares::allow); });
    return layout(
        shard, shard.dim, shard.owners, shard.home, over_world, [&](int rank, Index count) {
          const Range stored = rows_stored(rank, count);
          return part(stored.size(), position_along(shape, copied, rank)).shifted(stored.start);
        });
  }

  /// Assigns each index along `first.dim` to one owner: a position along the tensor's axes that
  /// uses the index. Indices that all positions use, or none, are divided evenly.
  static std::vector<Ranges> choose_owners(const TensorUses& tensor) {
    const ParameterUse& first = tensor.uses[0];
    const Index extent = tensor.whole[first.dim];
    const Index members = std::ssize(first.held);
    std::vector<Index> owner(to_size(extent));
    for (Index index = 0; index < extent; ++index) at(owner, index) = index * members / extent;
    for (const ParameterUse& use : tensor.uses) {
      if (use.dim != first.dim || std::ranges::count(use.held, use.held[0]) == members) continue;
      for (Index member = 0; member < members; ++member) {
        for (const Index index : indices_of(at(use.held, member))) at(owner, index) = member;
      }
    }
    std::vector<Ranges> owners(first.held.size());
    for (Index index = 0; index < extent; ++index)
      append(at(owners, at(owner, index)), {index, index + 1});
    return owners;
  }

  void add(const std::string& name, const TensorUses& tensor) {
    const ParameterUse& first = tensor.uses[0];
    const bool spans = tensor.uses.back().pp != first.pp;
    Shard& shard = shards_.emplace_back(Shard{name, tensor.whole, tensor.of_linear, spans, first.pp,
                                              tensor.axes, first.dim, choose_owners(tensor),
                                              Layout(tensor.whole)});
    if (!spans && first.pp != mesh_.pp().rank()) return;
    shard.owned = owned_layout(shard, spans);
    for (const ParameterUse& use : tensor.uses) {
      const auto with_rows = [&](const RowChoice& choose) {
        return layout(shard, use.dim, use.held, use.pp, spans, choose);
      };
      const Layout used = with_rows([](int /*rank*/, Index count) { return Range{0, count}; });
      const Layout stored = with_rows(stored_rows());
      Index longest = 0;
      for (const Ranges& held : use.held) longest = std::max(longest, total_length(held));
      shard.parts.push_back({use.local, use.dtype, used, stored,
                             bytes_of(tensor.whole.with(use.dim, longest), DType::f32),
                             same_layout(used, shard.owned), same_layout(stored, shard.owned)});
    }
  }

  Mesh<Comm> mesh_;
  std::vector<double> fsdp_weights_ = mesh_.plan().weights("fsdp");
  std::deque<Shard> shards_;
  std::vector<Shard*> trained_;
};

}  // namespace tpkit::detail
