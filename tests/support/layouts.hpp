#pragma once

#include "support/support.hpp"

namespace tests {

inline Ranges random_shares(Random& random, Index total, int ranks) {
  std::vector<Index> cuts = to_values<Index>(random.integers({ranks - 1}, {0, total + 1}));
  cuts.insert(cuts.end(), {0, total});
  std::ranges::sort(cuts);
  Ranges shares;
  for (int rank = 0; rank < ranks; ++rank)
    shares.push_back({detail::at(cuts, rank), detail::at(cuts, rank + 1)});
  return shares;
}

/// Any dimensions split, into any number of ranges that may overlap and leave gaps.
inline Layout random_layout(Random& random, const Shape& shape, int ranks) {
  Layout layout(shape);
  for (int dim = 0; dim < shape.dims(); ++dim) {
    if (random.uniform() < 0.4) continue;
    std::vector<Ranges> shares(detail::to_size(ranks));
    for (Ranges& share : shares) {
      while (random.uniform() < 0.65) share.push_back(random_shares(random, shape[dim], 3)[1]);
    }
    layout = std::move(layout).split(dim, shares);
  }
  return layout;
}

}  // namespace tests
