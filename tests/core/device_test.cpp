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

struct DerivedExactDevice : cpu::Device {
  DerivedExactDevice exact() const { return *this; }
};

// A derived device has no capability that would pass over its own kernels.
static_assert(detail::capabilities_of<cpu::Device>.tasks);
static_assert(!detail::capabilities_of<DeviceMultiplyingAnything>.exact);
static_assert(!detail::capabilities_of<DeviceMultiplyingAnything>.tasks);
static_assert(detail::capabilities_of<DerivedExactDevice>.exact);
static_assert(!detail::capabilities_of<DerivedExactDevice>.tasks);

}  // namespace

}  // namespace tests
