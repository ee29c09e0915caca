#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "tpkit/layers/tokens.hpp"
#include "tpkit/layers/transit.hpp"
#include "tpkit/ops/wire.hpp"

// tp's all-gather and reduce-scatter, fused with the linears next to them. Given enough tokens,
// they go in portions (chunks of tokens), so that transfers overlap with matmuls.

namespace tpkit::detail {

/// Tokens per rank over the whole batch, divided by `overlap_rows`; zero if overlap is off. The
/// same on all ranks of a replica.
constexpr Index portions_of_rows(Index rows, Index ranks, Index overlap_rows) {
  return overlap_rows == 0 ? 0 : rows / ranks / overlap_rows;
}

/// A GPU runs a kernel in waves of a hundred tiles or more, and each chunk ends in a partly idle
/// wave. So a GPU gets the fewest chunks that overlap, and more only if each fills about four
/// waves.
template <Communicator Comm>
inline constexpr bool runs_in_waves = Comm::Device::memory == Memory::device;

/// How many chunks a tp member's tokens are sent in; zero if the exchange is not chunked at all.
struct RowCuts {
  Index gather;
  Index sum;

  /// `rows` is `portions_of_rows`.
  static RowCuts of(Index rows, bool in_waves) {
    if (rows == 0) return {0, 0};
    if (in_waves) return {1, rows >= 32 ? 2 : 1};
    return {rows >= 4 ? 2 : 1, std::min<Index>(rows, 4)};
  }

