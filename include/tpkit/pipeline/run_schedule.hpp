#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/comm/announced.hpp"
#include "tpkit/ops/tape.hpp"
#include "tpkit/pipeline/actions.hpp"

namespace tpkit {

/// Runs one stage forward for one microbatch, and returns the tensors for the next stage. `inputs`
/// are the previous stage's outputs, already on `tape`, and any may be absent. The first stage gets
/// no `inputs`, and puts the model's inputs on `tape` itself. If the schedule has backwards, the
/// last stage returns only the loss.
using StageForward =
    std::function<Tensors(int stage, Index microbatch, const Tensors& inputs, const Tape& tape)>;

namespace detail {

/// Tensors between two stages. Any may be absent, and the receiver need not know their shapes.
struct Bundle {
  Tensors tensors{};
  std::vector<bool> want_gradient{};
};

template <Communicator Comm>
class ScheduleRunner {
 public:
  ScheduleRunner(const Comm& comm, const Schedule& schedule, const StageForward& forward, Pass pass)
      : comm_(comm), schedule_(schedule), forward_(forward), pass_(pass) {}

  void run() {
    const std::vector<Action>& actions = at(schedule_.actions, comm_.rank());
    for (const Action& action : actions) {
      if (action.kind == Kind::compute && action.direction == Direction::backward) {
        ++backwards_left_[action.stage];
      }
    }
    for (const Action& action : actions) {
      if (action.kind == Kind::send) {
        send(action);
      } else if (action.kind == Kind::receive) {
        receive(action);
      } else {
        Bundle result = action.direction == Direction::forward ? forward(action) : backward(action);
        if (schedule_.has_stage(action.next_stage())) mail_[addressee(action)] = std::move(result);
      }
      sending_.remove_if([](Sending& sending) { return sending.request.test(); });
    }
    for (Sending& sending : sending_) wait_for(comm_.device(), sending.request, sending.call);
  }

 private:
  using Kind = Action::Kind;
  using Messages = std::span<const Message>;

  struct Sending {
    decltype(std::declval<const Comm&>().exchange(Messages{}, Messages{})) request;
    Call call;
  };

  struct InFlight {
    Tape tape;
    Bundle inputs;
    Tensors outputs;
  };

  /// The key of a bundle in `mail_`: the compute action that will consume it.
  static Action addressee(const Action& action) {
    const int stage = action.kind == Kind::receive ? action.stage : action.next_stage();
    return {Kind::compute, action.direction, stage, action.microbatch};
  }

  Bundle take(const Action& action) {
    auto entry = mail_.extract(action);
    return entry ? std::move(entry.mapped()) : Bundle{};
  }

  Bundle forward(const Action& action) {
    const Tape tape = backwards_left_.empty() ? Tape() : Tape(comm_.device());
    Bundle inputs = take(action);
    for (std::size_t i = 0; i < inputs.tensors.size(); ++i) {
      Tensor& x = inputs.tensors[i];
      x = inputs.want_gradient[i] ? tape.watch(x) : tape.constant(x);
    }
    const Tensors outputs = forward_(action.stage, action.microbatch, inputs.tensors, tape);
    Bundle next;
    for (const Tensor& x : outputs) {
      if (x) require_on(comm_.device(), x, "a stage's output");
      next.tensors.push_back(x ? contiguous(comm_.device(), x.detached()) : x);
      next.want_gradient.push_back(needs_gradient(x));
    }
    if (tape) in_flight_[{action.stage, action.microbatch}] = {tape, std::move(inputs), outputs};
    return next;
  }

  Bundle backward(const Action& action) {
    const InFlight pass = std::move(in_flight_.extract({action.stage, action.microbatch}).mapped());
    const Pass which = --backwards_left_[action.stage] > 0 ? Pass::more_follow : pass_;
    if (action.stage + 1 < schedule_.stages) {
      pass.tape.backward(pass.outputs, take(action).tensors, which);
    } else {
      require(pass.outputs.size() == 1, "the last stage must return the loss alone, got ",
              pass.outputs.size(), " tensors");
      pass.tape.backward(pass.outputs[0], which);
    }
    Bundle gradients;
    for (std::size_t i = 0; i < pass.inputs.tensors.size(); ++i) {
      const bool wanted = pass.inputs.want_gradient[i];
      gradients.tensors.push_back(wanted ? pass.tape.gradient(pass.inputs.tensors[i]) : Tensor{});
      gradients.want_gradient.push_back(false);
    }
    return gradients;
  }

