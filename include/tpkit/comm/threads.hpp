#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/comm/split.hpp"
#include "tpkit/comm/switchboard.hpp"
#include "tpkit/comm/watchdog.hpp"

namespace tpkit {

/// Ranks as threads of one process, exchanging host memory. Get one from `run_threads`.
template <Device D>
class ThreadCommunicator {
  static_assert(D::memory == Memory::host, "threads copy host memory; use NCCL or MPI for a GPU");

  /// What all communicators of one rank share.
  struct Rank {
    std::shared_ptr<detail::Switchboard> board;
    int in_job;
    D device;
    CommOptions options;
    Index last_context = 0;
    detail::RouteCache routes{};
  };

 public:
  /// The type of device that the rank computes on.
  using Device = D;

  /// An exchange in flight between threads. Dropping it unfinished ends the job if one of its
  /// messages is in borrowed memory. See `tpkit::Request`.
  class Request {
   public:
    /// Tracks the messages that `exchange` has posted. Only `exchange` needs it.
    Request(std::shared_ptr<Rank> self, detail::Switchboard::Links links)
        : self_(std::move(self)), links_(std::move(links)) {}
    /// Takes over the other request's exchange.
    Request(Request&&) noexcept = default;
    /// Swaps with `other`, whose destructor then abandons this request's old exchange.
    Request& operator=(Request&& other) noexcept {
      std::swap(self_, other.self_);
      std::swap(links_, other.links_);
      return *this;
    }
    ~Request() {
      if (!links_.empty()) self_->board->abandon(self_->in_job, links_);
    }

    /// Copies the messages that both ends have posted, and says whether the exchange is complete.
    /// Throws a CommError on failure.
    bool test() { return self_->board->test(self_->in_job, links_); }
    /// Blocks until the exchange is complete. Throws a CommError if a rank fails, a peer returns
    /// too soon or the deadline passes.
    void wait() { self_->board->wait(self_->in_job, links_, self_->options.timeout); }

   private:
    std::shared_ptr<Rank> self_;
    detail::Switchboard::Links links_;
  };

  /// Rank `rank` of a job of `ranks` threads that meet at `board`. Only `run_threads` needs it.
  ThreadCommunicator(std::shared_ptr<detail::Switchboard> board, int rank, int ranks, D device,
                     const CommOptions& options)
      : self_(std::make_shared<Rank>(Rank{std::move(board), rank, std::move(device), options})),
        members_(detail::all_ranks(ranks)),
        rank_(rank) {}

  /// This rank's number, from 0 to `size()` - 1.
  int rank() const { return rank_; }
  /// The number of ranks in the communicator.
  int size() const { return static_cast<int>(members_.size()); }
  /// The device that this rank computes on.
  const D& device() const { return self_->device; }
  /// The deadline and checks that the job was started with.
  const CommOptions& options() const { return self_->options; }
  /// The routes of earlier redistributions, which `redistribute` reuses.
  detail::RouteCache& routes() const { return self_->routes; }

  /// Posts all the messages, without blocking. The bytes are copied when either end tests or waits.
  /// `tpkit::Communicator` gives the rules.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_messages(sends, rank_, size());
    detail::require_messages(receives, rank_, size());
    return {self_, self_->board->post(context_, self_->in_job, members_, sends, receives)};
  }

  /// A communicator of the ranks that give this rank's `color`, ordered by `key`. All ranks must
  /// call it.
  ThreadCommunicator split(int color, int key) const {
    const detail::Split split(*this, members_, color, key, self_->last_context);
    ThreadCommunicator group = *this;
    group.members_ = split.group;
    group.rank_ = split.rank;
    // A context id above any that a member has used.
    group.context_ = self_->last_context = split.largest_note + 1;
    return group;
  }

  /// Makes the waits of all the job's ranks throw a PeerError that quotes `reason`.
  void abort(const std::string& reason) const { self_->board->abort(self_->in_job, reason); }

 private:
  std::shared_ptr<Rank> self_;
  std::vector<int> members_;  // Each member's rank in the whole job.
  Index context_ = 0;
  int rank_;
};

/// Runs `body(world)` on one thread for each of `devices`, and returns when all are done. Rank 0 is
/// the calling thread. If one rank throws, the others' waits fail at once, and the first cause is
/// rethrown here.
template <Device D>
void run_threads(
    const std::vector<D>& devices,
    const std::type_identity_t<std::function<void(const ThreadCommunicator<D>&)>>& body,
    const CommOptions& options = {}) {
  const auto ranks = static_cast<int>(devices.size());
  detail::require(ranks >= 1, "a job needs at least one rank");
  const auto board = std::make_shared<detail::Switchboard>(ranks);
  std::vector<std::exception_ptr> errors(devices.size());
  const auto run_rank = [&](int rank) {
    try {
      body(ThreadCommunicator<D>(board, rank, ranks, detail::at(devices, rank), options));
    } catch (...) {
      detail::at(errors, rank) = std::current_exception();
      board->abort(rank, detail::cause_of(std::current_exception()));
    }
    board->leave(rank);
  };

  {
    std::vector<std::jthread> threads;
    try {
      for (int rank = 1; rank < ranks; ++rank) threads.emplace_back([&, rank] { run_rank(rank); });
    } catch (const std::system_error& error) {
      board->abort(0, error.what());
      detail::fail<CommError>("cannot start ", ranks, " threads: ", error.what());
    }
    run_rank(0);
  }

  const std::optional<int> first = board->first_to_fail();
  if (!first) return board->require_all_matched();
  std::swap(errors[0], detail::at(errors, *first));
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

/// Runs `body(world)` on one thread for each of `devices`, as `run_threads` does, and returns the
/// exit status for `main`. If a rank throws, the first cause is printed once and the status is 1.
/// If another rank then fails to stop within 2 seconds, `run` ends the process.
template <Device D>
int run(const std::vector<D>& devices,
        const std::type_identity_t<std::function<void(const ThreadCommunicator<D>&)>>& body,
        const CommOptions& options = {}) {
  std::vector<std::string> causes(devices.size());
  std::mutex mutex;
  std::optional<detail::Watchdog> watchdog;
  bool first_hand = false;
  // A rank that only got a PeerError may arrive here before the rank that failed.
  const auto note_failure = [&](int rank, bool own) {
    const std::string& cause = detail::at(causes, rank) =
        detail::cause_of(std::current_exception());
    const std::lock_guard lock(mutex);
    if (watchdog && (first_hand || !own)) return;
    watchdog.emplace(detail::grace_after_failure, own ? detail::on_rank(rank, cause) : cause);
    first_hand = own;
  };
  const auto watched = [&](const ThreadCommunicator<D>& world) {
    try {
      body(world);
      world.exchange({}, {});  // Throws after an `abort` that no wait has noticed.
    } catch (const PeerError&) {
      note_failure(world.rank(), false);
      throw;
    } catch (...) {
      note_failure(world.rank(), true);
      throw;
    }
  };
  try {
    run_threads(devices, watched, options);
    return 0;
  } catch (...) {
    watchdog.reset();
    const std::string cause = detail::cause_of(std::current_exception());
    const auto struck = std::ranges::count(causes, cause);
    const auto rank = static_cast<int>(std::ranges::find(causes, cause) - causes.begin());
    detail::print_error(struck == 0 || struck == std::ssize(causes) ? cause
                                                                    : detail::on_rank(rank, cause));
    return 1;
  }
}

}  // namespace tpkit
