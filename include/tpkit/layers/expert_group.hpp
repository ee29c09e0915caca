#pragma once

#include "tpkit/comm/mesh.hpp"
#include "tpkit/partition/experts.hpp"

namespace tpkit {

/// The ranks of a mesh that hold a layer's experts between them. A cheap handle, which all the
/// layers of a model share.
template <Communicator Comm>
class ExpertGroup {
 public:
  /// All ranks must call it. It communicates only to make a group that the mesh does not have: one
  /// of several axes that is neither a whole replica nor a whole stage.
  explicit ExpertGroup(const Mesh<Comm>& mesh, const ExpertOptions& options = {})
      : mesh_(mesh), options_(options), axes_(detail::expert_axes(options)), comm_(find_comm()) {}

  /// The mesh that the group's ranks belong to.
  const Mesh<Comm>& mesh() const { return mesh_; }
  /// The options that the group was made with.
  const ExpertOptions& options() const { return options_; }
  /// The names of the axes that the experts are spread over.
  const std::vector<std::string>& axes() const { return axes_; }
  /// The ranks that differ from this one only along `axes()`.
  const Comm& comm() const { return comm_; }

  /// Whether the group is this rank's tp group, or the rank alone.
  bool is_within_tp() const { return comm_.size() == 1 || spans_only(mesh_.tp(), {"tp"}); }

  /// Whether an expert's gradient can be exact: its tokens must come from one replica, in order.
  /// That holds if the experts are spread over tp alone, or over a whole replica.
  bool can_train_exactly() const {
    return spans_only(mesh_.tp(), {"tp"}) || spans_only(mesh_.replica(), {"tp", "sp", "ring"});
  }

  /// The ranks that hold this rank's experts for other tokens, where `can_train_exactly`.
  const Comm& exact_copies() const {
    return spans_only(mesh_.tp(), {"tp"}) ? mesh_.token_group() : mesh_.alone();
  }

 private:
  bool spans_only(const Comm& group, std::initializer_list<std::string_view> names) const {
    return comm_.size() == group.size() && std::ranges::all_of(axes_, [&](const std::string& axis) {
             return mesh_.plan().mesh().size(axis) == 1 || std::ranges::count(names, axis) > 0;
           });
  }

  Comm find_comm() const {
    const MeshShape& shape = mesh_.plan().mesh();
    const int size = detail::size_along(shape, axes_);
    for (const std::string& axis : axes_) {
      if (shape.size(axis) == size) return mesh_.axis(axis);
    }
    if (size == mesh_.stage().size()) return mesh_.stage();
    const bool over_dp = shape.size("dp") > 1 && std::ranges::count(axes_, "dp") > 0;
    if (!over_dp && size == mesh_.replica().size()) return mesh_.replica();
    const int rank = mesh_.world().rank();
    return mesh_.world().split(
        detail::position_along(shape, detail::other_axes(shape, axes_), rank), rank);
  }

  Mesh<Comm> mesh_;
  ExpertOptions options_;
  detail::AxisNames axes_;
  Comm comm_;
};

}  // namespace tpkit
