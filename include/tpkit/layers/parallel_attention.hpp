#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/portion_projections.hpp"
#include "tpkit/ops/ring_attention.hpp"

// The exchanges of sp and of the ring together with the work next to them. While one portion of the
// heads travels, its neighbours are projected, attended to and projected back.

namespace tpkit::detail {

/// Ulysses: for each of `portions`, trades this rank's tokens for its heads, applies
/// `attend(qkv, heads)` and trades back.
template <Communicator Comm>
void attend_over_sp(const Mesh<Comm>& mesh, QkvSource<Comm>& source, OutputSink<Comm>& sink,
                    const TokenShare& tokens, const std::vector<HeadPortion>& portions,
                    const std::function<Tensor(const Qkv&, HeadShare)>& attend) {
  const Comm& sp = mesh.sp();
  const auto& wire = source.wire();
  const Index count = std::ssize(portions);
  const auto to_heads = [&](const Tensor& x, Index all_heads, const Ranges& places) {
    const Shape whole = x.shape().spliced(-3, 2, {tokens.sp.back().stop, all_heads});
    return Move{x, Layout(whole).split(-3, tokens.sp), Layout(whole).split(-2, places)};
  };

  std::deque<Transit<Comm>> arriving;
  std::deque<Transit<Comm>> returning;
  const auto start = [&](Index index, Range parts, bool opens) {
    std::vector<Move> moves;
    for (const auto& [x, places] : source.take(parts, at(portions, index), index + 1 == count))
      moves.push_back(to_heads(x, x.size(-2), places));
    arriving.emplace_back(sp, moves, "seq_to_heads", opens, count == 1);
  };
  const Ranges steps = source.steps();
  const auto receive = [&] {
    Qkv qkv;
    for (const Range parts : steps) {
      std::ranges::move(arriving.front().wait(), qkv.begin() + parts.start);
      arriving.pop_front();
    }
    return qkv;
  };
  const auto attend_and_return = [&](Index index, Qkv qkv) {
    const HeadPortion& shares = at(portions, index);
    for (Tensor& x : qkv) x = wire.decode(x);
    Ranges places;
    for (const HeadShare share : shares) places.push_back(share.query);
    Move move = to_heads(wire.encode(attend(qkv, at(shares, sp.rank()))), total_length(places),
                         end_to_end(places));
    std::swap(move.from, move.to);
    returning.emplace_back(sp, std::vector{move}, "heads_to_seq", count == 1, index + 1 == count);
  };

  for (Index i = 0; i < count + 3; ++i) {
    const bool attends = 1 <= i && i <= count;
    // With no projection to do meanwhile, one portion is asked for at a time: of several in flight,
    // MPI may finish none until late.
    std::optional<Qkv> qkv;
    if (attends && steps.size() == 1) qkv = receive();
    if (i < count) {
      for (const Range parts : steps) start(i, parts, i == 0 && parts == steps[0]);
    }
    // A result queues behind the next portion's inputs, so it is not waited for until a step later.
    if (i >= 3) {
      sink.add(wire.decode(returning.front().wait()[0]), at(portions, i - 3));
      returning.pop_front();
    }
    if (attends) attend_and_return(i - 1, qkv ? *std::move(qkv) : receive());
  }
}

/// Ring attention, without sp, for each of `portions`.
template <Communicator Comm>
void attend_over_ring(const Mesh<Comm>& mesh, QkvSource<Comm>& source, OutputSink<Comm>& sink,
                      const TokenShare& tokens, const std::vector<HeadPortion>& portions,
                      const AttentionOptions& options) {
  const Index count = std::ssize(portions);
  DType dtype{};
  const auto take = [&](Range parts, Index index) {
    Tensors taken;
    for (const auto& [x, places] : source.take(parts, at(portions, index), index + 1 == count))
      taken.push_back(x.slice(-2, places[0]));
    dtype = taken[0].dtype();
    return taken;
  };
  attend_round(mesh.ring(), at(tokens.ring, mesh.ring().rank()), tokens.ring, count,
               {[&](Index index) { return take(kv_parts, index); },
                [&](Index index) {
                  return std::pair(
                      take(q_part, index)[0],
                      AttentionOptions{options.mask, options.scale, at(portions, index)[0]});
                },
                [&](Index index, const PartialAttention& result) {
                  sink.add(cast(mesh.device(), result.out, dtype), at(portions, index));
                }});
}

}  // namespace tpkit::detail
