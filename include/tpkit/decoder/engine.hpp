#pragma once

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder.hpp"
#include "tpkit/decoder/scheduler.hpp"

namespace tpkit {

/// Serves requests that come and go, by continuous batching: each step reads a chunk of the waiting
/// prompts beside one token of each reply. Prompts that start alike share their pages and their
/// work. When pages run out, requests wait or are computed again, and none is lost.
///
/// All ranks make an engine, and call `run` or `step`. Only rank 0 takes requests, and there any
/// thread may call `submit`, `cancel`, `close` and `stats`.
template <Communicator Comm>
class Engine {
 public:
  /// `model` must outlive the engine. `options.tokens` is the cache's budget, which must be given,
  /// and `options.chunk` limits a step's tokens. Does not communicate.
  Engine(const Decoder<Comm>& model, const CacheOptions& options)
      : model_(model), cache_(model.sequence_cache(options)), longest_(cache_.longest_sequence()) {
    detail::require(options.tokens > 0 && options.window_tokens != 0,
                    "an engine needs a budget for its cache; set CacheOptions::tokens");
    if (longest_ < std::numeric_limits<Index>::max()) ++longest_;  // The last token is not cached.
    const Index most_kept = cache_.is_recurrent() ? options.recurrent_prefixes
                                                  : detail::ceil_div(options.tokens, page_tokens);
    for (Index replica = 0; replica < cache_.replicas(); ++replica)
      schedulers_.emplace_back(cache_, stats_, replica, most_kept);
  }

  /// The most tokens that a request's prompt and reply may have together.
  Index longest_request() const { return longest_; }

  /// Queues a request, on rank 0. Throws an InvalidArgument at once if it is wrong or could never
  /// fit, which disturbs no other request.
  RequestId submit(GenerationRequest request) {
    const int rank = model_.mesh().world().rank();
    detail::require(rank == 0, "only rank 0 takes requests, but this is rank ", rank);
    detail::require_token_ids(request.prompt, model_.spec().vocabulary, "a prompt");
    detail::require_valid(request.sampling);
    const Index room = longest_ - std::ssize(request.prompt);
    const Index count = request.count.value_or(std::max<Index>(room, 1));
    detail::require(count >= 1, "a reply needs room for at least one token, got ", count);
    detail::require(count <= room, "a prompt of ", request.prompt.size(), " tokens and a reply of ",
                    count, " can never fit: the cache and the model's positions allow ", longest_,
                    " in all");
    std::ranges::sort(request.stop);

    const std::lock_guard lock(mutex_);
    detail::require(!closed_, "the engine is closed");
    const RequestId id{unused_++};
    listeners_.emplace(id, std::move(request.on_event));
    inbox_.submitted.push_back(
        {id, std::move(request.prompt), count, request.sampling, std::move(request.stop)});
    arrived_.notify_one();
    return id;
  }

  /// Ends a request before the next step, with a last event. Does nothing if it has ended.
  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (listeners_.contains(id)) inbox_.cancelled.push_back(id);
  }

