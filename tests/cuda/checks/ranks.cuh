#pragma once

#include "tpkit/nccl/communicator.cuh"
#include "tpkit/testing/conformance.hpp"

#include "checks/harness.cuh"

// What every rank checks, whichever way its communicator was started.

namespace tpkit::checks {

inline Tensor share_of_rank(int rank, const Shape& shape, DType dtype) {
  return random_tensor(shape, dtype, static_cast<unsigned>(10 + rank));
}

inline Tensor sum_over_ranks(int ranks, const Shape& shape, DType dtype) {
  Values sum(detail::to_size(shape.count()));
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sum, to_values<double>(share_of_rank(rank, shape, dtype)), sum.begin(),
                           std::plus{});
  }
  return from_values(sum, shape);
}

/// Gathers, scatters and reduces along each dimension, against float64. `roundings` is how many
/// times a sum may be rounded.
template <Communicator Comm>
void expect_collectives(const Comm& comm, const Shape& shape, DType dtype, int roundings = 1) {
  const cuda::Device& device = comm.device();
  const double tolerance = roundings * rounding_of(dtype);
  const Tensor common = random_tensor(shape, dtype, 1);
  const Tensor mine = upload(device, share_of_rank(comm.rank(), shape, dtype));
  const Tensor sum = sum_over_ranks(comm.size(), shape, dtype);
  for (int dim = 0; dim < shape.dims(); ++dim) {
    const Ranges shares = balanced_ranges(shape[dim], comm.size(), EmptyShares::allow);
    const Range share = at(shares, comm.rank());
    const Tensor gathered =
        all_gather_along_dim(comm, upload(device, common).slice(dim, share), dim, shares);
    expect_close(values_of(device, gathered), to_values<double>(common), 0,
                 concat("all_gather along ", dim));
    expect_close(values_of(device, reduce_scatter_along_dim(comm, mine, dim, shares)),
                 to_values<double>(sum.slice(dim, share)), tolerance,
                 concat("reduce_scatter along ", dim));
  }
  expect_close(values_of(device, all_reduce(comm, mine)), to_values<double>(sum), tolerance,
               "all_reduce");
}

/// Each rank's tensor has a size of its own, and rank 1's is empty.
template <Communicator Comm>
void expect_passing_round(const Comm& comm) {
  if (comm.size() == 1) return;
  const auto of = [](int rank) {
    return share_of_rank(rank, {rank == 1 ? 0 : 5 + rank, 3}, DType::f32);
  };
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const Tensor got = send_and_receive(comm, upload(comm.device(), of(comm.rank())),
                                      (comm.rank() + 1) % comm.size(), previous);
  expect_close(values_of(comm.device(), got), to_values<double>(of(previous)), 0,
               "what was passed round");
}

template <Communicator Comm>
void expect_working(const Comm& comm) {
  check_conformance(comm);
  expect_passing_round(comm);
  expect_collectives(comm, {2, 7, 24}, DType::bf16);
  expect_collectives(comm, {67, 131}, DType::f32);
}

/// Each rank starts sending to the next, and only then receives. Needs a host communicator.
template <Communicator Comm>
void expect_crossing_sends(const Comm& comm) {
  const Shape shape{67, 131};
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  auto sending =
      start_send(comm, upload(comm.device(), share_of_rank(comm.rank(), shape, DType::bf16)),
                 (comm.rank() + 1) % comm.size());
  expect_close(values_of(comm.device(), receive(comm, previous)),
               to_values<double>(share_of_rank(previous, shape, DType::bf16)), 0, "the tensor");
  sending.wait();
}

/// For a communicator with `native_collectives`: even shares, which NCCL takes, and uneven ones.
inline void expect_native_collectives(const nccl::Communicator& comm) {
  for (const DType dtype : compute_types) {
    expect_collectives(comm, {Index{4} * comm.size(), 7}, dtype, comm.size());
  }
}

}  // namespace tpkit::checks
