#pragma once

#include <limits>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/mpi/gpus.hpp"
#include "tpkit/mpi/handles.hpp"

namespace tpkit::mpi {

struct Options : CommOptions {
  /// Longer messages go in pieces, since MPI counts in `int`. Must be the same on all ranks.
  Index max_piece_bytes = Index{1} << 30;
};

/// Messages in flight. MPI moves them only while `test` or `wait` runs.
class Request {
 public:
  Request(std::shared_ptr<const detail::Handle> comm, std::shared_ptr<detail::Alarm> alarm,
          const Options& options, std::span<const Message> sends, std::span<const Message> receives)
      : state_(new State{std::move(comm), std::move(alarm), options.timeout}) {
    for (const Message& message : receives) post(message, true, options.max_piece_bytes);
    for (const Message& message : sends) post(message, false, options.max_piece_bytes);
  }

  bool test() {
    if (poll()) return true;
    state_->alarm->listen();
    state_->alarm->throw_if_raised();
    return false;
  }

  void wait() {
    const auto deadline = detail::deadline_after(state_->timeout);
    while (true) {
      for (int spin = 0; spin < 32; ++spin) {
        if (poll()) return;
      }
      if (test()) return;
      if (detail::Clock::now() >= deadline)
        detail::fail_timeout(state_->comm->rank(), state_->timeout, silent_ranks());
      std::this_thread::yield();  // Ranks may outnumber cores.
    }
  }

 private:
  struct Piece {
    Message message;
    int bytes;
    bool incoming;
  };

  struct State {
    std::shared_ptr<const detail::Handle> comm;
    std::shared_ptr<detail::Alarm> alarm;
    Seconds timeout;
    std::vector<Piece> pieces{};
    std::vector<MPI_Request> requests{};
    std::size_t done = 0;
  };

  /// MPI cannot take a message back, and may touch its buffer during any later call. An unfinished
  /// exchange therefore keeps its buffers for good.
  struct FreeIfFinished {
    void operator()(State* state) const {
      if (state->done == state->requests.size()) delete state;
    }
  };

  void post(const Message& message, bool incoming, Index max_piece_bytes) {
    detail::require(message.data.memory() == Memory::host || is_cuda_aware(),
                    "this MPI cannot read device memory; wrap it in a cuda::StagedCommunicator");
    const Index total = message.data.bytes();
    for (Index offset = 0; offset < total; offset += max_piece_bytes) {
      const auto bytes = static_cast<int>(std::min(max_piece_bytes, total - offset));
      std::byte* data = message.data.address() + offset;
      state_->pieces.push_back({message, bytes, incoming});
      MPI_Request* request = &state_->requests.emplace_back(MPI_REQUEST_NULL);
      MPI_Comm comm = state_->comm->get();
      detail::check(incoming ? MPI_Irecv(data, bytes, MPI_BYTE, message.peer, 0, comm, request)
                             : MPI_Isend(data, bytes, MPI_BYTE, message.peer, 0, comm, request),
                    incoming ? "MPI_Irecv" : "MPI_Isend");
    }
  }

  bool finished(std::size_t index) {
    if (state_->requests[index] == MPI_REQUEST_NULL) return true;
    int complete = 0;
    MPI_Status status;
    detail::check(MPI_Test(&state_->requests[index], &complete, &status), "an MPI message");
    if (const Piece& piece = state_->pieces[index]; complete != 0 && piece.incoming) {
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      detail::require<MismatchError>(bytes == piece.bytes, "rank ", piece.message.peer, " sent ",
                                     bytes, " bytes but rank ", state_->comm->rank(), " expected ",
                                     piece.bytes);
    }
    return complete != 0;
  }

  bool poll() {
    while (state_->done < state_->requests.size() && finished(state_->done)) ++state_->done;
    return state_->done == state_->requests.size();
  }

  std::set<int> silent_ranks() {
    std::set<int> ranks;
    for (std::size_t index = state_->done; index < state_->requests.size(); ++index) {
      if (!finished(index)) ranks.insert(state_->pieces[index].message.peer);
    }
    return ranks;
  }

  std::unique_ptr<State, FreeIfFinished> state_;
};

/// MPI as a communicator for the device `D`. It uses only point-to-point messages, so results match
/// those of any other transport to the bit.
template <Device D>
class Transport {
 public:
  using Device = D;

  /// Adopts the ranks of `comm`, which stays the caller's: tpkit works on duplicates. All of its
  /// ranks must call this.
  Transport(MPI_Comm comm, D device, const Options& options = {})
      : comm_(std::make_shared<const detail::Handle>(detail::Handle::duplicate(comm))),
        alarm_(std::make_shared<detail::Alarm>(comm)),
        device_(std::move(device)),
        options_(options) {
    detail::require(
        options.max_piece_bytes >= 1 && options.max_piece_bytes <= std::numeric_limits<int>::max(),
        "max_piece_bytes must be from 1 to 2^31 - 1, got ", options.max_piece_bytes);
  }

  int rank() const { return comm_->rank(); }
  int size() const { return comm_->size(); }
  const D& device() const { return device_; }
  const Options& options() const { return options_; }

  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    if (sends.empty() && receives.empty())
      alarm_->listen();  // How NCCL asks after the other ranks.
    alarm_->throw_if_raised();
    return {comm_, alarm_, options_, sends, receives};
  }

  Transport split(int color, int key) const {
    // MPI_Comm_split has no deadline, so the ranks first meet in an exchange that has one.
    detail::Call call("split");
    call.values[0] = color;
    const std::vector<detail::Call> calls = detail::gather_calls(*this, call);
    const auto first = std::ranges::find(calls, call.values, &detail::Call::values) - calls.begin();
    MPI_Comm part = MPI_COMM_NULL;
    detail::check(MPI_Comm_split(comm_->get(), static_cast<int>(first), key, &part),
                  "MPI_Comm_split");
    Transport group = *this;
    group.comm_ = std::make_shared<const detail::Handle>(part);
    return group;
  }

  void abort(const std::string& reason) const { alarm_->raise(reason); }

  /// For `run`.
  detail::Alarm& alarm() const { return *alarm_; }

 private:
  std::shared_ptr<const detail::Handle> comm_;
  std::shared_ptr<detail::Alarm> alarm_;
  D device_;
  Options options_;
};

}  // namespace tpkit::mpi
