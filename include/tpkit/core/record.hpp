#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/core/tensor.hpp"

// How an operation puts its gradient on a tape. See `Tape` for the other side.

namespace tpkit {

/// What happens to an operation's backward when nothing was computed from its results.
enum class IfUnused : std::uint8_t {
  skip,
  run,  ///< On zeros. For a backward that communicates, which all ranks must then run alike.
};

namespace detail {

struct Recording;

/// A contiguous value on a tape. Its views share it, and their gradients are views of its gradient.
struct Node {
  std::weak_ptr<Recording> tape;
  Index count;
  bool differentiable;
  Tensor gradient{};                 ///< f32 [count], once one has arrived.
  std::function<Tensor()> reload{};  ///< Set if the value is better fetched again than kept.
};

/// Where a tensor's gradient goes. Unlike the tensor, it keeps no elements alive.
struct GradientSlot {
  explicit GradientSlot(const Tensor& x)
      : link(x.link()),
        shape(x.shape()),
        strides(x.strides()),
        is_whole(link.node && x.count() == link.node->count && x.is_contiguous()) {}

  bool wanted() const { return link.node && link.node->differentiable; }
  Tensor view() const { return view_of(link.node->gradient); }

  /// The same part of another contiguous tensor with the node's count.
  Tensor view_of(const Tensor& all) const {
    return {all.address() + link.offset * size_of(all.dtype()),
            all.dtype(),
            shape,
            strides,
            all.memory(),
            all.owner()};
  }

  Link link;
  Shape shape;
  Strides strides;
  bool is_whole;
};

/// A tape's steps, and as much of its device as summing gradients takes.
struct Recording {
  std::function<Tensor(const Shape&)> empty;
  std::function<void(const Tensor& to, Tensors terms)> sum;
  std::function<Tensor(const Tensor&)> upload;
  std::vector<std::function<void(Recording&)>> steps{};
  bool open = true;
  bool more_follow = false;  ///< Whether other tapes will add to the same parameters' gradients.

  Tensor summed(const Shape& shape, Tensors terms) const {
    Tensor total = empty(shape);
    sum(total, std::move(terms));
    return total;
  }

  /// total += term, where `total` is contiguous or absent. Memory that others see is not written.
  void accumulate(Tensor& total, const Tensor& term) const {
    if (!total) {
      total = term.is_contiguous() ? term : summed(term.shape(), {term});
    } else if (total.owner().use_count() == 1) {
      sum(total, {total, term});
    } else {
      total = summed(term.shape(), {total, term});
    }
  }

  void deliver(const GradientSlot& slot, const Tensor& gradient) const {
    if (!slot.wanted() || !gradient) return;
    require(gradient.dtype() == DType::f32 && gradient.shape() == slot.shape, "a gradient is ",
            gradient.dtype(), ' ', gradient.shape(), ", expected f32 ", slot.shape);
    if (gradient.empty()) return;
    Tensor& all = slot.link.node->gradient;
    const Shape flat{slot.link.node->count};
    if (slot.is_whole) {
      if (all) all = all.reshape(slot.shape);
      accumulate(all, gradient.detached());
      all = all.reshape(flat);
      return;
    }
    if (all.owner().use_count() != 1) all = summed(flat, all ? Tensors{all} : Tensors{});
    sum(slot.view(), {slot.view(), gradient});
  }

  /// What has arrived for a slot, or else zeros.
  Tensor arrived(const GradientSlot& slot) const {
    return slot.link.node->gradient ? slot.view() : summed(slot.shape, {});
  }
};

/// The tape that `x` is on, if it is still recording.
inline std::shared_ptr<Recording> recording_of(const Tensor& x) {
  std::shared_ptr<Recording> tape = x.link().node ? x.link().node->tape.lock() : nullptr;
  return tape && tape->open ? tape : nullptr;
}

inline std::shared_ptr<Recording> recording_of(std::span<const Tensor> tensors) {
  std::shared_ptr<Recording> found;
  for (const Tensor& x : tensors) {
    std::shared_ptr<Recording> tape = recording_of(x);
    require(!found || !tape || tape == found, "an operation's inputs are on different tapes");
    if (tape) found = std::move(tape);
  }
  return found;
}

/// `x` as a new value on `tape`. Only f32, bf16 and f16 can be differentiable.
inline Tensor enter(const std::shared_ptr<Recording>& tape, const Tensor& x, bool differentiable) {
  if (!x) return x;
  differentiable = differentiable && is_compute_type(x.dtype());
  require(!differentiable || x.is_contiguous(), "a value on a tape must be contiguous, got shape ",
          x.shape(), " with strides ", x.strides());
  return x.linked({std::make_shared<Node>(Node{tape, x.count(), differentiable}), 0});
}

/// A tensor that a backward will need.
class Saved {
 public:
  explicit Saved(const Tensor& x) {
    if (x.link().node && x.link().node->reload) {
      get_ = [slot = GradientSlot(x)] { return slot.view_of(slot.link.node->reload()); };
    } else {
      get_ = [x] { return x; };
    }
  }

  Tensor get() const { return get_(); }

 private:
  std::function<Tensor()> get_;
};

}  // namespace detail

/// Whether `x` is on a tape that is recording, and depends on something watched or on a parameter.
inline bool needs_gradient(const Tensor& x) {
  return detail::recording_of(x) && x.link().node->differentiable;
}

/// Makes the contiguous `outputs` the results of an operation on `inputs`, and returns them. If an
/// input is on a tape, so are they, and that tape's `backward` will call `backward(d_outputs)`.
/// This returns one gradient for each input; an absent one counts as zero. All gradients are f32,
/// shaped like their tensors, and never to be changed in place.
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

/// The same for one output: `backward(d_output)` returns the inputs' gradients.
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
