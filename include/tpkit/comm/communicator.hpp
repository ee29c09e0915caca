#pragma once

#include <charconv>
#include <chrono>
#include <concepts>
#include <cstdlib>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "tpkit/core/device.hpp"
#include "tpkit/partition/route.hpp"

namespace tpkit {

/// The bytes of a contiguous tensor, on their way to or from the rank `peer`.
struct Message {
  int peer;
  Tensor data;
};

/// An exchange in flight. `test` says whether it is complete, without blocking; `wait` returns once
/// work queued on the device afterwards will see it complete. Both throw a CommError on failure.
/// If it is dropped unfinished its messages still take place, and keep their tensors alive.
template <class R>
concept Request = std::movable<R> && requires(R request) {
  { request.test() } -> std::same_as<bool>;
  request.wait();
};

/// A group of ranks that can exchange bytes: all that tpkit asks of a transport. A communicator is
/// a cheap handle, used by one thread at a time.
///
/// - `exchange(sends, receives)` starts them all and does not block. There are no tags: between two
///   ranks, messages match in the order they were posted. Both ends give the same size. A message
///   is never empty or to oneself. It may be in host memory whatever the device; those are small.
/// - `split(color, key)`, called by all ranks, groups those of one color, ordered by key.
/// - `abort(reason)` makes the other ranks' waits fail, on every communicator split from this one.
template <class C>
concept Communicator =
    std::copyable<C> &&
    requires(const C comm, std::span<const Message> messages, const std::string& reason) {
      { comm.rank() } -> std::same_as<int>;
      { comm.size() } -> std::same_as<int>;
      { comm.device() } -> std::convertible_to<const typename C::Device&>;
      { comm.exchange(messages, messages) } -> Request;
      { comm.split(0, 0) } -> std::same_as<C>;
      comm.abort(reason);
    } && Device<typename C::Device>;

/// Optional, for a transport whose exchanges wait for those posted before them. `exchange_aside` is
/// a second way between the same ranks, perhaps slower, on which none waits for another. Its
/// messages match only each other.
template <class C>
concept BypassingCommunicator =
    Communicator<C> && requires(const C comm, std::span<const Message> messages) {
      {
        comm.exchange_aside(messages, messages)
      } -> std::same_as<decltype(comm.exchange(messages, messages))>;
    };

/// Host memory that all ranks of a communicator can address. Each has a box for each other rank.
/// Ranks fill their outboxes, meet, and may read their inboxes until they next come to meet.
class SharedWindow {
 public:
  virtual ~SharedWindow() = default;

  /// The same for all boxes, and at least 1024. They are aligned to 64 bytes.
  virtual Index box_bytes() const = 0;
  virtual std::byte* outbox(int peer) = 0;
  virtual std::byte* inbox(int peer) = 0;

  /// True once all ranks have called it. Or false, on all that do call it, if one is long in coming
  /// or a message has been posted at one end only. Every rank must then hear from all the others,
  /// by messages, before it tries again.
  virtual bool try_meet() = 0;

  /// Returns once all ranks have called it, after a meeting that took place. It fails as a
  /// request's `wait` does.
  virtual void meet() = 0;
};

/// Optional, for a transport whose ranks may share memory. `window()` is null on all ranks or on
/// none. Agreement checks, and collectives that are waited for at once, then go through it.
template <class C>
concept SharingCommunicator = Communicator<C> && requires(const C comm) {
  { comm.window() } -> std::same_as<SharedWindow*>;
};

using Seconds = std::chrono::duration<double>;

namespace detail {

inline Seconds default_timeout() {
  const char* setting = std::getenv("TPKIT_TIMEOUT");
  if (setting == nullptr || *setting == '\0') return std::chrono::minutes(10);
  const std::string_view text = setting;
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  require(error == std::errc{} && end == text.data() + text.size() && seconds > 0,
          "TPKIT_TIMEOUT must be a positive number of seconds, got \"", printable(text), '"');
  return Seconds(seconds);
}

using Clock = std::chrono::steady_clock;

inline Clock::time_point deadline_after(Seconds timeout) {
  constexpr Seconds never = std::chrono::years(10);  // Keeps the clock's arithmetic in range.
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(timeout, never));
}

}  // namespace detail

/// What the built-in communicators take, and return from `options()`.
struct CommOptions {
  /// The longest any one wait may take. Ten minutes, unless TPKIT_TIMEOUT gives seconds.
  Seconds timeout = detail::default_timeout();
  /// Whether ranks compare what they called before a collective moves any data. It costs one round
  /// of small messages, or log2(ranks) rounds beyond 8 ranks. Must be the same on all ranks.
  bool check_agreement = true;
};

namespace detail {

template <Communicator Comm>
using RequestOf = decltype(std::declval<const Comm&>().exchange(std::span<const Message>{},
                                                                std::span<const Message>{}));

template <Communicator Comm>
CommOptions options_of(const Comm& comm) {
  if constexpr (requires { comm.options(); }) {
    return comm.options();
  } else {
    return {};
  }
}

template <Communicator Comm>
SharedWindow* window_of(const Comm& comm) {
  if constexpr (SharingCommunicator<Comm>) {
    return comm.window();
  } else {
    return nullptr;
  }
}

template <Communicator Comm>
auto exchange_aside(const Comm& comm, std::span<const Message> sends,
                    std::span<const Message> receives) {
  if constexpr (BypassingCommunicator<Comm>) {
    return comm.exchange_aside(sends, receives);
  } else {
    return comm.exchange(sends, receives);
  }
}

inline void require_peer(int peer, int rank, int ranks) {
  require(0 <= peer && peer < ranks && peer != rank, "rank ", rank, " of ", ranks,
          " cannot exchange messages with rank ", peer);
}

inline void require_messages(std::span<const Message> messages, int rank, int ranks) {
  for (const Message& message : messages) {
    require_peer(message.peer, rank, ranks);
    require(message.data.is_contiguous(), "a message must be contiguous, got shape ",
            message.data.shape(), " with strides ", message.data.strides());
  }
}

/// `silent` is empty if it is not known who they are, and `operation` if the caller will add it.
inline TimeoutError timeout_error(int rank, Seconds timeout, const std::set<int>& silent,
                                  std::string_view operation = {}) {
  const char* whom = silent.empty() ? "the other ranks" : silent.size() == 1 ? "rank " : "ranks ";
  return {concat("rank ", rank, " waited ", timeout.count(), " s for ", whom, join(silent)),
          operation};
}

[[noreturn]] inline void fail_timeout(int rank, Seconds timeout, const std::set<int>& silent,
                                      std::string_view operation = {}) {
  throw timeout_error(rank, timeout, silent, operation);
}

}  // namespace detail
}  // namespace tpkit
