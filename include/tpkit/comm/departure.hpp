#pragma once

#include <map>
#include <string>

#include "tpkit/core/error.hpp"

// What a rank concludes when another has failed or returned. Each transport carries that news in
// its own way, and all draw their conclusions here.

namespace tpkit::detail {

/// The rank that failed, counted in the whole job, and why.
struct Failure {
  int rank;
  std::string reason;

  /// What the waits of the job's ranks throw from then on.
  PeerError error() const { return PeerError(concat("rank ", rank, " failed: ", reason)); }
};

[[noreturn]] inline void fail_returned(int gone, int waiting) {
  fail<PeerError>("rank ", gone, " returned while rank ", waiting, " was still waiting for it");
}

/// How many messages a rank has posted to one peer, and from that peer.
struct Posted {
  Index sends = 0;
  Index receives = 0;
};

/// What a rank has posted with each peer, by the peer's rank in the whole job.
using Tally = std::map<int, Posted>;

inline Posted posted_with(const Tally& tally, int peer) {
  const auto found = tally.find(peer);
  return found == tally.end() ? Posted{} : found->second;
}

/// Whether `peer`, which has posted `theirs` with this rank, has posted the other end of all its
/// messages in `own`.
inline bool has_matched(const Tally& own, int peer, Posted theirs) {
  const Posted mine = posted_with(own, peer);
  return mine.sends <= theirs.receives && mine.receives <= theirs.sends;
}

/// Throws if `peer` has returned too soon for `rank`. Between processes the news of a return can
/// overtake the last messages, so only the counts can tell. Threads need no counts, since they see
/// whether a message has both its ends.
inline void require_matched(int rank, const Tally& own, int peer, Posted theirs) {
  if (!has_matched(own, peer, theirs)) fail_returned(peer, rank);
}

}  // namespace tpkit::detail
