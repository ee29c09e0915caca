#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

#include "tpkit/core/base.hpp"

namespace tpkit::detail {

/// FNV-1a over whole numbers, with a shift that lets their high bits reach the low ones.
/// Snapshots store its values, so its arithmetic must never change.
struct Fingerprint {
  std::uint64_t value = 0xcbf29ce484222325;

  void add(Index number) {
    value = (value ^ static_cast<std::uint64_t>(number)) * 0x100000001b3;
    value ^= value >> 32U;
  }
  void add(std::string_view text) {
    add(std::ssize(text));
    for (; text.size() >= sizeof(Index); text.remove_prefix(sizeof(Index)))
      add(load<Index>(text.data()));
    for (const char letter : text) add(static_cast<unsigned char>(letter));
  }
};

}  // namespace tpkit::detail
