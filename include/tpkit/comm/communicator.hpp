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
  int peer;     ///< The other end, counted in the communicator that exchanges the message.
  Tensor data;  ///< The bytes to send, or the place for those received.
};

/// An exchange in flight. `test()` says whether the exchange is complete, without blocking.
/// `wait()` returns once work queued on the device afterwards will see it complete. Both throw a
/// CommError on failure. If a request is dropped unfinished, its messages still take place, and
/// keep their tensors alive.
template <class R>
concept Request = std::movable<R> && requires(R request) {
  { request.test() } -> std::same_as<bool>;
  request.wait();
};

/// A group of ranks that can exchange bytes: all that tpkit asks of a transport. A communicator is
/// a cheap handle, used by one thread at a time.
///
/// - `rank()` is this rank's number, from 0 to `size()` - 1, and `device()` is where it computes.
/// - `exchange(sends, receives)` starts all the messages and returns a `Request`, without blocking.
///   There are no tags: between two ranks, messages match in the order they were posted. Both ends
///   give the same size. A message is never empty or to oneself. Small messages may be in host
///   memory whatever the device.
/// - `split(color, key)`, called by all ranks, returns a communicator of the ranks that gave this
///   rank's `color`, ordered by `key`.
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

/// Optional, for a transport whose exchanges wait for those posted before them.
/// `exchange_aside(sends, receives)` uses a second channel between the same ranks, perhaps slower,
/// on which no exchange waits for another. Messages sent on that side channel match only receives
/// on the side channel.
template <class C>
concept BypassingCommunicator =
    Communicator<C> && requires(const C comm, std::span<const Message> messages) {
      {
        comm.exchange_aside(messages, messages)
      } -> std::same_as<decltype(comm.exchange(messages, messages))>;
    };

/// Host memory shared by a communicator's ranks, with an outbox and an inbox for each peer. Ranks
/// fill their outboxes, meet at a barrier, and may read their inboxes until they enter the next
/// one.
class SharedWindow {
 public:
  virtual ~SharedWindow() = default;

  /// The size of every box: at least 1024 bytes. Boxes are aligned to 64 bytes.
  virtual Index box_bytes() const = 0;
  /// Where to write what the rank `peer` is to read after the next meeting.
  virtual std::byte* outbox(int peer) = 0;
  /// What the rank `peer` wrote for this rank before the last meeting that took place.
  virtual std::byte* inbox(int peer) = 0;

  /// A barrier that can give up. Returns true once all ranks have called it. Returns false, on all
  /// ranks that do call it, if a rank is late or a message has been posted at one end only. After
  /// false, every rank must receive a message from all the others before it tries again.
  virtual bool try_meet() = 0;

  /// A barrier: returns once all ranks have called it. It may only follow a successful meeting.
  /// Throws a CommError if a rank fails or the deadline passes.
  virtual void meet() = 0;
};

/// Optional, for a transport whose ranks may share memory. `window()` returns their `SharedWindow`,
/// and is null on all ranks or on none. Agreement checks and blocking collectives go through the
/// window if there is one.
template <class C>
concept SharingCommunicator = Communicator<C> && requires(const C comm) {
  { comm.window() } -> std::same_as<SharedWindow*>;
};

/// A length of time in seconds, which may be a fraction: `Seconds(0.5)`.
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

struct Call;

/// Remembers which calls a communicator's ranks have compared.
struct CallLog {
  virtual ~CallLog() = default;
  /// Notes `call`, and returns whether it should be compared.
  virtual bool is_new(const Call& call) = 0;
};

}  // namespace detail

/// A communicator's deadline and checks. The built-in communicators return them from `options()`,
/// and one with no such member gets the defaults.
struct CommOptions {
  /// The longest any one wait may take. Ten minutes, unless TPKIT_TIMEOUT gives seconds.
  Seconds timeout = detail::default_timeout();
  /// Whether ranks compare what they called before a collective moves any data. It costs one round
  /// of small messages, or log2(ranks) rounds beyond 8 ranks. Must be the same on all ranks.
  bool check_agreement = true;
  /// Whether an exchange of device tensors only queues work on the device, so that a graph can hold
  /// it. Only tpkit's own communicators should set this and the next member.
  bool capturable = false;
  detail::CallLog* first_calls = nullptr;  ///< If set, a new call is compared in any case.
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

/// The error for a wait of `rank` that took too long. `silent` holds the ranks that it waited for,
/// or is empty if they are not known. `operation` is empty if the caller will add it.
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
