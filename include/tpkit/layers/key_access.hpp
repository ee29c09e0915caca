#pragma once

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "tpkit/layers/attention_route.hpp"
#include "tpkit/layers/kv_cache.hpp"
#include "tpkit/ops/ring_attention.hpp"

// Implements each `KeyAccess`. Inputs hold this ring member's tokens; all members must call.

namespace tpkit::detail {

using Qkv = std::array<Tensor, 3>;

/// For each ring member, the keys of `step` that it caches, counted from the step's start. The
/// owner depends only on a key's position, so the members' loads are even for any step sizes.
///
/// Positions are assigned in rounds, each split by `weights`. A round's length is at most an eighth
/// of its starting position, so a member has O(log length) ranges. It is also at most a quarter of
/// the window, so every window spans several rounds.
inline std::vector<Ranges> key_keepers(Range step, Index window, std::span<const double> weights) {
  const std::size_t shortest = 2 * std::bit_ceil(weights.size());
  std::vector<Ranges> kept(weights.size());
  for (Index position = step.start; position < step.stop;) {
    const Index longest = window > 0 ? std::min(position / 8, window / 4) : position / 8;
    const auto length = static_cast<Index>(std::max(std::bit_floor(to_size(longest)), shortest));
    const Index start = position - position % length;
    const Ranges turns = weighted_ranges(length, weights);
    for (std::size_t member = 0; member < kept.size(); ++member) {
      append(kept[member], intersect(turns[member].shifted(start), step).shifted(-step.start));
    }
    position = start + length;
  }
  return kept;
}

/// Sends a step's keys and values to the ring members that keep them, into their caches.
template <Communicator Comm>
void append_over_ring(const Mesh<Comm>& mesh, const Tensor& k, const Tensor& v,
                      const TokenShare& tokens, Index window, KvCache& cache) {
  const std::vector<Ranges> keepers = key_keepers(Range{0, tokens.total}.shifted(cache.length()),
                                                  window, mesh.plan().weights("ring"));
  const Shape whole = k.shape().with(1, tokens.total);
  const Layout from = Layout(whole).split(1, tokens.ring);
  const Layout to = Layout(whole).split(1, keepers);
  const std::array moves{Move{k, from, to}, Move{v, from, to}};
  const Tensors kept = Pending(mesh.ring(), moves, Reduction::sum, "cache_keys").wait();
  cache.append(mesh.device(), kept[0], kept[1], at(keepers, mesh.ring().rank()), tokens.total,
               window);
}

/// Appends the step's keys to the cache, and attends to the cache. This rank has all the step's and
/// the cache's tokens, and `options` has no offsets.
template <Device D>
Tensor attend_with_own_cache(const D& device, const Qkv& qkv, AttentionOptions options,
                             KvCache& cache) {
  const auto& [q, k, v] = qkv;
  options.mask.query_offset = cache.length();
  cache.append(device, k, v, {{0, k.size(1)}}, k.size(1), options.mask.window);
  options.mask.key_offset = cache.length() - cache.keys().size(1);
  return attention(device, q, cache.keys(), cache.values(), options);
}

/// Attends to the step's own keys and to the cache, which the ring's members share by position.
template <Communicator Comm>
Tensor attend_with_cache(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                         AttentionOptions options, KvCache& cache) {
  const auto& device = mesh.device();
  const Comm& ring = mesh.ring();
  if (ring.size() == 1) return attend_with_own_cache(device, qkv, options, cache);

  const auto& [q, k, v] = qkv;
  AttentionMask& mask = options.mask;
  const Index past = mask.query_offset = cache.length();
  Ranges own = at(tokens.ring, ring.rank());
  if (past == 0) {  // The prefill's keys are already spread evenly, so they stay put.
    const Tensor out = ring_attention(ring, q, k, v, tokens.ring, tokens.ring, options).out;
    cache.append(device, k, v, own, tokens.total, mask.window);
    return cast(device, out, q.dtype());
  }

  // Attend to the step's keys before moving them: here they form at most two ranges.
  for (Range& range : own) range = range.shifted(past);
  const PartialAttention result = attend_where_keys_are(
      ring, q, tokens.ring, {{cache.keys(), cache.values(), cache.positions()}, {k, v, own}},
      options);
  append_over_ring(mesh, k, v, tokens, mask.window, cache);
  return cast(device, result.out, q.dtype());
}

/// Each member gathers all the keys, and attends from its own queries. Merging the results of
/// several blocks of keys would round in a way that depends on the mesh.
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

/// Gathering a cache at every step would cost too much, so the members reshard from tokens to
/// `heads`, as sp does, and each caches all the keys of its own heads.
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

/// Attends with the `heads` that `qkv` has, and reaches the keys as the `route` says.
template <Communicator Comm>
Tensor attend_to_keys(const Mesh<Comm>& mesh, const AttentionRoute& route, const Qkv& qkv,
                      HeadShare heads, const TokenShare& tokens, AttentionOptions options,
                      KvCache* cache) {
  const auto& [q, k, v] = qkv;
  options.heads = heads;
  switch (route.keys) {
    case KeyAccess::ring: {
      const PartialAttention result = ring_attention(mesh.ring(), q, k, v, tokens.ring, tokens.ring,
                                                     options, route.ring_portions);
      return cast(mesh.device(), result.out, q.dtype());
    }
    case KeyAccess::gathered: return attend_to_gathered_keys(mesh, qkv, tokens, options);
    case KeyAccess::cached: return attend_with_cache(mesh, qkv, tokens, options, *cache);
    case KeyAccess::cached_by_heads:
      return attend_with_cache_by_heads(mesh, qkv, tokens, heads, options, *cache);
    case KeyAccess::local: break;
  }
  return attention(mesh.device(), q, k, v, options);
}

}  // namespace tpkit::detail
