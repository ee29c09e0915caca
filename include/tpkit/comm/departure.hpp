#pragma once

#include <map>
#include <string>

#include "tpkit/core/error.hpp"

// The errors that a rank raises when another has failed or returned. Each transport detects that in
// its own way, and all share the logic here.

namespace tpkit::detail {

/// The rank that failed, counted in the whole job, and why.
struct Failure {
  int rank;
  std::string reason;

  /// The error that every rank's waits throw after this failure.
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

/// Whether every send and receive that `own` counts for `peer` has its counterpart in `theirs`, the
/// messages that `peer` has posted with this rank.
inline bool has_matched(const Tally& own, int peer, Posted theirs) {
  const Posted mine = posted_with(own, peer);
  return mine.sends <= theirs.receives && mine.receives <= theirs.sends;
}

/// Throws if `peer` returned without matching all messages of `rank`. Between processes the notice
/// of a return can overtake the last messages, so only the counts can tell. Threads need no counts,
/// since they see whether both ends of a message are posted.
inline void require_matched(int rank, const Tally& own, int peer, Posted theirs) {
  if (!has_matched(own, peer, theirs)) fail_returned(peer, rank);
}

}  // namespace tpkit::detail
