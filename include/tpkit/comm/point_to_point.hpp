#pragma once

#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/comm/announced.hpp"

// Tensors from one rank to another. Only those two take part. The shape and type travel ahead of
// the elements, so the receiver need not know them.

namespace tpkit {
namespace detail {

/// The messages that take `x` to `peer`. The header says if the elements use the side channel.
template <Communicator Comm>
Outgoing outgoing_to(const Comm& comm, const Tensor& x, int peer, bool aside) {
  require_on(comm.device(), x, "the tensor to send");
  require(!needs_gradient(x),
          "send carries no gradient; use a collective or a pipeline, or a detached tensor");
  require_peer(peer, comm.rank(), comm.size());
  Outgoing outgoing{peer};
  outgoing.add("send", x.empty() ? x : contiguous(comm.device(), x), aside);
  return outgoing;
}

}  // namespace detail

/// Starts sending `x` to the rank `peer`, and returns the request. `x` is on the communicator's
/// device, may have any strides, and must stay unchanged until the request has been waited for.
/// Ranks that send to each other call `start_send` first, and then `receive`.
template <Communicator Comm>
[[nodiscard]] auto start_send(const Comm& comm, const Tensor& x, int peer) {
  const detail::Outgoing outgoing = detail::outgoing_to(comm, x, peer, /*aside=*/true);
  std::vector<Message> messages = outgoing.headers;
  messages.insert(messages.end(), outgoing.elements.begin(), outgoing.elements.end());
  return detail::exchange_aside(comm, messages, {});
}

/// Sends `x` to the rank `peer`, and may block until that rank calls `receive`. `x` is on the
/// communicator's device and may have any strides. Throws if `x` needs a gradient.
template <Communicator Comm>
void send(const Comm& comm, const Tensor& x, int peer) {
  const detail::Call call("send", x.shape(), x.dtype());
  const detail::Outgoing outgoing = detail::outgoing_to(comm, x, peer, /*aside=*/false);
  auto header = detail::exchange_aside(comm, outgoing.headers, {});
  auto elements = detail::exchange_in(call, comm, outgoing.elements, {});
  detail::wait_for(comm.device(), header, call);
  detail::wait_for(comm.device(), elements, call);
}

/// Waits for the next tensor that the rank `peer` sends with `send` or `start_send`, whatever its
/// shape and type. The result is new, contiguous and on the communicator's device.
template <Communicator Comm>
Tensor receive(const Comm& comm, int peer) {
  detail::require_peer(peer, comm.rank(), comm.size());
  const detail::Call call("receive");
  detail::Incoming incoming(peer, 1);
  detail::exchange_and_wait(call, comm, {}, incoming.headers, /*aside=*/true);
  incoming.allocate(comm, call, "send");
  detail::exchange_and_wait(call, comm, {}, incoming.elements, /*aside=*/incoming.marks[0]);
  return incoming.tensors[0];
}

/// Sends `x` to the rank `to`, and returns what the rank `from` sends to this one. Both those ranks
/// must call `send_and_receive` too. Unlike `start_send`, it does not need `exchange_aside` on a
/// transport that runs exchanges in order, such as NCCL.
template <Communicator Comm>
Tensor send_and_receive(const Comm& comm, const Tensor& x, int to, int from) {
  const detail::Outgoing outgoing = detail::outgoing_to(comm, x, to, /*aside=*/false);
  detail::require_peer(from, comm.rank(), comm.size());
  const detail::Call call("send_and_receive");
  detail::Incoming incoming(from, 1);
  detail::exchange_and_wait(call, comm, outgoing.headers, incoming.headers);
  incoming.allocate(comm, call, "send");
  detail::exchange_and_wait(call, comm, outgoing.elements, incoming.elements);
  return incoming.tensors[0];
}

}  // namespace tpkit
