#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/comm/shipment.hpp"
#include "tpkit/comm/shuttle.hpp"

namespace tpkit {

/// One tensor of a redistribution, and how the ranks hold it before and after.
struct Move {
  Tensor local;  ///< This rank's part under `from`, on the communicator's device, with any strides.
  Layout from;   ///< Which elements each rank holds now.
  Layout to;     ///< Which elements each rank is to get. The whole shape is that of `from`.
};

/// Whether an exchange first checks that all ranks made the same call, provided the communicator's
/// `check_agreement` is on. The check waits for every rank.
enum class Agreement : std::uint8_t {
  checked,  ///< The ranks compare their calls first.
  assumed,  ///< No check: the arguments follow from those of an earlier exchange that was checked.
};

namespace detail {

inline Call describe_moves(std::string_view name, std::span<const Move> moves,
                           Reduction reduction) {
  Fingerprint details;
  details.add(static_cast<Index>(reduction));
  for (const Move& move : moves) {
    details.add(static_cast<Index>(move.local.dtype()));
    describe(move.from, details);
    describe(move.to, details);
  }
  if (moves.empty()) return Call(name);
  return Call(name, moves[0].from.shape(), moves[0].local.dtype(), details);
}

/// `share` is the shape of what this rank holds under `move.from`.
template <Communicator Comm>
void require_input(const Comm& comm, const Move& move, const Shape& share, std::string_view name) {
  require_on(comm.device(), move.local, "the input of a collective");
  require(move.local.shape() == share, name, " was given shape ", move.local.shape(), " on rank ",
          comm.rank(), ", whose share of ", move.from.shape(), " is ", share);
}

/// This rank's route for `move`, after checking `move.local`. It comes from the transport's
/// `routes()`, a `RouteCache`, if there is one.
template <Communicator Comm>
std::shared_ptr<const Route> route_of(const Comm& comm, const Move& move, std::string_view name) {
  std::shared_ptr<const Route> route;
  if constexpr (requires { comm.routes(); }) {
    route = comm.routes().find(move.from, move.to, comm.rank(), comm.size());
  } else {
    route = std::make_shared<const Route>(move.from, move.to, comm.rank(), comm.size());
  }
  require_input(comm, move, route->input_shape, name);
  return route;
}

/// A transport may offer `native(move, reduction)`, which runs `move` as one of its own
/// collectives. If none fits, every rank gets an absent tensor.
template <Communicator Comm>
Tensor try_native(const Comm& comm, const Move& move, Reduction reduction) {
  if constexpr (requires { comm.native(move, reduction); }) {
    return comm.native(move, reduction);
  } else {
    return {};
  }
}

}  // namespace detail

template <Communicator Comm>
class Pending;

namespace detail {

/// Records the results of some moves on their inputs' tape. Empty if no input is on a tape.
using MoveRecorder = std::function<Tensors(Tensors)>;

/// The gradient of a move is the move with its layouts swapped.
template <Communicator Comm>
MoveRecorder move_recorder(const Comm& comm, std::span<const Move> moves, Reduction reduction,
                           std::string_view name) {
  if (std::ranges::none_of(moves, [](const Move& move) { return !!recording_of(move.local); })) {
    return {};
  }
  Tensors inputs;
  std::vector<Move> back;
  std::vector<std::size_t> places;
  for (const Move& move : moves) {
    if (needs_gradient(move.local)) {
      require(reduction == Reduction::sum, name, " has no gradient; pass it a detached tensor");
      back.push_back({{}, move.to, move.from});
      places.push_back(inputs.size());
    }
    inputs.push_back(move.local);
  }
  const auto backward = [comm, back, places,
                         label = "the gradient of " + std::string(name)](const Tensors& d_results) {
    std::vector<Move> filled = back;
    for (std::size_t i = 0; i < places.size(); ++i) filled[i].local = d_results[places[i]];
    const Tensors moved = Pending<Comm>(comm, filled, Reduction::sum, label).wait();
    Tensors gradients(d_results.size());
    for (std::size_t i = 0; i < places.size(); ++i) gradients[places[i]] = moved[i];
    return gradients;
  };
  return [inputs, backward](Tensors results) {
    return record(std::move(results), inputs, backward, IfUnused::run);
  };
}

}  // namespace detail

/// A redistribution in flight. It owns its buffers. The inputs must stay unchanged until `wait` has
/// returned, and every rank must call `wait`.
template <Communicator Comm>
class Pending {
 public:
  /// Starts all of `moves` in one exchange; each gives what `redistribute` would. `name` is what
  /// errors call the operation. All ranks must call it, with the same layouts.
  [[nodiscard]] Pending(const Comm& comm, std::span<const Move> moves,
                        Reduction reduction = Reduction::sum,
                        std::string_view name = "redistribute",
                        Agreement agreement = Agreement::checked)
      : Pending(comm, prepare(comm, moves, name), reduction, agreement,
                detail::describe_moves(name, moves, reduction),
                detail::move_recorder(comm, moves, reduction, name)) {}

  /// Starts `move` as one step of a larger `call`, and puts nothing on a tape. Only the library's
  /// own collectives need it.
  Pending(const Comm& comm, const detail::Call& call, const Move& move, Reduction reduction,
          Agreement agreement)
      : Pending(comm, prepare(comm, {&move, 1}, call.name()), reduction, agreement, call, {}) {}

