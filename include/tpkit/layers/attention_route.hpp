#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/layers/overlap.hpp"

// How attention cuts its heads into portions, so that one can travel while others are worked on.

namespace tpkit::detail {

inline constexpr Index most_head_portions = 9;

/// The most portions that attention cuts a rank's heads into. `share` is its tp member's.
template <Communicator Comm>
Index portions_of_heads(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                        HeadShare share) {
  const Index rows = portions_of_rows(mesh, x, tokens);
  if (rows == 0) return 1;
  if (!runs_in_waves<Comm>) return most_head_portions;
  // A tile is 128 queries of a head, so by default this leaves each portion 512 tiles.
  return std::clamp<Index>(rows * mesh.tp().size() * share.query.size() / 256, 2,
                           most_head_portions);
}

/// One portion of the heads: a run, perhaps empty, of each sp member's.
using HeadPortion = std::vector<HeadShare>;

/// Cuts `share` between KV heads into `count` runs. Nothing covers the start of the first portion
/// or the end of the last, so if `tapered` those have one KV head, and their neighbours half as
/// many more as the rest.
inline std::vector<HeadShare> runs_of_heads(HeadShare share, Index count, bool tapered) {
  std::vector<HeadShare> runs;
  const Range kv = share.kv();
  if (!tapered || count < 4 || kv.size() <= count) {
    for (Index i = 0; i < count; ++i) runs.push_back(share.portion(i, count));
    return runs;
  }
  std::vector<double> weights;
  for (Index i = 0; i < count; ++i)
    weights.push_back(static_cast<double>(std::min<Index>({i, count - 1 - i, 2})));
  Range run{kv.start, kv.start};
  for (const Range more : weighted_ranges(kv.size() - count, weights)) {
    run = Range{0, 1 + more.size()}.shifted(run.stop);
    runs.push_back({intersect(run.scaled(share.heads_per_kv), share.query), share.heads_per_kv});
  }
  return runs;
}

/// Cuts the `heads` of each sp member alike, into at most `most` portions.
inline std::vector<HeadPortion> head_portions(const std::vector<HeadShare>& heads, Index most,
                                              bool tapered) {
  Index count = 1;
  for (const HeadShare share : heads) count = std::max(count, std::min(share.kv().size(), most));
  std::vector<HeadPortion> portions(to_size(count));
  for (const HeadShare share : heads) {
    const std::vector<HeadShare> runs = runs_of_heads(share, count, tapered);
    for (Index i = 0; i < count; ++i) at(portions, i).push_back(at(runs, i));
  }
  return portions;
}

}  // namespace tpkit::detail
