#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "tpkit/comm/call.hpp"

// Cyclic shifts: every rank sends to rank (this + distance), modulo the number of ranks. They need
// no layouts, so their cost per rank does not grow with the number of ranks.

namespace tpkit::detail {

/// ceil(log2(ranks)): the rounds that recursive doubling takes to reach all ranks.
constexpr int doublings(int ranks) { return std::countr_zero(std::bit_ceil(to_size(ranks))); }

/// A shift in flight. Its tensors are contiguous, and may be empty.
template <Communicator Comm>
class Shift {
 public:
  /// Sends `leaving` to the rank `distance` after this one, and fills `arriving` from the rank that
  /// far before it.
  Shift(const Comm& comm, const Call& call, int distance, Tensors leaving, Tensors arriving)
      : device_(comm.device()),
        call_(call),
        leaving_(std::move(leaving)),
        arriving_(std::move(arriving)),
        request_(exchange_in(call, comm, messages(comm, distance, leaving_),
                             messages(comm, -distance, arriving_))) {}

  /// Returns `arriving`. Call it once.
  Tensors wait() {
    wait_for(device_, request_, call_);
    leaving_.clear();
    return std::move(arriving_);
  }

 private:
  static std::vector<Message> messages(const Comm& comm, int distance, const Tensors& tensors) {
    std::vector<Message> all;
    for (const Tensor& tensor : tensors) {
      if (!tensor.empty())
        all.push_back({(comm.rank() + comm.size() + distance) % comm.size(), tensor});
    }
    return all;
  }

  typename Comm::Device device_;
  Call call_;
  Tensors leaving_;
  Tensors arriving_;
  RequestOf<Comm> request_;
};

/// An in-place all-gather. `rows` is contiguous, with one row for each rank, and this rank's own in
/// row 0. Fills row i with the row of rank (this + i), modulo the number of ranks.
template <Communicator Comm>
void gather_by_doubling(const Comm& comm, const Call& call, const Tensor& rows) {
  for (int held = 1; held < comm.size(); held *= 2) {
    const Range fresh{0, std::min(held, comm.size() - held)};
    Shift(comm, call, -held, {rows.slice(0, fresh)}, {rows.slice(0, fresh.shifted(held))}).wait();
  }
}

}  // namespace tpkit::detail
