#pragma once

#include <array>
#include <bit>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/decoder/sampling.hpp"

// What goes into an `Engine`, and what comes out.

namespace tpkit {

/// Names a request of an `Engine`. No name is given out twice.
enum class RequestId : Index {};

/// Why a reply has ended.
enum class Finish : std::uint8_t {
  none,        ///< It has not: more events follow.
  stop,        ///< This event's token is one of the request's `stop` ids.
  length,      ///< This event's token is the last that the request's `count` allows.
  cancelled,   ///< `Engine::cancel` or `Engine::close` ended it. This event has no token.
  not_finite,  ///< The model's logits were not finite. This event has no token.
};

/// One token of a reply, or its end.
struct ReplyEvent {
  RequestId request;             ///< Whose reply it is.
  Index id = -1;                 ///< The token id, or -1 if the event has no token.
  float log_probability = 0;     ///< As in `NextToken`.
  Finish finish = Finish::none;  ///< Set in a reply's last event, and only there.
};

/// A prompt for an `Engine` to continue.
struct GenerationRequest {
  std::vector<Index> prompt{};  ///< Token ids; at least one.
  /// The most tokens of the reply. By default, as many as `Engine::longest_request` leaves.
  std::optional<Index> count{};
  Sampling sampling{};        ///< Greedy by default.
  std::vector<Index> stop{};  ///< The ids that end the reply, such as `EndIds::ids`.
  /// Gets the reply's events in order, on rank 0's thread. It may call `submit` and `cancel`. The
  /// other requests wait while it runs.
  std::function<void(const ReplyEvent&)> on_event{};
};

/// What an `Engine` has done so far, and what it holds now.
struct EngineStats {
  Index computed = 0;      ///< The tokens that have gone through the model.
  Index reused = 0;        ///< The tokens that were found in the cache instead.
  Index preempted = 0;     ///< How often a request gave up its pages, to be computed again later.
  Index requests = 0;      ///< The requests that are running or waiting.
  Index pages_in_use = 0;  ///< As in `SequenceCache`, with the pages of finished requests.
};

namespace detail {

/// A request as every rank holds it.
struct Job {
  RequestId id;
  std::vector<Index> tokens;  ///< The prompt, and the reply so far.
  Index count;                ///< How many more tokens the reply may have.
  Sampling sampling;
  std::vector<Index> stop;  ///< Sorted.
};

/// What rank 0 tells the others before a step.
struct Inbox {
  std::vector<Job> submitted;
  std::vector<RequestId> cancelled;

  bool empty() const { return submitted.empty() && cancelled.empty(); }

  std::vector<Index> encoded() const {
    std::vector<Index> words{std::ssize(submitted)};
    for (const Job& job : submitted) {
      words.insert(words.end(), {static_cast<Index>(job.id), job.count, std::ssize(job.tokens),
                                 std::ssize(job.stop)});
      for (const Index word : std::bit_cast<SamplingWords>(job.sampling)) words.push_back(word);
      words.insert(words.end(), job.tokens.begin(), job.tokens.end());
      words.insert(words.end(), job.stop.begin(), job.stop.end());
    }
    for (const RequestId id : cancelled) words.push_back(static_cast<Index>(id));
    return words;
  }

  static Inbox decoded(const std::vector<Index>& words) {
    auto next = words.begin() + 1;
    const auto take = [&](Index count) {
      const auto first = std::exchange(next, next + count);
      return std::vector<Index>(first, next);
    };
    Inbox inbox;
    for (Index i = 0; i < words[0]; ++i) {
      const std::vector<Index> head = take(4);
      const auto sampling = load<Sampling>(take(Index{std::tuple_size_v<SamplingWords>}).data());
      inbox.submitted.push_back(
          {RequestId{head[0]}, take(head[2]), head[1], sampling, take(head[3])});
    }
    for (; next != words.end(); ++next) inbox.cancelled.push_back(RequestId{*next});
    return inbox;
  }

 private:
  using SamplingWords = std::array<Index, sizeof(Sampling) / sizeof(Index)>;
};

}  // namespace detail
}  // namespace tpkit
