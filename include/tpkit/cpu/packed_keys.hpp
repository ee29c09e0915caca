#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "tpkit/core/device.hpp"

namespace tpkit::cpu::detail {

/// Where each packed sequence's keys lie in one attention call, so that a query need not read the
/// other sequences' keys. The time for a packed row then grows with its length, not the square.
class PackedKeys {
 public:
  explicit PackedKeys(const AttentionProblem& problem) : problem_(problem) {
    for (Index batch = 0; problem.mask.sequence_ids && batch < problem.q.size(0); ++batch) {
      std::map<std::int32_t, Range>& spans = spans_.emplace_back();
      for (Index key = 0; key < problem.k.size(1); ++key) {
        const std::int32_t id = id_at(batch, problem.mask.key_offset + key);
        spans.try_emplace(id, Range{key, key}).first->second.stop = key + 1;
      }
    }
  }

  /// The smallest range that has every key of the sequences of `queries`.
  Range keys_of(Index batch, Range queries) const {
    if (spans_.empty()) return {0, problem_.k.size(1)};
    const auto& spans = spans_[static_cast<std::size_t>(batch)];
    Range keys{problem_.k.size(1), 0};
    for (Index query = queries.start; query < queries.stop; ++query) {
      const auto span = spans.find(id_at(batch, problem_.mask.query_offset + query));
      if (span == spans.end()) continue;
      keys = {std::min(keys.start, span->second.start), std::max(keys.stop, span->second.stop)};
    }
    return keys;
  }

 private:
  std::int32_t id_at(Index batch, Index position) const {
    const Tensor& ids = problem_.mask.sequence_ids;
    return ids.data<std::int32_t>()[batch * ids.stride(0) + position * ids.stride(1)];
  }

  const AttentionProblem& problem_;
  std::vector<std::map<std::int32_t, Range>> spans_;  // For each batch item, by sequence id.
};

}  // namespace tpkit::cpu::detail
