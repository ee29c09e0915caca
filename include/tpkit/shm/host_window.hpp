#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/shm/shared_memory.hpp"

namespace tpkit::detail {

inline Index default_shared_bytes() {
  const char* setting = std::getenv("TPKIT_SHARED_BYTES");
  if (setting == nullptr || *setting == '\0') return Index{1} << 20;
  const std::string_view text = setting;
  Index bytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), bytes);
  require(error == std::errc{} && end == text.data() + text.size() && bytes >= 0,
          "TPKIT_SHARED_BYTES must be a number of bytes, got \"", printable(text), '"');
  return bytes;
}

/// Yields the core between two polls, since ranks may outnumber cores.
inline void rest(bool waited_long) {
  std::this_thread::yield();
  if (waited_long) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

/// How a transport learns of other ranks' failures while it waits in a `HostWindow`.
struct FailureWatch {
  std::function<void()> listen = [] {};  ///< Receives notices, and lets messages make progress.
  std::function<void()> check = [] {};   ///< Throws if the notices so far say that a rank failed.
};

/// The `SharedWindow` of a group of processes that are all on one host.
///
/// A meeting is a barrier on one shared atomic counter. A rank that has waited a while cancels it,
/// and all ranks fall back to messages. So whatever delays a rank, be it a failure, an early return
/// or a `receive`, is detected and reported just as it is between hosts.
class HostWindow final : public SharedWindow {
 public:
  /// The window of `comm`, to which each rank contributes at most `bytes`. Null on all ranks unless
  /// all got the memory. `members` are their numbers in the whole job, for errors. All ranks must
  /// call it.
  template <Communicator Comm>
  static std::shared_ptr<HostWindow> open(const Comm& comm, std::vector<int> members, Index bytes,
                                          FailureWatch watch = {}) {
    const int ranks = comm.size();
    if (ranks == 1 || ranks >= Index{called_off} || box_bytes_of(bytes, ranks) < least_box_bytes)
      return {};
    std::shared_ptr<HostWindow> window(new HostWindow(comm.rank(), std::move(members), bytes,
                                                      options_of(comm).timeout, std::move(watch)));
    return window->map(comm) ? window : nullptr;
  }

  Index box_bytes() const override { return box_bytes_; }
  std::byte* outbox(int peer) override { return box(rank_, peer, meetings_); }
  std::byte* inbox(int peer) override { return box(peer, rank_, meetings_ - 1); }

  bool try_meet() override {
    watch_.check();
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
    if (is_open(wait(timeout_))) fail_timeout(at(members_, rank_), timeout_, absent_ranks());
    ++meetings_;
  }

  /// Updates a checksum that is zero while every message is posted at both ends. Otherwise the
  /// barrier is cancelled, so that the calls go as messages, hit the stray one and report it.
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
  static constexpr Index most_box_bytes = 256 << 10;  // Small enough to stay in a CPU cache.
  // The state's high bits number the meeting; its low bits count arrivals, or are `called_off`.
  static constexpr unsigned count_bits = 16;
  static constexpr std::uint64_t called_off = (1U << count_bits) - 1;

  HostWindow(int rank, std::vector<int> members, Index bytes, Seconds timeout, FailureWatch watch)
      : members_(std::move(members)),
        watch_(std::move(watch)),
        timeout_(timeout),
        rank_(rank),
        ranks_(static_cast<int>(members_.size())),
        box_bytes_(box_bytes_of(bytes, ranks_)),
        part_bytes_(2 * line + 2 * box_bytes_ * (ranks_ - 1)),
        memory_(part_bytes_ * ranks_) {}

  /// Whether all ranks got the memory.
  template <Communicator Comm>
  bool map(const Comm& comm) {
    Call call("setting up shared memory");
    if (rank_ == 0) call.values[0] = memory_.create();
    const Index number = gather_calls(comm, call)[0].values[0];
    if (number == 0) return false;
    if (rank_ != 0) memory_.open(number);
    call.values[0] = memory_.map(Range{rank_, rank_ + 1}.scaled(part_bytes_)) ? 1 : 0;
    const std::vector<Call> mapped = gather_calls(comm, call);
    memory_.close_file();
    return std::ranges::all_of(mapped, [](const Call& rank) { return rank.values[0] == 1; });
  }

  static Index box_bytes_of(Index bytes, int ranks) {
    return std::min((bytes - 2 * line) / (2 * Index{ranks - 1}) / line * line, most_box_bytes);
  }

  // A rank's part: a cache line of shared state (rank 0's only), one for its seat, its outboxes.
  Word word(int rank, Index offset) const {
    return Word(*reinterpret_cast<std::uint64_t*>(memory_.data() + rank * part_bytes_ + offset));
  }
  Word unmatched() const { return word(0, sizeof(std::uint64_t)); }
  Word seat(int rank) const { return word(rank, line); }

  /// Double-buffered: a sender fills one box while the other is still being read.
  std::byte* box(int sender, int receiver, Index meeting) const {
    const Index place = 2 * Index{receiver < sender ? receiver : receiver - 1} + (meeting & 1);
    return memory_.data() + sender * part_bytes_ + 2 * line + place * box_bytes_;
  }

  bool is_open(std::uint64_t state) const {
    return state >> count_bits == number_ && (state & called_off) != called_off;
  }

  /// Counts this rank in, unless the meeting is cancelled. The last arrival opens the next meeting.
  /// After a cancelled one the first arrival does: by then the fallback messages have told all.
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
      watch_.listen();
      if (state = word(0, 0).load(); !is_open(state)) return state;
      watch_.check();
      if (!start) start = Clock::now();
      const Seconds waited = Clock::now() - *start;
      if (waited >= patience) return state;
      rest(waited > Seconds(1));
    }
  }

  std::set<int> absent_ranks() const {
    std::set<int> ranks;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (seat(rank).load() != number_) ranks.insert(at(members_, rank));
    }
    return ranks;
  }

  std::vector<int> members_;
  FailureWatch watch_;
  Seconds timeout_;
  int rank_;
  int ranks_;
  Index box_bytes_;
  Index part_bytes_;
  SharedMemory memory_;
  std::uint64_t number_ = ~std::uint64_t{0};  // The last meeting that this rank entered.
  Index meetings_ = 0;                        // Successful meetings so far.
};

}  // namespace tpkit::detail
