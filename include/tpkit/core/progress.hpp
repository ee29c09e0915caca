#pragma once

#include <functional>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// Called with how many of how many steps are done.
using Progress = std::function<void(Index done, Index total)>;

namespace detail {

inline void report(const Progress& progress, Index done, Index total) {
  if (progress) progress(done, total);
}

}  // namespace detail
}  // namespace tpkit
