#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/mpi/ending.hpp"
#include "tpkit/mpi/gpus.hpp"
#include "tpkit/mpi/pump.hpp"

namespace tpkit::mpi {

struct Options : CommOptions {
  /// Longer messages go in pieces, since MPI counts in `int`. Must be the same on all ranks.
  Index max_piece_bytes = Index{1} << 30;
};

namespace detail {

/// An MPI communicator of the job. Errors name ranks as the whole job counts them.
struct Group {
  Group(MPI_Comm owned, std::vector<int> in_job) : handle(owned), members(std::move(in_job)) {
    if (members.empty()) members = all_ranks(handle.size());
  }

  int in_job() const { return at(members, handle.rank()); }

  Handle handle;
  std::vector<int> members;
};

}  // namespace detail

/// Messages in flight. Unless MPI was started with MPI_THREAD_MULTIPLE, as `run` does, they move
/// only while `test` or `wait` runs.
class Request {
 public:
  Request(std::shared_ptr<const detail::Group> group, std::shared_ptr<detail::Alarm> alarm,
          detail::Pump& pump, const Options& options, std::span<const Message> sends,
          std::span<const Message> receives)
      : state_(new State{std::move(group), std::move(alarm), options.timeout}) {
    for (const Message& message : receives) post(message, true, options.max_piece_bytes);
    for (const Message& message : sends) post(message, false, options.max_piece_bytes);
    const auto is_long = [](const Piece& piece) {
      return piece.bytes >= detail::Pump::least_bytes;
    };
    if (std::ranges::any_of(state_->pieces, is_long)) pumping_ = pump.keep_going();
  }

  bool test() {
    if (poll()) return true;
    state_->alarm->listen();
    state_->alarm->throw_if_raised();
    return false;
  }

  void wait() {
    const auto deadline = detail::deadline_after(state_->timeout);
    const auto eager_until = detail::deadline_after(Seconds(1));
    while (true) {
      for (int spin = 0; spin < 32; ++spin) {
        if (poll()) return;
      }
      if (test()) return;
      const auto now = detail::Clock::now();
      if (now >= deadline)
        detail::fail_timeout(state_->group->in_job(), state_->timeout, silent_ranks());
      std::this_thread::yield();  // Ranks may outnumber cores.
      if (now > eager_until) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

 private:
  struct Piece {
    Tensor data;
    int peer;  // In the whole job.
    int bytes;
    bool incoming;
  };

  struct State {
    std::shared_ptr<const detail::Group> group;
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
    const int peer = detail::at(state_->group->members, message.peer);
    const Index total = message.data.bytes();
    for (Index offset = 0; offset < total; offset += max_piece_bytes) {
      const auto bytes = static_cast<int>(std::min(max_piece_bytes, total - offset));
      std::byte* data = message.data.address() + offset;
      state_->pieces.push_back({message.data, peer, bytes, incoming});
      state_->alarm->count(peer, incoming);
      MPI_Request* request = &state_->requests.emplace_back(MPI_REQUEST_NULL);
      MPI_Comm comm = state_->group->handle.get();
      detail::check(incoming ? MPI_Irecv(data, bytes, MPI_BYTE, message.peer, 0, comm, request)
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
    if (state_->pieces[index].incoming) require_same_size(state_->pieces[index], result, status);
    detail::check(result, "an MPI message");
    return true;
  }

  void require_same_size(const Piece& piece, int result, const MPI_Status& status) const {
    int kind = MPI_SUCCESS;
    int bytes = piece.bytes;
    result == MPI_SUCCESS ? MPI_Get_count(&status, MPI_BYTE, &bytes)
                          : MPI_Error_class(result, &kind);
    if (kind != MPI_ERR_TRUNCATE && bytes == piece.bytes) return;
    detail::fail<MismatchError>(
        "rank ", piece.peer, " sent ", kind == MPI_ERR_TRUNCATE ? "more than " : "", bytes,
        " bytes but rank ", state_->group->in_job(), " expected ", piece.bytes);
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
      if (!finished(index)) ranks.insert(state_->pieces[index].peer);
    }
    return ranks;
  }

  std::unique_ptr<State, FreeIfFinished> state_;
  std::shared_ptr<void> pumping_;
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
      : group_(std::make_shared<const detail::Group>(
            detail::Handle::duplicate(comm, options.timeout), std::vector<int>{})),
        alarm_(std::make_shared<detail::Alarm>(comm, options.timeout)),
        device_(std::move(device)),
        options_(options) {
    // Until the ranks are known to cut messages alike, they do not cut them.
    options_.max_piece_bytes = std::numeric_limits<int>::max();
    detail::require(
        options.max_piece_bytes >= 1 && options.max_piece_bytes <= options_.max_piece_bytes,
        "max_piece_bytes must be from 1 to 2^31 - 1, got ", options.max_piece_bytes);
    detail::gather_calls(
        *this, detail::Call(detail::concat("adopt(check_agreement = ", options.check_agreement,
                                           ", max_piece_bytes = ", options.max_piece_bytes, ')')));
    options_ = options;
  }

  int rank() const { return group_->handle.rank(); }
  int size() const { return group_->handle.size(); }
  const D& device() const { return device_; }
  const Options& options() const { return options_; }
  detail::RouteCache& routes() const { return *routes_; }

  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_running();
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    if (sends.empty() && receives.empty())
      alarm_->listen();  // How NCCL asks after the other ranks.
    alarm_->throw_if_raised();
    return {group_, alarm_, *pump_, options_, sends, receives};
  }

  Transport split(int color, int key) const {
    // MPI_Comm_split has no deadline, so the ranks first meet in an exchange that has one.
    const detail::Split split(*this, group_->members, color, key);
    std::optional<detail::Watchdog> watchdog;
    if (alarm_->owns_process)
      watchdog = detail::watch_over("split", group_->in_job(), options_.timeout);
    MPI_Comm part = MPI_COMM_NULL;
    detail::check(MPI_Comm_split(group_->handle.get(), split.group[0], split.rank, &part),
                  "MPI_Comm_split");
    Transport group = *this;
    group.group_ = std::make_shared<const detail::Group>(part, split.group);
    return group;
  }

  void abort(const std::string& reason) const { alarm_->raise(reason); }

  /// For `run`.
  detail::Alarm& alarm() const { return *alarm_; }

 private:
  std::shared_ptr<const detail::Group> group_;
  std::shared_ptr<detail::Alarm> alarm_;
  std::shared_ptr<detail::Pump> pump_ = std::make_shared<detail::Pump>();
  std::shared_ptr<detail::RouteCache> routes_ = std::make_shared<detail::RouteCache>();
  D device_;
  Options options_;
};

}  // namespace tpkit::mpi
