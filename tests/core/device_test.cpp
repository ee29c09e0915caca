#include "tpkit/cpu/device.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

template <class Problem>
struct DeviceMultiplying : cpu::Device {
  void matmul(Problem /*problem*/) const {}
};

struct DeviceMultiplyingAnything : cpu::Device {
  void matmul(const auto&... /*arguments*/) const {}
};

static_assert(Device<DeviceMultiplying<const MatmulProblem&>>);
static_assert(Device<DeviceMultiplying<MatmulProblem>>);
static_assert(Device<DeviceMultiplyingAnything>);
static_assert(!Device<DeviceMultiplying<const Tensor&>>);
static_assert(!Device<DeviceMultiplying<const Matrix&>>);

}  // namespace

}  // namespace tests
