#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include <nccl.h>

#include "tpkit/cuda/runtime/queue.hpp"
#include "tpkit/nccl/lifeline.hpp"

namespace tpkit::nccl::detail {

using cuda::detail::Event;
using cuda::detail::ignoring_errors;
using cuda::detail::poll_until;
using cuda::detail::Stream;
using cuda::detail::UsingGpu;

/// Non-blocking communicators answer "in progress" to most calls, which is no error.
inline void check(ncclResult_t status, std::string_view call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string_view details = ncclGetLastError(nullptr);
  fail<CommError>(call, " failed: ", ncclGetErrorString(status), details.empty() ? "" : "; ",
                  details);
}

/// Makes the NCCL calls in `calls` as one group, which is closed even if they throw.
template <class Calls>
void grouped(Calls calls) {
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  check(ncclGroupEnd(), "ncclGroupEnd");
}

/// An NCCL communicator, and the work on it that has not been seen to finish.
struct Channel {
  struct Operation {
    Event done;
    Clock::time_point posted;
    Tally awaited;               ///< What the peers must match for it to finish.
    std::optional<Call> call{};  ///< Known once it has been waited for.
  };

  /// Describes the oldest operation's call or, if that is unknown, the first known call after it.
  std::string held_up() const {
    for (const Operation& operation : operations) {
      if (operation.call) return operation.call->description();
    }
    return {};  // The caller may know.
  }

  int in_job() const { return at(members, rank); }

  ncclComm_t handle = nullptr;  ///< Null until NCCL has made it, and again once it is aborted.
  int rank = 0;
  std::vector<int> members{0};  ///< Each one's rank in the whole job, which is what errors name.
  std::deque<Operation> operations{};
  Index tracked = 0;  ///< How many operations there have been.
  bool closed = false;
};

/// All NCCL communicators of one rank, which fail together. A kernel that waits for a dead peer
/// spins until its communicator is aborted, and the rank's thread may by then be stuck behind it in
/// any CUDA call. So a watchdog thread keeps the deadlines too.
///
/// Destroying or aborting a communicator waits for all GPUs of the process, where another rank's
/// kernel may be waiting for this rank. So none is destroyed until the last is closed. It also
/// waits until the graphs that hold its exchanges are gone, so those are dropped first.
class Session final : public cuda::detail::Monitor {
 public:
  Session(std::shared_ptr<cuda::detail::Queue> queue, Seconds timeout,
          std::optional<Lifeline> lifeline)
      : queue_(std::move(queue)),
        timeout_(timeout),
        lifeline_(std::move(lifeline)),
        watchdog_([this](const std::stop_token& stop) { watch(stop); }) {}

  ~Session() override {
    const std::lock_guard lock(mutex_);
    if (failure_ && !reported_) queue_->fail_next_wait(failure_);
  }

  /// For ranks that are threads, which all pass the same flag. One rank's abort waits for the
  /// others' kernels, so their watchdogs abort those kernels even while their own threads are busy.
  void share_process(std::shared_ptr<std::atomic<bool>> aborting) {
    const std::lock_guard lock(mutex_);
    aborting_ = std::move(aborting);
  }

  Channel& open() {
    const std::lock_guard lock(mutex_);
    return channels_.emplace_back();
  }

  /// A bit for each of the first 64 channels of `members`, set if it is closed. The members make
  /// their channels together, so a bit means the same to all of them.
  std::uint64_t closed_channels(const std::vector<int>& members) {
    const std::lock_guard lock(mutex_);
    std::uint64_t closed = 0;
    std::uint64_t bit = 1;
    for (const Channel* channel : channels_of(members)) {
      if (channel->closed && channel->handle != nullptr) closed |= bit;
      bit <<= 1U;
    }
    return closed;
  }

  /// Opens again the first channel of `members` that `closed` has a bit for.
  Channel& reopen(const std::vector<int>& members, std::uint64_t closed) {
    const std::lock_guard lock(mutex_);
    Channel& channel = *at(channels_of(members), std::countr_zero(closed));
    channel.closed = false;
    return channel;
  }

  /// Runs `calls`, which may use NCCL, and waits until NCCL has enqueued them on `channel`. Only
  /// then is their work in its stream. A failure ends the session.
  template <class Calls>
  void submit(Channel& channel, std::string_view what, Calls calls, const Tally& awaited = {}) {
    const Clock::time_point deadline = deadline_after(timeout_);
    guarded(calls);
    poll_until([&] {
      if (guarded([&] { return settled(channel, deadline, awaited, what); })) return true;
      require_healthy();
      return false;
    });
  }

