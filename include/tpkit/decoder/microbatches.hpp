#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "tpkit/decoder/packed_batch.hpp"
#include "tpkit/runtime/stages.hpp"

namespace tpkit::detail {

/// This replica's microbatches of the sequences `all`. Replicas and microbatches are balanced by
/// tokens. Every replica has the same number, since they may exchange weights or experts in each.
template <Communicator Comm>
std::vector<PackedBatch> microbatches_of(const Mesh<Comm>& mesh,
                                         std::span<const SequenceTokens> all,
                                         const BackwardOptions& options) {
  require(options.microbatches >= 1, "a step needs at least one microbatch, got ",
          options.microbatches);
  require(options.microbatch_tokens >= 1, "a microbatch needs room for a token, got ",
          options.microbatch_tokens);
  const auto shares = deal_by_tokens(all, mesh.plan().replica_weights());
  // In a fixed order, the cut must not depend on the mesh.
  const Index ranks = mesh.fixed_order() ? 1 : mesh.replica().size();
  Index count = options.microbatches;
  for (const std::vector<Index>& share : shares) {
    const Index needed =
        ceil_div(ceil_div(tokens_in(all, share), ranks), options.microbatch_tokens);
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
