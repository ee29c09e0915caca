#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/decoder/packed_batch.hpp"

// How data-parallel replicas divide one call's sequences, and join their results again.

namespace tpkit::detail {

/// The rows `sources` of the matrix `x`, with zeros for -1. It is `x` itself if they are in order.
template <Device D>
Tensor reordered(const D& device, const Tensor& x, const std::vector<Index>& sources) {
  if (sources == indices_of(Ranges{{0, x.size(0)}})) return x;
  return take_rows(device, x, upload(device, from_values(sources)));
}

/// Throws a MismatchError unless all ranks have the same tokens and `targets`. Replicas that were
/// given different ones would otherwise each return a mixture of the others' answers.
template <Communicator Comm>
void require_same_tokens(const Comm& comm, std::span<const SequenceTokens> all,
                         const std::vector<std::vector<Index>>& targets = {}) {
  if (!options_of(comm).check_agreement) return;  // No two steps are the same call.
  Fingerprint details;
  const auto add = [&](const std::vector<Index>& values) {
    details.add(std::ssize(values));
    for (const Index value : values) details.add(value);
  };
  for (const SequenceTokens& part : all) {
    add(part.ids);
    add(part.positions);
    details.add(part.outputs);
  }
  std::ranges::for_each(targets, add);
  check_agreement(comm, Call("a decoder's pass, whose inputs all replicas must share",
                             {std::ssize(all)}, DType::i64, details));
}

/// Each replica's passes over its share of some sequences. All have the same number of passes,
/// since they may exchange weights or experts in each.
class ReplicaPasses {
 public:
  /// `shares` lists each replica's sequences. With a `chunk`, they go in passes of at most so many
  /// tokens, and otherwise in one.
  ReplicaPasses(std::span<const SequenceTokens> all, const std::vector<std::vector<Index>>& shares,
                Index chunk = 0) {
    std::vector<Index> firsts(all.size());
    Index rows = 0;
    for (const std::vector<Index>& share : shares) {
      passes_.push_back(chunk > 0 ? pack_in_chunks(all, share, chunk)
                                  : std::vector{pack(all, share)});
      count_ = std::max(count_, std::ssize(passes_.back()));
      const Index start = rows;
      for (const Index index : share)
        at(firsts, index) = std::exchange(rows, rows + at(all, index).outputs);
      outputs_.push_back({start, rows});
    }
    for (std::vector<PackedBatch>& passes : passes_) passes.resize(to_size(count_));
    for (std::size_t i = 0; i < all.size(); ++i) {
      for (Index row = 0; row < all[i].outputs; ++row) order_.push_back(firsts[i] + row);
    }
  }

  Index count() const { return count_; }
  const PackedBatch& batch(Index replica, Index pass) const {
    return at(at(passes_, replica), pass);
  }

  /// How many tokens of a replica need logits.
  Index outputs_of(Index replica) const { return at(outputs_, replica).size(); }

  /// Whether any replica needs logits in `pass`.
  bool any_outputs(Index pass) const {
    return std::ranges::any_of(passes_,
                               [&](const auto& own) { return !at(own, pass).outputs.empty(); });
  }

  /// From a row for each of this replica's outputs to one for each of all, in the sequences' order.
  /// All ranks must call it.
  template <Communicator Comm>
  Tensor join(const Mesh<Comm>& mesh, const Tensor& own) const {
    if (passes_.size() == 1) return own;
    // Each rank of a replica has all its rows, and sends a part of them.
    Ranges sent;
    for (const Range rows : outputs_) {
      for (const Range part : even_shares(mesh.replica(), rows.size()))
        sent.push_back(part.shifted(rows.start));
    }
    const Range mine = at(even_shares(mesh.replica(), own.size(0)), mesh.replica().rank());
    return reordered(mesh.device(), all_gather_along_dim(mesh.stage(), own.slice(0, mine), 0, sent),
                     order_);
  }

 private:
  std::vector<std::vector<PackedBatch>> passes_;
  Index count_ = 0;
  Ranges outputs_;            // Each replica's rows, with the replicas end to end.
  std::vector<Index> order_;  // For each output in the sequences' order, its row among those.
};

}  // namespace tpkit::detail
