#pragma once

#include <memory>
#include <utility>

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"

namespace tpkit {

/// Whether more backward passes will add to the same parameters before they are next updated. If
/// so, a trainer may wait with reducing their gradients. It never changes the result.
enum class Pass : std::uint8_t { last, more_follow };

/// Records one forward pass, to run it backward once. Put the pass's inputs on the tape with
/// `watch` or `constant`. Whatever is computed from them is recorded too, and layers add their
/// parameters. The results of `upload`, `download`, `copy` and `Tensor::detached` are on no tape.
///
/// Across ranks, what is differentiated is the sum of the losses that they pass to `backward`. All
/// ranks that communicated while recording must call it.
///
/// A tape is a cheap handle, for one thread. A default-constructed one records nothing.
class Tape {
 public:
  Tape() = default;

  /// Starts a recording, whose gradients will be on `device`.
  template <class D>
    requires(!std::same_as<D, Tape> && Device<D>)
  explicit Tape(const D& device)
      : recording_(std::make_shared<detail::Recording>(detail::Recording{
            [device](const Shape& shape) { return device.empty(shape, DType::f32); },
            [device](const Tensor& to, Tensors terms) {
              detail::reduce_into(device, to, std::move(terms));
            },
            [device](const Tensor& host) { return device.upload(host, DType::f32); }})) {}

  /// The tape that `x` is being recorded on, or else one that records nothing.
  static Tape of(const Tensor& x) {
    Tape tape;
    tape.recording_ = detail::recording_of(x);
    return tape;
  }

  /// Whether the tape was made with a device; it stays so after `backward`.
  explicit operator bool() const { return recording_ != nullptr; }

  /// Returns `x`, which must be contiguous, on this tape and with its `gradient` wanted. Integers
  /// get none.
  Tensor watch(const Tensor& x) const { return enter(x, true); }

  /// Returns `x` on this tape, with no gradient wanted.
  Tensor constant(const Tensor& x) const { return enter(x, false); }

  /// Differentiates `loss`, which has one element, and frees what was recorded as it goes.
  void backward(const Tensor& loss, Pass pass = Pass::last) const {
    detail::require(loss.count() == 1, "a loss needs one element, got shape ", loss.shape());
    detail::require(detail::recording_of(loss) == open(),
                    "the loss is not on this tape; put the inputs on it with watch or constant");
    backward({loss}, {recording_->upload(from_values(std::vector{1.F}, loss.shape()))}, pass);
  }

  /// Runs backward from the f32 `gradients` of some `outputs`, in place of a loss, and frees what
  /// was recorded as it goes. Absent gradients count as zero.
  void backward(const Tensors& outputs, const Tensors& gradients, Pass pass = Pass::last) const {
    detail::require(outputs.size() == gradients.size(), gradients.size(),
                    " gradients were given for ", outputs.size(), " outputs");
    detail::Recording& tape = *open();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (detail::recording_of(outputs[i]) != recording_) continue;
      tape.deliver(detail::GradientSlot(outputs[i]), gradients[i]);
    }
    tape.open = false;
    tape.more_follow = pass == Pass::more_follow;
    for (; !tape.steps.empty(); tape.steps.pop_back()) tape.steps.back()(tape);
  }

  /// After `backward`: the f32 gradient of what `watch` returned; zeros if nothing depended on it.
  Tensor gradient(const Tensor& watched) const {
    const detail::GradientSlot slot(watched);
    detail::require(recording_ && slot.wanted() && slot.link.node->tape.lock() == recording_,
                    "only what a tape watches has a gradient on it");
    detail::require(!recording_->open, "there is no gradient before backward has run");
    return recording_->arrived(slot);
  }

 private:
  const std::shared_ptr<detail::Recording>& open() const {
    detail::require(recording_ && recording_->open,
                    "this tape is not recording: a tape is made with a device, and runs backward "
                    "once");
    return recording_;
  }

  Tensor enter(const Tensor& x, bool differentiable) const {
    return recording_ ? detail::enter(open(), x, differentiable) : x;
  }

  std::shared_ptr<detail::Recording> recording_;
};

namespace detail {

/// `recompute` for a function with several results, any of which may be absent.
template <Device D>
Tensors recompute_all(const D& device, const Tensors& inputs,
                      const std::function<Tensors(const Tensors&)>& forward) {
  const std::shared_ptr<Recording> tape = recording_of(inputs);
  if (!tape) return forward(inputs);
  Tensors plain;
  std::vector<bool> wanted;
  for (const Tensor& x : inputs) {
    wanted.push_back(needs_gradient(x));
    plain.push_back(wanted.back() ? contiguous(device, x.detached()) : x.detached());
  }
  Tensors outputs = forward(plain);
  for (Tensor& output : outputs) output = output ? contiguous(device, output) : output;
  require(!recording_of(outputs),
          "a recomputed function read a tensor on the tape that is not among its inputs");

  const auto backward = [=, outer = tape.get()](const Tensors& d_outputs) {
    const Tape inner(device);
    Tensors again;
    for (std::size_t i = 0; i < plain.size(); ++i) {
      again.push_back(wanted[i] ? inner.watch(plain[i]) : inner.constant(plain[i]));
    }
    inner.backward(forward(again), d_outputs, outer->more_follow ? Pass::more_follow : Pass::last);
    Tensors gradients(plain.size() + 1);
    for (std::size_t i = 0; i < plain.size(); ++i) {
      if (wanted[i]) gradients[i] = inner.gradient(again[i]);
    }
    return gradients;
  };
  // The last input stands for the parameters that `forward` may use.
  Tensors sources = inputs;
  sources.push_back(enter(tape, host_tensor({0}), true));
  return record(outputs, sources, backward, IfUnused::run);
}

}  // namespace detail

/// Activation checkpointing: returns `forward(inputs)`, keeps only the inputs, and reruns `forward`
/// in the backward. `forward` may communicate, and may read no tensor on the tape but its `inputs`.
template <Device D>
Tensor recompute(const D& device, const Tensors& inputs,
                 const std::function<Tensor(const Tensors&)>& forward) {
  return detail::recompute_all(device, inputs,
                               [forward](const Tensors& x) { return Tensors{forward(x)}; })[0];
}

}  // namespace tpkit
