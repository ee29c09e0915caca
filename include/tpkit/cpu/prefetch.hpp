#pragma once

#include "tpkit/core/base.hpp"
#include "tpkit/cpu/settings.hpp"
#include "tpkit/cpu/simd/attributes.hpp"

namespace tpkit::cpu::detail {

/// Starts bringing `bytes` into the L2 cache.
TPKIT_PREFETCHES void prefetch(const void* start, Index bytes) {
  for (Index byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + byte, 0, 2);
  }
}

}  // namespace tpkit::cpu::detail
