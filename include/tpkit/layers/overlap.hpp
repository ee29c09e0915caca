#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/layers/tokens.hpp"
#include "tpkit/ops/wire.hpp"

// The exchanges of tp and sp together with the work next to them. Given enough rows, they go in
// portions, so that some travel while others are worked on. Only a series' first portion checks
// that the ranks agree: a later check would queue behind the payload, and stall the work.

namespace tpkit::detail {

inline constexpr Index most_head_portions = 8;

/// How many times over a rank has the rows that make a portion worth while; zero on a tape, whose
/// backward would only be slower for them. The same on all ranks of a replica.
template <Communicator Comm>
Index portions_of_rows(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens) {
  const Index least = mesh.options().overlap_rows;
  if (least == 0 || recording_of(x)) return 0;
  return x.shape().spliced(-2, 2, {tokens.total}).count() / mesh.replica().size() / least;
}

/// A GPU runs a kernel in waves of a hundred tiles or more, and each portion ends in a wave that is
/// partly idle. Beyond the fewest portions that overlap, it gets only such as fill about four
/// waves.
template <Communicator Comm>
inline constexpr bool runs_in_waves = Comm::Device::memory == Memory::device;

/// The most groups that attention cuts a rank's heads into. `share` is its tp member's.
template <Communicator Comm>
Index portions_of_heads(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                        HeadShare share) {
  const Index rows = portions_of_rows(mesh, x, tokens);
  if (rows == 0) return 1;
  if (!runs_in_waves<Comm>) return most_head_portions;
  // A tile is 128 queries of a head, so by default this leaves each group 512 tiles.
  return std::clamp<Index>(rows * mesh.tp().size() * share.query.size() / 256, 2,
                           most_head_portions);
}

inline Agreement agreement_of_portion(bool first) {
  return first ? Agreement::checked : Agreement::assumed;
}

/// The layout of `whole` in which rank r holds the rows of rank r + `turn`.
inline Layout rows_of_later_rank(const Shape& whole, Ranges shares, int turn) {
  std::rotate(shares.begin(), shares.begin() + turn, shares.end());
  return Layout(whole).split(-2, shares);
}

/// `apply` of the rows of all tp members, which it treats one by one. In portions, it starts on
/// this rank's own rows.
template <Communicator Comm>
Tensors gather_and_apply(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                         bool may_cut, const std::function<Tensors(const Tensor&)>& apply) {
  const Comm& tp = mesh.tp();
  require_own_rows(x, tokens);
  const Wire wire(mesh.device(), mesh.options().fp8_wire && tp.size() > 1, x);
  const Tensor mine = wire.encode(x);
  if (tp.size() == 1 || !may_cut || portions_of_rows(mesh, x, tokens) == 0) {
    return apply(wire.decode(gather_over_tp(mesh, mine, tokens)));
  }

  const Shape whole = mine.shape().with(-2, total_length(tokens.gathered));
  std::deque<Pending<Comm>> arriving;
  for (int turn = 1; turn < tp.size(); ++turn) {
    const std::array move{Move{mine, rows_of_later_rank(whole, tokens.tp, 0),
                               rows_of_later_rank(whole, tokens.tp, turn)}};
    arriving.emplace_back(tp, move, Reduction::sum, "all_gather in portions",
                          agreement_of_portion(turn == 1));
  }
  std::vector<Tensors> results(to_size(tp.size()));
  for (int turn = 0; turn < tp.size(); ++turn) {
    at(results, (tp.rank() + turn) % tp.size()) =
        apply(wire.decode(turn == 0 ? mine : at(arriving, turn - 1).wait()[0]));
  }
  Tensors joined;
  for (std::size_t part = 0; part < results[0].size(); ++part) {
    Tensors portions;
    for (Tensors& result : results) portions.push_back(std::exchange(result[part], {}));
    joined.push_back(concatenate(mesh.device(), portions, -2));
  }
  return joined;
}

/// This rank's rows of the sum over tp of `apply(x)`, which treats rows one by one. In portions, it
/// leaves this rank's own rows for last. Either way the terms are added in the order of the ranks.
template <Communicator Comm>
Tensor apply_and_sum(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                     bool may_cut, const std::function<Tensor(const Tensor&)>& apply) {
  const Comm& tp = mesh.tp();
  require_gathered_rows(x, tokens);
  const Index rows_to_cut = portions_of_rows(mesh, x, tokens);
  const Index cuts =
      rows_to_cut >= (runs_in_waves<Comm> ? 32 : 2) ? 2 : std::min<Index>(rows_to_cut, 1);
  if (tp.size() == 1 || !may_cut || cuts == 0) return sum_over_tp(mesh, apply(x), tokens);

  std::vector<Ranges> portions(to_size(cuts));  // Each has some rows of every member.
  for (const Range share : tokens.tp) {
    const Ranges parts = balanced_ranges(share.size(), cuts, EmptyShares::allow);
    for (Index cut = 0; cut < cuts; ++cut)
      at(portions, cut).push_back(at(parts, cut).shifted(share.start));
  }
  std::deque<Pending<Comm>> arriving;
  for (int turn = 1; turn < tp.size(); ++turn) {
    for (const Ranges& portion : portions) {
      const Tensor term = apply(x.slice(-2, at(portion, (tp.rank() + turn) % tp.size())));
      const Shape whole = term.shape().with(-2, x.size(-2));
      const std::array move{Move{term, rows_of_later_rank(whole, portion, turn),
                                 rows_of_later_rank(whole, portion, 0)}};
      arriving.emplace_back(tp, move, Reduction::sum, "reduce_scatter in portions",
                            agreement_of_portion(arriving.empty()));
    }
  }

  const Range own = at(tokens.tp, tp.rank());
  const Tensor own_term = apply(x.slice(-2, own));
  Tensor total =
      tp.rank() == 0 ? own_term : mesh.device().empty(own_term.shape(), own_term.dtype());
  std::vector<Transfer> sums;
  for (const Ranges& portion : portions) {
    const Range rows = at(portion, tp.rank()).shifted(-own.start);
    sums.push_back({total.slice(-2, rows), Tensors(to_size(tp.size()), own_term.slice(-2, rows))});
  }
  for (Index i = 0; i < std::ssize(arriving); ++i) {
    const Index sender = (tp.rank() + tp.size() - 1 - i / cuts) % tp.size();
    at(at(sums, i % cuts).from, sender) = at(arriving, i).wait()[0];
  }
  mesh.device().transfer(sums, Reduction::sum);
  return total;
}

using Qkv = std::array<Tensor, 3>;

/// Ulysses: trades this rank's tokens for its share of `heads`, applies `attend(qkv, heads)` and
/// trades back, a portion of the heads at a time.
template <Communicator Comm>
Tensor attend_over_sp(const Mesh<Comm>& mesh, Qkv qkv, const TokenShare& tokens,
                      const std::vector<HeadShare>& heads, Index most_portions,
                      const std::function<Tensor(const Qkv&, HeadShare)>& attend) {
  const Wire wire(mesh.device(), mesh.options().fp8_wire, qkv[0]);
  const SequenceParallelContext all(mesh.sp(), tokens.sp, heads, wire.width(qkv[0].size(-1)));
  Index count = 1;
  for (const HeadShare share : heads)
    count = std::max(count, std::min(share.kv().size(), most_portions));

  for (Tensor& x : qkv) x = wire.encode(x);
  // One portion is asked for at a time: of many in flight, MPI may finish none until late.
  SequenceParallelContext<Comm> next = all.portion(0, count);
  std::optional<Pending<Comm>> arriving = next.start_seq_to_heads(qkv[0], qkv[1], qkv[2]);
  std::deque<Pending<Comm>> returning;
  for (Index i = 0; arriving; ++i) {
    const Tensors got = arriving->wait();
    arriving.reset();
    const SequenceParallelContext<Comm> portion = next;
    if (i + 1 < count) {
      next = all.portion(i + 1, count);
      arriving = next.start_seq_to_heads(qkv[0], qkv[1], qkv[2], Agreement::assumed);
    } else {
      qkv = {};
    }
    const Tensor out = attend({wire.decode(got[0]), wire.decode(got[1]), wire.decode(got[2])},
                              portion.local_heads());
    returning.push_back(
        portion.start_heads_to_seq(wire.encode(out), agreement_of_portion(count == 1)));
  }
  if (count == 1) return wire.decode(returning[0].wait()[0]);

  // A portion comes back with its heads of each member in turn.
  Tensors in_order(to_size(count) * heads.size());
  for (Index i = 0; i < count; ++i) {
    const Tensor back = at(returning, i).wait()[0];
    Range place;
    for (Index member = 0; member < std::ssize(heads); ++member) {
      place = Range{0, at(heads, member).portion(i, count).query.size()}.shifted(place.stop);
      at(in_order, member * count + i) = back.slice(-2, place);
    }
  }
  return wire.decode(concatenate(mesh.device(), in_order, -2));
}

}  // namespace tpkit::detail
