#pragma once

#include <functional>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// A callback for long work, which is told that `done` of `total` steps are finished. It may be
/// empty.
using Progress = std::function<void(Index done, Index total)>;

namespace detail {

inline void report(const Progress& progress, Index done, Index total) {
  if (progress) progress(done, total);
}

}  // namespace detail
}  // namespace tpkit
