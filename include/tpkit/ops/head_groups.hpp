#pragma once

#include <vector>

#include "tpkit/core/device.hpp"
#include "tpkit/partition/heads.hpp"

namespace tpkit::detail {

/// [..., query heads, width] -> [..., KV heads, width]: the sum over each group of the `heads`, in
/// their order. Records nothing.
template <Device D>
Tensor sum_over_groups(const D& device, const Tensor& x, HeadShare heads) {
  if (heads.heads_per_kv == 1) return x;
  Tensor sums = device.empty(x.shape().with(-2, heads.kv().size()), x.dtype());
  std::vector<Transfer> groups;
  for (Index kv = 0; kv < sums.size(-2); ++kv) groups.push_back({sums.select(-2, kv), {}});
  for (Index head = 0; head < x.size(-2); ++head)
    at(groups, (heads.first_in_group() + head) / heads.heads_per_kv)
        .from.push_back(x.select(-2, head));
  device.transfer(groups, Reduction::sum);
  return sums;
}

}  // namespace tpkit::detail
