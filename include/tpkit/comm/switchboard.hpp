#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/comm/departure.hpp"

namespace tpkit::detail {

/// Matches the messages between the threads of one job. A send and its receive form a link, and
/// whichever end waits first copies the bytes, so a wait never depends on what the peer does after
/// posting. Ranks here are those of the whole job; a context id separates communicators.
class Switchboard {
 public:
  struct Link {
    enum class State : std::uint8_t { open, copying, done };
    int sender;
    int receiver;
    Tensor from{};
    Tensor to{};
    State state = State::open;

    int peer_of(int rank) const { return sender == rank ? receiver : sender; }
  };
  using Links = std::vector<std::shared_ptr<Link>>;

  explicit Switchboard(int ranks) : bells_(to_size(ranks)), unmatched_(to_size(ranks)) {}

  /// Returns one exchange's links, receives first: a copy by the receiver warms its own CPU cache.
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
    return links;
  }

  /// Copies what it can without waiting, takes the links that are done out of `links`, and says
  /// whether none is left.
  bool test(int rank, Links& links) {
    std::unique_lock lock(mutex_);
    return advance(lock, rank, links);
  }

  void wait(int rank, Links& links, Seconds timeout) {
    const Clock::time_point deadline = deadline_after(timeout);
    Bell& bell = at(bells_, rank);
    std::unique_lock lock(mutex_);
    while (true) {
      const std::uint64_t seen = bell.rings;
      if (advance(lock, rank, links)) return;
      if (Clock::now() >= deadline) fail_timeout(rank, timeout, peers_of(rank, links));
      // Among few ranks the peer is usually close behind, and waking a sleeper costs more than a
      // short spin.
      if (bells_.size() <= 64) {
        lock.unlock();
        const Clock::time_point spin_end = Clock::now() + std::chrono::microseconds(200);
        while (bell.rings == seen && Clock::now() < spin_end) std::this_thread::yield();
        lock.lock();
      }
      bell.rung.wait_until(lock, deadline, [&] { return bell.rings != seen; });
    }
  }

  /// Gives up an exchange that `rank` no longer waits for. A link to a tensor that owns its memory
  /// keeps the memory alive, and stays posted. A link to borrowed memory fails the job, so that no
  /// thread touches that memory.
  void abandon(int rank, const Links& links) {
    std::unique_lock lock(mutex_);
    for (const auto& link : links) {
      at(bells_, rank).rung.wait(lock, [&] { return link->state != Link::State::copying; });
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
    for (int other = 0; other < std::ssize(unmatched_); ++other) {
      for (const auto& [channel, link] : at(unmatched_, other)) {
        if (link->sender == rank || other == rank) ring(link->peer_of(rank));
      }
    }
  }

  /// For the end of a job: throws if a message was posted at one end only.
  void require_all_matched() {
    const std::lock_guard lock(mutex_);
    for (const Unmatched& links : unmatched_) {
      if (links.empty()) continue;
      const Link& link = *links.begin()->second;
      link.from ? fail_returned(link.receiver, link.sender)
                : fail_returned(link.sender, link.receiver);
    }
  }

  std::optional<int> first_to_fail() {
    const std::lock_guard lock(mutex_);
    return failure_ ? std::optional(failure_->rank) : std::nullopt;
  }

 private:
  /// One receiver's links that only one end has posted, keyed by context and sender, oldest first.
  /// The links under one key are either all sends or all receives.
  using Unmatched = std::multimap<std::pair<Index, int>, std::shared_ptr<Link>>;

  /// Wakes one rank. A single bell for all would wake every rank at each message.
  struct Bell {
    std::atomic<std::uint64_t> rings = 0;
    std::condition_variable rung;
  };

  std::shared_ptr<Link> attach(Index context, int sender, int receiver, Tensor Link::* end,
                               const Tensor& data) {
    Unmatched& links = at(unmatched_, receiver);
    const std::pair channel{context, sender};
    const auto oldest = links.lower_bound(channel);
    std::shared_ptr<Link> link;
    if (oldest == links.end() || oldest->first != channel || (*oldest->second).*end) {
      link = links.emplace(channel, std::make_shared<Link>(Link{sender, receiver}))->second;
    } else {
      link = std::move(oldest->second);
      links.erase(oldest);
      ring(end == &Link::to ? sender : receiver);
    }
    (*link).*end = data;
    return link;
  }

  static std::set<int> peers_of(int rank, const Links& links) {
    std::set<int> peers;
    for (const auto& link : links) peers.insert(link->peer_of(rank));
    return peers;
  }

  /// Copies what can be copied, drops the links that are done, and says whether all were.
  bool advance(std::unique_lock<std::mutex>& lock, int rank, Links& links) {
    for (const auto& link : links) {
      const int peer = link->peer_of(rank);
      if (link->state == Link::State::open) {
        const bool joined = link->from && link->to;
        // Checked before `throw_if_failed`, so that both ends report a size mismatch.
        if (joined) require_same_size(*link);
        throw_if_failed();
        if (joined) copy(lock, *link);
        if (!joined && departed_.contains(peer)) fail_returned(peer, rank);
      }
    }
    std::erase_if(links, [](const auto& link) { return link->state == Link::State::done; });
    return links.empty();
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
    ring(link.sender);
    ring(link.receiver);
  }

  void record(int rank, const std::string& reason) {
    if (failure_) return;
    failure_ = Failure{rank, reason};
    for (int other = 0; other < std::ssize(bells_); ++other) ring(other);
  }

  void throw_if_failed() const {
    if (failure_) throw failure_->error();
  }

  void ring(int rank) {
    ++at(bells_, rank).rings;
    at(bells_, rank).rung.notify_all();
  }

  std::mutex mutex_;
  std::vector<Bell> bells_;
  std::vector<Unmatched> unmatched_;
  std::set<int> departed_;
  std::optional<Failure> failure_;
};

}  // namespace tpkit::detail
