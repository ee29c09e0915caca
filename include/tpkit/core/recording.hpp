#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/core/tensor.hpp"

// What a tape holds: its values, the gradients that have reached them, and its backward steps.

namespace tpkit::detail {

struct Recording;

/// Adds an f32 term, if one is given, to a value's gradient in a way that does not depend on
/// the order, and returns that gradient. It is f64; see ops/exact_sums.hpp.
using ExactTotal = std::function<Tensor(const Tensor& term)>;

/// A contiguous value on a tape. Its views share it, and their gradients are views of its gradient.
struct Node {
  std::weak_ptr<Recording> tape;
  Index count;
  bool differentiable;
  Tensor gradient{};                 ///< f32 [count], once one has arrived.
  std::function<Tensor()> reload{};  ///< If set, the value is refetched instead of saved.
  ExactTotal exact_total{};          ///< Set on an exact mesh, for a value that many tokens use.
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

  /// This slot's part of `all`, a contiguous tensor with as many elements as the node.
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

/// Gives a tensor's part of an `ExactTotal`. Empty if there is none.
using ExactPart = std::function<Tensor()>;

/// For a contiguous `x`, or for a matrix with contiguous rows.
inline ExactPart exact_total_of(const Tensor& x) {
  if (!x.link().node || !x.link().node->exact_total) return {};
  return [slot = GradientSlot(x)] { return slot.view_of(slot.link.node->exact_total({})); };
}

/// A tape's steps, and the few device operations that it needs to sum gradients.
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

  /// total += term, where `total` is contiguous or absent. In place only if `total` is not shared.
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

  /// The gradient accumulated for `slot`, or zeros if there is none.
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

}  // namespace tpkit::detail
