#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/key_access.hpp"
#include "tpkit/layers/transit.hpp"
#include "tpkit/ops/wire.hpp"

// Attention along a route, pipelined over portions (chunks) of the heads. One chunk's transfer
// overlaps with projecting, attending and consuming its neighbours.

namespace tpkit {
namespace detail {

/// Ranges of the same sizes as `ranges`, laid end to end from 0.
inline Ranges end_to_end(Ranges ranges) {
  Index start = 0;
  for (Range& range : ranges) start = (range = Range{0, range.size()}.shifted(start)).stop;
  return ranges;
}

/// Index ranges in a `Qkv`.
inline constexpr Range q_part{0, 1};
inline constexpr Range kv_parts{1, 3};

/// Where each sp member's heads of a `portion` lie among the route's: in q if `part` is 0, and else
/// in k or v.
inline Ranges places_of(const AttentionRoute& route, Index portion, Index part = 0) {
  Ranges places;
  for (const HeadShare share : at(route.portions, portion)) {
    places.push_back(share.query.empty() ? Range{}
                     : part == 0         ? share.query.shifted(-route.heads.query.start)
                                         : share.kv().shifted(-route.heads.kv().start));
  }
  return places;
}

/// [batch, tokens, heads, head_dim], and where each sp member's heads are in it.
struct PlacedHeads {
  Tensor x;
  Ranges places;
};

/// Gives q, k and v, a portion of the heads at a time.
template <Device D>
struct HeadSource {
  Wire<D> wire;  ///< The transfer format that `take` encodes its tensors in.
  Ranges steps;  ///< The parts of a `Qkv` that are computed together, in the order to `take` them.
  std::function<std::vector<PlacedHeads>(Range parts, Index portion)> take;
};

/// Takes a portion's result, [batch, tokens, heads, head_dim] with its heads laid end to end.
using HeadSink = std::function<void(Index portion, const Tensor& result)>;

template <Communicator Comm>
Wire<typename Comm::Device> wire_of_sp(const Mesh<Comm>& mesh, const Tensor& example) {
  return {mesh.device(), mesh.options().fp8_wire && mesh.sp().size() > 1, example};
}

/// A source that slices each chunk out of `whole`, and releases `whole` after the last chunk.
template <Communicator Comm>
HeadSource<typename Comm::Device> whole_heads(const Mesh<Comm>& mesh, const AttentionRoute& route,
                                              Qkv whole) {
  const auto wire = wire_of_sp(mesh, whole[0]);
  for (Tensor& x : whole) x = wire.encode(x);
  auto take = [&mesh, &route, whole = std::move(whole)](Range parts, Index portion) mutable {
    std::vector<PlacedHeads> taken;
    for (Index part = parts.start; part < parts.stop; ++part) {
      PlacedHeads heads{at(whole, part), places_of(route, portion, part)};
      if (portion + 1 == std::ssize(route.portions)) at(whole, part) = {};
      // The gradient of a whole tensor for each portion would be mostly zeros.
      if (recording_of(heads.x) && total_length(heads.places) < heads.x.size(-2))
        heads = {take_ranges(mesh.device(), heads.x, -2, heads.places), end_to_end(heads.places)};
      taken.push_back(std::move(heads));
    }
    return taken;
  };
  return {wire, {{0, 3}}, std::move(take)};
}

/// Calls `visit(heads, part)` for each sp member's part of a portion's `result`, unless it is
/// empty.
inline void for_each_run(const AttentionRoute& route, Index portion, const Tensor& result,
                         const std::function<void(Range, const Tensor&)>& visit) {
  const Ranges heads = places_of(route, portion);
  const Ranges places = end_to_end(heads);
  for (std::size_t member = 0; member < heads.size(); ++member) {
    if (!heads[member].empty()) visit(heads[member], result.slice(-2, places[member]));
  }
}

/// Ulysses: for each chunk, an all-to-all from tokens to heads, then `attend(qkv, heads)`, then an
/// all-to-all back.
template <Communicator Comm>
void attend_over_sp(const Comm& sp, const AttentionRoute& route,
                    const HeadSource<typename Comm::Device>& source, const HeadSink& sink,
                    const TokenShare& tokens,
                    const std::function<Tensor(const Qkv&, HeadShare)>& attend) {
  const Index count = std::ssize(route.portions);
  const auto to_heads = [&](const Tensor& x, Index all_heads, const Ranges& places) {
    const Shape whole = x.shape().spliced(-3, 2, {tokens.sp.back().stop, all_heads});
    return Move{x, Layout(whole).split(-3, tokens.sp), Layout(whole).split(-2, places)};
  };

  std::deque<Transit<Comm>> arriving;
  std::deque<Transit<Comm>> returning;
  const auto start = [&](Index portion, Range parts, bool opens) {
    std::vector<Move> moves;
    for (const auto& [x, places] : source.take(parts, portion))
      moves.push_back(to_heads(x, x.size(-2), places));
    arriving.emplace_back(sp, moves, "seq_to_heads", opens, count == 1);
  };
  const auto receive = [&] {
    Qkv qkv;
    for (const Range parts : source.steps) {
      std::ranges::move(arriving.front().wait(), qkv.begin() + parts.start);
      arriving.pop_front();
    }
    return qkv;
  };
  const auto attend_and_return = [&](Index portion, Qkv qkv) {
    for (Tensor& x : qkv) x = source.wire.decode(x);
    const Tensor result = attend(qkv, at(at(route.portions, portion), sp.rank()));
    const Ranges places = end_to_end(places_of(route, portion));
    Move move = to_heads(source.wire.encode(result), total_length(places), places);
    std::swap(move.from, move.to);
    returning.emplace_back(sp, std::vector{move}, "heads_to_seq", count == 1, portion + 1 == count);
  };

  for (Index i = 0; i < count + 3; ++i) {
    const bool attends = 1 <= i && i <= count;
    // With no projection to overlap, only one chunk is kept in flight: with several, MPI may finish
    // none until late.
    std::optional<Qkv> qkv;
    if (attends && source.steps.size() == 1) qkv = receive();
    if (i < count) {
      for (const Range parts : source.steps) start(i, parts, i == 0 && parts == source.steps[0]);
    }
    // A result queues behind the next portion's inputs, so it is not waited for until a step later.
    if (i >= 3) {
      sink(i - 3, source.wire.decode(returning.front().wait()[0]));
      returning.pop_front();
    }
    if (attends) attend_and_return(i - 1, qkv ? *std::move(qkv) : receive());
  }
}

/// Hands each portion of the heads from `source` through attention to `sink`.
template <Communicator Comm>
void attend_in_portions(const Mesh<Comm>& mesh, const AttentionRoute& route,
                        const HeadSource<typename Comm::Device>& source, const HeadSink& sink,
                        const TokenShare& tokens, const AttentionOptions& options, KvCache* cache) {
  if (mesh.sp().size() > 1) {
    return attend_over_sp(mesh.sp(), route, source, sink, tokens,
                          [&](const Qkv& qkv, HeadShare heads) {
                            return attend_to_keys(mesh, route, qkv, heads, tokens, options, cache);
                          });
  }
  DType dtype{};
  const auto take = [&](Range parts, Index portion) {
    Tensors taken;
    for (const auto& [x, places] : source.take(parts, portion))
      taken.push_back(x.slice(-2, places[0]));
    dtype = taken[0].dtype();
    return taken;
  };
  const auto options_of = [&](Index portion) {
    return options.with(at(route.portions, portion)[0]);
  };
  const RingWork work{
      [&](Index portion) { return take(kv_parts, portion); },
      [&](Index portion) { return std::pair(take(q_part, portion)[0], options_of(portion)); },
      [&](Index portion, const PartialAttention& result) {
        sink(portion, finish_attention(mesh.device(), result, options_of(portion), dtype));
      }};
  attend_round(mesh.ring(), at(tokens.ring, mesh.ring().rank()), tokens.ring,
               std::ssize(route.portions), work);
}

/// `attend_in_portions`, with the results joined in the order of the heads.
template <Communicator Comm>
Tensor attend_and_join(const Mesh<Comm>& mesh, const AttentionRoute& route,
                       const HeadSource<typename Comm::Device>& source, const TokenShare& tokens,
                       const AttentionOptions& options, KvCache* cache) {
  std::map<Index, Tensor> by_first_head;
  const auto keep = [&](Index portion, const Tensor& result) {
    if (route.portions.size() == 1) return void(by_first_head[0] = result);
    for_each_run(route, portion, result,
                 [&](Range heads, const Tensor& run) { by_first_head[heads.start] = run; });
  };
  attend_in_portions(mesh, route, source, keep, tokens, options, cache);
  Tensors runs;
  for (const auto& [head, run] : by_first_head) runs.push_back(run);
  return runs.size() == 1 ? runs[0] : concatenate(mesh.device(), runs, -2);
}

}  // namespace detail

/// Attention over a sequence that the mesh has cut along sp and ring. It knows no weights, so any
/// mixer or framework can put it between projections of its own. All ranks must call it.
///
/// q is [batch, gathered tokens, heads, head_dim] with the query heads of the `route`, and k and v
/// have their KV heads. The result is shaped like q, but as wide as v. The masks of `options` cover
/// the whole sequence, cached tokens included. Pass a `cache` exactly if the route was chosen for
/// one.
template <Communicator Comm>
Tensor parallel_attention(const Mesh<Comm>& mesh, const AttentionRoute& route, Tensor q, Tensor k,
                          Tensor v, const TokenShare& tokens, const AttentionOptions& options = {},
                          KvCache* cache = nullptr) {
  detail::require_dims(q, 4, "q", "[batch, tokens, heads, head_dim]");
  const Shape rows = q.shape().with(1, total_length(tokens.gathered));
  detail::require_shape(q, rows.with(2, route.heads.query.size()), "q");
  detail::require_shape(k, rows.with(2, route.heads.kv().size()), "k");
  detail::require_dims(v, 4, "v", "[batch, tokens, KV heads, value_dim]");
  detail::require_shape(v, k.shape().with(3, v.size(3)), "v");
  const bool cached = route.keys == KeyAccess::cached || route.keys == KeyAccess::cached_by_heads;
  detail::require(cached == (cache != nullptr), "the attention's route was chosen ",
                  cached ? "for a cache, but none was given" : "for no cache, but one was given");

  detail::Qkv qkv{std::move(q), std::move(k), std::move(v)};
  if (mesh.sp().size() == 1 && route.portions.size() == 1)
    return detail::attend_to_keys(mesh, route, qkv, route.heads, tokens, options, cache);
  return detail::attend_and_join(mesh, route, detail::whole_heads(mesh, route, std::move(qkv)),
                                 tokens, options, cache);
}

}  // namespace tpkit
