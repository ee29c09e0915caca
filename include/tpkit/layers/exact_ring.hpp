#pragma once

#include <array>
#include <vector>

#include "tpkit/layers/cached_attention.hpp"

// Attention along the ring of an exact mesh. Merging the results of several blocks of keys would
// round in a way that depends on the mesh, so here a query meets all its keys in one call. Both
// functions take this ring member's tokens of `qkv`, and all members must call them.

namespace tpkit::detail {

/// Each member gathers all the keys, and attends from its own queries.
template <Communicator Comm>
Tensor attend_to_gathered_keys(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                               AttentionOptions options) {
  const Layout whole(qkv[1].shape().with(1, tokens.total));
  const Layout held = Layout(whole).split(1, tokens.ring);
  const std::array moves{Move{qkv[1], held, whole}, Move{qkv[2], held, whole}};
  const Tensors kv = Pending(mesh.ring(), moves, Reduction::sum, "gather_keys").wait();

  const Ranges& own = at(tokens.ring, mesh.ring().rank());
  Tensors results;
  for_each_range(own.empty() ? Ranges(1) : own, [&](Range positions, Range rows) {
    options.mask.query_offset = positions.start;
    results.push_back(attention(mesh.device(), qkv[0].slice(1, rows), kv[0], kv[1], options));
  });
  return results.size() == 1 ? results[0] : concatenate(mesh.device(), results, 1);
}

/// Gathering a cache at every step would cost too much, so the members trade tokens for `heads`, as
/// sp does, and each keeps all the keys of its own.
template <Communicator Comm>
Tensor attend_with_cache_by_heads(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                                  HeadShare heads, AttentionOptions options, KvCache& cache) {
  const std::vector<HeadShare> shares = split_heads(heads, mesh.plan().weights("ring"));
  Ranges queries;
  Ranges keys;
  for (const HeadShare share : shares) {
    queries.push_back(share.query.shifted(-heads.query.start));
    keys.push_back(share.kv().shifted(-heads.kv().start));
  }
  const auto to_heads = [&](const Tensor& x, const Ranges& cut) {
    const Shape whole = x.shape().with(1, tokens.total);
    return Move{x, Layout(whole).split(1, tokens.ring), Layout(whole).split(2, cut)};
  };
  const std::array moves{to_heads(qkv[0], queries), to_heads(qkv[1], keys), to_heads(qkv[2], keys)};
  const Tensors own = Pending(mesh.ring(), moves, Reduction::sum, "ring_to_heads").wait();

  options.heads = at(shares, mesh.ring().rank());
  const Tensor out = attend_with_own_cache(mesh.device(), {own[0], own[1], own[2]}, options, cache);
  return redistribute(mesh.ring(), {out, moves[0].to, moves[0].from}, Reduction::sum,
                      "heads_to_ring");
}

}  // namespace tpkit::detail
