#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tpkit/comm/all_reduce.hpp"

// Ragged collectives. All ranks must call each, in the same order, those with an empty share too.
// Inputs are on the communicator's device, may have any strides and are left unchanged; results
// are new and contiguous. `dim` may be negative. `shares` has one range per rank.

namespace tpkit {
namespace detail {

inline std::string along(std::string_view operation, const Tensor& x, int dim) {
  return std::string(operation) + " along dimension " + std::to_string(x.shape().resolve(dim));
}

inline Index extent_of(const Ranges& shares) {
  Index extent = 0;
  for (const Range share : shares) extent = std::max(extent, share.stop);
  return extent;
}

/// Consecutive ranges, one per rank, of that rank's `x.size(dim)`. Costs some small messages.
template <Communicator Comm>
Ranges exchange_lengths(const Comm& comm, const Tensor& x, int dim, std::string_view name) {
  Call call(name, x.shape().with(dim, -1), x.dtype());
  call.values[0] = x.size(dim);
  Ranges shares;
  for (const Call& peer : gather_calls(comm, call)) {
    const Index start = shares.empty() ? 0 : shares.back().stop;
    shares.push_back({start, start + peer.values[0]});
  }
  return shares;
}

template <Communicator Comm>
Ranges even_shares(const Comm& comm, Index total) {
  return balanced_ranges(total, comm.size(), EmptyShares::allow);
}

}  // namespace detail

/// Joins the ranks' shares of dimension `dim`, and returns the whole on every rank as a new tensor.
/// On rank r, `x` is the range `shares[r]` of that dimension, which may be empty. All ranks must
/// call it.
template <Communicator Comm>
Tensor all_gather_along_dim(const Comm& comm, const Tensor& x, int dim, const Ranges& shares) {
  const Shape whole = x.shape().with(dim, detail::extent_of(shares));
  return redistribute(comm, {x, Layout(whole).split(dim, shares), Layout(whole)}, Reduction::sum,
                      detail::along("all_gather", x, dim));
}

/// Joins the ranks' `x` along `dim` in rank order, and returns the whole on every rank as a new
/// tensor. Their lengths along `dim` may differ, and are first exchanged in small messages. All
/// ranks must call it.
template <Communicator Comm>
Tensor all_gather_along_dim(const Comm& comm, const Tensor& x, int dim) {
  const std::string name = detail::along("all_gather", x, dim);
  return all_gather_along_dim(comm, x, dim, detail::exchange_lengths(comm, x, dim, name));
}

/// Reduces the ranks' `x`, which all have the whole shape. Rank r gets the range `shares[r]` of
/// dimension `dim` of the result, as a new tensor. All ranks must call it.
template <Communicator Comm>
Tensor reduce_scatter_along_dim(const Comm& comm, const Tensor& x, int dim, const Ranges& shares,
                                Reduction reduction = Reduction::sum) {
  return redistribute(comm, {x, Layout(x.shape()), Layout(x.shape()).split(dim, shares)}, reduction,
                      detail::along("reduce_scatter", x, dim));
}

/// Reduces the ranks' `x`, which all have the whole shape. Each rank gets its share of dimension
/// `dim` of the result, as `balanced_ranges` cuts it with empty shares allowed. All ranks must call
/// it.
template <Communicator Comm>
Tensor reduce_scatter_along_dim(const Comm& comm, const Tensor& x, int dim,
                                Reduction reduction = Reduction::sum) {
  return reduce_scatter_along_dim(comm, x, dim, detail::even_shares(comm, x.size(dim)), reduction);
}

/// Reshards from `gather_dim` to `scatter_dim`. On rank r, `x` is the range `gather_shares[r]` of
/// `gather_dim` and all of `scatter_dim`. The result is a new tensor with all of `gather_dim` and
/// the range `scatter_shares[r]` of `scatter_dim`. All ranks must call it.
template <Communicator Comm>
Tensor all_to_all(const Comm& comm, const Tensor& x, int gather_dim, const Ranges& gather_shares,
                  int scatter_dim, const Ranges& scatter_shares) {
  const Shape whole = x.shape().with(gather_dim, detail::extent_of(gather_shares));
  return redistribute(comm,
                      {x, Layout(whole).split(gather_dim, gather_shares),
                       Layout(whole).split(scatter_dim, scatter_shares)},
                      Reduction::sum, detail::along("all_to_all", x, gather_dim));
}

/// Joins the ranks' `x` along `gather_dim` in rank order, and gives each rank its share of
/// `scatter_dim`, as `balanced_ranges` cuts it with empty shares allowed. The lengths along
/// `gather_dim` may differ, and are first exchanged in small messages. All ranks must call it.
template <Communicator Comm>
Tensor all_to_all(const Comm& comm, const Tensor& x, int gather_dim, int scatter_dim) {
  const std::string name = detail::along("all_to_all", x, gather_dim);
  const Ranges held = detail::exchange_lengths(comm, x, gather_dim, name);
  const Shape whole = x.shape().with(gather_dim, detail::extent_of(held));
  return all_to_all(comm, x, gather_dim, held, scatter_dim,
                    detail::even_shares(comm, whole[scatter_dim]));
}

/// Returns the reduction of all ranks' `x` as a new tensor, the same to the bit on every rank. Only
/// a sum has a gradient. All ranks must call it, with one shape and type.
template <Communicator Comm>
Tensor all_reduce(const Comm& comm, const Tensor& x, Reduction reduction = Reduction::sum) {
  const std::string_view name = reduction == Reduction::sum ? "all_reduce" : "all_reduce (max)";
  detail::require(reduction == Reduction::sum || !needs_gradient(x), name,
                  " has no gradient; pass it a detached tensor");
  const auto backward = [comm](const Tensor& d) {
    return Tensors{
        detail::all_reduce_as("the gradient of all_reduce", comm, d.detached(), Reduction::sum)};
  };
  return record(detail::all_reduce_as(name, comm, x.detached(), reduction), {x}, backward,
                IfUnused::run);
}

/// Returns a copy of the `x` of rank `root` on every rank. The other ranks' `x` only gives the
/// shape and type. All ranks must call it.
template <Communicator Comm>
Tensor broadcast(const Comm& comm, const Tensor& x, int root) {
  detail::require(0 <= root && root < comm.size(), "the root of a broadcast over ", comm.size(),
                  " ranks cannot be rank ", root);
  if (x.dims() == 0) return broadcast(comm, x.reshape({1}), root).reshape({});
  Ranges shares(detail::to_size(comm.size()));
  detail::at(shares, root) = {0, x.size(0)};
  return redistribute(comm,
                      {x.slice(0, detail::at(shares, comm.rank())),
                       Layout(x.shape()).split(0, shares), Layout(x.shape())},
                      Reduction::sum, "broadcast from rank " + std::to_string(root));
}

/// Returns once all ranks have called it.
template <Communicator Comm>
void barrier(const Comm& comm) {
  detail::require_agreement(comm, detail::Call("barrier"));
}

}  // namespace tpkit
