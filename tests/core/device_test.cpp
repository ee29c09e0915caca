#include "tpkit/cpu/device.hpp"
#include "tpkit/testing/device_checks.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

template <class X, class Weight>
struct DeviceMultiplying : cpu::Device {
  void matmul(const Tensor& /*out*/, X /*x*/, Weight /*weight*/, const Tensor& /*bias*/) const {}
};

struct DeviceMultiplyingAnything : cpu::Device {
  void matmul(const auto&... /*arguments*/) const {}
};

static_assert(std::same_as<detail::MatmulOperand, Matrix>);
static_assert(Device<DeviceMultiplying<const Matrix&, const Matrix&>>);
static_assert(Device<DeviceMultiplying<Matrix, Matrix>>);
static_assert(Device<DeviceMultiplyingAnything>);
static_assert(!Device<DeviceMultiplying<const Tensor&, const Tensor&>>);
static_assert(!Device<DeviceMultiplying<const Tensor&, const Matrix&>>);
static_assert(!Device<DeviceMultiplying<const Matrix&, const Tensor&>>);
static_assert(!Device<DeviceMultiplying<const Matrix&, const std::variant<Tensor, Fp8View>&>>);

}  // namespace

TEST_SUITE("core") {
  TEST_CASE("checking a device leaves its pool caching as before") {
    const cpu::Device device;
    detail::check_device(device);
    const auto pass = [&] {
      for (const Index size : {300, 200, 500}) device.empty({size, 1000});
      return device.memory_stats().system_allocations;
    };
    const Index after_first = pass();
    CHECK(pass() == after_first);
  }
}

}  // namespace tests
