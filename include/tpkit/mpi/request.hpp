#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/comm/split.hpp"
#include "tpkit/mpi/alarm.hpp"
#include "tpkit/mpi/gpus.hpp"
#include "tpkit/mpi/pump.hpp"
#include "tpkit/shm/host_window.hpp"

namespace tpkit::mpi::detail {

/// An MPI communicator of the job. Errors name ranks as the whole job counts them.
struct Group {
  Group(MPI_Comm owned, std::vector<int> in_job) : handle(owned), members(std::move(in_job)) {
    if (members.empty()) members = all_ranks(handle.size());
  }

  int in_job() const { return at(members, handle.rank()); }

  Handle handle;
  std::vector<int> members;
};

/// Messages in flight.
class Request {
 public:
  Request(std::shared_ptr<const Group> group, std::shared_ptr<Alarm> alarm, Pump& pump,
          Seconds timeout, Index max_fragment_bytes, std::span<const Message> sends,
          std::span<const Message> receives)
      : state_(new State{std::move(group), std::move(alarm), timeout}) {
    for (const Message& message : receives) post(message, true, max_fragment_bytes);
    for (const Message& message : sends) post(message, false, max_fragment_bytes);
    const auto is_long = [](const Fragment& fragment) {
      return fragment.bytes >= Pump::least_bytes;
    };
    if (std::ranges::any_of(state_->fragments, is_long)) pumping_ = pump.keep_going();
  }

  bool test() {
    if (poll()) return true;
    state_->alarm->listen();
    state_->alarm->throw_if_raised();
    return false;
  }

  void wait() {
    const auto deadline = deadline_after(state_->timeout);
    const auto eager_until = deadline_after(Seconds(1));
    while (true) {
      for (int spin = 0; spin < 32; ++spin) {
        if (poll()) return;
      }
      if (test()) return;
      const auto now = Clock::now();
      if (now >= deadline) fail_timeout(state_->group->in_job(), state_->timeout, silent_ranks());
      rest(now > eager_until);
    }
  }

 private:
  struct Fragment {
    Tensor data;
    int peer;  // In the whole job.
    int bytes;
    bool incoming;
  };

  struct State {
    std::shared_ptr<const Group> group;
    std::shared_ptr<Alarm> alarm;
    Seconds timeout;
    std::vector<Fragment> fragments{};
    std::vector<MPI_Request> requests{};
    std::size_t done = 0;
  };

  /// MPI cannot cancel a message, and may touch its buffer during any later call. An unfinished
  /// exchange therefore leaks its buffers on purpose.
  struct FreeIfFinished {
    void operator()(State* state) const {
      if (state->done == state->requests.size()) delete state;
    }
  };

  void post(const Message& message, bool incoming, Index max_fragment_bytes) {
    require(message.data.memory() == Memory::host || is_cuda_aware(),
            "this MPI cannot read device memory; wrap it in a cuda::StagedCommunicator");
    const int peer = at(state_->group->members, message.peer);
    const Index total = message.data.bytes();
    for (Index offset = 0; offset < total; offset += max_fragment_bytes) {
      const auto bytes = static_cast<int>(std::min(max_fragment_bytes, total - offset));
      std::byte* data = message.data.address() + offset;
      state_->fragments.push_back({message.data, peer, bytes, incoming});
      state_->alarm->count(peer, incoming);
      MPI_Request* request = &state_->requests.emplace_back(MPI_REQUEST_NULL);
      MPI_Comm comm = state_->group->handle.get();
      check(incoming ? MPI_Irecv(data, bytes, MPI_BYTE, message.peer, 0, comm, request)
                     : MPI_Isend(data, bytes, MPI_BYTE, message.peer, 0, comm, request),
            incoming ? "MPI_Irecv" : "MPI_Isend");
    }
  }

  bool finished(std::size_t index) {
    if (state_->requests[index] == MPI_REQUEST_NULL) return true;
    int complete = 0;
    MPI_Status status;
    const int result = MPI_Test(&state_->requests[index], &complete, &status);
    if (result == MPI_SUCCESS && complete == 0) return false;
    if (state_->fragments[index].incoming)
      require_same_size(state_->fragments[index], result, status);
    check(result, "an MPI message");
    return true;
  }

  void require_same_size(const Fragment& fragment, int result, const MPI_Status& status) const {
    int kind = MPI_SUCCESS;
    int bytes = fragment.bytes;
    result == MPI_SUCCESS ? MPI_Get_count(&status, MPI_BYTE, &bytes)
                          : MPI_Error_class(result, &kind);
    if (kind != MPI_ERR_TRUNCATE && bytes == fragment.bytes) return;
    fail<MismatchError>("rank ", fragment.peer, " sent ",
                        kind == MPI_ERR_TRUNCATE ? "more than " : "", bytes, " bytes but rank ",
                        state_->group->in_job(), " expected ", fragment.bytes);
  }

  bool poll() {
    while (state_->done < state_->requests.size() && finished(state_->done)) ++state_->done;
    if (state_->done < state_->requests.size()) return false;
    pumping_.reset();
    return true;
  }

  std::set<int> silent_ranks() {
    std::set<int> ranks;
    for (std::size_t index = state_->done; index < state_->requests.size(); ++index) {
      if (!finished(index)) ranks.insert(state_->fragments[index].peer);
    }
    return ranks;
  }

  std::unique_ptr<State, FreeIfFinished> state_;
  std::shared_ptr<void> pumping_;
};

}  // namespace tpkit::mpi::detail