  static Call call_for(const Action& action) {
    return Call("a pipeline's transfer for the " +
                std::string(action.direction == Direction::forward ? "forward" : "backward") +
                " of microbatch " + std::to_string(action.microbatch) + " on stage " +
                std::to_string(addressee(action).stage));
  }

  /// Sends the tensor count, then a header per tensor, then the elements of non-empty tensors.
  /// Count and headers use the side channel, so the receiver reads them without a device sync.
  void send(const Action& action) {
    const Bundle bundle = take(addressee(action));
    const int peer = schedule_.rank_of(action.next_stage());
    Call call = call_for(action);
    call.values[0] = std::ssize(bundle.tensors);
    const CallBuffer first(1);
    first.set(0, call);
    Outgoing outgoing{peer};
    for (std::size_t i = 0; i < bundle.tensors.size(); ++i)
      outgoing.add("", bundle.tensors[i], /*mark*/ bundle.want_gradient[i]);
    // The receiver posts three exchanges, and NCCL works best when both ends group messages alike.
    const auto post = [&](Messages part, bool aside) {
      if (!part.empty()) sending_.push_back({exchange_in(call, comm_, part, {}, aside), call});
    };
    post(std::array{first.message(peer, 0)}, /*aside*/ true);
    post(outgoing.headers, /*aside*/ true);
    post(outgoing.elements, /*aside*/ false);
  }

  void receive(const Action& action) {
    const int peer = schedule_.rank_of(action.previous_stage());
    const Call call = call_for(action);
    const CallBuffer first(1);
    exchange_and_wait(call, comm_, {}, std::array{first.message(peer, 0)}, /*aside*/ true);
    if (!first.get(0).agrees_with(call)) fail_mismatch(comm_.rank(), call, peer, first.get(0));

    Incoming incoming(peer, first.get(0).values[0]);
    exchange_and_wait(call, comm_, {}, incoming.headers, /*aside*/ true);
    incoming.allocate(comm_, call, "");
    exchange_and_wait(call, comm_, {}, incoming.elements);
    mail_[addressee(action)] = {std::move(incoming.tensors), std::move(incoming.marks)};
  }

  const Comm& comm_;
  const Schedule& schedule_;
  const StageForward& forward_;
  Pass pass_;
  std::map<int, Index> backwards_left_;
  std::map<Action, Bundle> mail_;
  std::map<std::pair<int, Index>, InFlight> in_flight_;
  std::list<Sending> sending_;
};

}  // namespace detail

/// Runs one step of `schedule`, in which `forward` computes each stage. Backwards add to the
/// parameters' gradients. If the schedule is not from `make_schedule`, first make a `Timeline` of
/// it, which finds deadlocks. All ranks of `comm` must call it, with the same schedule.
template <Communicator Comm>
void run_schedule(const Comm& comm, const Schedule& schedule, const StageForward& forward,
                  Pass pass = Pass::last) {
  detail::require(schedule.ranks() == comm.size(), "a schedule for ", schedule.ranks(),
                  " ranks cannot run on ", comm.size());
  detail::Fingerprint details;
  for (const std::vector<Action>& actions : schedule.actions) {
    for (const auto& [kind, direction, stage, microbatch] : actions) {
      details.add(((microbatch * schedule.stages + stage) * 2 + static_cast<Index>(direction)) * 3 +
                  static_cast<Index>(kind));
    }
  }
  detail::check_agreement(
      comm, detail::Call("a pipeline step of " + std::to_string(schedule.microbatches) +
                             " microbatches on " + std::to_string(schedule.stages) + " stages",
                         {}, DType::boolean, details));
  detail::ScheduleRunner(comm, schedule, forward, pass).run();
}

}  // namespace tpkit