  /// Cancels all requests, refuses new ones, and makes `run` return on all ranks.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    for (const auto& [id, listener] : listeners_) inbox_.cancelled.push_back(id);
    arrived_.notify_one();
  }

  /// The figures as of the last step.
  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    return published_;
  }

  /// Takes in what rank 0 was given, runs one step of the model, and delivers its events. Returns
  /// false, on all ranks, if there was nothing to do. All ranks must call it.
  bool step();

  /// Takes steps until `close` is called, and sleeps while there is nothing to do. All ranks must
  /// call it.
  void run() {
    const Comm& world = model_.mesh().world();
    // The other ranks wait for rank 0 in `step`, so it must not sleep past their deadline.
    const Seconds longest_sleep = std::min(detail::options_of(world).timeout / 4, Seconds(10));
    while (!all_closed_) {
      if (step() || world.rank() != 0) continue;
      std::unique_lock lock(mutex_);
      arrived_.wait_for(lock, longest_sleep, [&] { return closed_ || !inbox_.empty(); });
    }
  }

 private:
  /// Whether a trainer or a `WeightMover` has replaced a weight here since the last call.
  bool weights_have_changed() {
    Index version = 0;
    for (const Parameter& parameter : parameters_) version += parameter.state().version;
    return std::exchange(version_, version) != version;
  }

  /// Rank 0's inbox, on all ranks. If any rank's weights have changed, all drop their cached keys.
  detail::Inbox share_inbox() {
    const Comm& world = model_.mesh().world();
    detail::Call call("Engine::step");
    std::vector<Index> words;
    {
      const std::lock_guard lock(mutex_);
      if (!inbox_.empty()) words = std::exchange(inbox_, {}).encoded();
      call.values = {std::ssize(words), closed_ ? 1 : 0, weights_have_changed() ? 1 : 0};
    }
    const std::vector<detail::Call> calls = detail::gather_calls(world, call);
    if (std::ranges::any_of(calls, [](const detail::Call& one) { return one.values[2] != 0; }))
      std::ranges::for_each(schedulers_, &detail::Scheduler::forget);
    const detail::Call& first = calls[0];
    all_closed_ = first.values[1] != 0;
    if (first.values[0] == 0) return {};
    words.resize(detail::to_size(first.values[0]));
    const Tensor own = upload(world.device(), from_values(words));
    return detail::Inbox::decoded(
        to_values<Index>(world.device().download(broadcast(world, own, 0))));
  }

  void deliver(const ReplyEvent& event) {
    std::unique_lock lock(mutex_);
    const auto entry = listeners_.find(event.request);
    if (entry == listeners_.end()) return;  // Not rank 0.
    const auto ended =
        event.finish == Finish::none ? Listeners::node_type() : listeners_.extract(entry);
    const auto& listener = ended ? ended.mapped() : entry->second;
    lock.unlock();  // Only this thread removes listeners.
    if (listener) listener(event);
  }

  using Listeners = std::map<RequestId, std::function<void(const ReplyEvent&)>>;

  const Decoder<Comm>& model_;
  Parameters parameters_ = model_.parameters();
  Index version_ = 0;
  SequenceCache cache_;
  Index longest_;
  EngineStats stats_;
  std::vector<detail::Scheduler> schedulers_;  // One for each replica.
  bool all_closed_ = false;

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable arrived_;
  detail::Inbox inbox_;
  Listeners listeners_;
  EngineStats published_;
  Index unused_ = 0;
  bool closed_ = false;
};

// Defined outside the class so that a program which links tpkit::compiled does not instantiate it.
template <Communicator Comm>
bool Engine<Comm>::step() {
  detail::Inbox inbox = share_inbox();
  for (detail::Job& job : inbox.submitted) {
    const auto load = [&](const detail::Scheduler& one) { return one.load_with(job); };
    std::ranges::min_element(schedulers_, {}, load)->submit(std::move(job));
    ++stats_.requests;
  }
  std::vector<ReplyEvent> events;
  for (const RequestId id : inbox.cancelled) {
    if (std::ranges::any_of(schedulers_, [&](detail::Scheduler& one) { return one.cancel(id); }))
      events.push_back({.request = id, .finish = Finish::cancelled});
  }

  std::vector<SequenceStep> parts;
  for (detail::Scheduler& scheduler : schedulers_) scheduler.plan(parts);
  std::map<Sequence, NextToken> tokens;
  if (!parts.empty()) {
    for (const NextToken& token : model_.next(parts, cache_)) tokens.emplace(token.sequence, token);
  }
  for (detail::Scheduler& scheduler : schedulers_) scheduler.advance(tokens, events);

  for (const ReplyEvent& event : events) stats_.requests -= event.finish != Finish::none ? 1 : 0;
  stats_.pages_in_use = cache_.pages_in_use();
  {
    const std::lock_guard lock(mutex_);
    published_ = stats_;
  }
  std::exception_ptr failure;  // One listener's must not cost the others their events.
  for (const ReplyEvent& event : events) {
    try {
      deliver(event);
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return !parts.empty() || !events.empty();
}

}  // namespace tpkit
