#pragma once

#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/ops/indexing.hpp"

// Between layers a rank holds its own tokens, as [batch, own tokens, width]. Inside a layer it
// holds the "gathered" tokens of its whole tp group. A `TokenShare` lists both sets, and the
// functions here convert between them.

namespace tpkit {

/// Takes this rank's tokens of a sequence: [..., tokens, width] -> [..., own tokens, width]. Does
/// not communicate, and may return a view.
template <Communicator Comm>
Tensor own_tokens(const Mesh<Comm>& mesh, const Tensor& whole, const TokenShare& tokens) {
  detail::require(whole.dims() >= 2 && whole.size(-2) == tokens.total, "expected [..., ",
                  tokens.total, ", width], got shape ", whole.shape());
  return take_ranges(mesh.device(), whole, -2, tokens.own);
}

namespace detail {

/// The token positions that each rank of a replica holds between layers.
template <Communicator Comm>
std::vector<Ranges> token_owners(const Mesh<Comm>& mesh, const TokenShare& tokens) {
  return mesh.plan().token_owners(tokens.total, tokens.order);
}

inline void require_own_rows(const Tensor& x, const TokenShare& tokens) {
  require(x.dims() >= 2 && x.size(-2) == total_length(tokens.own), "a layer was given shape ",
          x.shape(), " on a rank that owns ", total_length(tokens.own), " of ", tokens.total,
          " tokens");
}

inline void require_gathered_rows(const Tensor& x, const TokenShare& tokens) {
  require(x.dims() >= 2 && x.size(-2) == total_length(tokens.gathered), "a layer was given shape ",
          x.shape(), " on a rank whose tp group holds ", total_length(tokens.gathered), " of ",
          tokens.total, " tokens");
}

template <Communicator Comm>
Tensor gather_over_tp(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens) {
  require_own_rows(x, tokens);
  if (mesh.tp().size() == 1 || tokens.replicated) return x;
  return all_gather_along_dim(mesh.tp(), x, -2, tokens.tp);
}

template <Communicator Comm>
Tensor sum_over_tp(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens) {
  require_gathered_rows(x, tokens);
  if (mesh.tp().size() == 1) return x;
  return tokens.replicated ? all_reduce(mesh.tp(), x)
                           : reduce_scatter_along_dim(mesh.tp(), x, -2, tokens.tp);
}

/// The `chosen` tokens of `x` [1, own tokens, width], in ascending order, divided as a sequence of
/// that many would be. All ranks must call it.
template <Communicator Comm>
Tensor choose_tokens(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens,
                     const std::vector<Index>& chosen) {
  const auto among_chosen = [&](Range range) {
    return Range{std::ranges::lower_bound(chosen, range.start) - chosen.begin(),
                 std::ranges::lower_bound(chosen, range.stop) - chosen.begin()};
  };
  std::vector<Index> own;
  for_each_range(tokens.own, [&](Range range, Range rows) {
    const Range found = among_chosen(range);
    for (Index i = found.start; i < found.stop; ++i)
      own.push_back(at(chosen, i) - range.start + rows.start);
  });
  std::vector<Ranges> holders;
  for (const Ranges& ranges : token_owners(mesh, tokens)) {
    holders.emplace_back();
    for (const Range range : ranges) append(holders.back(), among_chosen(range));
  }
  const Shape whole = x.shape().with(1, std::ssize(chosen));
  return redistribute(mesh.replica(),
                      {take_rows(mesh.device(), x, upload(mesh.device(), from_values(own))),
                       Layout(whole).split(1, holders),
                       Layout(whole).split(1, mesh.plan().token_owners(whole[1], tokens.order))},
                      Reduction::sum, "choose_tokens");
}

}  // namespace detail

/// Gives every rank the whole sequence, as a new tensor: [..., own tokens, width] -> [..., tokens,
/// width]. All ranks must call it.
template <Communicator Comm>
Tensor all_tokens(const Mesh<Comm>& mesh, const Tensor& x, const TokenShare& tokens) {
  const Shape whole = x.shape().with(-2, tokens.total);
  return redistribute(
      mesh.replica(),
      {x, Layout(whole).split(-2, detail::token_owners(mesh, tokens)), Layout(whole)},
      Reduction::sum, "all_tokens");
}

}  // namespace tpkit
