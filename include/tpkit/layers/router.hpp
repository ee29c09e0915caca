#pragma once

#include <cmath>
#include <functional>

#include "tpkit/layers/linear.hpp"
#include "tpkit/ops/grouped_top_k.hpp"
#include "tpkit/ops/pointwise.hpp"
#include "tpkit/ops/softmax.hpp"

namespace tpkit {

/// How a router's logits become the experts' weights.
enum class RouterScores : std::uint8_t {
  softmax,  ///< The softmax over all experts.
  sigmoid,  ///< The sigmoid of each logit, as in DeepSeek-V3.
};

/// The settings of a router, beyond how many experts a token takes.
struct Routing {
  RouterScores scores = RouterScores::softmax;  ///< The function that makes the weights.
  /// With sigmoid scores: into how many equal groups of neighbours the experts are divided.
  Index groups = 1;
  /// From how many of the `groups` a token chooses: those whose two best experts score highest.
  Index chosen_groups = 1;
  float scale = 1;        ///< Multiplies the weights, after any renormalisation.
  float epsilon = 1e-6F;  ///< Of the norm of `RouterTensors::input_gain`.
};

/// A router's optional tensors, on the host.
struct RouterTensors {
  /// [experts]: added to sigmoid scores for the choice, but not for the weights. It is not trained.
  Tensor choice_bias{};
  /// [width]: the router's input first gets an RMS norm with this gain, divided by sqrt(width).
  NamedTensor input_gain{};
  NamedTensor expert_scales{};  ///< [experts]: multiplies each expert's weight.
};

/// A function that is shown a router's f32 `logits` [batch, own tokens, experts], on the tape if
/// there is one, and the i64 `choices` [batch, own tokens, chosen]. Both are on the device.
using RouterObserver = std::function<void(const Tensor& logits, const Tensor& choices)>;

namespace detail {

/// Chooses each token's experts and their weights, in f32. Every rank holds all of it.
template <Communicator Comm>
class Router {
 public:
  Router(const Mesh<Comm>& mesh, const Linear& linear, Index chosen, bool renormalize,
         const Routing& routing, const RouterTensors& tensors)
      : device_(mesh.device()),
        linear_(mesh, linear, DType::f32),
        chosen_(chosen),
        renormalize_(renormalize),
        routing_(routing),
        choice_bias_(upload(device_, tensors.choice_bias, DType::f32)),
        input_gain_(mesh, tensors.input_gain.values, tensors.input_gain.name),
        expert_scales_(mesh, tensors.expert_scales.values, tensors.expert_scales.name) {
    require(1 <= chosen && chosen <= experts(), "a token cannot choose ", chosen, " of ", experts(),
            " experts");
    require(1 <= routing.chosen_groups && routing.chosen_groups <= routing.groups &&
                experts() % routing.groups == 0 &&
                chosen <= experts() / routing.groups * routing.chosen_groups,
            "a token cannot choose ", chosen, " of ", experts(), " experts from ",
            routing.chosen_groups, " of ", routing.groups, " equal groups");
    require(routing.scores == RouterScores::sigmoid || (routing.groups == 1 && !choice_bias_),
            "a router's groups and its choice bias need sigmoid scores");
    if (expert_scales_)
      require_shape(tensors.expert_scales.values, {experts()}, "the experts' scales");
    // FP8 would change which experts are chosen.
    for (const Parameter& parameter : linear_.parameters()) parameter.state().of_linear = false;
  }

  Index experts() const { return linear_.out_features(); }
  Index width() const { return linear_.in_features(); }
  Parameters parameters() const { return parameters_of(input_gain_, linear_, expert_scales_); }

  TopK forward(const Tensor& x, const RouterObserver& observer) const {
    const Tensor logits = linear_.forward(input_gain_ ? normed(x) : x);
    TopK chosen = choose(logits);
    if (observer) observer(logits, chosen.indices);
    chosen.values = times(device_, chosen.values, routing_.scale);
    if (!expert_scales_) return chosen;
    const Index count = chosen.indices.count();
    const Tensor scales = take_rows(device_, expert_scales_.value(x).reshape({experts(), 1}),
                                    chosen.indices.reshape({count}));
    return {scale_rows(device_, chosen.values.reshape({count, 1}), scales)
                .reshape(chosen.indices.shape()),
            chosen.indices};
  }

 private:
  Tensor normed(const Tensor& x) const {
    const NormWeights norm{.weight = input_gain_.value(x), .epsilon = routing_.epsilon};
    return times(device_, normalize(device_, cast(device_, x, DType::f32), norm),
                 1 / std::sqrt(static_cast<float>(width())));
  }

  /// The softmax of the chosen scores' logarithms is those scores, renormalised.
  TopK choose(const Tensor& logits) const {
    if (routing_.scores == RouterScores::softmax) {
      if (!renormalize_) return top_k(device_, softmax(device_, logits), chosen_);
      const TopK best = top_k(device_, logits, chosen_);
      return {softmax(device_, best.values), best.indices};
    }
    const TopK best = grouped_top_k(device_, logits, choice_bias_, chosen_, routing_.groups,
                                    routing_.chosen_groups);
    return {renormalize_ ? softmax(device_, pointwise(device_, best.values, LogSigmoid{}))
                         : activate(device_, best.values, Activation::sigmoid),
            best.indices};
  }

  typename Comm::Device device_;
  ReplicatedLinear<Comm> linear_;
  Index chosen_;
  bool renormalize_;
  Routing routing_;
  Tensor choice_bias_;
  Parameter input_gain_;
  Parameter expert_scales_;
};

}  // namespace detail
}  // namespace tpkit
