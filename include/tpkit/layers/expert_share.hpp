#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/layers/expert_group.hpp"
#include "tpkit/layers/mlp.hpp"
#include "tpkit/ops/grouped_linear.hpp"

namespace tpkit {

/// All the experts of a layer in two unquantised tensors.
struct FusedExperts {
  Tensor gate_up{};  ///< [experts, 2 * features, width], with the gate's outputs first.
  Tensor down{};     ///< [experts, width, features]
  Activation activation = Activation::silu;  ///< Applied to the gate's outputs.
  std::string name{};  ///< The tensors are `name`.gate_up_proj and `name`.down_proj.
};

namespace detail {

/// What one rank holds of a layer's experts. Every rank lists the parameters of all experts, as a
/// trainer needs, but those of other ranks' experts are empty.
template <Communicator Comm>
class ExpertShare {
 public:
  ExpertShare(const ExpertGroup<Comm>& group, const std::vector<MlpWeights>& experts,
              const Ranges& own, DType dtype)
      : mesh_(group.mesh()),
        exact_(exact_backward(mesh_, mesh_.alone(), group.exact_copies())),
        own_(indices_of(own)),
        count_(std::ssize(experts)),
        width_(experts[0].down.out_features()),
        features_(experts[0].down.in_features()),
        activation_(experts[0].activation),
        gated_(experts[0].gate) {
    for (Index expert = 0; expert < count_; ++expert) {
      const MlpWeights& mlp = at(experts, expert);
      require(mlp.up && static_cast<bool>(mlp.gate) == gated_ && mlp.activation == activation_,
              "expert ", expert, " is another kind of MLP than expert 0, or has no up projection");
      if (gated_) add(gate, expert, mlp.gate, dtype);
      add(up, expert, mlp.up, dtype);
      add(down, expert, mlp.down, dtype);
    }
    for (const Parameter& parameter : parameters()) parameter.state().axes = group.axes();
  }

  ExpertShare(const ExpertGroup<Comm>& group, const FusedExperts& fused, const Ranges& own,
              DType dtype)
      : mesh_(group.mesh()),
        exact_(exact_backward(mesh_, mesh_.alone(), group.exact_copies())),
        own_(indices_of(own)),
        activation_(fused.activation) {
    require_dims(fused.down, 3, "the experts' down projection", "[experts, width, features]");
    count_ = fused.down.size(0);
    width_ = fused.down.size(1);
    features_ = fused.down.size(2);
    require_shape(fused.gate_up, {count_, 2 * features_, width_},
                  "the experts' gate_up projection");
    const auto parameter = [&](const Tensor& whole, const char* name) {
      Parameter part(mesh_, select_rows(whole, own),
                     {member_name(fused.name, name), whole.shape(), 0, own}, dtype,
                     mesh_.device().weight_dtype(whole.dtype(), dtype));
      part.state().axes = group.axes();
      return part;
    };
    fused_gate_up_ = parameter(fused.gate_up, "gate_up_proj");
    fused_down_ = parameter(fused.down, "down_proj");
  }

  Index count() const { return count_; }
  Index width() const { return width_; }
  Parameters parameters() const { return parameters_of(fused_gate_up_, fused_down_, linears_); }

  /// [rows, width] -> [rows, width]: each routed token through its expert. All ranks must call it.
  Tensor forward(Tensor x, const Ranges& rows_of_experts) const {
    std::vector<Index> working = own_;
    // Under fsdp, gathering a weight is a collective, so experts with no tokens cannot be skipped.
    // So is an exact gradient.
    if (mesh_.axis("fsdp").size() == 1 && !(exact_.products && recording_of(x)))
      std::erase_if(working, [&](Index expert) { return at(rows_of_experts, expert).empty(); });
    const std::array<Groups, 3> groups = fused_down_ ? views_of_fused(x, working, rows_of_experts)
                                                     : values(x, working, rows_of_experts);
    const auto through = [&](Projection projection, const Tensor& rows) {
      return grouped_linear(mesh_.device(), rows, scaled(rows, groups[projection], working),
                            shape_of(projection)[0], exact_);
    };
    Tensors inner;
    if (gated_) inner.push_back(through(gate, x));
    inner.push_back(through(up, std::exchange(x, {})));
    inner = {activate(mesh_.device(), inner[0], activation_, gated_ ? inner[1] : Tensor{})};
    return through(down, inner[0]);
  }

