#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"

// Who ends up in which group, for the transports' `split`.

namespace tpkit::detail {

/// One group of a split, which all ranks of `comm` must make together.
struct Split {
  /// `members` gives each rank of `comm` its rank in the whole job. `note` is carried along.
  template <Communicator Comm>
  Split(const Comm& comm, const std::vector<int>& members, int color, int key, Index note = 0) {
    Call call("split");
    call.values = {color, key, note};
    const std::vector<Call> calls = gather_calls(comm, call);
    std::vector<std::pair<Index, int>> order;
    for (int peer = 0; peer < comm.size(); ++peer) {
      const auto& values = at(calls, peer).values;
      if (values[0] == color) order.emplace_back(values[1], peer);
      largest_note = std::max(largest_note, values[2]);
    }
    std::sort(order.begin(), order.end());
    for (const auto& [peer_key, peer] : order) {
      if (peer == comm.rank()) rank = static_cast<int>(group.size());
      group.push_back(at(members, peer));
    }
  }

  std::vector<int> group;  ///< Each member's rank in the whole job.
  int rank = 0;            ///< In the group.
  Index largest_note = 0;  ///< Of all ranks of `comm`.
};

/// The `members` of a whole job.
inline std::vector<int> all_ranks(int ranks) {
  std::vector<int> members(to_size(ranks));
  std::iota(members.begin(), members.end(), 0);
  return members;
}

}  // namespace tpkit::detail