  /// For a layer whose input is `x`. Without tp there is no exchange to cut.
  template <Communicator Comm>
  static RowCuts of(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens) {
    if (mesh.tp().size() == 1 || tokens.replicated) return {0, 0};
    const Index rows = x.shape().spliced(-2, 2, {tokens.total}).count();
    return of(portions_of_rows(rows, mesh.replica().size(), mesh.options().overlap_rows),
              runs_in_waves<Comm>);
  }
};

/// Cuts each of `shares` into `cuts` ranges. Chunk i of the result has range i of every share.
inline std::vector<Ranges> row_portions(const Ranges& shares, Index cuts) {
  std::vector<Ranges> portions(to_size(cuts));
  for (const Range share : shares) {
    const Ranges parts = balanced_ranges(share.size(), cuts, EmptyShares::allow);
    for (Index cut = 0; cut < cuts; ++cut)
      at(portions, cut).push_back(at(parts, cut).shifted(share.start));
  }
  return portions;
}

/// The layout of `whole` in which rank r holds the tokens of rank r + `turn`.
inline Layout rows_of_later_rank(const Shape& whole, Ranges shares, int turn) {
  std::rotate(shares.begin(), shares.begin() + turn, shares.end());
  return Layout(whole).split(-2, shares);
}

/// All-gathers `x` over tp and calls `apply`, which must treat each token independently. When
/// chunked, it starts on this rank's own tokens while the others' arrive.
template <Communicator Comm>
Tensors gather_and_apply(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                         bool may_cut, const std::function<Tensors(const Tensor&)>& apply) {
  const Comm& tp = mesh.tp();
  require_own_rows(x, tokens);
  const Wire wire(mesh.device(), mesh.options().fp8_wire && tp.size() > 1 && !tokens.replicated, x);
  const Tensor mine = wire.encode(x);
  const Index cuts = RowCuts::of(mesh, x, tokens).gather;
  if (!may_cut || cuts == 0) return apply(wire.decode(gather_over_tp(mesh, mine, tokens)));

  const Shape whole = mine.shape().with(-2, total_length(tokens.gathered));
  const Range own = at(tokens.tp, tp.rank());
  const std::vector<Ranges> portions = row_portions(tokens.tp, cuts);
  std::deque<Transit<Comm>> arriving;
  const auto start = [&](int turn, Index cut) {
    const Ranges& portion = at(portions, cut);
    const Move move{mine.slice(-2, at(portion, tp.rank()).shifted(-own.start)),
                    rows_of_later_rank(whole, portion, 0),
                    rows_of_later_rank(whole, portion, turn)};
    arriving.emplace_back(tp, std::vector{move}, "all_gather in portions", turn == 1 && cut == 0,
                          turn + 1 == tp.size() && cut + 1 == cuts);
  };
  for (int turn = 1; turn < tp.size(); ++turn) start(turn, 0);
  std::vector<Tensors> results(to_size(1 + (tp.size() - 1) * cuts));
  results[0] = apply(wire.decode(mine));
  for (Index cut = 0; cut < cuts; ++cut) {
    for (int turn = 1; turn < tp.size(); ++turn) {
      const Tensor rows = arriving.front().wait()[0];
      arriving.pop_front();
      // One chunk in flight per member: with several, MPI may finish none until late.
      if (cut + 1 < cuts) start(turn, cut + 1);
      at(results, 1 + (turn - 1) * cuts + cut) = apply(wire.decode(rows));
    }
  }
  std::rotate(results.begin(), results.end() - tp.rank() * cuts, results.end());

  Tensors joined;
  for (std::size_t part = 0; part < results[0].size(); ++part) {
    Tensors rows;
    for (Tensors& result : results) rows.push_back(std::exchange(result[part], {}));
    joined.push_back(concatenate(mesh.device(), rows, -2));
  }
  return joined;
}

/// A chunked reduce-scatter over tp. `term_of(rows)` computes this rank's partial sum for a range
/// of the gathered tokens. Its own tokens come last, and the partial sums are added in rank order.
template <Communicator Comm>
Tensor sum_in_portions(const Mesh<Comm>& mesh, const TokenShare& tokens, Index cuts,
                       Agreement agreement, const std::function<Tensor(Range)>& term_of) {
  const Comm& tp = mesh.tp();
  const std::vector<Ranges> portions = row_portions(tokens.tp, cuts);
  std::deque<Transit<Comm>> arriving;
  for (int turn = 1; turn < tp.size(); ++turn) {
    for (const Ranges& portion : portions) {
      const Tensor term = term_of(at(portion, (tp.rank() + turn) % tp.size()));
      const Shape whole = term.shape().with(-2, total_length(tokens.gathered));
      const Move move{term, rows_of_later_rank(whole, portion, turn),
                      rows_of_later_rank(whole, portion, 0)};
      arriving.emplace_back(tp, std::vector{move}, "reduce_scatter in portions",
                            arriving.empty() && agreement == Agreement::checked,
                            std::ssize(arriving) + 1 == (tp.size() - 1) * cuts);
    }
  }

  const Range own = at(tokens.tp, tp.rank());
  Tensors terms{term_of(own)};
  Ranges rows_of_terms{{0, own.size()}};
  const Tensor total = tp.rank() == 0 ? terms[0].detached()
                                      : mesh.device().empty(terms[0].shape(), terms[0].dtype());
  const auto rows_of = [&](Index cut) {
    return at(at(portions, cut), tp.rank()).shifted(-own.start);
  };
  std::vector<Transfer> sums;
  for (Index cut = 0; cut < cuts; ++cut) {
    sums.push_back({total.slice(-2, rows_of(cut)),
                    Tensors(to_size(tp.size()), terms[0].slice(-2, rows_of(cut)))});
  }
  for (Index i = 0; i < std::ssize(arriving); ++i) {
    const Index sender = (tp.rank() + tp.size() - 1 - i / cuts) % tp.size();
    at(at(sums, i % cuts).from, sender) = terms.emplace_back(at(arriving, i).wait()[0]);
    rows_of_terms.push_back(rows_of(i % cuts));
  }
  mesh.device().transfer(sums, Reduction::sum);
  return record(Tensors{total}, terms, [rows_of_terms](const Tensors& d) {
    Tensors gradients;
    for (const Range rows : rows_of_terms) gradients.push_back(d[0].slice(-2, rows));
    return gradients;
  })[0];
}

}  // namespace tpkit::detail