 private:
  enum Projection : std::uint8_t { gate, up, down };
  using Groups = std::vector<LinearGroup>;

  Shape shape_of(Projection projection) const {
    return projection == down ? Shape{width_, features_} : Shape{features_, width_};
  }

  void add(Projection projection, Index expert, const LinearPart& part, DType dtype) {
    const Shape shape{part.out_features(), part.in_features()};
    require(shape == shape_of(projection), "a projection of expert ", expert, " has shape ", shape,
            ", expected ", shape_of(projection));
    const LinearShare<Comm>& share = linears_[projection].emplace_back(
        std::ranges::binary_search(own_, expert)
            ? LinearShare<Comm>::outputs(mesh_, part, {0, shape[0]}, dtype)
            : LinearShare<Comm>::nothing(mesh_, part, dtype));
    scales_by_all_tokens_ = scales_by_all_tokens_ || !share.treats_rows_alone();
  }

  std::array<Groups, 3> values(const Tensor& x, const std::vector<Index>& working,
                               const Ranges& rows) const {
    std::array<Groups, 3> groups;
    for (const Projection projection : {gate, up, down}) {
      for (Index expert = 0; expert < std::ssize(linears_[projection]); ++expert) {
        const LinearShare<Comm>& share = at(linears_[projection], expert);
        share.refuse_dropout(x);
        if (std::ranges::binary_search(working, expert)) {
          groups[projection].push_back({at(rows, expert), share.value(x), share.fp8_scales()});
        } else if (recording_of(x)) {
          share.value(x);  // A trainer needs the gradients in the same order on all ranks.
        }
      }
    }
    return groups;
  }

  std::array<Groups, 3> views_of_fused(const Tensor& x, const std::vector<Index>& working,
                                       const Ranges& rows) const {
    const Tensor inward = fused_gate_up_.value(x);
    const Tensor outward = fused_down_.value(x);
    std::array<Groups, 3> groups;
    for (const Index expert : working) {
      const Index place = std::ranges::lower_bound(own_, expert) - own_.begin();
      const Tensor halves = inward.select(0, place).unflatten(0, {2, features_});
      groups[gate].push_back({at(rows, expert), Linear{halves.select(0, 0)}});
      groups[up].push_back({at(rows, expert), Linear{halves.select(0, 1)}});
      groups[down].push_back({at(rows, expert), Linear{outward.select(0, place)}});
    }
    return groups;
  }

  /// For inputs quantised per tensor: max-reduces each expert's input amax over the replica.
  Groups scaled(const Tensor& x, Groups groups, const std::vector<Index>& working) const {
    if (!scales_by_all_tokens_) return groups;
    const auto& device = mesh_.device();
    const Tensor own = zeros(device, {count_});
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const Tensor rows = x.detached().slice(0, groups[i].rows);
      copy(device, own.select(0, working[i]),
           amax(device, transformed_input(device, rows, groups[i].layer)));
    }
    const Tensor all = all_reduce(mesh_.replica(), own, Reduction::max);
    for (std::size_t i = 0; i < groups.size(); ++i) {
      if (groups[i].layer.input.rounding == InputRounding::per_tensor)
        groups[i].largest = all.select(0, working[i]);
    }
    return groups;
  }

  Mesh<Comm> mesh_;
  ExactBackward exact_;
  std::vector<Index> own_;
  Index count_ = 0;
  Index width_ = 0;
  Index features_ = 0;
  Activation activation_;
  bool gated_ = true;
  bool scales_by_all_tokens_ = false;
  std::array<std::vector<LinearShare<Comm>>, 3> linears_;  // By projection, then by expert.
  Parameter fused_gate_up_;
  Parameter fused_down_;
};

}  // namespace detail
}  // namespace tpkit
