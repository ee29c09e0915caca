#pragma once

#include <vector>

#include "tpkit/comm/agreement.hpp"

// Tensors from one rank to another. Only those two take part. The shape and type travel ahead of
// the elements, so the receiver need not know them.

namespace tpkit {
namespace detail {

/// Describes `x`, and says whether its elements travel aside.
inline Call describe_send(const Tensor& x, bool aside) {
  Call call("send", x.shape(), x.dtype());
  call.values[0] = aside ? 1 : 0;
  return call;
}

/// `call` as a header, then any elements of `x`.
template <Communicator Comm>
std::vector<Message> messages_of(const Comm& comm, const Call& call, const Tensor& x, int peer) {
  require_on(comm.device(), x, "the tensor to send");
  require(!needs_gradient(x),
          "send carries no gradient; use a collective or a pipeline, or a detached tensor");
  require_peer(peer, comm.rank(), comm.size());
  const CallBuffer header(1);
  header.set(0, call);
  std::vector<Message> messages{header.message(peer, 0)};
  if (!x.empty()) messages.push_back({peer, contiguous(comm.device(), x)});
  return messages;
}

}  // namespace detail

/// Starts sending `x`, with any strides, and returns the request. `x` must stay unchanged until
/// that has been waited for. Ranks that send to each other start with this, then `receive`.
template <Communicator Comm>
[[nodiscard]] auto start_send(const Comm& comm, const Tensor& x, int peer) {
  const detail::Call call = detail::describe_send(x, /*aside=*/true);
  return detail::exchange_aside(comm, detail::messages_of(comm, call, x, peer), {});
}

/// Sends `x`, and may block until `peer` receives it.
template <Communicator Comm>
void send(const Comm& comm, const Tensor& x, int peer) {
  const detail::Call call = detail::describe_send(x, /*aside=*/false);
  const std::vector<Message> messages = detail::messages_of(comm, call, x, peer);
  auto header = detail::exchange_aside(comm, std::span(messages).first(1), {});
  auto elements = detail::exchange_in(call, comm, std::span(messages).subspan(1), {});
  detail::wait_for(comm.device(), header, call);
  detail::wait_for(comm.device(), elements, call);
}

/// The next tensor that `peer` sends to this rank: new and contiguous.
template <Communicator Comm>
Tensor receive(const Comm& comm, int peer) {
  detail::require_peer(peer, comm.rank(), comm.size());
  const detail::Call call("receive");
  const auto take = [&](const Message& message, bool aside) {
    auto request = detail::exchange_in(call, comm, {}, {&message, 1}, aside);
    detail::wait_for(comm.device(), request, call);
  };
  const detail::CallBuffer header(1);
  take(header.message(peer, 0), true);
  const detail::Call sent = header.get(0);
  if (sent.name() != "send") detail::fail_mismatch(comm.rank(), call, peer, sent);
  Tensor x = comm.device().empty(sent.shape(), sent.dtype());
  if (!x.empty()) take({peer, x}, sent.values[0] != 0);
  return x;
}

/// Sends `x` to the rank `to`, and returns what the rank `from` sends to this one. Both must make
/// this call too. Unlike `start_send` it needs no way around an ordered transport such as NCCL.
template <Communicator Comm>
Tensor send_and_receive(const Comm& comm, const Tensor& x, int to, int from) {
  const std::vector<Message> sends =
      detail::messages_of(comm, detail::describe_send(x, /*aside=*/false), x, to);
  detail::require_peer(from, comm.rank(), comm.size());
  const detail::Call call("send_and_receive");
  const auto swap = [&](std::span<const Message> outgoing, const Message& incoming) {
    auto request =
        detail::exchange_in(call, comm, outgoing, {&incoming, incoming.data.empty() ? 0U : 1U});
    detail::wait_for(comm.device(), request, call);
  };
  const detail::CallBuffer header(1);
  swap(std::span(sends).first(1), header.message(from, 0));
  const detail::Call sent = header.get(0);
  if (sent.name() != "send") detail::fail_mismatch(comm.rank(), call, from, sent);
  Tensor got = comm.device().empty(sent.shape(), sent.dtype());
  swap(std::span(sends).subspan(1), {from, got});
  return got;
}

}  // namespace tpkit
