#pragma once

#include <cstdint>

#include "tpkit/core/dtype.hpp"

// DLPack's codes for element types. They are bare numbers, since an older DLPack has no names for
// FP8 and bool, and the Python package builds without DLPack's header.

namespace tpkit::dlpack::detail {

using namespace tpkit::detail;

constexpr std::uint8_t code_of(DType dtype) {
  if (dtype == DType::bf16) return 4;
  if (dtype == DType::boolean) return 6;
  if (dtype == DType::e4m3) return 10;
  if (dtype == DType::e5m2) return 12;
  return !is_integer(dtype) ? 2 : dtype >= DType::u8 ? 1 : 0;
}

inline DType dtype_from(int code, int bits, int lanes) {
  for (std::size_t index = 0; index < dtype_names.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (code == code_of(dtype) && bits == 8 * size_of(dtype) && lanes == 1) return dtype;
  }
  fail("tpkit has no type for DLPack's code ", code, " with ", bits, " bits and ", lanes, " lanes");
}

}  // namespace tpkit::dlpack::detail
