#pragma once

#include <vector>

#include "tpkit/comm/agreement.hpp"

// Tensors from one rank to another. Only those two take part. The shape and type travel ahead of
// the elements, so the receiver need not know them.

namespace tpkit {

/// Starts sending `x`, with any strides, and returns the request. `x` must stay unchanged until
/// that has been waited for. Ranks that send to each other start with this, then `receive`.
template <Communicator Comm>
[[nodiscard]] auto start_send(const Comm& comm, const Tensor& x, int peer) {
  detail::require_on(comm.device(), x, "the tensor to send");
  detail::require(!needs_gradient(x),
                  "send carries no gradient; use a collective or a pipeline, or a detached tensor");
  detail::require_peer(peer, comm.rank(), comm.size());
  const detail::CallBuffer header(1);
  header.set(0, detail::Call("send", x.shape(), x.dtype()));
  std::vector<Message> sends{header.message(peer, 0)};
  if (!x.empty()) sends.push_back({peer, contiguous(comm.device(), x)});
  return comm.exchange(sends, {});
}

/// Sends `x`, and may block until `peer` receives it.
template <Communicator Comm>
void send(const Comm& comm, const Tensor& x, int peer) {
  auto request = start_send(comm, x, peer);
  detail::wait_for(comm.device(), request, detail::Call("send", x.shape(), x.dtype()));
}

/// The next tensor that `peer` sends to this rank: new and contiguous.
template <Communicator Comm>
Tensor receive(const Comm& comm, int peer) {
  detail::require_peer(peer, comm.rank(), comm.size());
  const detail::Call call("receive");
  const auto take = [&](const Message& message) {
    auto request = comm.exchange({}, {&message, 1});
    detail::wait_for(comm.device(), request, call);
  };
  const detail::CallBuffer header(1);
  take(header.message(peer, 0));
  const detail::Call sent = header.get(0);
  if (sent.name() != "send") detail::fail_mismatch(comm.rank(), call, peer, sent);
  Tensor x = comm.device().empty(sent.shape(), sent.dtype());
  if (!x.empty()) take({peer, x});
  return x;
}

}  // namespace tpkit
