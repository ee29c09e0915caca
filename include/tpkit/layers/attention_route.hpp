#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/layers/overlap.hpp"

// How attention will communicate, decided before any tensor moves. The layers follow the route, and
// the planner counts its messages.

namespace tpkit {

/// How a rank's queries reach the keys.
enum class KeyAccess : std::uint8_t {
  local,            ///< The rank has all the keys of its heads.
  ring,             ///< Blocks of keys pass round the ring, and their results are merged.
  gathered,         ///< Every ring member gathers all the keys, so no results are merged.
  cached,           ///< The keys are in a cache, whose pages the ring's members divide.
  cached_by_heads,  ///< The cache is sharded by heads instead, so no results are merged.
  by_heads,  ///< The ring's members divide the heads, as sp's do, so no gradients are merged.
};

/// A portion, or chunk, of the heads: one range, perhaps empty, of each sp member's heads.
using HeadPortion = std::vector<HeadShare>;

/// How one pass of attention communicates over the mesh. The same on all ranks with the same tp
/// coordinate.
struct AttentionRoute {
  HeadShare heads{};  ///< The heads of the tp member, which q, k and v have on the way in.
  /// The heads in chunks, so that one chunk's transfer overlaps with its neighbours' compute.
  std::vector<HeadPortion> portions{};
  KeyAccess keys = KeyAccess::local;  ///< How each portion's queries reach the keys.
  Index ring_portions = 1;  ///< The most chunks that a range of heads goes round the ring in.
  /// Whether to attend from a chunk of queries at a time, overlapping with tp's reduce-scatter of
  /// the output projection. Only where tp alone communicates.
  bool by_queries = false;
};

/// What decides a route, besides the plan.
struct AttentionPass {
  HeadShare heads{};         ///< The heads of the tp member, as from `Plan::tp_heads`.
  Index rows = 0;            ///< The batch size times the tokens of the whole sequence.
  bool cached = false;       ///< Whether the tokens follow those in a `KvCache`.
  bool fixed_order = false;  ///< As `Mesh::fixed_order`.
  Index overlap_rows = MeshOptions{}.overlap_rows;  ///< As in `MeshOptions`.
  bool on_gpu = false;  ///< A GPU gets fewer and larger portions, which fill it.
};

namespace detail {

inline constexpr Index most_head_portions = 9;

/// Cuts `share` into `count` ranges of whole KV heads. The first and last transfers overlap no
/// compute, so if `tapered` those ranges get one KV head. Every range gets one, and the remaining
/// heads are shared in the ratio 0 : 1 : 2 : ... : 2 : 1 : 0.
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

/// Cuts the `heads` of every sp member into the same number of chunks, at most `most`.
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

/// The route on which one rank has each head's whole sequence, and each of the query `heads` has a
/// KV head of its own. No gradient of a key is then a sum over ranks.
inline AttentionRoute exact_training_route(const Plan& plan, Range heads) {
  return {.heads = {heads},
          .portions = {plan.sp_heads({heads})},
          .keys = plan.mesh().size("ring") == 1 ? KeyAccess::local : KeyAccess::by_heads};
}

}  // namespace detail

/// Chooses the route of a `pass` on the ranks of `plan`. A pure function.
inline AttentionRoute attention_route(const Plan& plan, const AttentionPass& pass) {
  const int tp = plan.mesh().size("tp");
  const int sp = plan.mesh().size("sp");
  const int ring = plan.mesh().size("ring");
  const bool merges = ring == 1 || !pass.fixed_order;
  const KeyAccess keys = pass.cached ? (merges ? KeyAccess::cached : KeyAccess::cached_by_heads)
                         : ring == 1 ? KeyAccess::local
                                     : (merges ? KeyAccess::ring : KeyAccess::gathered);

  const Index rows =
      pass.cached ? 0
                  : detail::portions_of_rows(pass.rows, Index{tp} * sp * ring, pass.overlap_rows);
  // A GPU's tile is 128 queries of a head, so by default this leaves each portion 512 tiles.
  const Index filling =
      std::clamp<Index>(rows * tp * pass.heads.query.size() / 256, 2, detail::most_head_portions);
  const Index most = rows == 0 ? 1 : pass.on_gpu ? filling : detail::most_head_portions;
  const bool travels = sp > 1 || keys == KeyAccess::ring;
  return {.heads = pass.heads,
          .portions =
              detail::head_portions(plan.sp_heads(pass.heads), travels ? most : 1, !pass.on_gpu),
          .keys = keys,
          .ring_portions = keys == KeyAccess::ring ? most : 1,
          .by_queries = tp > 1 && sp * ring == 1 && rows > 0 && !pass.on_gpu && !pass.fixed_order};
}

/// The route on `mesh` for `rows` tokens: the batch size times the whole sequence's length. `heads`
/// are this rank's along tp. Does not communicate.
template <Communicator Comm>
AttentionRoute attention_route(const Mesh<Comm>& mesh, HeadShare heads, Index rows,
                               bool cached = false) {
  return attention_route(mesh.plan(), {heads, rows, cached, mesh.fixed_order(),
                                       mesh.options().overlap_rows, detail::runs_in_waves<Comm>});
}

}  // namespace tpkit
