#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "tpkit/core/recording.hpp"

// How an operation puts its backward on a tape. `Tape::backward` runs these steps in reverse.

namespace tpkit {

/// What happens to an operation's backward when nothing was computed from its results.
enum class IfUnused : std::uint8_t {
  skip,  ///< The backward does not run.
  run,   ///< It runs on zeros. A backward that communicates needs this, to run on all ranks alike.
};

/// Whether `x` is on a tape that is recording, and depends on something watched or on a parameter.
inline bool needs_gradient(const Tensor& x) {
  return detail::recording_of(x) && x.link().node->differentiable;
}

/// Records an operation that computed the contiguous `outputs` from `inputs`, and returns the
/// outputs. If an input is on a tape, the returned outputs are too, and that tape's backward pass
/// will call `backward(d_outputs)`. `backward` returns one gradient for each input; an absent one
/// counts as zero. All gradients are f32, shaped like their tensors, and never to be changed in
/// place.
inline Tensors record(Tensors outputs, const Tensors& inputs,
                      std::function<Tensors(const Tensors&)> backward,
                      IfUnused if_unused = IfUnused::skip) {
  using detail::GradientSlot;
  const std::shared_ptr<detail::Recording> tape = detail::recording_of(inputs);
  if (!tape) return outputs;
  const bool differentiable = std::ranges::any_of(inputs, needs_gradient);
  for (Tensor& output : outputs) output = detail::enter(tape, output, differentiable);
  if (!differentiable) return outputs;

  std::vector<GradientSlot> sources;
  for (const Tensor& x : inputs) sources.emplace_back(needs_gradient(x) ? x : Tensor{});
  tape->steps.emplace_back([results = std::vector<GradientSlot>(outputs.begin(), outputs.end()),
                            sources = std::move(sources), backward = std::move(backward),
                            if_unused](const detail::Recording& self) {
    const auto used = [](const GradientSlot& slot) {
      return slot.wanted() && slot.link.node->gradient;
    };
    if (if_unused == IfUnused::skip && std::ranges::none_of(results, used)) return;
    Tensors gradients;
    for (const GradientSlot& slot : results) {
      gradients.push_back(slot.wanted() ? self.arrived(slot) : Tensor{});
      if (slot.wanted()) slot.link.node->gradient = {};
    }
    gradients = backward(gradients);
    detail::require(gradients.size() == sources.size(), "a backward returned ", gradients.size(),
                    " gradients for ", sources.size(), " inputs");
    for (std::size_t i = 0; i < sources.size(); ++i) {
      self.deliver(sources[i], std::exchange(gradients[i], {}));
    }
  });
  return outputs;
}

/// Records an operation that computed one contiguous `output` from `inputs`, and returns the
/// output, on the inputs' tape if they have one. `backward(d_output)` returns an f32 gradient for
/// each input.
template <std::invocable<const Tensor&> Backward>
Tensor record(Tensor output, std::initializer_list<Tensor> inputs, Backward backward,
              IfUnused if_unused = IfUnused::skip) {
  if (!detail::recording_of(inputs)) return output;
  return record(
      Tensors{std::move(output)}, inputs,
      [backward = std::move(backward)](const Tensors& d) -> Tensors { return backward(d[0]); },
      if_unused)[0];
}

}  // namespace tpkit
