#pragma once

#include "tpkit/core/base.hpp"
#include "tpkit/cpu/settings.hpp"
#include "tpkit/cpu/simd/attributes.hpp"

namespace tpkit::cpu::detail {

/// Starts bringing `bytes` into the cache of the given `level`.
template <int level = 2>
TPKIT_PREFETCHES void prefetch(const void* start, Index bytes) {
  for (Index byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + byte, 0, 4 - level);
  }
}

}  // namespace tpkit::cpu::detail