  /// Counts a send to each rank of `to` and a receive from each of `from`. Returns what this rank
  /// has then posted with those peers, which they must match for the exchange to finish.
  Tally count(const Channel& channel, const std::vector<int>& to, const std::vector<int>& from) {
    Tally awaited;
    const auto add = [&](int peer, Index Posted::* direction) {
      const int in_job = at(channel.members, peer);
      ++(posted_[in_job].*direction);
      awaited[in_job] = posted_[in_job];
    };
    for (const int peer : to) add(peer, &Posted::sends);
    for (const int peer : from) add(peer, &Posted::receives);
    return awaited;
  }

  /// Starts the deadline for the work just queued, which ends at `done`.
  void track(Channel& channel, const Event& done, Tally awaited) {
    guarded([&] {
      channel.operations.push_back({done, Clock::now(), std::move(awaited)});
      ++channel.tracked;
    });
  }

  /// Records that the channel's operation `number`, counted from one, is part of `call`.
  void name(Channel& channel, Index number, const Call& call) {
    const std::lock_guard lock(mutex_);
    const Index place = std::ssize(channel.operations) - 1 - (channel.tracked - number);
    if (place >= 0) at(channel.operations, place).call = call;
  }

  void require_healthy() override {
    guarded([&] {
      if (lifeline_) require_peers_alive(*lifeline_);
      if (const Channel* late = overdue(timeout_))
        time_out(*late, late->operations.front().awaited, late->held_up());
    });
  }

  /// Throws if a rank has failed or has returned too soon. Unlike `require_healthy`, it ignores the
  /// deadlines.
  void require_peers_alive() {
    guarded([&] {
      if (lifeline_) require_peers_alive(*lifeline_);
    });
  }

  /// Throws only what is known already, without asking anyone.
  void require_not_failed() {
    guarded([] {});
  }

  void abort(int rank, const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (lifeline_) lifeline_->abort(reason);
    abort_from_rank(end(std::make_exception_ptr(Failure{rank, reason}.error())));
    reported_ = true;
  }

  /// Lets the channel's work finish. Closing the last one destroys all that are `owned`. While an
  /// exception unwinds the stack the peers may never come, so then it waits for none of them.
  void close(Channel& channel, bool owned, bool unwinding) noexcept {
    const bool last = std::ranges::count(channels_, false, &Channel::closed) == 1;
    const bool was_reported = reported_;
    if (last) queue_->drop_graphs(this);
    ignoring_errors([&] {
      poll_until([&] {
        if (guarded([&] { return retire(channel, Seconds(0)); })) return true;
        if (unwinding) guarded([] { fail<CommError>("an exchange was left unfinished"); });
        require_healthy();
        return false;
      });
      guarded([&] {
        if (!owned) channel.handle = nullptr;
      });
      if (last && !unwinding) destroy_all();
    });
    const std::lock_guard lock(mutex_);
    channel.closed = true;
    reported_ = was_reported || (unwinding && failure_);
    if (!last) return;
    // Sending the note fails if a peer aborted the host communicator, but NCCL must still end.
    if (lifeline_) ignoring_errors([&] { lifeline_->tell(Lifeline::State::failed, posted_); });
    abort_together(take_handles());
  }

 private:
  /// NCCL allows one thread at a time in a communicator, and none once it is aborted.
  template <class Action>
  std::invoke_result_t<Action> guarded(Action action) {
    const std::lock_guard lock(mutex_);
    try {
      if (failure_) std::rethrow_exception(failure_);
      const UsingGpu current(queue_->gpu());
      return action();
    } catch (const std::exception& error) {
      if (!std::exchange(reported_, true) && lifeline_) lifeline_->abort(error.what());
      abort_from_rank(end(std::current_exception()));
      throw;
    }
  }

  static ncclResult_t status_of(const Channel& channel) {
    ncclResult_t status = ncclInProgress;
    if (channel.handle == nullptr) return status;
    check(ncclCommGetAsyncError(channel.handle, &status), "ncclCommGetAsyncError");
    check(status, "communication");
    return status;
  }

  bool settled(const Channel& channel, Clock::time_point deadline, const Tally& awaited,
               std::string_view what) {
    if (status_of(channel) == ncclSuccess) return true;
    if (Clock::now() >= deadline) time_out(channel, awaited, what);
    return false;
  }

  static std::set<int> peers_of(const Tally& awaited) {
    std::set<int> peers;
    for (const auto& [peer, messages] : awaited) peers.insert(peer);
    return peers;
  }

  /// Names the peers that are missing or, if that cannot be told, all of them.
  [[noreturn]] void time_out(const Channel& channel, const Tally& awaited, std::string_view what) {
    const std::set<int> absent =
        lifeline_ ? lifeline_->roll_call(awaited, posted_) : std::set<int>();
    fail_timeout(channel.in_job(), timeout_, absent.empty() ? peers_of(awaited) : absent, what);
  }

  std::vector<Channel*> channels_of(const std::vector<int>& members) {
    std::vector<Channel*> alike;
    for (Channel& channel : channels_) {
      if (channel.members == members) alike.push_back(&channel);
    }
    return alike;
  }

