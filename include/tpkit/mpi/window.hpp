#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "tpkit/mpi/request.hpp"
#include "tpkit/mpi/segment.hpp"

namespace tpkit::mpi::detail {

/// The `SharedWindow` of a group whose ranks are all on one host.
///
/// Ranks meet by counting themselves into one shared word. A rank that has waited a while calls the
/// meeting off, and all then send messages instead. So whatever holds a rank up, be it a failure,
/// an early return or a `receive`, is found and named just as it is between hosts.
class Window final : public SharedWindow {
 public:
  /// Each rank brings at most `bytes`.
  Window(std::shared_ptr<const Group> group, std::shared_ptr<Alarm> alarm, Seconds timeout,
         Index bytes)
      : group_(std::move(group)),
        alarm_(std::move(alarm)),
        timeout_(timeout),
        rank_(group_->handle.rank()),
        ranks_(group_->handle.size()),
        box_bytes_(box_bytes_of(bytes, ranks_)),
        part_bytes_(2 * line + 2 * box_bytes_ * (ranks_ - 1)),
        segment_(part_bytes_ * ranks_) {}

  static bool is_worth_having(Index bytes, int ranks) {
    return ranks > 1 && ranks < Index{called_off} && box_bytes_of(bytes, ranks) >= least_box_bytes;
  }

  /// Whether all ranks of `comm`, which are the group's, got the memory. All must call it.
  template <tpkit::Communicator Comm>
  bool set_up(const Comm& comm) {
    Call call("setting up shared memory");
    if (rank_ == 0) call.values[0] = segment_.create();
    const Index number = gather_calls(comm, call)[0].values[0];
    if (number == 0) return false;
    if (rank_ != 0) segment_.open(number);
    call.values[0] = segment_.map(Range{rank_, rank_ + 1}.scaled(part_bytes_)) ? 1 : 0;
    const std::vector<Call> mapped = gather_calls(comm, call);
    segment_.close_file();
    return std::ranges::all_of(mapped, [](const Call& rank) { return rank.values[0] == 1; });
  }

  Index box_bytes() const override { return box_bytes_; }
  std::byte* outbox(int peer) override { return box(rank_, peer, meetings_); }
  std::byte* inbox(int peer) override { return box(peer, rank_, meetings_ - 1); }

  bool try_meet() override {
    require_running();
    alarm_->throw_if_raised();
    if (!arrive(/*may_call_off=*/true)) return false;
    std::uint64_t state = wait(std::min(timeout_ / 10, Seconds(0.1)));
    while (is_open(state) && !word(0, 0).compare_exchange_weak(state, state | called_off)) {
    }
    if (state >> count_bits == number_) return false;
    ++meetings_;
    return true;
  }

  void meet() override {
    arrive(/*may_call_off=*/false);
    seat(rank_).store(number_, std::memory_order_relaxed);
    if (is_open(wait(timeout_))) fail_timeout(group_->in_job(), timeout_, absent_ranks());
    ++meetings_;
  }

  /// Keeps a sum that is zero while every message has been posted at both ends. A meeting must not
  /// overtake one that has not: as messages, the ranks' calls would meet it and name the fault.
  void note(std::span<const Message> sends, std::span<const Message> receives) {
    const auto weight = [](int sender, int receiver) {
      Fingerprint pair;
      pair.add(sender);
      pair.add(receiver);
      return pair.value;
    };
    std::uint64_t change = 0;
    for (const Message& message : sends) change += weight(rank_, message.peer);
    for (const Message& message : receives) change -= weight(message.peer, rank_);
    unmatched() += change;
  }

 private:
  using Word = std::atomic_ref<std::uint64_t>;

  static constexpr Index line = 128;  // Processors fetch cache lines in pairs.
  static constexpr Index least_box_bytes = 4096;
  static constexpr Index most_box_bytes = 256 << 10;  // What is being read then stays in a cache.
  // The state is the meeting's number, above the count of those who have come or `called_off`.
  static constexpr unsigned count_bits = 16;
  static constexpr std::uint64_t called_off = (1U << count_bits) - 1;

  static Index box_bytes_of(Index bytes, int ranks) {
    return std::min((bytes - 2 * line) / (2 * Index{ranks - 1}) / line * line, most_box_bytes);
  }

  // A rank's part has a line that only rank 0's uses, a line for its seat, and then its outboxes.
  Word word(int rank, Index offset) const {
    return Word(*reinterpret_cast<std::uint64_t*>(segment_.data() + rank * part_bytes_ + offset));
  }
  Word unmatched() const { return word(0, sizeof(std::uint64_t)); }
  Word seat(int rank) const { return word(rank, line); }

  /// A pair has two boxes in turn, so a sender fills one while the other is still being read.
  std::byte* box(int sender, int receiver, Index meeting) const {
    const Index place = 2 * Index{receiver < sender ? receiver : receiver - 1} + (meeting & 1);
    return segment_.data() + sender * part_bytes_ + 2 * line + place * box_bytes_;
  }

  bool is_open(std::uint64_t state) const {
    return state >> count_bits == number_ && (state & called_off) != called_off;
  }

  /// Counts this rank in, unless the meeting is off. The last to come opens the next meeting. After
  /// one that was off, the first does: by then the messages have shown that all know.
  bool arrive(bool may_call_off) {
    std::uint64_t state = word(0, 0).load();
    const std::uint64_t previous = number_;
    while (true) {
      number_ = state >> count_bits;
      std::uint64_t count = state & called_off;
      if (count == called_off) {
        if (number_ != previous) return false;
        ++number_;
        count = 0;
      }
      std::uint64_t next = number_ << count_bits | (count + 1);
      if (count + 1 == to_size(ranks_))
        next = may_call_off && unmatched() != 0 ? next | called_off : (number_ + 1) << count_bits;
      if (word(0, 0).compare_exchange_weak(state, next)) return true;
    }
  }

  /// The state once this rank's meeting is over, or after `patience`.
  std::uint64_t wait(Seconds patience) const {
    std::optional<Clock::time_point> start;
    while (true) {
      std::uint64_t state = 0;
      for (int spin = 0; spin < 128; ++spin) {
        state = word(0, 0).load();
        if (!is_open(state)) return state;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      }
      alarm_->listen();  // Also moves the messages that a peer may be waiting for.
      if (state = word(0, 0).load(); !is_open(state)) return state;
      alarm_->throw_if_raised();
      if (!start) start = Clock::now();
      const Seconds waited = Clock::now() - *start;
      if (waited >= patience) return state;
      rest(waited > Seconds(1));
    }
  }

  std::set<int> absent_ranks() const {
    std::set<int> ranks;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (seat(rank).load() != number_) ranks.insert(at(group_->members, rank));
    }
    return ranks;
  }

  std::shared_ptr<const Group> group_;
  std::shared_ptr<Alarm> alarm_;
  Seconds timeout_;
  int rank_;
  int ranks_;
  Index box_bytes_;
  Index part_bytes_;
  Segment segment_;
  std::uint64_t number_ = ~std::uint64_t{0};  // Of the last meeting that this rank came to.
  Index meetings_ = 0;                        // That took place.
};

}  // namespace tpkit::mpi::detail
