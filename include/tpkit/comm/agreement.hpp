#pragma once

#include <vector>

#include "tpkit/comm/shift.hpp"

// Ranks tell each other what they called before any payload moves. Transports do not catch a
// disagreement themselves: they hang, return garbage or write past a buffer. Every check starts
// with the same fixed-size messages, so even two different collectives can be compared and
// reported.

namespace tpkit::detail {

/// Up to this many ranks, each sends its call to all the others in one round. Larger groups relay
/// the calls in log2(ranks) rounds.
inline constexpr int most_direct_ranks = 8;

/// How many messages a rank sends in `require_agreement`, if the ranks agree.
constexpr int agreement_messages(int ranks) {
  return ranks <= most_direct_ranks ? ranks - 1 : doublings(ranks);
}

inline std::vector<Call> all_alike(std::vector<Call> calls) {
  for (int rank = 1; rank < std::ssize(calls); ++rank) {
    if (!at(calls, rank).agrees_with(calls[0])) fail_mismatch(0, calls[0], rank, at(calls, rank));
  }
  return calls;
}

template <Communicator Comm>
std::vector<Call> calls_in_one_round(const Comm& comm, const Call& call) {
  const CallBuffer buffer(comm.size());
  buffer.set(comm.rank(), call);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer == comm.rank()) continue;
    sends.push_back(buffer.message(peer, comm.rank()));
    receives.push_back(buffer.message(peer, peer));
  }
  auto request = exchange_in(call, comm, sends, receives);
  wait_for(comm.device(), request, call);
  std::vector<Call> calls;
  for (int rank = 0; rank < comm.size(); ++rank) calls.push_back(buffer.get(rank));
  return calls;
}

template <Communicator Comm>
std::vector<Call> calls_by_doubling(const Comm& comm, const Call& call) {
  const int ranks = comm.size();
  const CallBuffer buffer(ranks);
  buffer.set(0, call);
  gather_by_doubling(comm, call, buffer.rows());
  std::vector<Call> calls;
  for (int rank = 0; rank < ranks; ++rank)
    calls.push_back(buffer.get((rank + ranks - comm.rank()) % ranks));
  return calls;
}

/// Returns, on every rank, whether all ranks' calls agree. Each round doubles the number of
/// preceding ranks that this rank has checked.
template <Communicator Comm>
bool agree_by_doubling(const Comm& comm, Call call) {
  Index& all_agree = call.values[0] = 1;
  const CallBuffer buffer(2);
  for (int distance = 1; distance < comm.size(); distance *= 2) {
    buffer.set(0, call);
    Shift(comm, call, distance, {buffer.row(0)}, {buffer.row(1)}).wait();
    const Call other = buffer.get(1);
    if (other.values[0] == 0 || !other.agrees_with(call)) all_agree = 0;
  }
  return all_agree != 0;
}

/// Every rank's call, or an empty list if there is no shared window or `try_meet` failed.
template <Communicator Comm>
std::vector<Call> calls_in_window(const Comm& comm, const Call& call) {
  SharedWindow* window = window_of(comm);
  if (window == nullptr) return {};
  std::vector<Call> calls(to_size(comm.size()), call);
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer != comm.rank()) std::memcpy(window->outbox(peer), &call, sizeof call);
  }
  const Profile::Span span(profile_of(comm.device()), Activity::waiting, call.name());
  if (!window->try_meet()) return {};
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer != comm.rank()) at(calls, peer) = load<Call>(window->inbox(peer));
  }
  return all_alike(std::move(calls));
}

template <Communicator Comm>
void agree_by_messages(const Comm& comm, const Call& call) {
  if (comm.size() <= most_direct_ranks) {
    all_alike(calls_in_one_round(comm, call));
  } else if (!agree_by_doubling(comm, call)) {
    all_alike(calls_by_doubling(comm, call));
  }
}

/// Returns once all ranks have called it. Throws the same MismatchError on all unless all agree.
template <Communicator Comm>
void require_agreement(const Comm& comm, const Call& call) {
  if (calls_in_window(comm, call).empty()) agree_by_messages(comm, call);
}

/// `require_agreement` that also returns every rank's `call`, for its `values`.
template <Communicator Comm>
std::vector<Call> gather_calls(const Comm& comm, const Call& call) {
  if (std::vector<Call> calls = calls_in_window(comm, call); !calls.empty()) return calls;
  if (comm.size() <= most_direct_ranks) return all_alike(calls_in_one_round(comm, call));
  agree_by_messages(comm, call);
  return calls_by_doubling(comm, call);
}

/// Broadcasts `bytes`, a non-empty host tensor, from `root` to the other ranks.
template <Communicator Comm>
void share_bytes(const Comm& comm, const Tensor& bytes, int root, const Call& call) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; comm.rank() == root && peer < comm.size(); ++peer) {
    if (peer != root) sends.push_back({peer, bytes});
  }
  if (comm.rank() != root) receives.push_back({root, bytes});
  auto request = exchange_in(call, comm, sends, receives);
  wait_for(request, call);
}

template <Communicator Comm>
void check_agreement(const Comm& comm, const Call& call) {
  if (comm.size() == 1) return;
  const CommOptions options = options_of(comm);
  if (options.check_agreement || (options.first_calls && options.first_calls->is_new(call)))
    require_agreement(comm, call);
}

}  // namespace tpkit::detail
