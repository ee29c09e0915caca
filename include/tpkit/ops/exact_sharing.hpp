#pragma once

#include <memory>

#include "tpkit/comm/mesh.hpp"
#include "tpkit/ops/exact_sums.hpp"
#include "tpkit/ops/tape.hpp"

// Values that all ranks of a group compute alike, such as a diffusion model's text and modulation.
// By default each rank takes its partial gradient back through its own copy, and a trainer adds the
// results. On an exact mesh the gradient is completed first, on the group's first rank, and the
// others go on with zeros. Elsewhere these functions return their argument.

namespace tpkit {
namespace detail {

/// `x`, with a backward that gives the first rank of `comm` the result of `complete`.
template <Communicator Comm>
Tensor completed_on_first_rank(const Comm& comm, const Tensor& x, const auto& complete) {
  const auto backward = [comm, complete](const Tensor& d) {
    const Tensor whole = complete(d);
    return Tensors{comm.rank() == 0 ? whole : zeros(comm.device(), d.shape())};
  };
  return record(contiguous(comm.device(), x.detached()), {x}, backward, IfUnused::run);
}

/// For an `x` of which each element gets its gradient on just one rank of `comm`.
template <Communicator Comm>
Tensor used_in_parts(const Mesh<Comm>& mesh, const Comm& comm, const Tensor& x) {
  if (!mesh.options().exact || !needs_gradient(x)) return x;
  return completed_on_first_rank(comm, x, [comm](const Tensor& d) { return all_reduce(comm, d); });
}

}  // namespace detail

/// For the f32 `table` of some `TaggedRows`, which all ranks of a replica have alike, and from
/// which each reads for its own tokens. All those ranks must call it.
template <Communicator Comm>
Tensor shared_by_tokens(const Mesh<Comm>& mesh, const Tensor& table) {
  if (!mesh.options().exact || !needs_gradient(table)) return table;
  const auto add = [device = mesh.device(), total = std::make_shared<Tensor>(),
                    shape = table.shape()](const Tensor& term) {
    detail::add_on_grid(device, *total, shape, term);
    return *total;
  };
  const Comm& comm = mesh.replica();
  Tensor shared = detail::completed_on_first_rank(comm, table, [comm, add](const Tensor& d) {
    return detail::rounded_total(comm.device(), all_reduce(comm, add(d)));
  });
  shared.link().node->exact_total = add;
  return shared;
}

}  // namespace tpkit
