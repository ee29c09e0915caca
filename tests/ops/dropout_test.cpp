#include "tpkit/ops/dropout.hpp"

#include "support/differences.hpp"
#include "support/support.hpp"

namespace tests {

TEST_CASE("dropout zeroes its share of each row and column, keeps the mean, and has its gradient") {
  const cpu::Device device;
  constexpr Index side = 400;
  const detail::DropoutMask mask{0.25F, 7, tabulate({side}, std::identity{}, DType::i64)};
  const Tensor kept = detail::dropout(device, filled({side, side}, 3), mask);
  for (const int dim : {0, 1}) {
    for (Index i = 0; i < side; ++i) {
      const std::vector<float> line = to_values<float>(kept.select(dim, i));
      const Index zeros = std::ranges::count(line, 0.F);
      CHECK(zeros + std::ranges::count(line, 4.F) == side);
      CHECK(std::abs(zeros - side / 4) < 44);  // Five standard deviations.
    }
  }
  check_gradients(
      device, {Random(1).normal({side, side})},
      [&](const Tensors& x) { return detail::dropout(device, x[0], mask); },
      [&](const Tensors& x) {
        return float64::zip(x[0], kept, [](double a, double by) { return a * by / 3; });
      });
}

}  // namespace tests
