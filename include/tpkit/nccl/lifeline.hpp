#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/comm/departure.hpp"

namespace tpkit::nccl::detail {

using namespace tpkit::detail;

/// A second way to reach the ranks. NCCL itself does not tell them that one has failed or returned,
/// nor whom an exchange is waiting for.
///
/// Each rank sends every other rank one note, with its message counts: when it is done with NCCL,
/// when its deadline passes, or in answer to such a note. Until then the lifeline is idle.
class Lifeline {
 public:
  enum class State : std::uint8_t { waiting, returned, failed };

  /// All ranks of `host` must call it.
  template <class Host>
    requires(!std::same_as<Host, Lifeline> && Communicator<Host>)
  explicit Lifeline(const Host& host)
      : post_([own = host.split(0, 0)](Messages sends, Messages receives) -> Test {
          using Request = decltype(own.exchange(sends, receives));
          const auto request = std::make_shared<Request>(own.exchange(sends, receives));
          return [request] { return request->test(); };
        }),
        abort_([host](const std::string& reason) { host.abort(reason); }),
        rank_(host.rank()),
        ranks_(host.size()) {
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      const Message message{peer, host_tensor({3}, DType::i64)};
      expected_.emplace(peer, Expected{message.data, post_({}, {&message, 1})});
    }
  }

  void abort(const std::string& reason) const { abort_(reason); }

  /// Throws a PeerError if a rank has failed, or has returned without matching all of `posted`.
  void require_alive(const Tally& posted) {
    post_({}, {})();
    if (Clock::now() < next_look_) return;
    next_look_ = deadline_after(std::chrono::milliseconds(50));
    collect();
    for (const auto& [peer, note] : notes_) {
      if (note.state == State::waiting) tell(State::waiting, posted);
      if (note.state == State::returned) require_matched(rank_, posted, peer, note.posted);
    }
  }

  /// A rank that is unwinding from a failure without having matched all of `posted`, if any is.
  std::optional<int> failing_peer(const Tally& posted) const {
    for (const auto& [peer, note] : notes_) {
      if (note.state == State::failed && !has_matched(posted, peer, note.posted)) return peer;
    }
    return std::nullopt;
  }

  /// Throws the failure of `peer`, whose cause comes through the host once its stack has unwound.
  [[noreturn]] void await_cause(int peer, Seconds timeout) const {
    for (const Clock::time_point deadline = deadline_after(timeout); Clock::now() < deadline;) {
      post_({}, {})();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    fail<PeerError>("rank ", peer, " failed while rank ", rank_, " was still waiting for it");
  }

  /// Asks all ranks for their message counts. Returns the peers in `awaited` that have not matched
  /// this rank's messages, or do not answer within a second. If all those peers answer, they are
  /// blocked themselves, and it returns the ranks that do not answer instead, if there are any.
  std::set<int> roll_call(const Tally& awaited, const Tally& posted) {
    tell(State::waiting, posted);
    const Clock::time_point deadline = deadline_after(Seconds(1));
    for (collect(); notes_.size() < expected_.size() && Clock::now() < deadline; collect())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::set<int> absent;
    for (const auto& [peer, messages] : awaited) {
      if (!notes_.contains(peer) || !has_matched(awaited, peer, notes_.at(peer).posted))
        absent.insert(peer);
    }
    std::set<int> silent;
    for (const auto& [peer, expected] : expected_) {
      if (!notes_.contains(peer)) silent.insert(peer);
    }
    const bool all_answer =
        std::ranges::all_of(absent, [&](int peer) { return notes_.contains(peer); });
    return all_answer && !silent.empty() ? silent : absent;
  }

  /// Sends this rank's note, unless it has been sent.
  void tell(State state, const Tally& posted) {
    if (std::exchange(told_, true)) return;
    std::vector<Message> notes;
    for (int peer = 0; peer < ranks_; ++peer) {
      const Posted counts = posted_with(posted, peer);
      const std::vector<Index> note{static_cast<Index>(state), counts.sends, counts.receives};
      if (peer != rank_) notes.push_back({peer, from_values(note)});
    }
    post_(notes, {})();
  }

 private:
  using Messages = std::span<const Message>;
  using Test = std::function<bool()>;

  struct Note {
    State state;
    Posted posted;
  };

  struct Expected {
    Tensor buffer;
    Test arrived;
  };

  void collect() {
    for (const auto& [peer, expected] : expected_) {
      if (notes_.contains(peer) || !expected.arrived()) continue;
      const std::vector<Index> note = to_values<Index>(expected.buffer);
      notes_[peer] = {static_cast<State>(note[0]), {note[1], note[2]}};
    }
  }

  std::function<Test(Messages, Messages)> post_;
  std::function<void(const std::string&)> abort_;
  int rank_;
  int ranks_;
  std::map<int, Expected> expected_;
  std::map<int, Note> notes_;
  Clock::time_point next_look_{};
  bool told_ = false;
};

}  // namespace tpkit::nccl::detail
