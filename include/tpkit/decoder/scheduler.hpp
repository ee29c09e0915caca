#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tpkit/decoder/requests.hpp"
#include "tpkit/decoder/sequence_cache.hpp"

namespace tpkit::detail {

/// Chooses the tokens of each step for the requests of one replica. It depends only on the order of
/// its calls, so every rank runs it for itself and gets the same steps.
///
/// Requests are served in the order of their arrival. When pages run out, the sequences of finished
/// requests go first, and then the youngest request gives up its pages. The oldest request is never
/// preempted and always fits, so every request ends.
///
/// A recurrent state can be reused only where it was saved. A prompt therefore pauses to save it
/// where it parts from another request's tokens, and shortly before its end, where a chat's next
/// turn will.
class Scheduler {
 public:
  /// `most_kept` bounds the number of finished sequences that stay as prefixes.
  Scheduler(SequenceCache& cache, EngineStats& stats, Index replica, Index most_kept)
      : cache_(&cache), stats_(&stats), replica_(replica), most_kept_(most_kept) {}

  /// The tokens that this replica would have in hand with `job`, less those that it could reuse.
  Index load_with(const Job& job) const { return load_ - longest_prefix(job).length; }

  void submit(Job job) {
    load_ += std::ssize(job.tokens);
    waiting_.push_back({std::move(job)});
  }

  /// Returns whether it had that request.
  bool cancel(RequestId id) {
    for (Queue* queue : {&running_, &waiting_}) {
      const auto found = std::ranges::find(*queue, id, &Entry::id);
      if (found == queue->end()) continue;
      retire(*queue, found);
      return true;
    }
    return false;
  }

  /// Drops every cached key. The running requests are computed again.
  void forget() {
    while (!kept_.empty()) evict();
    while (!running_.empty()) preempt();
  }

  /// Adds this replica's parts to the next `step`: a token of every running request, and then more
  /// of the oldest prompts.
  void plan(std::vector<SequenceStep>& step) {
    for (Entry& entry : running_) {
      if (entry.pauses.erase(cache_->length(entry.sequence)) > 0)
        cache_->save_state(entry.sequence);
    }
    make_room();
    admit();
    Index spare = cache_->chunk() - std::ssize(running_);
    for (const Entry& entry : running_) {
      const auto first = entry.tokens.begin() + cache_->length(entry.sequence);
      const auto end =
          entry.pauses.empty() ? entry.tokens.end() : entry.tokens.begin() + *entry.pauses.begin();
      const auto last = first + std::min(1 + spare, end - first);
      step.push_back({entry.sequence, {first, last}});
      if (last == entry.tokens.end()) step.back().sampling = entry.sampling;
      spare -= last - first - 1;
      stats_->computed += last - first;
    }
  }

  /// Takes the step's `tokens`, by sequence, and adds an event for each that is this replica's.
  void advance(const std::map<Sequence, NextToken>& tokens, std::vector<ReplyEvent>& events) {
    for (auto next = running_.begin(); next != running_.end();) {
      const auto entry = next++;
      const auto found = tokens.find(entry->sequence);
      if (found == tokens.end()) continue;
      const auto [sequence, id, log_probability] = found->second;
      const Finish finish = id < 0                                        ? Finish::not_finite
                            : std::ranges::binary_search(entry->stop, id) ? Finish::stop
                            : --entry->count == 0                         ? Finish::length
                                                                          : Finish::none;
      events.push_back({entry->id, id, log_probability, finish});
      entry->tokens.push_back(id);
      ++load_;
      if (finish == Finish::not_finite) cache_->truncate(sequence, 0);
      if (finish != Finish::none) retire(running_, entry);
    }
  }

 private:
  struct Entry : Job {
    Sequence sequence{};       // Only while it is running.
    std::set<Index> pauses{};  // The later lengths at which to save its recurrent state.
  };
  using Queue = std::list<Entry>;

  struct Prefix {
    std::optional<Sequence> sequence{};
    Index length = 0;
    Index shared =
        0;  // The most tokens in common with any sequence, even if they cannot be reused.
  };

  /// A saved state must spare this many tokens. It also covers the end of a chat template's prompt,
  /// which the next turn may word differently.
  static constexpr Index worth_saving = 8;

  /// How many of `job`'s first tokens `ids` has. The last must be computed, for its logits.
  static Index shared_with(const Job& job, const std::vector<Index>& ids) {
    const auto end = job.tokens.end() - 1;
    return std::mismatch(job.tokens.begin(), end, ids.begin(), ids.end()).first -
           job.tokens.begin();
  }

