#include "tpkit/cpu/device.hpp"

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

}  // namespace tests
