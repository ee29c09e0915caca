#pragma once

#include <numeric>

#include "tpkit/ops/tape.hpp"

#include "support/float64.hpp"

// Holds gradients to central differences of plain float64 code.

namespace tests {

using Function = std::function<Tensor(const Tensors&)>;

inline double dot(const Tensor& a, const Tensor& b) {
  const std::vector<double> x = to_values<double>(a);
  return std::inner_product(x.begin(), x.end(), to_values<double>(b).begin(), 0.0);
}

/// `gradients` are those of the sum of `reference(inputs) * seed`, along two random directions
/// each.
inline void check_differences(const Tensors& inputs, const Tensor& seed, const Tensors& gradients,
                              const Function& reference, double tolerance = 2e-5) {
  Random random(9);
  for (std::size_t i = 0; i < 2 * inputs.size(); ++i) {
    const Tensor& gradient = gradients[i / 2];
    REQUIRE(gradient.shape() == inputs[i / 2].shape());
    const Tensor direction = random.normal(gradient.shape());
    const auto moved = [&](double step) {
      Tensors changed = inputs;
      changed[i / 2] =
          float64::zip(inputs[i / 2], direction, [&](double x, double d) { return x + step * d; });
      return dot(reference(changed), seed);
    };
    const double want = gradient.empty() ? 0 : (moved(1e-6) - moved(-1e-6)) / 2e-6;
    INFO("input ", i / 2, " of shape ", gradient.shape());
    CHECK(std::abs(dot(gradient, direction) - want) <=
          tolerance * (std::sqrt(dot(gradient, gradient)) + 0.1));
  }
}

inline void check_gradients(const cpu::Device& device, const Tensors& inputs,
                            const Function& forward, const Function& reference,
                            double tolerance = 2e-5) {
  const Tape tape(device);
  Tensors watched;
  for (const Tensor& x : inputs) watched.push_back(tape.watch(x));
  const Tensor out = forward(watched);
  const Tensor seed = Random(8).normal(out.shape());
  tape.backward({out}, {seed});
  Tensors gradients;
  for (const Tensor& x : watched) gradients.push_back(tape.gradient(x));
  check_differences(inputs, seed, gradients, reference, tolerance);
}

}  // namespace tests