  Prefix longest_prefix(const Job& job) const {
    Prefix best;
    const auto consider = [&](Sequence sequence) {
      const Index shared = shared_with(job, cache_->token_ids(sequence));
      const Index length = cache_->latest_cut(sequence, shared);
      if (length > best.length) best = {sequence, length, best.shared};
      best.shared = std::max(best.shared, shared);
    };
    for (const Entry& entry : running_) consider(entry.sequence);
    for (const Sequence sequence : kept_) consider(sequence);
    return best;
  }

  /// Has a running request save its recurrent state at `length`, if that is worth a pause.
  void pause_at(Entry& entry, Index length) const {
    if (cache_->is_recurrent() && length >= cache_->length(entry.sequence) + worth_saving)
      entry.pauses.insert(length);
  }

  /// Whether a running request is about to compute more of `job`'s prompt than the cache has. If
  /// so, that request will keep what `job` needs.
  bool waits(const Job& job, Index cached) {
    for (Entry& entry : running_) {
      const Index done = cache_->length(entry.sequence);
      if (std::ssize(entry.tokens) - done <= 1) continue;
      const Index shared = shared_with(job, entry.tokens);
      if (shared <= std::max(cached, done)) continue;
      if (shared < std::ssize(entry.tokens)) pause_at(entry, shared);
      return true;
    }
    return false;
  }

  /// The tokens that each running request has yet to read. A request runs only while there is room
  /// for all of its prompt, since half a prompt would likely be thrown away.
  std::vector<std::pair<Sequence, Index>> remaining_work() const {
    std::vector<std::pair<Sequence, Index>> work;
    for (const Entry& entry : running_)
      work.emplace_back(entry.sequence, std::ssize(entry.tokens) - cache_->length(entry.sequence));
    return work;
  }

  void make_room() {
    while (!cache_->fits(remaining_work())) {
      if (evict()) continue;
      require<Error>(running_.size() > 1, "a request does not fit in the cache by itself");
      preempt();
      ++stats_->preempted;
    }
  }

  /// Starts waiting requests while the step has room for more tokens, and the cache for theirs.
  void admit() {
    std::vector<std::pair<Sequence, Index>> work = remaining_work();
    Index room = cache_->chunk();
    for (const auto& [sequence, count] : work) room -= count;
    for (auto next = waiting_.begin(); next != waiting_.end() && room > 0;) {
      const auto entry = next++;
      const auto [parent, cached, shared] = longest_prefix(*entry);
      if (waits(*entry, cached)) {
        --room;  // Bounds the search.
        continue;
      }
      entry->sequence = parent ? cache_->fork(*parent, cached) : cache_->add(replica_);
      if (const auto used = std::ranges::find(kept_, parent); used != kept_.end())
        kept_.splice(kept_.end(), kept_, used);
      work.emplace_back(entry->sequence, std::ssize(entry->tokens) - cached);
      bool fits = cache_->fits(work);
      while (!fits && evict()) fits = cache_->fits(work);
      if (!fits) {
        kept_.push_back(entry->sequence);  // All that is left of its prefix, for the next attempt.
        return make_room();                // It may share a page that a running request writes to.
      }
      entry->pauses.clear();
      pause_at(*entry, shared);
      pause_at(*entry, std::ssize(entry->tokens) - worth_saving);
      room -= work.back().second;
      stats_->reused += cached;
      running_.splice(std::ranges::upper_bound(running_, entry->id, {}, &Entry::id), waiting_,
                      entry);
    }
  }

  /// Frees the finished sequence that was used least recently. Returns false if there is none.
  bool evict() {
    if (kept_.empty()) return false;
    cache_->free(kept_.front());
    kept_.pop_front();
    return true;
  }

  void preempt() {
    const auto youngest = std::prev(running_.end());
    cache_->free(youngest->sequence);
    waiting_.splice(std::ranges::upper_bound(waiting_, youngest->id, {}, &Entry::id), running_,
                    youngest);
  }

  /// A running request's sequence stays, for later prompts that start alike.
  void retire(Queue& queue, Queue::iterator entry) {
    if (&queue == &running_) kept_.push_back(entry->sequence);
    if (std::ssize(kept_) > most_kept_) evict();
    load_ -= std::ssize(entry->tokens);
    queue.erase(entry);
  }

  SequenceCache* cache_;
  EngineStats* stats_;
  Index replica_;
  Index most_kept_;
  Queue running_;             // Oldest first,
  Queue waiting_;             // likewise.
  std::list<Sequence> kept_;  // Least recently used first.
  Index load_ = 0;
};

}  // namespace tpkit::detail
