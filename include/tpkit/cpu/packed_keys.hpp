#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "tpkit/core/attention_items.hpp"

namespace tpkit::cpu::detail {

/// Where the keys of each sequence id lie in an item, so that a query need not read the others.
template <class Item>
class PackedKeys {
 public:
  explicit PackedKeys(const Item& item) : item_(item) {
    for (Index key = 0; item.key_ids && key < item.keys; ++key)
      spans_.try_emplace(item.id_of_key(key), Range{key, key}).first->second.stop = key + 1;
  }

  /// The smallest range that has every key with the id of one of the `queries`.
  Range keys_of(Range queries) const {
    if (!item_.key_ids) return {0, item_.keys};
    Range keys{item_.keys, 0};
    for (Index query = queries.start; query < queries.stop; ++query) {
      const auto span = spans_.find(item_.id_of_query(query));
      if (span == spans_.end()) continue;
      keys = {std::min(keys.start, span->second.start), std::max(keys.stop, span->second.stop)};
    }
    return keys;
  }

 private:
  const Item& item_;
  std::map<std::int32_t, Range> spans_;
};

}  // namespace tpkit::cpu::detail
