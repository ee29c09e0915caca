#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "tpkit/decoder/packed_batch.hpp"
#include "tpkit/runtime/stages.hpp"

namespace tpkit::detail {

/// The microbatches of an exact step follow from its sequences alone, and the replicas deal them
/// out whole. Within one, tokens are summed in order; between them, gradients are added exactly.
template <Communicator Comm>
std::vector<PackedBatch> exact_microbatches(const Mesh<Comm>& mesh,
                                            std::span<const SequenceTokens> all,
                                            Index most_tokens) {
  const Index total = tokens_in(all, indices_of(Ranges{{0, std::ssize(all)}}));
  const Index count = std::max<Index>(std::min(ceil_div(total, most_tokens), std::ssize(all)), 1);
  const auto units = deal_by_tokens(all, std::vector<double>(to_size(count), 1));
  std::vector<Index> sizes;
  for (const std::vector<Index>& unit : units) sizes.push_back(tokens_in(all, unit));
  const auto shares = deal(sizes, mesh.plan().replica_weights());
  std::vector<PackedBatch> batches;
  for (const Index unit : at(shares, mesh.replica_number())) {
    PackedBatch& batch = batches.emplace_back(pack(all, at(units, unit)));
    // In one batch item, the ranks' order is the tokens'.
    if (!batch.ids.empty()) batch.shape = {1, std::ssize(batch.ids)};
  }
  batches.resize(std::ranges::max(shares, {}, std::ranges::size).size());
  return batches;
}

/// This replica's microbatches of the sequences `all`. Replicas and microbatches are balanced by
/// tokens. Every replica has the same number, since they may exchange weights or experts in each.
template <Communicator Comm>
std::vector<PackedBatch> microbatches_of(const Mesh<Comm>& mesh,
                                         std::span<const SequenceTokens> all,
                                         const BackwardOptions& options) {
  require(options.microbatches >= 1, "a step needs at least one microbatch, got ",
          options.microbatches);
  const Index most_tokens = options.microbatch_tokens.value_or(
      mesh.options().exact ? BackwardOptions::exact_microbatch_tokens : 2048);
  require(most_tokens >= 1, "a microbatch needs room for a token, got ", most_tokens);
  if (mesh.options().exact) return exact_microbatches(mesh, all, most_tokens);
  const auto shares = deal_by_tokens(all, mesh.plan().replica_weights());
  // In a fixed order, the cut must not depend on the ranks of a replica.
  const Index ranks = mesh.fixed_order() ? 1 : mesh.replica().size();
  Index count = options.microbatches;
  for (const std::vector<Index>& share : shares) {
    const Index needed = ceil_div(ceil_div(tokens_in(all, share), ranks), most_tokens);
    count = std::max(count, std::min(needed, std::ssize(share)));
  }
  std::vector<PackedBatch> batches;
  for (const std::vector<Index>& chosen : deal_by_tokens(all, at(shares, mesh.replica_number()),
                                                         std::vector<double>(to_size(count), 1)))
    batches.push_back(pack(all, chosen));
  return batches;
}

/// A microbatch's part of `values`, which has one for each token of each sequence.
inline Tensor packed_values(const PackedBatch& batch,
                            const std::vector<std::vector<Index>>& values) {
  std::vector<Index> own;
  for (const SequencePart& part : batch.parts)
    own.insert(own.end(), at(values, part.index).begin(), at(values, part.index).end());
  return batch.table(own);
}

/// Numbers a microbatch's tokens by their sequence's place in the step and their own in that.
inline TokenNumbers numbers_of(const PackedBatch& batch) {
  auto numbers = std::make_shared<std::vector<Index>>();
  for (const auto& [index, tokens] : batch.parts) {
    for (Index token = tokens.start; token < tokens.stop; ++token)
      numbers->push_back(token_number(index, token));
  }
  return [numbers, width = batch.shape[1]](Index item, Index token) {
    return at(*numbers, item * width + token);
  };
}

}  // namespace tpkit::detail
