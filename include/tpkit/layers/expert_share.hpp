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

/// All the experts of a layer in two unquantised tensors, and two more for any biases.
struct FusedExperts {
  Tensor gate_up{};  ///< [experts, 2 * features, width], with the gate's outputs first.
  Tensor down{};     ///< [experts, width, features]
  Activation activation = Activation::silu;  ///< Applied to the gate's outputs.
  std::string name{};        ///< The tensors are `name`.gate_up_proj and `name`.down_proj.
  Tensor gate_up_bias{};     ///< Optional: `name`.gate_up_proj_bias, [experts, 2 * features].
  Tensor down_bias{};        ///< Optional: `name`.down_proj_bias, [experts, width].
  bool transposed = false;   ///< Whether the weights are [experts, inputs, outputs] instead.
  bool interleaved = false;  ///< Whether the gate has the even outputs instead, and `up` the odd.
  SwigluClamp clamp{};       ///< By default there is none.
};

namespace detail {

/// The gate's (`half` 0) or `up`'s (1) part of the dimension `dim` of `x`, which has both.
inline Tensor half_of(const Tensor& x, int dim, Index half, bool interleaved) {
  const Index features = x.size(dim) / 2;
  return interleaved ? x.unflatten(dim, {features, 2}).select(dim + 1, half)
                     : x.unflatten(dim, {2, features}).select(dim, half);
}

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
        clamp_(experts[0].clamp),
        gated_(experts[0].gate) {
    for (Index expert = 0; expert < count_; ++expert) {
      const MlpWeights& mlp = at(experts, expert);
      require(mlp.up && static_cast<bool>(mlp.gate) == gated_ && mlp.activation == activation_ &&
                  mlp.clamp == clamp_,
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
        activation_(fused.activation),
        clamp_(fused.clamp),
        transposed_(fused.transposed),
        interleaved_(fused.interleaved) {
    require_dims(fused.down, 3, "the experts' down projection", "[experts, width, features]");
    require_dims(fused.gate_up, 3, "the experts' gate_up projection",
                 "[experts, 2 * features, width]");
    count_ = fused.down.size(0);
    width_ = upright(fused.down).size(1);
    features_ = upright(fused.down).size(2);
    require_shape(upright(fused.gate_up), {count_, 2 * features_, width_},
                  "the experts' gate_up projection");
    const auto parameter = [&](const Tensor& whole, const std::string& name, DType type,
                               DType stored) {
      Parameter part(mesh_, select_rows(whole, own),
                     {member_name(fused.name, name), whole.shape(), 0, own}, type, stored);
      part.state().axes = group.axes();
      return part;
    };
    const auto stack = [&](const Tensor& weight, const Tensor& bias, const std::string& name) {
      if (bias) require_shape(bias, {count_, upright(weight).size(1)}, "the experts' bias");
      return Stack{
          parameter(weight, name, dtype, mesh_.device().weight_dtype(weight.dtype(), dtype)),
          bias ? parameter(bias, name + "_bias", DType::f32, DType::f32) : Parameter{}};
    };
    fused_gate_up_ = stack(fused.gate_up, fused.gate_up_bias, "gate_up_proj");
    fused_down_ = stack(fused.down, fused.down_bias, "down_proj");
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
    const std::array<Groups, 3> groups = groups_of(x, working, rows_of_experts);
    return through_mlp(std::move(x), [&](Projection projection, const Tensor& rows, Index outputs) {
      return grouped_linear(mesh_.device(), rows, scaled(rows, groups[projection], working),
                            outputs, exact_);
    });
  }

  /// `forward` with each expert's number of rows in `counts`, on the device. Rows after the last
  /// expert's are ignored. The host does not wait if the device can read the counts itself.
  Tensor forward(const Tensor& x, const Tensor& counts) const {
    const auto& device = mesh_.device();
    if constexpr (capabilities_of<typename Comm::Device>.grouped_products) {
      if (!scales_by_all_tokens_ && mesh_.axis("fsdp").size() == 1) {
        const std::array<Groups, 3> groups = groups_of(x, own_, Ranges(to_size(count_)));
        const auto fits = [&](const Groups& all) {
          return std::ranges::all_of(all, [&](const LinearGroup& group) {
            return !group.fp8 && device.multiplies_groups(x.dtype(), group.layer, all[0].layer);
          });
        };
        if (std::ranges::all_of(groups, fits)) {
          return through_mlp(x, [&](Projection projection, const Tensor& rows, Index outputs) {
            std::vector<const Linear*> layers(to_size(count_));
            for (std::size_t i = 0; i < own_.size(); ++i)
              at(layers, own_[i]) = &groups[projection][i].layer;
            return device.multiply_groups(as_matrix(device, rows), counts, layers, outputs);
          });
        }
      }
    }
    Ranges rows;
    for (const Index count : to_values<Index>(device.download(counts)))
      rows.push_back(Range{0, count}.shifted(rows.empty() ? 0 : rows.back().stop));
    return forward(x.slice(0, {0, rows.back().stop}), rows);
  }

 private:
  enum Projection : std::uint8_t { gate, up, down };
  using Groups = std::vector<LinearGroup>;

  /// `through(projection, rows, outputs)` applies each expert's projection to its rows.
  Tensor through_mlp(Tensor x, const auto& through) const {
    const bool fused = static_cast<bool>(fused_down_.weight);
    Tensors inner;
    if (gated_ && !fused) inner.push_back(through(gate, x, features_));
    inner.push_back(through(up, std::exchange(x, {}), fused ? 2 * features_ : features_));
    if (fused)
      inner = {half_of(inner[0], 1, 0, interleaved_), half_of(inner[0], 1, 1, interleaved_)};
    inner = {activate(mesh_.device(), inner[0], activation_, gated_ ? inner[1] : Tensor{}, clamp_)};
    return through(down, inner[0], width_);
  }

  /// By projection: the linear and the rows of each of the `working` experts.
  std::array<Groups, 3> groups_of(const Tensor& x, const std::vector<Index>& working,
                                  const Ranges& rows) const {
    if (!fused_down_.weight) return values(x, working, rows);
    return {Groups{}, views_of(fused_gate_up_, x, working, rows),
            views_of(fused_down_, x, working, rows)};
  }

  /// This rank's experts of a fused projection.
  struct Stack {
    Parameter weight;
    Parameter bias;

    Parameters parameters() const { return parameters_of(weight, bias); }
  };

  /// A fused weight as [experts, outputs, inputs].
  Tensor upright(const Tensor& stack) const { return transposed_ ? stack.transpose(1, 2) : stack; }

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

  Groups views_of(const Stack& stack, const Tensor& x, const std::vector<Index>& working,
                  const Ranges& rows) const {
    const Tensor weights = upright(stack.weight.value(x));
    const Tensor biases = stack.bias.value(x);
    Groups groups;
    for (const Index expert : working) {
      const Index place = std::ranges::lower_bound(own_, expert) - own_.begin();
      groups.push_back({at(rows, expert), Linear{weights.select(0, place),
                                                 biases ? biases.select(0, place) : biases}});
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
  SwigluClamp clamp_;
  bool transposed_ = false;
  bool interleaved_ = false;
  bool gated_ = true;
  bool scales_by_all_tokens_ = false;
  std::array<std::vector<LinearShare<Comm>>, 3> linears_;  // By projection, then by expert.
  Stack fused_gate_up_;
  Stack fused_down_;
};

}  // namespace detail
}  // namespace tpkit
