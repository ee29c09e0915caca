#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fnmatch.h>

namespace tpkit {

/// Selects tensors or layers by name. It must give the same answer on all ranks.
using NameFilter = std::function<bool(std::string_view name)>;

/// A filter that chooses the names which match one of `patterns` from end to end. As in a shell,
/// `*` stands for any text, `?` for one character and `[0-3]` for one character of that range.
inline NameFilter names_matching(std::vector<std::string> patterns) {
  return [patterns = std::move(patterns)](std::string_view name) {
    return std::ranges::any_of(patterns, [whole = std::string(name)](const std::string& pattern) {
      return fnmatch(pattern.c_str(), whole.c_str(), 0) == 0;
    });
  };
}

}  // namespace tpkit
