#pragma once

#include <array>

#include "support/support.hpp"

namespace tests {

inline std::vector<cpu::Device> every_isa() {
  std::vector<cpu::Device> devices;
  for (const cpu::Isa isa : cpu::usable_isas())
    devices.emplace_back(cpu::Options{.threads = 1 + static_cast<int>(devices.size()), .isa = isa});
  return devices;
}

/// f32 arithmetic, then one rounding to `dtype`.
inline Tolerance rounded_once(DType dtype) {
  return {.relative = dtype == DType::bf16  ? 0x1p-8
                      : dtype == DType::f16 ? 0x1p-11
                                            : 0,
          .of_largest = 1e-5};
}

inline constexpr std::array compute_types{DType::f32, DType::bf16, DType::f16};

}  // namespace tests
