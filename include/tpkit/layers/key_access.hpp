#pragma once

#include <array>
#include <span>
#include <vector>

#include "tpkit/layers/attention_route.hpp"
#include "tpkit/layers/head_exchange.hpp"
#include "tpkit/layers/kv_cache.hpp"
#include "tpkit/ops/ring_attention.hpp"

// Implements each `KeyAccess`. Inputs hold this ring member's tokens; all members must call.

namespace tpkit::detail {

using Qkv = std::array<Tensor, 3>;

/// Each of `parts`, [batch, tokens, heads, head_dim], with the tokens of all the ring's members.
template <Communicator Comm>
Tensors gather_over_ring(const Mesh<Comm>& mesh, std::span<const Tensor> parts,
                         const TokenShare& tokens, std::string_view name) {
  std::vector<Move> moves;
  for (const Tensor& x : parts) {
    const Layout whole(x.shape().with(1, tokens.total));
    moves.push_back({x, Layout(whole).split(1, tokens.ring), whole});
  }
  return Pending(mesh.ring(), moves, Reduction::sum, name).wait();
}

/// The ring's members divide a cache's pages, unless they divide its heads for a fixed order.
template <Communicator Comm>
PageHolders page_holders(const Mesh<Comm>& mesh) {
  if (mesh.fixed_order() || mesh.ring().size() == 1) return {};
  return {mesh.plan().weights("ring"), mesh.ring().rank()};
}

/// Appends the step's keys to the cache, and attends to it. This rank has all the step's and the
/// cache's tokens.
template <Device D>
Tensor attend_with_own_cache(const D& device, const Qkv& qkv, const AttentionOptions& options,
                             KvCache& cache) {
  const DType dtype = qkv[0].dtype();
  return finish_attention(
      device,
      cache.attend(device, {}, qkv[0], qkv[1], qkv[2], options, unfinished_type(options, dtype)),
      options, dtype);
}

/// The cache's pages stay where they are. Each member gathers the step's tokens, keeps the keys
/// that belong on its pages, and attends to those pages from all the queries.
template <Communicator Comm>
Tensor attend_with_cache(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                         const AttentionOptions& options, KvCache& cache) {
  const auto& device = mesh.device();
  if (mesh.ring().size() == 1) return attend_with_own_cache(device, qkv, options, cache);
  const Tensors all = gather_over_ring(mesh, qkv, tokens, "gather_step");
  const PartialAttention own =
      cache.attend(device, page_holders(mesh), all[0], all[1], all[2], options, DType::f32);
  return finish_attention(device, merge_over_ranks(mesh.ring(), own, tokens.ring), options,
                          qkv[0].dtype());
}

/// Each member gathers all the keys, and attends from its own queries. Merging the results of
/// several blocks of keys would round in a way that depends on the mesh.
template <Communicator Comm>
Tensor attend_to_gathered_keys(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                               AttentionOptions options) {
  const Tensors kv = gather_over_ring(mesh, std::span(qkv).subspan(1), tokens, "gather_keys");

  const Ranges& own = at(tokens.ring, mesh.ring().rank());
  Tensors results;
  for_each_range(own.empty() ? Ranges(1) : own, [&](Range positions, Range rows) {
    options.mask.query_offset = positions.start;
    results.push_back(attention(mesh.device(), qkv[0].slice(1, rows), kv[0], kv[1], options));
  });
  return results.size() == 1 ? results[0] : concatenate(mesh.device(), results, 1);
}

/// The members reshard from tokens to `heads`, as sp does. With a `cache`, each keeps all the keys
/// of its own heads, since gathering a cache at every step would cost too much.
template <Communicator Comm>
Tensor attend_by_heads(const Mesh<Comm>& mesh, const Qkv& qkv, const TokenShare& tokens,
                       HeadShare heads, const AttentionOptions& options, KvCache* cache) {
  return mix_by_heads(
      mesh, "ring", tokens.ring, {heads, {qkv[0]}, {qkv[1], qkv[2]}}, [&](const HeadTensors& in) {
        const Qkv own{in.by_query[0], in.by_key[0], in.by_key[1]};
        return cache ? attend_with_own_cache(mesh.device(), own, options.with(in.heads), *cache)
                     : attention(mesh.device(), own[0], own[1], own[2], options.with(in.heads));
      });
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
      return finish_attention(mesh.device(), result, options, q.dtype());
    }
    case KeyAccess::gathered: return attend_to_gathered_keys(mesh, qkv, tokens, options);
    case KeyAccess::cached: return attend_with_cache(mesh, qkv, tokens, options, *cache);
    case KeyAccess::cached_by_heads:
    case KeyAccess::by_heads: return attend_by_heads(mesh, qkv, tokens, heads, options, cache);
    case KeyAccess::local: break;
  }
  return attention(mesh.device(), q, k, v, options);
}

}  // namespace tpkit::detail
