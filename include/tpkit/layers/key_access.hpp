#pragma once

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/kv_cache.hpp"
#include "tpkit/ops/ring_attention.hpp"

// A step of attention over a KV cache, whose keys a ring's members share.

namespace tpkit::detail {

/// For each ring member, the places in `step` of the keys that it keeps. That depends only on a
/// key's position, so the members' loads are even whatever the sizes of the steps.
///
/// Positions are dealt in rounds, each cut by `weights`. A round is up to an eighth of what came
/// before it, so a member's ranges number O(log length); and up to a quarter of the window, so that
/// every window spans several.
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

/// Attends to the cache and to the step's own keys, which join the cache. This rank has all the
/// tokens of both, and `options` has no offsets.
template <Device D>
Tensor attend_with_own_cache(const D& device, const Qkv& qkv, AttentionOptions options,
                             KvCache& cache) {
  const auto& [q, k, v] = qkv;
  options.mask.query_offset = cache.length();
  cache.append(device, k, v, {{0, k.size(1)}}, k.size(1), options.mask.window);
  options.mask.key_offset = cache.length() - cache.keys().size(1);
  return attention(device, q, cache.keys(), cache.values(), options);
}

/// Attends to the cache and to the step's own keys, where `qkv` holds this ring member's tokens of
/// the step. All members must call it.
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
  if (past == 0) {  // A first step is spread evenly as it is.
    const Tensor out = ring_attention(ring, q, k, v, tokens.ring, tokens.ring, options).out;
    cache.append(device, k, v, own, tokens.total, mask.window);
    return cast(device, out, q.dtype());
  }

  // The step's keys are used where they were made: there they lie in at most two ranges.
  for (Range& range : own) range = range.shifted(past);
  const PartialAttention result = attend_where_keys_are(
      ring, q, tokens.ring, {{cache.keys(), cache.values(), cache.positions()}, {k, v, own}},
      options);
  append_over_ring(mesh, k, v, tokens, mask.window, cache);
  return cast(device, result.out, q.dtype());
}

}  // namespace tpkit::detail
