#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/comm/call.hpp"

// Sends tensors whose receiver need not know their shapes. Each tensor is announced by a header
// with its shape, its dtype and a flag (`mark`) for the caller's use. The elements of non-empty
// tensors follow. The caller posts the messages, and so picks the channel and what to batch with
// them.

namespace tpkit::detail {

/// The messages that take some tensors to `peer`: first `headers`, then `elements`.
struct Outgoing {
  /// `x` is contiguous, or absent. `name` is what the receiver expects, and what errors quote.
  void add(std::string_view name, const Tensor& x, bool mark) {
    Call header(name, x.shape(), x.dtype());
    header.values = {x ? 1 : 0, mark ? 1 : 0, 0};
    const CallBuffer buffer(1);
    buffer.set(0, header);
    headers.push_back(buffer.message(peer, 0));
    if (!x.empty()) elements.push_back({peer, x});
  }

  int peer;
  std::vector<Message> headers{};
  std::vector<Message> elements{};
};

/// The other end of an `Outgoing` of `count` tensors. Receive `headers`, call `allocate`, and then
/// receive `elements`.
struct Incoming {
  Incoming(int peer, Index count) {
    const CallBuffer buffer(count);
    for (Index i = 0; i < count; ++i) headers.push_back(buffer.message(peer, i));
  }

  /// Allocates the tensors that the headers announce. If a header's name is not `name`, the peer is
  /// in some other call, and this throws a MismatchError that names the peer's call and `call`.
  template <Communicator Comm>
  void allocate(const Comm& comm, const Call& call, std::string_view name) {
    for (const auto& [peer, bytes] : headers) {
      const auto header = load<Call>(bytes.address());
      if (header.name() != name) fail_mismatch(comm.rank(), call, peer, header);
      Tensor x;
      if (header.values[0] != 0) x = comm.device().empty(header.shape(), header.dtype());
      if (!x.empty()) elements.push_back({peer, x});
      tensors.push_back(std::move(x));
      marks.push_back(header.values[1] != 0);
    }
  }

  std::vector<Message> headers;
  std::vector<Message> elements;
  Tensors tensors;
  std::vector<bool> marks;
};

/// `exchange_in`, and then `wait_for`. Does nothing if there are no messages.
template <Communicator Comm>
void exchange_and_wait(const Call& call, const Comm& comm, std::span<const Message> sends,
                       std::span<const Message> receives, bool aside = false) {
  if (sends.empty() && receives.empty()) return;
  auto request = exchange_in(call, comm, sends, receives, aside);
  wait_for(comm.device(), request, call);
}

}  // namespace tpkit::detail
