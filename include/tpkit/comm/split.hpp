#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"

// Works out group membership for the transports' `split`.

namespace tpkit::detail {

/// One group of a split, which all ranks of `comm` must make together.
struct Split {
  /// `members` maps ranks of `comm` to ranks of the job. `note` is max-reduced into `largest_note`.
  template <Communicator Comm>
  Split(const Comm& comm, const std::vector<int>& members, int color, int key, Index note = 0) {
    Call call("split");
    call.values = {color, key, note};
    const std::vector<Call> calls = gather_calls(comm, call);
    std::vector<int> order;
    for (int peer = 0; peer < comm.size(); ++peer) {
      const auto& values = at(calls, peer).values;
      if (values[0] == color) order.push_back(peer);
      largest_note = std::max(largest_note, values[2]);
    }
    std::ranges::sort(order, {},
                      [&](int peer) { return std::pair(at(calls, peer).values[1], peer); });
    for (const int peer : order) {
      if (peer == comm.rank()) rank = static_cast<int>(group.size());
      group.push_back(at(members, peer));
    }
  }

  std::vector<int> group;  ///< Each member's rank in the whole job.
  int rank = 0;            ///< This rank's number in the group.
  Index largest_note = 0;  ///< The largest `note` on any rank of `comm`.
};

/// The `members` of a whole job.
inline std::vector<int> all_ranks(int ranks) {
  std::vector<int> members(to_size(ranks));
  std::iota(members.begin(), members.end(), 0);
  return members;
}

}  // namespace tpkit::detail