  /// Whether `wait` would return without waiting for another rank. It does not block, and lets the
  /// transport make progress.
  bool test() { return request_.test(); }

  /// Waits for the exchange, and returns this rank's part of each move's tensor under its `to`
  /// layout: new and contiguous. Call it once.
  std::vector<Tensor> wait() {
    detail::wait_for(device_, request_, call_);
    sends_.clear();
    device_.transfer(std::exchange(unpacks_, {}), reduction_);
    Tensors results = std::exchange(results_, {});
    return recorder_ ? std::exchange(recorder_, {})(std::move(results)) : results;
  }

 private:
  using Shipment = detail::Shipment<typename Comm::Device>;
  using Exchange = detail::RequestOf<Comm>;

  Pending(const Comm& comm, Shipment shipment, Reduction reduction, Agreement agreement,
          const detail::Call& call, detail::MoveRecorder recorder)
      : device_(comm.device()),
        recorder_(std::move(recorder)),
        call_(call),
        reduction_(reduction),
        unpacks_(std::move(shipment.unpacks)),
        results_(std::move(shipment.results)),
        sends_(std::move(shipment.sends)),
        request_(post(comm, shipment, agreement)) {}

  static Shipment prepare(const Comm& comm, std::span<const Move> moves, std::string_view name) {
    Shipment shipment(comm.device(), comm.rank());
    for (const Move& move : moves) shipment.add(*detail::route_of(comm, move, name), move.local);
    return shipment;
  }

  Exchange post(const Comm& comm, const Shipment& shipment, Agreement agreement) const {
    device_.transfer(shipment.packs, Reduction::sum);
    if (agreement == Agreement::checked) detail::check_agreement(comm, call_);
    return detail::exchange_in(call_, comm, sends_, shipment.receives);
  }

  typename Comm::Device device_;
  detail::MoveRecorder recorder_;
  detail::Call call_;
  Reduction reduction_;
  std::vector<Transfer> unpacks_;
  std::vector<Tensor> results_;
  // Kept until `wait`, so that the pool's memory use does not depend on timing.
  std::vector<Message> sends_;
  Exchange request_;
};

namespace detail {

/// Whether collectives go through the shared window. Its barrier doubles as the agreement check, so
/// ranks that turn the checks off use no window.
template <Communicator Comm>
bool uses_window(const Comm& comm) {
  return Comm::Device::memory == Memory::host && window_of(comm) != nullptr &&
         options_of(comm).check_agreement;
}

/// `check_agreement` that also carries out `move` if there is a shared window. Returns the result,
/// or an absent tensor on all ranks if the caller must still do the move.
template <Communicator Comm>
Tensor agree_and_carry(const Comm& comm, Call call, const Move& move, Reduction reduction) {
  if (!uses_window(comm)) {
    check_agreement(comm, call);
    return {};
  }
  const auto& device = comm.device();
  SharedWindow& window = *window_of(comm);
  const std::shared_ptr<const Route> route = route_of(comm, move, call.name());
  Tensor result = device.empty(route->output_shape, move.local.dtype());
  const Shuttle shuttle(window, *route, comm.rank(), move.local, result);
  call.values[0] = shuttle.rounds();  // It is zero from a rank that has started a `Pending`.
  device.transfer(shuttle.packs(0), Reduction::sum);
  const std::vector<Call> calls = calls_in_window(comm, call);
  if (calls.empty()) agree_by_messages(comm, call);

  Index rounds = 0;
  for (const Call& rank : calls) {
    if (rank.values[0] == 0) return {};
    rounds = std::max(rounds, rank.values[0]);
  }
  if (rounds == 0) return {};
  device.transfer(shuttle.unpacks(0), reduction);
  for (Index round = 1; round < rounds; ++round) {
    device.transfer(shuttle.packs(round), Reduction::sum);
    meet_in(call, device, window);
    device.transfer(shuttle.unpacks(round), reduction);
  }
  return result;
}

/// `redistribute` as a step of `call`, which ranks compare. It puts nothing on a tape.
template <Communicator Comm>
Tensor redistribute_in(const Call& call, const Comm& comm, const Move& move, Reduction reduction) {
  if (Tensor result = try_native(comm, move, reduction)) return result;
  Agreement agreement = Agreement::checked;
  if (uses_window(comm)) {
    if (Tensor result = agree_and_carry(comm, call, move, reduction)) return result;
    agreement = Agreement::assumed;
  }
  return std::move(Pending<Comm>(comm, call, move, reduction, agreement).wait()[0]);
}

}  // namespace detail

/// Moves a tensor from one layout to another; every collective is a case of it. Each element of the
/// result is the reduction, in rank order, over the ranks that hold it under `move.from`: a copy if
/// one does, zero if none does. Swapping the layouts therefore gives the gradient of a sum,
/// which is recorded if the input is on a tape.
///
/// All ranks must call it, with the same layouts. Returns a new, contiguous tensor.
template <Communicator Comm>
Tensor redistribute(const Comm& comm, const Move& move, Reduction reduction = Reduction::sum,
                    std::string_view name = "redistribute") {
  const detail::MoveRecorder recorder = detail::move_recorder(comm, {&move, 1}, reduction, name);
  Tensor result = detail::redistribute_in(detail::describe_moves(name, {&move, 1}, reduction), comm,
                                          move, reduction);
  return recorder ? recorder({result})[0] : result;
}

}  // namespace tpkit
