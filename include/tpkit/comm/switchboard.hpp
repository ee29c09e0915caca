#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tpkit/comm/communicator.hpp"

namespace tpkit::detail {

/// Where the threads of one job meet. A send and a receive are joined in a link, and whichever end
/// waits first copies the bytes, so that a wait never depends on what the peer does after posting.
/// Ranks here are those of the whole job; a context keeps one communicator's messages apart.
class Switchboard {
 public:
  struct Link {
    enum class State : std::uint8_t { open, copying, done };
    int sender;
    int receiver;
    Tensor from{};
    Tensor to{};
    State state = State::open;
  };
  using Links = std::vector<std::shared_ptr<Link>>;

  /// The links of one exchange, receives first: a rank does best to copy into its own cache.
  Links post(Index context, int rank, std::span<const int> members, std::span<const Message> sends,
             std::span<const Message> receives) {
    Links links;
    const std::lock_guard lock(mutex_);
    throw_if_failed();
    for (const Message& message : receives) {
      links.push_back(attach(context, at(members, message.peer), rank, &Link::to, message.data));
    }
    for (const Message& message : sends) {
      links.push_back(attach(context, rank, at(members, message.peer), &Link::from, message.data));
    }
    announce();
    return links;
  }

  bool test(int rank, const Links& links) {
    std::unique_lock lock(mutex_);
    return advance(lock, rank, links).empty();
  }

  void wait(int rank, const Links& links, Seconds timeout) {
    const Clock::time_point deadline = deadline_after(timeout);
    std::unique_lock lock(mutex_);
    while (true) {
      const std::uint64_t seen = changes_;
      const std::set<int> silent = advance(lock, rank, links);
      if (silent.empty()) return;
      if (Clock::now() >= deadline) fail_timeout(rank, timeout, silent);
      // The peer is usually close behind, and waking a sleeper costs more than a short spin.
      lock.unlock();
      const Clock::time_point spin_end = Clock::now() + std::chrono::microseconds(200);
      while (changes_ == seen && Clock::now() < spin_end) std::this_thread::yield();
      lock.lock();
      changed_.wait_until(lock, deadline, [&] { return changes_ != seen; });
    }
  }

  /// For an exchange that its rank no longer waits for. A link keeps memory alive that has an
  /// owner, and stays in place. One with borrowed memory ends the job, so that no thread touches
  /// that.
  void abandon(int rank, const Links& links) {
    std::unique_lock lock(mutex_);
    for (const auto& link : links) {
      changed_.wait(lock, [&] { return link->state != Link::State::copying; });
      if (link->state == Link::State::open &&
          !(link->sender == rank ? link->from : link->to).owner())
        record(rank, "it left an exchange of borrowed memory unfinished");
    }
  }

  void abort(int rank, const std::string& reason) {
    const std::lock_guard lock(mutex_);
    record(rank, reason);
  }

  /// Tells ranks that wait for `rank` that it will post nothing more.
  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    departed_.insert(rank);
    announce();
  }

  /// For the end of a job: throws if a message was posted at one end only.
  void require_all_matched() {
    const std::lock_guard lock(mutex_);
    for (const auto& [channel, queue] : unmatched_) {
      if (queue.empty()) continue;
      const Link& link = *queue.front();
      link.from ? fail_returned(link.receiver, link.sender)
                : fail_returned(link.sender, link.receiver);
    }
  }

  std::optional<int> first_to_fail() {
    const std::lock_guard lock(mutex_);
    return failure_ ? std::optional(failure_->rank) : std::nullopt;
  }

 private:
  struct Failure {
    int rank;
    std::string reason;
  };

  std::shared_ptr<Link> attach(Index context, int sender, int receiver, Tensor Link::* end,
                               const Tensor& data) {
    // The queue holds links with one end, all of them the same end.
    std::deque<std::shared_ptr<Link>>& queue = unmatched_[{context, sender, receiver}];
    std::shared_ptr<Link> link;
    if (queue.empty() || (*queue.front()).*end) {
      link = queue.emplace_back(std::make_shared<Link>(Link{sender, receiver}));
    } else {
      link = std::move(queue.front());
      queue.pop_front();
    }
    (*link).*end = data;
    return link;
  }

  /// Copies what can be copied, and returns the ranks still waited for.
  std::set<int> advance(std::unique_lock<std::mutex>& lock, int rank, const Links& links) {
    std::set<int> silent;
    for (const auto& link : links) {
      const int peer = link->sender == rank ? link->receiver : link->sender;
      if (link->state == Link::State::open) {
        const bool joined = link->from && link->to;
        // Before the job's failure, so that both ends of a mismatch report the mismatch.
        if (joined) require_same_size(*link);
        throw_if_failed();
        if (joined) copy(lock, *link);
        if (!joined && departed_.contains(peer)) fail_returned(peer, rank);
      }
      if (link->state != Link::State::done) silent.insert(peer);
    }
    return silent;
  }

  static void require_same_size(const Link& link) {
    require<MismatchError>(link.from.bytes() == link.to.bytes(), "rank ", link.sender, " sent ",
                           link.from.bytes(), " bytes but rank ", link.receiver, " expected ",
                           link.to.bytes());
  }

  void copy(std::unique_lock<std::mutex>& lock, Link& link) {
    link.state = Link::State::copying;
    lock.unlock();
    if (!link.to.empty()) {
      std::memcpy(link.to.address(), link.from.address(), to_size(link.to.bytes()));
    }
    link.from = link.to = {};  // Lets each buffer go back to its pool as soon as its user is done.
    lock.lock();
    link.state = Link::State::done;
    announce();
  }

  void record(int rank, const std::string& reason) {
    if (!failure_) failure_ = Failure{rank, reason};
    announce();
  }

  void throw_if_failed() const {
    if (failure_) fail<PeerError>("rank ", failure_->rank, " failed: ", failure_->reason);
  }

  void announce() {
    ++changes_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::uint64_t> changes_ = 0;
  std::map<std::tuple<Index, int, int>, std::deque<std::shared_ptr<Link>>> unmatched_;
  std::set<int> departed_;
  std::optional<Failure> failure_;
};

}  // namespace tpkit::detail