  /// A failing peer's clean-up may wait for this rank's kernels: abort them, then await its error.
  void require_peers_alive(Lifeline& lifeline) {
    lifeline.require_alive(posted_);
    const std::optional<int> peer = lifeline.failing_peer(posted_);
    if (!peer) return;
    lifeline.tell(Lifeline::State::failed, {});  // Nothing that it has posted is sure to happen.
    abort_from_rank(take_handles());
    lifeline.await_cause(*peer, timeout_);
  }

  /// Destroys the newest communicator first, which gives the same order on all ranks.
  void destroy_all() {
    // Before finalising, which may wait for the other ranks.
    guarded([&] {
      if (lifeline_) lifeline_->tell(Lifeline::State::returned, posted_);
    });
    // NOLINTNEXTLINE(modernize-loop-convert): a view would bring in all of <ranges>.
    for (auto channel = channels_.rbegin(); channel != channels_.rend(); ++channel) {
      if (guarded([&] { return channel->handle == nullptr; })) continue;
      submit(*channel, "ncclCommFinalize",
             [&] { check(ncclCommFinalize(channel->handle), "ncclCommFinalize"); });
      guarded([&] {
        check(ncclCommDestroy(std::exchange(channel->handle, nullptr)), "ncclCommDestroy");
      });
    }
  }

  /// Forgets finished operations that are at least `age` old. True if none is left.
  static bool retire(Channel& channel, Seconds age) {
    auto& operations = channel.operations;
    while (!operations.empty() && Clock::now() - operations.front().posted >= age &&
           operations.front().done.reached()) {
      operations.pop_front();
    }
    return operations.empty();
  }

  /// A channel whose oldest operation has taken `limit` or longer, if there is one.
  const Channel* overdue(Seconds limit) {
    for (Channel& channel : channels_) {
      status_of(channel);
      const Clock::time_point now = Clock::now();
      if (retire(channel, std::min(timeout_, Seconds(1)))) continue;
      if (now - channel.operations.front().posted >= limit) return &channel;
    }
    return nullptr;
  }

  std::vector<ncclComm_t> take_handles() {
    std::vector<ncclComm_t> handles;
    for (Channel& channel : channels_) {
      if (channel.handle != nullptr) handles.push_back(std::exchange(channel.handle, nullptr));
    }
    return handles;
  }

  /// Notes the first failure, and returns the communicators that the caller must abort.
  [[nodiscard]] std::vector<ncclComm_t> end(std::exception_ptr failure) {
    if (!failure_) failure_ = std::move(failure);
    return take_handles();
  }

  /// As one group: aborting a communicator can wait for another one's kernels.
  void abort_together(const std::vector<ncclComm_t>& handles) const {
    if (handles.empty()) return;
    *aborting_ = true;
    queue_->drop_graphs(this);
    ignoring_errors([&] {
      grouped([&] {
        for (ncclComm_t handle : handles) ncclCommAbort(handle);
      });
    });
  }

  /// For the rank's own thread, which must first end any capture: the abort would wait for that.
  void abort_from_rank(const std::vector<ncclComm_t>& handles) const {
    if (queue_->capturing() && !handles.empty()) cuda::detail::Graph::abandon(queue_->stream());
    abort_together(handles);
  }

  void watch(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    Clock::time_point calm = Clock::now();
    const auto over = [&] { return stop.stop_requested() || failure_; };
    while (!never.wait_for(lock, stop, std::chrono::milliseconds(100), over)) {
      try {
        cuda::detail::check(cudaSetDevice(queue_->gpu()), "cudaSetDevice");
        // Let the rank's own thread time out first, since it can ask which peer is missing.
        if (const Channel* late = overdue(timeout_ + Seconds(0.5))) {
          fail_timeout(late->in_job(), timeout_, peers_of(late->operations.front().awaited),
                       late->held_up());
        }
        // A rank that is waiting hears of the failure much sooner, and with its cause.
        if (!*aborting_) calm = Clock::now();
        if (Clock::now() - calm > Seconds(1) && overdue(Seconds(1)) != nullptr)
          fail<PeerError>("another rank of this process failed");
      } catch (const std::exception&) {
        // The abort may last until the other ranks give up, and only the rank's thread tells them.
        const std::vector<ncclComm_t> handles = end(std::current_exception());
        lock.unlock();
        return abort_together(handles);
      }
    }
  }

  std::shared_ptr<cuda::detail::Queue> queue_;
  Seconds timeout_;
  std::optional<Lifeline> lifeline_;  // Only the rank's own thread uses it.
  Tally posted_;
  std::shared_ptr<std::atomic<bool>> aborting_ = std::make_shared<std::atomic<bool>>(false);
  std::mutex mutex_;
  std::list<Channel> channels_;
  std::exception_ptr failure_;
  bool reported_ = false;  ///< Whether the rank's own thread has been told of the failure.
  std::jthread watchdog_;
};

}  // namespace tpkit::nccl::detail
