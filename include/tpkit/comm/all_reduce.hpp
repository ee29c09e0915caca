#pragma once

#include <string_view>

#include "tpkit/comm/redistribute.hpp"

// All-reduce algorithms. Ranks that relay bytes never add them, so one rank always sums all of an
// element's terms, in rank order. The result is therefore bit-identical for every algorithm. Ranks
// that have a shared-memory window relay nothing.

namespace tpkit::detail {

enum class AllReduce : std::uint8_t {
  direct,    ///< Every rank sends its whole tensor to every other.
  gathered,  ///< Every rank gets all the ranks' tensors, in log2(ranks) rounds.
  divided,   ///< A reduce-scatter of the flat tensor, and then an all-gather.
  relayed,   ///< As `divided`, in 2 log2(ranks) rounds, for parts too small to be worth a message.
};

/// Between GPUs, a second exchange costs as much time as far more bytes do between processors.
constexpr AllReduce all_reduce_for(Index bytes, int ranks, Memory memory = Memory::host) {
  if (ranks <= 2 || bytes == 0) return AllReduce::direct;
  const Index most_direct = memory == Memory::host ? 16384 : Index{1} << 20;
  if (ranks <= most_direct_ranks)
    return bytes <= most_direct ? AllReduce::direct : AllReduce::divided;
  if (bytes <= 65536 / ranks) return AllReduce::gathered;
  return bytes / ranks <= 1024 ? AllReduce::relayed : AllReduce::divided;
}

/// How many messages a rank sends in an all-reduce with agreement checks.
constexpr Index all_reduce_messages(Index bytes, int ranks) {
  const Index agreement = agreement_messages(ranks);
  switch (all_reduce_for(bytes, ranks)) {
    case AllReduce::direct: return agreement + (bytes > 0 ? ranks - 1 : 0);
    case AllReduce::gathered: return agreement + doublings(ranks);
    case AllReduce::relayed: return agreement + 2 * Index{doublings(ranks)};
    default: return 2 * (agreement + ranks - 1);
  }
}

/// An all-to-all in log2(ranks) rounds. `blocks` is [ranks, 1, width], with block j meant for rank
/// (this + j). Returns [ranks, width], with row i from rank (this - i), modulo the ranks.
template <Communicator Comm>
Tensor scatter_by_doubling(const Comm& comm, const Call& call, Tensor blocks) {
  const auto& device = comm.device();
  // Block j is for rank (this + j * distance), and has a row from each of `distance` ranks.
  for (int distance = 1; distance < comm.size(); distance *= 2) {
    const Index pairs = blocks.size(0) / 2;
    const Tensor paired = blocks.slice(0, {0, 2 * pairs}).unflatten(0, {pairs, 2});
    const Tensor leaving = contiguous(device, paired.select(1, 1));
    Shift shift(comm, call, distance, {leaving}, {device.empty(leaving.shape(), leaving.dtype())});
    const Tensor next =
        device.empty({blocks.size(0) - pairs, 2 * Index{distance}, blocks.size(2)}, blocks.dtype());
    const Tensor own = next.slice(1, {0, distance});
    const Tensor theirs = next.slice(1, {distance, 2 * Index{distance}});
    const Range unpaired{pairs, next.size(0)};
    const std::array steps{
        Transfer{own.slice(0, {0, pairs}), {paired.select(1, 0)}},
        Transfer{own.slice(0, unpaired), {blocks.slice(0, unpaired.shifted(pairs))}},
        Transfer{theirs.slice(0, {0, pairs}), shift.wait()},
        Transfer{theirs.slice(0, unpaired), {}}};
    device.transfer(steps, Reduction::sum);
    blocks = next;
  }
  return blocks.select(0, 0).slice(0, {0, comm.size()});
}

/// The contiguous `x` with its elements from `first` on moved to the front.
template <Device D>
Tensor rotated(const D& device, const Tensor& x, Index first) {
  const Tensor flat = x.reshape({x.count()});
  const Tensor result = device.empty(flat.shape(), x.dtype());
  const Index moved = x.count() - first;
  const std::array steps{
      Transfer{result.slice(0, {0, moved}), {flat.slice(0, {first, x.count()})}},
      Transfer{result.slice(0, {moved, x.count()}), {flat.slice(0, {0, first})}}};
  device.transfer(steps, Reduction::sum);
  return result.reshape(x.shape());
}

/// Reduces `rows` into `to`, in rank order. Row i came from rank (this + `direction` * i).
template <Communicator Comm>
void reduce_rows(const Comm& comm, const Tensor& to, const Tensor& rows, int direction,
                 Reduction reduction) {
  Transfer sum{to, {}};
  for (int rank = 0; rank < comm.size(); ++rank)
    sum.from.push_back(
        rows.select(0, (direction * (rank - comm.rank()) + comm.size()) % comm.size()));
  comm.device().transfer({&sum, 1}, reduction);
}

template <Communicator Comm>
Tensor all_reduce_gathered(const Comm& comm, const Call& call, const Tensor& flat,
                           Reduction reduction) {
  const Tensor rows = comm.device().empty({comm.size(), flat.count()}, flat.dtype());
  copy(comm.device(), rows.select(0, 0), flat);
  gather_by_doubling(comm, call, rows);
  Tensor result = comm.device().empty(flat.shape(), flat.dtype());
  reduce_rows(comm, result, rows, 1, reduction);
  return result;
}

template <Communicator Comm>
Tensor all_reduce_relayed(const Comm& comm, const Call& call, const Tensor& flat,
                          Reduction reduction) {
  const auto& device = comm.device();
  // Pad to equal parts, so that relaying ranks need not work out each part's size.
  const Index width = ceil_div(flat.count(), comm.size());
  const Tensor parts = zeros(device, {comm.size() * width}, flat.dtype());
  copy(device, parts.slice(0, {0, flat.count()}), flat);
  const Tensor terms = scatter_by_doubling(
      comm, call, rotated(device, parts, comm.rank() * width).reshape({comm.size(), 1, width}));
  const Tensor sums = parts.reshape({comm.size(), width});
  reduce_rows(comm, sums.select(0, 0), terms, -1, reduction);
  gather_by_doubling(comm, call, sums);
  return rotated(device, parts, (comm.size() - comm.rank()) * width).slice(0, {0, flat.count()});
}

/// `all_reduce` of an `x` that is on no tape.
template <Communicator Comm>
Tensor all_reduce_as(std::string_view name, const Comm& comm, const Tensor& x,
                     Reduction reduction) {
  require_on(comm.device(), x, "the input of a collective");
  const Call call(name, x.shape(), x.dtype());
  const AllReduce way = all_reduce_for(x.bytes(), comm.size(), Comm::Device::memory);
  const Move at_once{x, Layout(x.shape()), Layout(x.shape())};
  if (way == AllReduce::direct) return redistribute_in(call, comm, at_once, reduction);
  if (Tensor result = try_native(comm, at_once, reduction)) return result;

  const Tensor flat = contiguous(comm.device(), x).reshape({x.count()});
  if (way == AllReduce::gathered) {
    if (Tensor result = agree_and_carry(comm, call, at_once, reduction)) return result;
    return all_reduce_gathered(comm, call, flat, reduction).reshape(x.shape());
  }
  const Layout whole(flat.shape());
  const Layout parts =
      Layout(whole).split(0, balanced_ranges(x.count(), comm.size(), EmptyShares::allow));
  const Move scatter{flat, whole, parts};
  const Tensor mine = way == AllReduce::divided ? redistribute_in(call, comm, scatter, reduction)
                                                : agree_and_carry(comm, call, scatter, reduction);
  return (mine ? redistribute_in(call, comm, {mine, parts, whole}, reduction)
               : all_reduce_relayed(comm, call, flat, reduction))
      .reshape(x.shape());
}

}  // namespace tpkit::detail
